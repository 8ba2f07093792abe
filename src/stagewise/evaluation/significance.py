"""The interval and the tests of a confusion table. `scipy.stats` would be slow to load."""

import math
from typing import Any

import numpy as np
import scipy
from scipy import sparse


def exact_interval(hits: int, trials: int) -> tuple[float, float]:
    """Return Clopper and Pearson's 95% interval for a rate."""
    misses = trials - hits
    low = scipy.special.betaincinv(hits, misses + 1, 0.025) if hits else 0.0
    high = scipy.special.betaincinv(hits + 1, misses, 0.975) if misses else 1.0
    return float(low), float(high)


def p_value_above(hits: int, trials: int, rate: float) -> float:
    """Return the chance of at least so many hits at the given rate."""
    return float(scipy.special.betainc(hits, trials - hits + 1, rate)) if hits else 1.0


def mcnemar_p_value(table: Any) -> float:
    """Test whether a sparse table is symmetric, as R's `mcnemar.test` does.

    Two classes get a continuity correction, and more get Bowker's test. A pair of classes that is
    never confused either way contributes 0/0, which leaves the result undefined.
    """
    n_pairs = math.comb(table.shape[0], 2)
    pairs = sparse.triu(table + table.T, k=1, format="coo")
    if not n_pairs or pairs.nnz < n_pairs:
        return math.nan
    gaps = np.abs(2.0 * table[pairs.row, pairs.col] - pairs.data)
    if n_pairs == 1:
        gaps = np.maximum(gaps - 1, 0)
    return float(scipy.special.chdtrc(n_pairs, (gaps**2 / pairs.data).sum()))
