"""A table with a rare class, whose true probabilities are known."""

import numpy as np


def make_loans(n_rows=3000, seed=0):
    """Return the columns, whether each loan went bad, weights, and the true probabilities."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 4))
    chances = 1 / (1 + np.exp(2.5 - 1.2 * X[:, 0] - X[:, 1] * (X[:, 2] > 0)))
    return X, (random.random(n_rows) < chances) * 1, random.exponential(size=n_rows), chances
