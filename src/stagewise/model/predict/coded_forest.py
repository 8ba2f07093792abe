"""A forest restated for coded rows.

A tree is cut into a *trunk* and *twigs*: the largest subtrees with at most two levels of splits. In
the trunk, a left child keeps its parent's twig number, and the right child of the `k`-th split gets
`k`. A leaf's *slot* is four times its twig, plus two bits for the way through that.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.model.forest import Forest

_SPARE_SLOTS = 16


class CodedForest(NamedTuple):
    """A forest's nodes, in terms of features and their codes."""

    starts: Array
    left: Array
    feature: Array
    missing_right: Array
    """1 where missing values go right: taking it from a code wraps code 0 around to the top."""
    last_left: Array
    left_levels: Array
    slot: Array
    """For a split, that of its leftmost leaf."""
    stride: Array
    """What a split adds to the slot of its right child: 2 or 1 in a twig, and 0 in the trunk."""
    splits: Array
    """The nodes that are not leaves."""
    twig_starts: Array
    values: Array
    """The values of four slots for each twig, and then some zeros.

    Where trees serve all the outputs, each is a row of whole vectors.
    """


def code_forest(forest: Forest, used: Array, code_type: np.dtype) -> CodedForest:
    """Restate a forest for codes of the `used` inputs, in arrays of its own."""
    # Copies, because arrays that were unpickled read-only would need kernels of their own.
    starts, left, is_split = forest.tree_starts.copy(), forest.left.copy(), forest.left > 0
    slot, stride = np.zeros(len(left), np.uint32), np.zeros(len(left), np.uint8)
    twig_starts = np.zeros(len(starts), np.int64)
    _number_slots(starts, left, slot, stride, twig_starts)
    own = forest.value.reshape(len(left), -1)[~is_split]
    width = -(-own.shape[1] // LANES) * LANES if forest.shares_trees else 1
    places = np.repeat(4 * twig_starts[:-1], (np.diff(starts) + 1) // 2) + slot[~is_split]
    values: Array = aligned_zeros((4 * twig_starts[-1] + _SPARE_SLOTS) * width, np.float64).reshape(
        -1, width
    )
    values[places, : own.shape[1]] = own
    values = values if forest.shares_trees else values.ravel()
    features = np.zeros(len(forest.thresholds) + 1, np.uint32)
    features[used] = np.arange(len(used))
    turn = (is_split & ~forest.missing_left).astype(code_type)
    tests = features[forest.column], turn, (forest.cut - turn).astype(code_type)
    layout = slot, stride, np.flatnonzero(is_split), twig_starts, values
    return CodedForest(starts, left, *tests, forest.left_levels.copy(), *layout)


def find_tests(trees: CodedForest) -> tuple[Array, Array]:
    """Return a split for each distinct test, by feature and cut, and each split's test."""
    splits = trees.splits
    levels, turns = trees.left_levels[splits], trees.missing_right[splits]
    rules = np.where(levels, levels, trees.last_left[splits] + turns).astype(np.int64)
    keys = trees.feature[splits].astype(np.int64) << 33 | rules << 1 | turns
    distinct, places = np.unique(keys, return_inverse=True)
    dataset = np.empty(len(distinct), np.intp)
    dataset[places] = splits
    return dataset, places


@kernel
def _number_slots(starts: Array, left: Array, slot: Array, stride: Array, twigs: Array) -> None:
    for tree in range(len(starts) - 1):
        root, n_twigs = starts[tree], 1
        for node in range(starts[tree + 1] - 1, root - 1, -1):  # Its height, up to 3, for now.
            child = root + left[node]
            stride[node] = min(max(stride[child], stride[child + 1]) + 1, 3) if left[node] else 0
        for node in range(root, starts[tree + 1]):
            if left[node]:
                child, step = root + left[node], stride[node] % 3
                slot[child], slot[child + 1] = (
                    slot[node],
                    slot[node] + step if step else 4 * n_twigs,
                )
                stride[node], n_twigs = step, n_twigs + (step == 0)
        twigs[tree + 1] = twigs[tree] + n_twigs
