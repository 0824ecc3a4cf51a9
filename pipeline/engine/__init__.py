"""Runs the requests of many searches at once, in as few forwards as they fit."""
