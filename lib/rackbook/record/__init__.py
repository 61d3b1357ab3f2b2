"""The run folder: its paths, its format, and what may be written into it."""
