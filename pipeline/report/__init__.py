"""One page, and its figures, from a folder of results."""
