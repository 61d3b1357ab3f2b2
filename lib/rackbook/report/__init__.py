"""HTML pages, and the figures and tables that a notebook shows."""
