"""The answer and the findings of a report."""
