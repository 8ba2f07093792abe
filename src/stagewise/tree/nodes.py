"""What the grower and a back end exchange: nodes, splits and histograms.

A histogram is a float64 array of whole numbers, small enough that every sum of them is exact. For
each group of `LANES` features and each bin it holds three vectors: gradients, hessians and counts.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline
from stagewise.jit.vectors import LANES

HESSIANS, COUNTS, BIN_SIZE = LANES, 2 * LANES, 3 * LANES

NODE = np.dtype(
    [
        ("gradient", "f8"),
        ("hessian", "f8"),
        ("lowest", "f8"),  # The bounds on its Newton step that monotone splits above it have set.
        ("highest", "f8"),
        ("count", "i8"),
        ("key", "i8"),  # Seeds its sample of features.
        ("left", "i4"),  # 0 for a leaf. The right child is the next node.
        ("depth", "i4"),
        ("slot", "i4"),  # Where its histogram is kept, or -1.
        ("has_rows", "?"),  # False for a last split's children, whose rows stay with the parent.
        ("varies", "?"),  # Whether its rows' gradients differ; found only when a method asks.
    ],
    align=True,
)

SPLIT = np.dtype(
    [
        ("gain", "f8"),
        ("left_gradient", "f8"),
        ("left_hessian", "f8"),
        ("middle", "f8"),  # The bound between the two sides of a monotone split.
        ("left_count", "i8"),
        ("feature", "i4"),
        ("below", "i4"),  # The highest bin on the left that holds rows.
        ("above", "i4"),  # The lowest such bin on the right.
        ("last_left", "i4"),  # The bin between them after which the split falls.
        (
            "left_levels",
            "u4",
        ),  # A bit for each level's bin that goes left, or 0 if bins are ordered.
        ("seen_levels", "u4"),  # A bit for each level's bin that holds rows.
        ("missing_left", "?"),
        ("saw_missing", "?"),
        ("direction", "i1"),  # 1 or -1 if the right side must be the higher or the lower.
    ],
    align=True,
)


class TreeSpec(NamedTuple):
    """What sets one tree apart from the others of a fit."""

    gradient_index: int
    """The derivatives that it is split by."""
    output: int
    """The first output that it adds to."""
    row_key: int
    column_key: int


class GrowingTree(NamedTuple):
    """A tree in terms of bins and rounded sums."""

    nodes: Array
    splits: Array
    """The best split of each node, whether or not it has been made."""


class LeafSums(NamedTuple):
    """The sums of each leaf's sampled rows, which are all zeros between trees."""

    derivatives: Array
    """For each of a tree's outputs and each node, a gradient and a hessian."""
    weights: Array
    """Empty where every row weighs one."""
    lock: Array


class Scales(NamedTuple):
    """How derivatives become whole numbers: each is multiplied by its scale, then rounded."""

    gradient: float
    hessian: float
    least_squares: bool
    """Whether every hessian counts as one."""


@inline
def add_to_bin(histogram: Array, at: int, gradient: float, hessian: float) -> None:
    """Add one row to the bin whose gradient is at `histogram[at]`."""
    histogram[np.uint64(at)] += gradient
    histogram[np.uint64(at + HESSIANS)] += hessian
    histogram[np.uint64(at + COUNTS)] += 1.0


@inline
def level_goes_right(left_levels: int, code: int) -> int:
    """Say whether a split on levels sends a bin to the right."""
    return ~left_levels >> code & 1


@inline
def bin_goes_right(last_left: int, missing_left: bool, code: int) -> bool:
    """Say whether a split on ordered bins sends one to the right."""
    # Taking one from every bin wraps the missing bin, 0, around to the far right.
    turn = 0 if missing_left else 1
    return bool(np.uint32(code - turn) > np.uint32(last_left - turn))
