"""Finds each row's leaf in a finished tree, sums the leaves, and adds the tree to the scores.

Once a tree is grown, a shard's row order is of no more use, so its place is taken by each row's
label: twice its leaf, plus one if the row was not sampled.
"""

import numpy as np

from stagewise.backends.cpu.histograms import Rows
from stagewise.backends.cpu.partition import goes_right, read_rule
from stagewise.backends.cpu.rounding import rounded
from stagewise.backends.records import GrowingTree
from stagewise.jit import Array, kernel

WEIGHT_SCALE = 2.0**22


@kernel
def sum_leaves(
    rows: Rows, tree: GrowingTree, shard: int, start: int, stop: int, spare: Array, sums: Array
) -> None:
    """Label one shard's rows, and add their gradients, hessians and weights to `sums[label]`."""
    order, by_column = rows.partition.order, rows.binned.by_column
    for node in range(len(sums) // 2):
        left, bounds = tree.nodes[node].left, rows.partition.bounds[node, shard]
        if not tree.nodes[node].has_rows or (left and tree.nodes[left].has_rows):
            continue
        rule = read_rule(rows.binned, tree.splits[node])
        for segment in range(len(bounds)):
            own = order[bounds[segment, 0] : bounds[segment, 1]]
            for position in range(len(own)):
                leaf = left + goes_right(by_column, rule, own[position]) if left else node
                spare[np.uint64(own[position] - start)] = 2 * leaf + segment
    weights = rows.derivatives.weights
    for row in range(start, stop):
        order[np.uint64(row)] = label = spare[np.uint64(row - start)]
        gradient, hessian = rounded(rows.derivatives, row)
        sums[label, 0] += int(gradient)
        sums[label, 1] += int(hessian)
        if len(weights):
            sums[label, 2] += int(weights[row] * WEIGHT_SCALE + 0.5)


@kernel
def add_leaves(labels: Array, values: Array, scores: Array) -> None:
    """Add to each row's score the value of its leaf."""
    for row in range(len(labels)):
        scores[row] += values[labels[row] >> 1]
