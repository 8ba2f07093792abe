"""Scoring rows with a forest."""
