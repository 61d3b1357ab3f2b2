"""Running notebooks: their parameters, sweeps, papermill and batch jobs."""
