"""Parsing and checking cells as scores, outcomes, times, ids and names."""
