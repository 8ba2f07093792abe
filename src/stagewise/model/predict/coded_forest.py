"""A forest restated for binned rows, with its leaves numbered for bit-vector prediction.

A *feature* is an input that some tree splits. A *code* is a value's bin among the thresholds that
the forest uses, with 0 for missing. A *condition* is what a split tests; many splits share one.

Each tree is cut into *subtrees*, the largest ones with at most two levels of splits, and the *upper
splits* above them. At an upper split, the left child keeps its parent's subtree number, and the
right child of the `k`-th such split gets `k`. A leaf's *leaf index* is four times its subtree's
number, plus two bits for the path through the subtree.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, by_reference, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.model.forest import Forest

_PADDING = 16


@by_reference
class CodedForest(NamedTuple):
    """A forest in terms of features and codes. From `left` to `right_step`, shape (n_nodes,)."""

    starts: Array
    """Each tree's root, and then the number of nodes."""
    left: Array
    feature: Array
    missing_right: Array
    """1 where missing values go right. Subtracting it from a code wraps code 0 to the maximum."""
    last_left: Array
    """A row goes left if `code - missing_right <= last_left`, unless `left_levels` is set."""
    left_levels: Array
    leaf_index: Array
    """For a split, the index of its leftmost leaf."""
    right_step: Array
    """What a split adds to its right child's leaf index: 2 or 1 in a subtree, and 0 above."""
    splits: Array
    """The nodes that are not leaves."""
    subtree_starts: Array
    """Each tree's first subtree, and then the number of subtrees."""
    values: Array
    """Four leaf values for each subtree, then zeros. Vector leaves add an axis of whole vectors."""


def code_forest(forest: Forest, used: Array, code_type: np.dtype) -> CodedForest:
    """Restate `forest` for codes of `code_type`. `used` gives each feature's input."""
    # Copies, because arrays that were unpickled read-only would need kernels of their own.
    starts, left, is_split = forest.tree_starts.copy(), forest.left.copy(), forest.left > 0
    leaf_index, right_step = np.zeros(len(left), np.uint32), np.zeros(len(left), np.uint8)
    subtree_starts = np.zeros(len(starts), np.int64)
    _number_leaves(starts, left, leaf_index, right_step, subtree_starts)
    leaf_values = forest.value.reshape(len(left), -1)[~is_split]
    width = -(-leaf_values.shape[1] // LANES) * LANES if forest.shares_trees else 1
    firsts = np.repeat(4 * subtree_starts[:-1], (np.diff(starts) + 1) // 2)
    size = (4 * subtree_starts[-1] + _PADDING) * width
    values = aligned_zeros(size, np.float64).reshape(-1, width)
    values[firsts + leaf_index[~is_split], : leaf_values.shape[1]] = leaf_values
    features = np.zeros(len(forest.thresholds) + 1, np.uint32)
    features[used] = np.arange(len(used))
    missing_right = (is_split & ~forest.missing_left).astype(code_type)
    return CodedForest(
        starts=starts,
        left=left,
        feature=features[forest.column],
        missing_right=missing_right,
        last_left=(forest.cut - missing_right).astype(code_type),
        left_levels=forest.left_levels.copy(),
        leaf_index=leaf_index,
        right_step=right_step,
        splits=np.flatnonzero(is_split),
        subtree_starts=subtree_starts,
        values=values if forest.shares_trees else values.ravel(),
    )


def find_conditions(trees: CodedForest) -> tuple[Array, Array]:
    """Return one split for each distinct condition, sorted by feature and cut, and the inverse."""
    splits = trees.splits
    levels, missing_right = trees.left_levels[splits], trees.missing_right[splits]
    rules = np.where(levels, levels, trees.last_left[splits] + missing_right).astype(np.int64)
    keys = trees.feature[splits].astype(np.int64) << 33 | rules << 1 | missing_right
    distinct, inverse = np.unique(keys, return_inverse=True)
    representatives = np.empty(len(distinct), np.intp)
    representatives[inverse] = splits
    return representatives, inverse


@kernel
def _number_leaves(
    starts: Array, left: Array, leaf_index: Array, steps: Array, subtree_starts: Array
) -> None:
    for tree in range(len(starts) - 1):
        root, n_subtrees = starts[tree], 1
        for node in range(starts[tree + 1] - 1, root - 1, -1):  # First each height, capped at 3.
            child = root + left[node]
            steps[node] = min(max(steps[child], steps[child + 1]) + 1, 3) if left[node] else 0
        for node in range(root, starts[tree + 1]):
            if left[node]:
                child, step = root + left[node], steps[node] % 3
                leaf_index[child] = leaf_index[node]
                leaf_index[child + 1] = leaf_index[node] + step if step else 4 * n_subtrees
                steps[node], n_subtrees = step, n_subtrees + (step == 0)
        subtree_starts[tree + 1] = subtree_starts[tree] + n_subtrees
