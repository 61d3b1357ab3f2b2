"""The rules that turn the analysis of a job into findings and a one-sentence answer."""
