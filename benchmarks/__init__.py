"""Measurements, one a file. docs/benchmarks.md has their commands and today's figures."""
