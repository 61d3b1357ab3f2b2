"""Submitting and following Slurm batch jobs."""
