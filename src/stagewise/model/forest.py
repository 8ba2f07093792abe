"""Boosted trees as plain arrays."""

from dataclasses import dataclass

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
