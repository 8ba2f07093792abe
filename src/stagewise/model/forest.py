"""Boosted trees as plain arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stagewise.jit import Array

NODE_FIELDS = {
    "left": np.int32,
    "column": np.int32,
    "cut": np.int32,
    "missing_left": np.bool_,
    "left_levels": np.uint32,
    "value": np.float64,
    "gain": np.float64,
    "rows": np.int32,
    "weight": np.float64,
}


@dataclass(frozen=True, eq=False)
class Forest:
    """All the trees of a model. Tree `t` serves output `t % outputs`, unless trees serve them all.

    From `left` on, each array has one entry a node.
    """

    intercept: Array
    """Each output's score before the first tree."""
    thresholds: tuple[Array, ...]
    """For each input, the values at which it is split, ascending."""
    round_starts: Array
    """Each round's first tree, and then the number of trees."""
    tree_starts: Array
    """Each tree's first node, its root, and then the number of nodes."""
    left: Array
    """The left child, counted from the root, or 0 in a leaf. The right child is the next node."""
    column: Array
    """The input that is split, or -1 in a leaf."""
    cut: Array
    """`x < thresholds[column][cut - 1]` goes left. With a cut of 0, only missing values do."""
    missing_left: Array
    left_levels: Array
    """Where not 0, it replaces `cut`: level `k` goes left if bit `k + 1` is set."""
    value: Array
    """What a leaf adds to the score, or what a split node would add if it were a leaf.

    Where every tree serves all the outputs, it has a second axis for them.
    """
    gain: Array
    rows: Array
    weight: Array

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_rounds(self) -> int:
        return len(self.round_starts) - 1

    @property
    def shares_trees(self) -> bool:
        """Whether every tree serves all the outputs."""
        return self.value.ndim == 2

    def count_trees(self, n_rounds: int) -> int:
        """Return how many trees the first rounds have."""
        return int(self.round_starts[n_rounds])

    def gains(self, n_rounds: int) -> Array:
        """Return each input's gain in the first rounds."""
        nodes = slice(self.tree_starts[self.count_trees(n_rounds)])
        return np.bincount(self.column[nodes] + 1, self.gain[nodes], len(self.thresholds) + 1)[1:]

    def followed_by(self, later: Self) -> Self:
        """Return a forest of these rounds and then `later`'s, with this one's intercept."""
        thresholds = tuple(map(_unite, self.thresholds, later.thresholds))
        nodes = {
            name: np.concatenate([vars(self)[name], vars(later)[name]]) for name in NODE_FIELDS
        }
        nodes["cut"] = np.concatenate([self._cuts_among(thresholds), later._cuts_among(thresholds)])
        starts = np.concatenate([self.tree_starts, self.tree_starts[-1] + later.tree_starts[1:]])
        rounds = np.concatenate([self.round_starts, self.round_starts[-1] + later.round_starts[1:]])
        return type(self)(self.intercept, thresholds, rounds, starts, **nodes)

    def _cuts_among(self, thresholds: tuple[Array, ...]) -> Array:
        pairs = zip(thresholds, self.thresholds, strict=True)
        moved = [np.concatenate([[0], np.searchsorted(more, own) + 1]) for more, own in pairs]
        starts = np.cumsum([0, *map(len, moved)])
        return np.concatenate(moved)[starts[self.column.clip(0)] + self.cut].astype(np.int32)


def _unite(first: Array, second: Array) -> Array:
    if not len(first) or not len(second):
        return first if len(first) else second
    if first.dtype != second.dtype:
        raise ValueError(
            "warm_start needs each column on the same scale as before, but one holds integers "
            "beyond 2**52 in only one of the two fits."
        )
    return np.union1d(first, second)
