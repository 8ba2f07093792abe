"""What the grower and a back end exchange: nodes, splits, histograms and leaf sums.

A histogram is a flat float64 array of whole numbers, small enough that every sum of them is exact.
It has shape (n_bins, 3, LANES): for each bin of each group of `LANES` features, a vector of
gradient sums, one of hessian sums and one of row counts. A feature's bin 0 holds missing values.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, by_reference, inline
from stagewise.jit.vectors import LANES

HESSIANS, COUNTS, BIN_SIZE = LANES, 2 * LANES, 3 * LANES
"""The offsets of a bin's hessians and counts, and of the next bin."""
RowRange = tuple[int, int]
"""A start and a stop: among all the rows, or among the sampled rows of one node."""

NODE = np.dtype(
    [
        ("gradient", "f8"),  # The sums of its sampled rows' quantized derivatives.
        ("hessian", "f8"),
        ("lower_bound", "f8"),  # Bounds on its Newton step, set by monotonic splits above it.
        ("upper_bound", "f8"),
        ("count", "i8"),
        ("key", "i8"),  # Seeds its sample of features.
        ("left", "i4"),  # Its left child, or 0 for a leaf. The right child is the next node.
        ("depth", "i4"),
        ("slot", "i4"),  # Its histogram's index in the histogram pool, or -1.
        ("has_rows", "?"),  # False if its parent was not partitioned, both children being leaves.
        ("varies", "?"),  # Whether its rows' gradients differ; set only for `splits_without_gain`.
    ],
    align=True,
)

SPLIT = np.dtype(
    [
        ("gain", "f8"),
        ("left_gradient", "f8"),
        ("left_hessian", "f8"),
        ("middle", "f8"),  # The bound between the Newton steps on each side of a monotonic split.
        ("left_count", "i8"),
        ("feature", "i4"),
        ("below", "i4"),  # The highest bin on the left that holds rows.
        ("above", "i4"),  # The lowest bin on the right that holds rows.
        ("last_left", "i4"),  # The threshold: the highest bin that goes left.
        ("left_levels", "u4"),  # A bit for each bin that goes left, or 0 unless categorical.
        ("seen_levels", "u4"),  # A bit for each categorical bin that holds rows.
        ("missing_left", "?"),
        ("saw_missing", "?"),
        ("direction", "i1"),  # 1 or -1 if the right side must be the higher or the lower.
    ],
    align=True,
)


class TreeSpec(NamedTuple):
    """What sets one tree apart from the others of a fit."""

    gradient_index: int
    """The output whose derivatives choose the splits, or `n_outputs` for the gradient sketch."""
    output: int
    """The first output that the tree adds to."""
    row_key: int
    """Seeds row subsampling."""
    column_key: int
    """Seeds feature subsampling and random cuts."""


@by_reference
class GrowingTree(NamedTuple):
    """A tree in terms of bins and quantized sums, with its nodes in the order of growth."""

    nodes: Array
    """(max_nodes,) of `NODE`."""
    splits: Array
    """(max_nodes,) of `SPLIT`: each node's best split, whether or not it has been made."""


@by_reference
class LeafSums(NamedTuple):
    """The int64 sums over each leaf's sampled rows. They are all zeros between trees."""

    derivatives: Array
    """(n_tree_outputs, max_nodes, 2): gradients and hessians."""
    weights: Array
    """(max_nodes,), or empty if the rows are unweighted."""
    lock: Array


class Scales(NamedTuple):
    """How derivatives are quantized: each is multiplied by its scale, then rounded."""

    gradient: float
    hessian: float
    least_squares: bool
    """Whether every hessian counts as one."""


@inline
def add_to_bin(histogram: Array, at: int, gradient: float, hessian: float) -> None:
    """Add one row to the bin whose gradient sum is `histogram[at]`."""
    histogram[np.uint64(at)] += gradient
    histogram[np.uint64(at + HESSIANS)] += hessian
    histogram[np.uint64(at + COUNTS)] += 1.0


@inline
def level_goes_right(left_levels: int, code: int) -> int:
    """Say whether a categorical split sends the bin `code` right."""
    return ~left_levels >> code & 1


@inline
def bin_goes_right(last_left: int, missing_left: bool, code: int) -> bool:
    """Say whether a numeric split sends the bin `code` right."""
    # Subtracting one from every bin wraps the missing bin, 0, around to the far right.
    shift = 0 if missing_left else 1
    return bool(np.uint32(code - shift) > np.uint32(last_left - shift))
