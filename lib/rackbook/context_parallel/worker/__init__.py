"""The code that runs on a rank. It needs only torch and numpy."""
