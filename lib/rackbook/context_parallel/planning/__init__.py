"""Masks, and the plans that assign their blocks to ranks. This package needs only numpy."""
