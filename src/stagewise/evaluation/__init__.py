"""Measures predictions against the truth, and prints the result."""
