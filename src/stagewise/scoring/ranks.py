"""AUC and average precision of two classes, for rows that are scored again and again."""

import math

import numpy as np

from stagewise.data.weights import on_grid
from stagewise.jit import Array, kernel


class RankedClasses:
    """Rows of which some are positive, with any `weights`."""

    def __init__(self, is_positive: Array, weights: Array | None) -> None:
        self._rows = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
        self._weights = None
        if weights is not None:  # Exact sums cannot depend on how a sort orders ties.
            shares = weights / weights.max()
            shares = on_grid(shares, float(shares.sum()))
            self._weights = [shares[rows] for rows in self._rows]

    def measure(self, scores: Array) -> tuple[float, float]:
        """Return the AUC and average precision of some `scores`, or NaN if a class has no row."""
        arrays = []
        for number, rows in enumerate(self._rows):
            values = scores.take(rows)
            if self._weights is None:
                values.sort()
                arrays += [values, np.empty(0)]
            else:
                values, order = _sort_with_order(values)
                arrays += [values, self._weights[number].take(order)]
        results = np.full(2, math.nan)
        _merge(arrays[0], arrays[1], arrays[2], arrays[3], results)
        return float(results[0]), float(results[1])


def _sort_with_order(values: Array) -> tuple[Array, Array]:
    """Return finite `values` in ascending order, and where each was. It is faster than `argsort`.

    A value carries its position in its last bits. Few differ only in those, so few are misplaced.
    """
    mask = (1 << len(values).bit_length()) - 1
    keys = values.view(np.int64) & ~mask | np.arange(len(values))
    keys.view(np.float64).sort()
    values = values.take(order := keys & mask)
    if (values[1:] >= values[:-1]).all():
        return values, order
    mended = values.argsort(kind="stable")  # Timsort, which is quick on what is nearly sorted.
    return values.take(mended), order.take(mended)


@kernel
def _merge(
    positives: Array,
    positive_weights: Array,
    negatives: Array,
    negative_weights: Array,
    results: Array,
) -> None:
    """Go down two lists of ascending scores. Empty weights are all one."""
    is_weighted = len(positive_weights) > 0
    hits = misses = lost_pairs = precisions = 0.0
    at, other = len(positives) - 1, len(negatives) - 1
    while at >= 0:
        score, before = positives[at], hits
        hits += positive_weights[at] if is_weighted else 1.0
        at -= 1
        while at >= 0 and positives[at] == score:
            hits += positive_weights[at] if is_weighted else 1.0
            at -= 1
        while other >= 0 and negatives[other] > score:
            misses += negative_weights[other] if is_weighted else 1.0
            other -= 1
        above = misses
        while other >= 0 and negatives[other] == score:
            misses += negative_weights[other] if is_weighted else 1.0
            other -= 1
        if hits > before:
            lost_pairs += (hits - before) * (above + misses) * 0.5
            precisions += (hits - before) * hits / (hits + misses)
    for rest in range(other + 1):
        misses += negative_weights[rest] if is_weighted else 1.0
    if hits > 0.0 and misses > 0.0:
        results[0], results[1] = 1.0 - lost_pairs / (hits * misses), precisions / hits
