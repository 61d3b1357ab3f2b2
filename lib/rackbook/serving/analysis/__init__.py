"""Statistics per point. A point is one deployment at one load."""
