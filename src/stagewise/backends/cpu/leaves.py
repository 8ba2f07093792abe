"""Finds each row's leaf in a grown tree, sums the leaves, and adds the tree to the scores.

Once a tree is grown its row order is not needed, so `RowPartition.order` is overwritten with each
row's *leaf id*: twice the index of its leaf, plus one if the row was not sampled.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu import partition
from stagewise.backends.cpu.partition import SIDES_ROWS, RowBlocks
from stagewise.jit import Array, by_reference, inline, routine
from stagewise.jit.intrinsics import read_long
from stagewise.jit.task_queue import acquire_lock, release_lock
from stagewise.jit.vectors import add_at, load_pair
from stagewise.tree.nodes import GrowingTree, LeafSums, RowRange, Scales
from stagewise.tree.quantization import WEIGHT_SCALE, Derivatives, quantize

LEAF_STEP_ROWS = 256
_N_COPIES, _SMALL_TREE_NODES = 4, 256
COPIED_NODES = _N_COPIES * _SMALL_TREE_NODES
"""Additions to one leaf wait for each other, so a small tree's sums are spread over copies."""


@by_reference
class ThreadLeafSums(NamedTuple):
    """One thread's int64 sums by leaf id. Those of sampled rows are zeros between tasks."""

    derivatives: Array
    """(2 * n_leaf_ids,): gradients and hessians in turn."""
    weights: Array
    """(n_leaf_ids,)."""
    quantized: Array
    """(2 * LEAF_STEP_ROWS,): a buffer for the derivatives of the rows being added."""


@routine
def assign_leaves(
    blocks: RowBlocks, tree: GrowingTree, n_nodes: int, block: int, buffer: Array
) -> None:
    """Replace the row order of `block`, which `tree` has partitioned, by each row's leaf id."""
    start, stop = blocks.starts[block], blocks.starts[block + 1]
    order, sides, leaf_ids = blocks.partition.order, buffer, buffer[SIDES_ROWS:]
    for node in range(n_nodes):
        left, bounds = tree.nodes[node].left, blocks.partition.bounds[block, node]
        if not tree.nodes[node].has_rows or (left and tree.nodes[left].has_rows):
            continue
        for segment in range(len(bounds)):
            left_id, to_right = 2 * (left if left else node) + segment, 2 if left else 0
            for first in range(bounds[segment, 0], bounds[segment, 1], SIDES_ROWS):
                rows = order[first : min(first + SIDES_ROWS, bounds[segment, 1])]
                if left:
                    partition.find_sides(blocks.binned, tree.splits[node], rows, sides)
                for index in range(len(rows)):
                    leaf_ids[np.uint64(rows[index] - start)] = left_id + to_right * sides[index]
    for index in range(stop - start):
        order[np.uint64(start + index)] = leaf_ids[index]


@inline
def apply_tree(
    blocks: RowBlocks, tree: GrowingTree, n_nodes: int, block: int, buffer: Array
) -> None:
    """Give each row of `block` its leaf id in a `tree` that was grown on other rows."""
    partition.fill_root(blocks, block, 1.0, 0, buffer)
    for node in range(n_nodes):
        if tree.nodes[node].left and tree.nodes[tree.nodes[node].left].has_rows:
            partition.partition_node(blocks, tree, node, block, buffer)
    assign_leaves(blocks, tree, n_nodes, block, buffer)


@inline
def sum_leaves(
    blocks: RowBlocks,
    scales: Scales,
    first_output: int,
    n_nodes: int,
    block: int,
    local: ThreadLeafSums,
    shared: LeafSums,
) -> None:
    """Add the sampled rows of `block` to their leaves' `shared` sums, by way of `local`."""
    start, stop, gradients = blocks.starts[block], blocks.starts[block + 1], blocks.gradients
    leaf_ids = blocks.partition.order
    weights, weighted_ids = gradients.weights[start:stop], leaf_ids[start:stop]
    for row in range(len(weights)):
        local.weights[weighted_ids[row]] += int(weights[row] * WEIGHT_SCALE + 0.5)
    for output in range(len(shared.derivatives)):
        values = gradients.derivatives[first_output + output]
        derivatives = Derivatives(values, gradients.paired, gradients.weights, scales, 0)
        _sum_derivatives(derivatives, leaf_ids, (start, stop), n_nodes, local)
        acquire_lock(shared.lock, 0)
        _move_sums(local, n_nodes, shared.derivatives[output], shared.weights[:n_nodes])
        release_lock(shared.lock, 0)


@routine
def add_to_scores(
    starts: Array, leaf_ids: Array, scores: Array, first_output: int, values: Array, block: int
) -> None:
    """Add each row's leaf `values`, of shape (n_tree_outputs, max_nodes), to its `scores`."""
    rows = slice(starts[block], starts[block + 1])
    for output in range(len(values)):
        ids, by_node, out = leaf_ids[rows], values[output], scores[first_output + output, rows]
        for row in range(len(ids)):
            out[row] += by_node[ids[row] >> 1]


@routine
def _sum_derivatives(
    derivatives: Derivatives, leaf_ids: Array, rows: RowRange, n_nodes: int, local: ThreadLeafSums
) -> None:
    sums, pairs, stride = local.derivatives, local.quantized, _copy_stride(n_nodes)
    for first in range(rows[0], rows[1], LEAF_STEP_ROWS):
        size, ids = min(LEAF_STEP_ROWS, rows[1] - first), leaf_ids[first:]
        if derivatives.paired:  # With a constant layout, each copy of the loop vectorises.
            _quantize_step(derivatives, True, first, size, pairs)
        else:
            _quantize_step(derivatives, False, first, size, pairs)
        # Leaf ids that are read before the writes need not wait for those.
        for row in range(0, size & -_N_COPIES, _N_COPIES):
            low, high = 2 * read_long(ids, row), 2 * read_long(ids, row + 2)
            add_at(sums, low & 0xFFFFFFFF, load_pair(pairs, 2 * row))
            add_at(sums, stride + (low >> 32), load_pair(pairs, 2 * row + 2))
            add_at(sums, 2 * stride + (high & 0xFFFFFFFF), load_pair(pairs, 2 * row + 4))
            add_at(sums, 3 * stride + (high >> 32), load_pair(pairs, 2 * row + 6))
        for row in range(size & -_N_COPIES, size):
            add_at(sums, 2 * ids[row], load_pair(pairs, 2 * row))


@inline
def _quantize_step(
    derivatives: Derivatives, paired: bool, first: int, size: int, out: Array
) -> None:
    values, weights = derivatives.values[first << paired :], derivatives.weights[first:]
    step = Derivatives(values, paired, weights, derivatives.scales, 0)
    for row in range(size):
        gradient, hessian = quantize(step, row)
        out[2 * row], out[2 * row + 1] = int(gradient), int(hessian)


@inline
def _copy_stride(n_nodes: int) -> int:
    """Return the distance between copies of a tree's sums, or 0 if there is only one copy."""
    return 4 * _SMALL_TREE_NODES if n_nodes <= _SMALL_TREE_NODES else 0


@inline
def _move_sums(local: ThreadLeafSums, n_nodes: int, derivatives: Array, weights: Array) -> None:
    stride = _copy_stride(n_nodes)
    for copy in range(_N_COPIES if stride else 1):
        sums = local.derivatives[copy * stride :]
        for node in range(n_nodes):
            add_at(derivatives, 2 * node, load_pair(sums, 4 * node))
            sums[4 * node] = sums[4 * node + 1] = 0
    for node in range(len(weights)):
        weights[node] += local.weights[2 * node]
        local.weights[2 * node] = 0
