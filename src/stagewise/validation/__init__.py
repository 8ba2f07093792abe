"""Folds, cross-validation and held-out importance."""
