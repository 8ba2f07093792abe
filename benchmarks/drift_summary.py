"""What the summary that `drift` needs adds to small fits of 100 rounds, on one thread."""

import time
from unittest import mock

import numpy as np
import pandas as pd

from stagewise import GradientBoostingRegressor
from stagewise.estimators import base

SHAPES = (1_000, 20, 0), (10_000, 20, 0), (10_000, 20, 5), (10_000, 100, 0), (100_000, 20, 0)
"""Rows, columns of numbers, and categories."""


def _make_table(n_rows, n_numbers, n_categories):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_numbers))
    y = X[:, 0] + X[:, 1] * X[:, 2] + random.normal(size=n_rows)
    levels = {f"level{at}": random.choice([*"abcdefg"], n_rows) for at in range(n_categories)}
    return pd.DataFrame(X).add_prefix("x").assign(**levels) if levels else X, y


def _time_fit(X, y):
    start = time.perf_counter()
    GradientBoostingRegressor(n_estimators=100, n_jobs=1).fit(X, y)
    return 1000 * (time.perf_counter() - start)


def main():
    """Print the best of several fits with the summary, and how much less one without takes."""
    print("| Rows | Numbers | Categories | Fit, ms | Of which summary, ms |\n|---|---|---|---|---|")
    for shape in SHAPES:
        table, whole, bare = _make_table(*shape), [], []
        for _ in range(15):
            whole.append(_time_fit(*table))
            with mock.patch.object(base, "add_summary", lambda model, *_: model):
                bare.append(_time_fit(*table))
        print(
            "| {:,} | {} | {} | {:.1f} | {:.1f} |".format(
                *shape, min(whole), min(whole) - min(bare)
            )
        )


if __name__ == "__main__":
    main()
