"""Block counts of every plan on every batch, as tables."""
