"""Tables and statistics of bandwidth by message size."""
