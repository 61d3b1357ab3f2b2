"""Readers of the files that users bring. They run in the notebook, never on a rank."""
