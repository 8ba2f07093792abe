"""Builds the histograms of rows whose bins are bytes: the loop where large fits spend their time.

A row's gradient, hessian and count are packed so that one addition updates all three. Rows are
taken a chunk at a time, and features 16 at a time so that their cells stay in the L1 cache. A cell
is moved to the histogram once it holds a chunk's worth of rows, so it never holds two chunks'
worth, which is what its fields have room for.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.partition import Partition, gather_rows
from stagewise.data.binned import SLAB_FEATURES, BinnedRows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import prefetch, read_long, to_integer
from stagewise.jit.vectors import (
    LANES,
    Vector,
    add_at,
    aligned_zeros,
    count_true,
    load,
    load_alternating,
    load_pair,
    load_sixteen,
    store,
    to_floats,
)
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS
from stagewise.tree.quantization import COUNT_BITS, Derivatives, fetch_row, rounded

CHUNK_ROWS = 1 << (COUNT_BITS - 1)
PASS_GROUPS, SLAB_GROUPS = 2, SLAB_FEATURES // LANES
GROUP_CELLS = 256 * LANES
STEP_ROWS = 512
_PASS_FEATURES, _MOST_PASSES = PASS_GROUPS * LANES, SLAB_GROUPS // PASS_GROUPS
_FETCHES_FROM_ROWS, _FETCH_ROWS = 2**13, 16
_PASS_BYTES = (STEP_ROWS + 4) * _PASS_FEATURES

Part = tuple[int, int]
"""A start and a stop among the sampled rows of a node."""


class Rows(NamedTuple):
    """All that the histogram kernels read."""

    binned: BinnedRows
    partition: Partition
    derivatives: Derivatives


class Slab(NamedTuple):
    """Some adjacent features of the bins by row."""

    bins: Array
    stride: int
    width: int


class Chunk(NamedTuple):
    """One thread's working memory. `cells` is all zeros between tasks."""

    rows: Array
    bins: Array
    values: Array
    weights: Array
    packed: Array
    cells: Array


def new_chunk() -> Chunk:
    """Allocate one thread's working memory."""
    return Chunk(
        rows=np.zeros(CHUNK_ROWS + STEP_ROWS, np.uint32),
        bins=aligned_zeros(_MOST_PASSES * _PASS_BYTES, np.uint8),
        values=aligned_zeros(2 * STEP_ROWS, np.float64),
        weights=aligned_zeros(STEP_ROWS, np.float64),
        packed=aligned_zeros(2 * STEP_ROWS, np.int64),
        cells=aligned_zeros(2 * SLAB_GROUPS * GROUP_CELLS, np.int64),
    )


@routine
def _copy_step(derivatives: Derivatives, slab: Slab, chunk: Chunk, first: int, size: int) -> None:
    """Copy a step's derivatives, and its bins pass by pass, to where they are adjacent."""
    rows, bins, stride = chunk.rows[first:], slab.bins, slab.stride
    for position in range(size):
        if derivatives.paired:
            store(chunk.values, 2 * position, load_pair(derivatives.values, 2 * rows[position]))
        else:
            chunk.values[position] = derivatives.values[rows[position]]
        codes = load_sixteen(bins, rows[position] * stride)
        store(chunk.bins, position * _PASS_FEATURES, codes)
    for place in range(1, -(-slab.width // _PASS_FEATURES)):
        source, target = bins[place * _PASS_FEATURES :], chunk.bins[place * _PASS_BYTES :]
        for position in range(size):
            store(target, position * _PASS_FEATURES, load_sixteen(source, rows[position] * stride))
    for position in range(size if len(derivatives.weights) else 0):
        chunk.weights[position] = derivatives.weights[rows[position]]


@routine
def _pack(derivatives: Derivatives, chunk: Chunk, size: int) -> None:
    """Round and pack the derivatives that were copied."""
    if derivatives.paired:  # With a constant layout, the loops need not gather.
        _pack_as(derivatives, True, chunk, size)
    else:
        _pack_as(derivatives, False, chunk, size)


@inline
def _pack_as(derivatives: Derivatives, paired: bool, chunk: Chunk, size: int) -> None:
    packed, shift = chunk.packed, derivatives.gradient_shift
    weights = chunk.weights[: STEP_ROWS if len(derivatives.weights) else 0]
    copied = Derivatives(chunk.values, paired, weights, derivatives.scales, shift)
    size = size + LANES - 1 & -LANES  # A few stale rows cost less than a scalar tail.
    if shift:
        for position in range(size):
            gradient, hessian = rounded(copied, position)
            packed[position] = (to_integer(gradient) << shift) + _counted(hessian)
    else:
        for position in range(size):
            gradient, hessian = rounded(copied, position)
            packed[2 * position], packed[2 * position + 1] = to_integer(gradient), _counted(hessian)


@inline
def _counted(hessian: float) -> int:
    return (to_integer(hessian) << COUNT_BITS) + 1


@inline
def _add_four(cells: Array, words: int, first: int, codes: int, count: int, value: Vector) -> None:
    """Add to the cells, of so many `words`, of the first `count` of four features."""
    add_at(cells, (first + (codes & 255) * LANES) * words, value)
    if count > 1:
        add_at(cells, (first + 1 + (codes >> 8 & 255) * LANES) * words, value)
    if count > 2:
        add_at(cells, (first + 2 + (codes >> 16 & 255) * LANES) * words, value)
        add_at(cells, (first + 3 + (codes >> 24 & 255) * LANES) * words, value)


@inline
def _add_sixteen(cells: Array, words: int, low: int, high: int, width: int, value: Vector) -> None:
    _add_four(cells, words, 0, low, 4, value)
    if width > 4:
        _add_four(cells, words, 4, low >> 32, width - 4, value)
        if width > 8:
            _add_four(cells, words, GROUP_CELLS, high, width - 8, value)
            if width > 12:
                _add_four(cells, words, GROUP_CELLS + 4, high >> 32, width - 12, value)


@inline
def _add_rows(
    cells: Array, bins: Array, packed: Array, narrow: bool, width: int, size: int
) -> None:
    low, high = read_long(bins, 0), read_long(bins, 8)
    for position in range(size):
        # The next row is read before this one's writes, so the read need not wait for them.
        at = (position + 1) * _PASS_FEATURES
        next_low, next_high = read_long(bins, at), read_long(bins, at + 8)
        if narrow:
            _add_sixteen(cells, 1, low, high, width, packed[position])
        else:
            _add_sixteen(cells, 2, low, high, width, load_pair(packed, 2 * position))
        low, high = next_low, next_high


@routine
def _add_pass(
    derivatives: Derivatives, slab: Slab, chunk: Chunk, later: Array, size: int, place: int
) -> None:
    """Add a step's rows to the cells of 16 features, and start fetching some `later` rows."""
    narrow, width = derivatives.gradient_shift > 0, slab.width - place * _PASS_FEATURES
    words = 1 if narrow else 2
    cells = chunk.cells[place * PASS_GROUPS * GROUP_CELLS * words :]
    stride = _FETCH_ROWS if len(later) else size
    for start in range(0, size, stride):
        if start < len(later):
            _fetch_rows(derivatives, slab, later[start:], not place, width <= _PASS_FEATURES)
        bins = chunk.bins[place * _PASS_BYTES + start * _PASS_FEATURES :]
        packed, count = chunk.packed[start * words :], min(stride, size - start)
        if width >= _PASS_FEATURES:  # This copy of the loop has no tests of the width.
            _add_rows(cells, bins, packed, narrow, _PASS_FEATURES, count)
        else:
            _add_rows(cells, bins, packed, narrow, width, count)


@inline
def _fetch_rows(
    derivatives: Derivatives, slab: Slab, rows: Array, bins: bool, values: bool
) -> None:
    for position in range(_FETCH_ROWS if bins else 0):
        prefetch(slab.bins, rows[position] * slab.stride)
        if slab.stride & slab.stride - 1:  # Only then can a row straddle two cache lines.
            prefetch(slab.bins, rows[position] * slab.stride + slab.width - 1)
    for position in range(_FETCH_ROWS if values else 0):
        fetch_row(derivatives, rows[position])


@routine
def add_chunk(rows: Rows, chunk: Chunk, node: int, part: Part, group: int, n_groups: int) -> None:
    """Add the first chunk of part of a node's rows to the cells of some groups in one slab."""
    binned, size = rows.binned, min(part[1] - part[0], CHUNK_ROWS)
    n_known = min(part[1] - part[0], size + STEP_ROWS)
    gather_rows(rows.partition, node, part[0], part[0] + n_known, chunk.rows)
    # Few rows stay in the cache. Prefetching goes in whole batches: a stale row number is harmless.
    n_fetched = n_known + _FETCH_ROWS - 1 & -_FETCH_ROWS
    n_fetched = n_fetched if binned.n_rows >= _FETCHES_FROM_ROWS else 0
    width = min(len(binned.starts) - group * LANES, n_groups * LANES)
    slab = Slab(binned.by_row[binned.starts[group * LANES] :], binned.strides[group * LANES], width)
    for first in range(0, size, STEP_ROWS):
        n_rows = min(STEP_ROWS, size - first)
        _copy_step(rows.derivatives, slab, chunk, first, n_rows)
        _pack(rows.derivatives, chunk, n_rows)
        later = chunk.rows[first + STEP_ROWS : n_fetched]
        for place in range(-(-width // _PASS_FEATURES)):
            _add_pass(rows.derivatives, slab, chunk, later, n_rows, place)


@routine
def drain(cells: Array, place: int, shift: int, out: Array, n_bins: int, least: int) -> None:
    """Move one group's cells to its histogram.

    Only bins with a cell of at least `least` rows move, and are added. If `least` is 0, all bins
    move and replace what the histogram held.
    """
    for index in range(n_bins):
        cell, at = place * GROUP_CELLS + index * LANES, index * BIN_SIZE
        if shift:
            both = load(cells, cell)
            gradients, counted = both >> shift, both & ((1 << shift) - 1)
        else:
            gradients, counted = load_alternating(cells, 2 * cell)
        counts = counted & ((1 << COUNT_BITS) - 1)
        if least and not count_true(counts >= least):
            continue
        sums = to_floats(gradients), to_floats(counted >> COUNT_BITS), to_floats(counts)
        if least:
            sums = (
                sums[0] + load(out, at),
                sums[1] + load(out, at + HESSIANS),
                sums[2] + load(out, at + COUNTS),
            )
        store(out, at, sums[0])
        store(out, at + HESSIANS, sums[1])
        store(out, at + COUNTS, sums[2])
        if shift:
            store(cells, cell, 0)
        else:
            store(cells, 2 * cell, 0)
            store(cells, 2 * cell + LANES, 0)


@inline
def sum_slab(
    rows: Rows, chunk: Chunk, node: int, part: Part, group: int, starts: Array, out: Array
) -> None:
    """Add part of a node's rows to the histogram of one slab, whose groups begin at `starts`."""
    shift, n_groups = rows.derivatives.gradient_shift, len(starts) - 1
    for first in range(part[0], part[1], CHUNK_ROWS):
        add_chunk(rows, chunk, node, (first, part[1]), group, n_groups)
        least = CHUNK_ROWS if first + CHUNK_ROWS < part[1] else 1
        for place in range(n_groups):
            target = out[(starts[place] - starts[0]) * BIN_SIZE :]
            drain(chunk.cells, place, shift, target, starts[place + 1] - starts[place], least)
