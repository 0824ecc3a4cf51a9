"""The kinds of table. A new one is a file here and a line in `registry.KINDS`."""
