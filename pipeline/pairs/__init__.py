"""Reads (state, target) pairs from the files that people have."""
