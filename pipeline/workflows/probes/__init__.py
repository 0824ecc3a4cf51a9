"""Experiments on texts, one a file, that run on a study's workers and write tables of their own."""
