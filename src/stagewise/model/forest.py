"""Boosted trees as plain arrays."""

from dataclasses import dataclass

import numpy as np

from stagewise.jit import Array


@dataclass(frozen=True, eq=False)
class Forest:
    """All the trees of a model. Tree `t` belongs to round `t // outputs` and output `t % outputs`.

    From `left` on, each array has one entry a node.
    """

    intercept: Array
    """Each output's score before the first tree."""
    thresholds: tuple[Array, ...]
    """For each of the user's columns, the values at which it is split, ascending."""
    tree_starts: Array
    """Each tree's first node, its root, and then the number of nodes."""
    left: Array
    """The left child, counted from the root, or 0 in a leaf. The right child is the next node."""
    column: Array
    """-1 in a leaf."""
    cut: Array
    """`x < thresholds[column][cut - 1]` goes left. With a cut of 0, only missing values do."""
    missing_left: Array
    value: Array
    """What a leaf adds to the score, or what a split node would add if it were a leaf."""
    gain: Array
    rows: Array
    weight: Array

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_rounds(self) -> int:
        return (len(self.tree_starts) - 1) // self.n_outputs

    def gain_shares(self, n_rounds: int) -> Array:
        """Return each column's share of the gain in the first rounds; zeros if there is none."""
        nodes = slice(self.tree_starts[n_rounds * self.n_outputs])
        gains = np.bincount(self.column[nodes] + 1, self.gain[nodes], len(self.thresholds) + 1)[1:]
        return gains / (gains.sum() or 1.0)
