"""Measures of how well predictions match the truth."""
