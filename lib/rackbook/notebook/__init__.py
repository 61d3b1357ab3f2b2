"""What runs inside a notebook's kernel: parameters, hooks and progress."""
