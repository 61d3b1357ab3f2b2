"""Readers for nsys captures, PyTorch traces and bandwidth baselines."""
