"""Starting ranks with Slurm, and querying its jobs."""
