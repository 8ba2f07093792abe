"""Harrell's concordance, in `O(n log n)` time."""

import math

import numpy as np

from stagewise.jit import Array, inline, kernel


def concordance(targets: Array, risks: Array, weights: Array | None) -> float:
    """Return the share of comparable pairs in which the earlier event has the higher risk.

    `targets` has a time and an event for each row. An event is comparable with any later row, and
    with one that was censored at the same time. A pair weighs the product of its rows' weights, and
    equal risks count as half right. Without any such pair, the result is NaN.
    """
    times, events = targets[:, 0], targets[:, 1] > 0
    order = np.lexsort((events, -times))
    levels, ranks = np.unique(risks, return_inverse=True)
    shares = np.ones(len(risks)) if weights is None else weights / weights.max()
    rows = times[order], events[order], ranks[order], shares[order]
    right, total = _count_pairs(*rows, np.zeros(len(levels) + 1))
    return min(right / total, 1.0) if total else math.nan


@inline
def _weight_below(tree: Array, rank: int) -> float:
    total = 0.0
    while rank:
        total += tree[rank]
        rank &= rank - 1
    return total


@kernel
def _count_pairs(
    times: Array, events: Array, ranks: Array, weights: Array, tree: Array
) -> tuple[float, float]:
    """Walk from the latest row, with a Fenwick tree of those that outlast the present one."""
    right = total = later = 0.0
    entered = 0
    for row in range(len(times)):
        if not events[row]:
            continue
        while times[entered] > times[row] or not events[entered]:
            place = ranks[entered] + 1
            while place < len(tree):
                tree[place] += weights[entered]
                place += place & -place
            later += weights[entered]
            entered += 1
        lower, no_higher = _weight_below(tree, ranks[row]), _weight_below(tree, ranks[row] + 1)
        right += weights[row] * 0.5 * (lower + no_higher)
        total += weights[row] * later
    return right, total
