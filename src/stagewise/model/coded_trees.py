"""A forest restated for coded rows.

A row's place in a tree is a *slot*. A left child has its parent's slot, and the right child of a
tree's `k`-th split has slot `k`, so a split only has to move the rows in its slot that go right.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.model.forest import Forest


class Trees(NamedTuple):
    """A forest's nodes, in terms of features and their codes."""

    starts: Array
    left: Array
    feature: Array
    turn: Array
    """1 where missing values go right: taking it from a code wraps code 0 around to the top."""
    last_left: Array
    left_levels: Array
    slot: Array
    splits: Array
    """The nodes that are not leaves."""
    split_starts: Array
    values: Array
    """The leaves' values, each tree's in the order of their slots, and then a leaf of zero.

    Where trees serve all the outputs, a leaf is a row of whole vectors.
    """


def prepare_trees(forest: Forest, used: Array, code_type: np.dtype) -> Trees:
    """Restate a forest for codes of the `used` inputs, in arrays of its own."""
    # Copies, because arrays that were unpickled read-only would need kernels of their own.
    starts, left, is_split = forest.tree_starts.copy(), forest.left.copy(), forest.left > 0
    splits, slot = np.flatnonzero(is_split), np.zeros(len(left), np.uint32)
    split_starts = np.searchsorted(splits, starts)
    _number_slots(starts, left, slot)
    own = forest.value.reshape(len(left), -1)[~is_split]
    width = -(-own.shape[1] // LANES) * LANES if forest.shares_trees else 1
    firsts = np.repeat(split_starts[:-1] + np.arange(len(starts) - 1), np.diff(split_starts) + 1)
    values: Array = aligned_zeros((len(own) + 1) * width, np.float64).reshape(-1, width)
    values[firsts + slot[~is_split], : own.shape[1]] = own
    values = values if forest.shares_trees else values.ravel()
    features = np.zeros(len(forest.thresholds) + 1, np.uint32)
    features[used] = np.arange(len(used))
    turn = (is_split & ~forest.missing_left).astype(code_type)
    tests = features[forest.column], turn, (forest.cut - turn).astype(code_type)
    return Trees(
        starts, left, *tests, forest.left_levels.copy(), slot, splits, split_starts, values
    )


@kernel
def _number_slots(starts: Array, left: Array, slot: Array) -> None:
    for tree in range(len(starts) - 1):
        root, n_splits = starts[tree], 0
        for node in range(root, starts[tree + 1]):
            if left[node]:
                n_splits += 1
                slot[root + left[node]], slot[root + left[node] + 1] = slot[node], n_splits
