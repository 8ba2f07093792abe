"""Sums a grown tree's leaves, and adds it to the training rows' scores."""

from stagewise.backends.cuda.batch import Batch
from stagewise.backends.cuda.blocks import (
    Place,
    add_to,
    add_wide,
    in_block,
    meet,
    own_items,
    take_wide,
)
from stagewise.backends.cuda.routing import Rows
from stagewise.backends.cuda.steps import take_step
from stagewise.backends.rounding import Derivatives, read_scales, rounded, whole_weight
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import widen

SHARED_SUMS = 2048


@inline
def _add(cells: Array, sums: Array, place: int, value: int) -> None:
    if place < SHARED_SUMS:
        add_wide(cells, place, place + SHARED_SUMS, value)
    else:  # So many leaves seldom get in each other's way.
        add_to(sums, place, value)


@routine
def sum_leaves(at: Place, rows: Rows, batch: Batch, sums: Array, cells: Array) -> None:
    """Make the last splits, and add the sampled rows to `sums[node]`, with `cells` shared.

    That holds a gradient and a hessian for each output of the tree, and then the weight.
    """
    scales, first, size = read_scales(rows.rounding, True)[0], batch.head[0].output, sums.shape[1]
    for cell in in_block(at, 2 * SHARED_SUMS):
        cells[cell] = 0
    meet()
    for row in own_items(at, len(rows.labels)):
        label = widen(rows.labels[row])
        node = take_step(rows.steps, 0, label >> 1, rows.codes, row)[0]
        for place in range(0 if label & 1 else size >> 1):
            own = Derivatives(rows.values[first + place], rows.paired, rows.weights, scales, 0)
            gradient, hessian = rounded(own, row)
            _add(cells, sums, node * size + 2 * place, int(gradient))
            _add(cells, sums, node * size + 2 * place + 1, int(hessian))
        if len(rows.weights) and not label & 1:
            _add(cells, sums, (node + 1) * size - 1, whole_weight(rows.weights[row]))
        rows.labels[row] = 2 * node
    meet()
    for cell in in_block(at, SHARED_SUMS):
        total = take_wide(cells, cell, cell + SHARED_SUMS)
        if total:
            add_to(sums, cell, total)


@routine
def add_leaves(at: Place, labels: Array, batch: Batch, values: Array, scores: Array) -> None:
    """Add its leaf's values to each row's scores."""
    first = batch.head[0].output
    for row in own_items(at, len(labels)):
        for place in range(values.shape[1]):
            scores[first + place, row] += values[labels[row] >> 1, place]
