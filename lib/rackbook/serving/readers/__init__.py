"""Reading earlier runs, and the result files of other load generators."""
