"""What counts as reached. A new goal is a file here and a line in `registry.GOALS`."""
