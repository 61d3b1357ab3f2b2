"""Starting ranks, watching them, and the rank's side of that."""
