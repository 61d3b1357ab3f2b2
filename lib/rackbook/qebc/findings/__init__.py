"""The findings and the answer. They are computed from the tables of a measurement."""
