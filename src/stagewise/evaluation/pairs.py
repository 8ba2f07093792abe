"""Counts the pairs of rows that Harrell's concordance compares."""

import numpy as np

from stagewise.jit import Array, inline, kernel


class Pairs:
    """Rows from the latest back, with the censored ones first among equal times."""

    def __init__(self, targets: Array, risks: Array, weights: Array | None) -> None:
        times, events = targets[:, 0], targets[:, 1] > 0
        self.order = order = np.lexsort((events, -times))
        times, self._events = times[order], events[order]
        self._ranks = np.unique(risks, return_inverse=True)[1][order]
        self.weights = np.ones(len(risks)) if weights is None else weights[order] / weights.max()
        # Events at one time are not comparable with each other, so they share a step.
        self._steps = np.append(0, np.cumsum((times[1:] != times[:-1]) | np.diff(self._events)))

    def count_as_earlier(self) -> Array:
        """Return for each event the weight that it rightly precedes, and all that it precedes."""
        return _count_pairs(self._steps, self._ranks, self.weights) * self._events

    def count_as_later(self) -> Array:
        """Return for each row the weight of the events that rightly precede it, and of all."""
        ranks, weights = self._ranks.max() - self._ranks, self.weights * self._events
        return _count_pairs(-self._steps[::-1], ranks[::-1], weights[::-1])[:, ::-1]


def _count_pairs(steps: Array, ranks: Array, weights: Array) -> Array:
    """Return the weight of lower rank at each row's earlier steps, with ties as half, and all."""
    counts, tree = np.empty((2, len(steps))), np.zeros(ranks.max() + 2)
    _fill_counts(steps, np.ascontiguousarray(ranks), np.ascontiguousarray(weights), tree, counts)
    return counts


@inline
def _weight_below(tree: Array, rank: int) -> float:
    total = 0.0
    while rank:
        total += tree[rank]
        rank &= rank - 1
    return total


@kernel
def _fill_counts(steps: Array, ranks: Array, weights: Array, tree: Array, counts: Array) -> None:
    """Walk the rows, with a Fenwick tree of those at earlier steps."""
    total, entered = 0.0, 0
    for row in range(len(steps)):
        while steps[entered] < steps[row]:
            place = ranks[entered] + 1
            while place < len(tree):
                tree[place] += weights[entered]
                place += place & -place
            total += weights[entered]
            entered += 1
        lower, no_higher = _weight_below(tree, ranks[row]), _weight_below(tree, ranks[row] + 1)
        counts[0, row], counts[1, row] = 0.5 * (lower + no_higher), total
