"""The rules that turn results into findings."""
