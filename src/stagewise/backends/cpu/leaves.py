"""Finds each row's leaf in a finished tree, sums the leaves, and adds the tree to the scores.

Once a tree is grown, a shard's row order is of no more use, so its place is taken by each row's
label: twice its leaf, plus one if the row was not sampled.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.partition import SIDES_ROWS, Partition, find_sides
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import read_long
from stagewise.jit.vectors import add_at, aligned_zeros, load_pair
from stagewise.tree.nodes import GrowingTree
from stagewise.tree.quantization import Derivatives, rounded, whole_weight

_STEP_ROWS, _WAYS, _MOST_NODES_IN_WAYS = 256, 4, 256


class Tally(NamedTuple):
    """One thread's sums by label. Those of sampled rows are zeros between tasks."""

    sums: Array
    """Pairs of gradient and hessian."""
    weights: Array
    pairs: Array
    """Room for the rounded derivatives of a step's rows."""


def new_tally(max_nodes: int) -> Tally:
    """Allocate one thread's sums."""
    n_labels = 2 * max(max_nodes, _WAYS * _MOST_NODES_IN_WAYS)
    return Tally(
        *(aligned_zeros(size, np.int64) for size in (2 * n_labels, n_labels, 2 * _STEP_ROWS))
    )


@inline
def label_rows(
    binned: BinnedRows,
    partition: Partition,
    tree: GrowingTree,
    size: int,
    block: int,
    start: int,
    stop: int,
    spare: Array,
) -> None:
    """Label the rows of one shard, for a tree of `size` nodes."""
    order, sides, labels = partition.order, spare, spare[SIDES_ROWS:]
    for node in range(size):
        left, bounds = tree.nodes[node].left, partition.bounds[block, node]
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


@inline
def _way_size(n_nodes: int) -> int:
    """Additions to one leaf wait for each other, so a small tree spreads them over copies."""
    return 4 * _MOST_NODES_IN_WAYS if n_nodes <= _MOST_NODES_IN_WAYS else 0


@routine
def sum_leaves(
    derivatives: Derivatives, labels: Array, start: int, stop: int, n_nodes: int, tally: Tally
) -> None:
    """Add some rows' gradients and hessians to the tally."""
    sums, pairs, way = tally.sums, tally.pairs, _way_size(n_nodes)
    for first in range(start, stop, _STEP_ROWS):
        size, own = min(_STEP_ROWS, stop - first), labels[first:]
        if derivatives.paired:  # With a constant layout, each copy of the loop vectorises.
            _round_step(derivatives, True, first, size, pairs)
        else:
            _round_step(derivatives, False, first, size, pairs)
        # Labels that are read before the writes need not wait for those.
        for place in range(0, size & -_WAYS, _WAYS):
            low, high = 2 * read_long(own, place), 2 * read_long(own, place + 2)
            add_at(sums, low & 0xFFFFFFFF, load_pair(pairs, 2 * place))
            add_at(sums, way + (low >> 32), load_pair(pairs, 2 * place + 2))
            add_at(sums, 2 * way + (high & 0xFFFFFFFF), load_pair(pairs, 2 * place + 4))
            add_at(sums, 3 * way + (high >> 32), load_pair(pairs, 2 * place + 6))
        for place in range(size & -_WAYS, size):
            add_at(sums, 2 * own[place], load_pair(pairs, 2 * place))


@inline
def move_sums(tally: Tally, n_nodes: int, totals: Array) -> None:
    """Move the tally's sums of sampled rows to `totals[node]`."""
    way = _way_size(n_nodes)
    for copy in range(_WAYS if way else 1):
        own = tally.sums[copy * way :]
        for node in range(n_nodes):
            add_at(totals, 2 * node, load_pair(own, 4 * node))
            own[4 * node] = own[4 * node + 1] = 0


@inline
def weigh_leaves(weights: Array, labels: Array, tally: Tally) -> None:
    """Add any rows' weights to the tally."""
    for row in range(len(weights)):
        tally.weights[labels[row]] += whole_weight(weights[row])


@inline
def move_weights(tally: Tally, totals: Array) -> None:
    """Move the tally's weights of sampled rows to `totals[node]`."""
    for node in range(len(totals)):
        totals[node] += tally.weights[2 * node]
        tally.weights[2 * node] = 0


@inline
def add_leaves(labels: Array, values: Array, scores: Array) -> None:
    """Add to each row's score the value of its leaf."""
    for row in range(len(labels)):
        scores[row] += values[labels[row] >> 1]
