"""Finds each row's leaf in a finished tree, sums the leaves, and adds the tree to the scores.

Once a tree is grown, a shard's row order is of no more use, so its place is taken by each row's
label: twice its leaf, plus one if the row was not sampled.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.partition import SIDES_ROWS, Partition, find_sides
from stagewise.backends.records import GrowingTree
from stagewise.backends.rounding import Derivatives, rounded, whole_weight
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import read_long
from stagewise.jit.vectors import add_at, load_pair

STEP_ROWS = 256


class Tally(NamedTuple):
    """One thread's sums by label, which are all zeros between trees."""

    sums: Array
    """For each of a tree's outputs, pairs of gradient and hessian."""
    weights: Array
    pairs: Array
    """Room for the rounded derivatives of a step's rows."""


@inline
def label_rows(
    binned: BinnedRows,
    partition: Partition,
    tree: GrowingTree,
    size: int,
    shard: int,
    start: int,
    stop: int,
    spare: Array,
) -> None:
    """Label the rows of one shard, for a tree of `size` nodes."""
    order, sides, labels = partition.order, spare, spare[SIDES_ROWS:]
    for node in range(size):
        left, bounds = tree.nodes[node].left, partition.bounds[node, shard]
        if not tree.nodes[node].has_rows or (left and tree.nodes[left].has_rows):
            continue
        for segment in range(len(bounds)):
            label, side_step = 2 * (left if left else node) + segment, 2 if left else 0
            for first in range(bounds[segment, 0], bounds[segment, 1], SIDES_ROWS):
                rows = order[first : min(first + SIDES_ROWS, bounds[segment, 1])]
                if left:
                    find_sides(binned, tree.splits[node], rows, sides)
                for position in range(len(rows)):
                    labels[np.uint64(rows[position] - start)] = label + side_step * sides[position]
    for position in range(stop - start):
        order[np.uint64(start + position)] = labels[position]


@inline
def _round_step(derivatives: Derivatives, paired: bool, first: int, size: int, out: Array) -> None:
    values, weights = derivatives.values[first << paired :], derivatives.weights[first:]
    own = Derivatives(values, paired, weights, derivatives.scales, 0)
    for place in range(size):
        gradient, hessian = rounded(own, place)
        out[2 * place], out[2 * place + 1] = int(gradient), int(hessian)


@routine
def sum_leaves(
    derivatives: Derivatives,
    labels: Array,
    start: int,
    stop: int,
    spare: Array,
    sums: Array,
) -> None:
    """Add some rows' gradients and hessians to `sums[label]`."""
    for first in range(start, stop, STEP_ROWS):
        size, own = min(STEP_ROWS, stop - first), labels[first:]
        if derivatives.paired:  # With a constant layout, each copy of the loop vectorises.
            _round_step(derivatives, True, first, size, spare)
        else:
            _round_step(derivatives, False, first, size, spare)
        # Labels read two at a time wait half as often for the last write's address.
        for place in range(0, size - 1, 2):
            both = read_long(own, place)
            add_at(sums, both & 0xFFFFFFFF, load_pair(spare, 2 * place))
            add_at(sums, both >> 32, load_pair(spare, 2 * place + 2))
        if size % 2:
            add_at(sums, own[size - 1], load_pair(spare, 2 * size - 2))


@inline
def weigh_leaves(weights: Array, labels: Array, totals: Array) -> None:
    """Add any rows' weights to `totals[label]`."""
    for row in range(len(weights)):
        totals[labels[row]] += whole_weight(weights[row])


@inline
def add_leaves(labels: Array, values: Array, scores: Array) -> None:
    """Add to each row's score the value of its leaf."""
    for row in range(len(labels)):
        scores[row] += values[labels[row] >> 1]
