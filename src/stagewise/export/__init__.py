"""Restates a fitted model for other engines."""
