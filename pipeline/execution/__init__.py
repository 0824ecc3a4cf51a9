"""Hands units of work to workers and brings back their tables, whatever the work is."""
