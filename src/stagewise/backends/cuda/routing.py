"""Keeps track of which rows are in which node.

Rows never move. Each has a label, which is twice its node, plus one if it was not sampled. One
pass over the labels applies a whole batch of splits, and lists the rows that each job must sum.
"""

from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.cuda.batch import Batch
from stagewise.backends.cuda.blocks import Place, add_to, in_block, meet, own_items, pool_sum
from stagewise.backends.cuda.steps import STEP_WORDS, take_step
from stagewise.backends.rounding import SAMPLED, census_units, count_row
from stagewise.jit import Array, inline, routine
from stagewise.jit.hashing import random_fraction
from stagewise.jit.intrinsics import widen

TILE_ROWS = 2048
_AT_ONCE = 4


class Rows(NamedTuple):
    """The training rows, as the kernels see them."""

    codes: Any
    by_row: Any
    """The same bins, as `[slab, row, word]`."""
    labels: Any
    steps: Any
    listed: Any
    n_listed: Any
    """How many of each job's rows are listed so far."""
    values: Any
    """`Derivatives.values` for each source."""
    paired: bool
    weights: Any
    subsample: float
    rounding: Any
    """A `Rounding`."""


@routine
def plant(at: Place, rows: Rows, batch: Batch, room: Array) -> None:
    """Sample the rows into the root, and take the census."""
    head, census = batch.head[0], rows.rounding.census
    key, values, units = (
        head.row_key,
        rows.values[head.source],
        census_units(rows.rounding, head.source),
    )
    gradients = hessians = unresolved = sampled = 0
    for row in own_items(at, len(rows.labels)):
        own = count_row(units, values, rows.paired, rows.weights, row)
        is_sampled = rows.subsample >= 1.0 or random_fraction(key, row) < rows.subsample
        gradients, hessians, unresolved = gradients + own[0], hessians + own[1], unresolved + own[2]
        rows.labels[row], sampled = 1 - is_sampled, sampled + is_sampled
    pool_sum(at, room, census, 0, gradients)
    pool_sum(at, room, census, 1, hessians)
    pool_sum(at, room, census, 2, unresolved)
    pool_sum(at, room, census, SAMPLED, sampled)


@routine
def open_batch(at: Place, rows: Rows, batch: Batch, histograms: Array) -> None:
    """Enter a batch's splits in the tree, and empty its jobs' lists and histograms."""
    for item in own_items(at, batch.head[0].nodes * STEP_WORDS):
        place, word = item // STEP_WORDS, item % STEP_WORDS
        node, left = batch.nodes[place, 0], batch.nodes[place, 1]
        rows.steps[node, word] = batch.steps[place, word]
        if left:
            rows.steps[left, word] = rows.steps[left + 1, word] = 0
    for job in own_items(at, batch.head[0].jobs):
        rows.n_listed[job] = 0
    size = histograms.shape[1]
    for item in own_items(at, batch.head[0].jobs * size):
        histograms[batch.searched[item // size * 2].slot, item % size] = 0.0


@inline
def _follow(rows: Rows, row: int) -> tuple[int, int, int]:
    """Return a row's label, its next one, and its job. Past the last row, there is no change."""
    own = min(row, len(rows.labels) - 1)
    label = widen(rows.labels[np.uint64(own)])
    node, job = take_step(rows.steps, 0, label >> 1, rows.codes, own)
    # With a branch here, each row's reads would wait for those of the last.
    is_real, is_sampled = row == own, label & 1 == 0
    moved = label + 2 * is_real * (node - (label >> 1))
    return label, moved, (job + 1) * (is_real & is_sampled) - 1


@inline
def _move(rows: Rows, row: int, found: tuple[int, int, int], counts: Array) -> int:
    """Relabel a row. Return its rank among its tile's rows for its job, beside that job, or -1."""
    label, next_label, job = found
    if next_label != label:
        rows.labels[np.uint64(row)] = next_label
    return add_to(counts, job, 1) << 8 | job if job >= 0 else -1


@routine
def route(at: Place, rows: Rows, batch: Batch, counts: Array, ranks: Array) -> None:
    """Move rows to their children, and list them. `counts` and `ranks` are shared."""
    n_jobs, apart = batch.head[0].jobs, TILE_ROWS // _AT_ONCE
    for first in range(at.block * TILE_ROWS, len(rows.labels), at.n_blocks * TILE_ROWS):
        for job in in_block(at, n_jobs):
            counts[job] = 0
        meet()
        for place in in_block(at, apart):
            row = first + place
            found = (
                _follow(rows, row),
                _follow(rows, row + apart),
                _follow(rows, row + 2 * apart),
                _follow(rows, row + 3 * apart),
            )
            for turn in range(_AT_ONCE):
                ranks[place + turn * apart] = _move(rows, row + turn * apart, found[turn], counts)
        meet()
        for job in in_block(at, n_jobs):  # Each count gives way to where those rows go.
            if counts[job]:
                counts[job] = batch.starts[job] + add_to(rows.n_listed, job, counts[job])
        meet()
        for place in in_block(at, TILE_ROWS):
            rank = ranks[place]
            if rank >= 0:
                rows.listed[np.uint64(counts[rank & 255] + (rank >> 8))] = first + place
        meet()
