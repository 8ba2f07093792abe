"""Conformal prediction: intervals and sets that are sized by a model's held-out errors."""
