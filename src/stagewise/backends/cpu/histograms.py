"""Builds the histograms of rows whose bins are bytes: the loop where large fits spend their time.

A row's gradient, hessian and count are packed so that one addition updates all three. Rows are
taken a chunk at a time, and features 16 at a time so that their cells stay in the L1 cache. A cell
is moved to the histogram once it holds a chunk's worth of rows, so it never holds two chunks'
worth, which is what its fields have room for.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.partition import Partition, gather_rows
from stagewise.backends.cpu.rounding import COUNT_BITS, Derivatives, rounded
from stagewise.backends.records import BIN_SIZE, COUNTS, HESSIANS
from stagewise.data.binned import SLAB_FEATURES, BinnedRows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import prefetch, read_word
from stagewise.jit.vectors import (
    LANES,
    Vector,
    add_at,
    count_true,
    load,
    load_alternating,
    load_pair,
    store,
    to_floats,
)

CHUNK_ROWS = 1 << (COUNT_BITS - 1)
PASS_GROUPS, SLAB_GROUPS = 2, SLAB_FEATURES // LANES
GROUP_CELLS = 256 * LANES
_AHEAD = 24


class Rows(NamedTuple):
    """All that the histogram kernels read."""

    binned: BinnedRows
    partition: Partition
    derivatives: Derivatives


class Chunk(NamedTuple):
    """One thread's working memory. `cells` is all zeros between tasks."""

    rows: Array
    packed: Array
    cells: Array


def aligned_zeros(size: int, dtype: type) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    zeros = np.zeros(size + 64, dtype)
    return zeros[-zeros.ctypes.data % 64 // zeros.itemsize :][:size]


def new_chunk() -> Chunk:
    """Allocate one thread's working memory."""
    return Chunk(
        rows=np.zeros(2 * CHUNK_ROWS + _AHEAD, np.uint32),
        packed=aligned_zeros(2 * CHUNK_ROWS, np.int64),
        cells=aligned_zeros(2 * SLAB_GROUPS * GROUP_CELLS, np.int64),
    )


@routine
def pack_chunk(
    binned: BinnedRows, derivatives: Derivatives, chunk: Chunk, size: int, group: int
) -> None:
    """Round and pack the derivatives of the chunk's rows, and start fetching their bins."""
    rows, packed, shift = chunk.rows, chunk.packed, derivatives.gradient_shift
    start, stride = binned.starts[group * LANES], binned.strides[group * LANES]
    for position in range(size):
        ahead = rows[position + _AHEAD]
        prefetch(derivatives.pairs, 2 * ahead)
        prefetch(binned.by_row, start + ahead * stride)
        gradient, hessian = rounded(derivatives, rows[position])
        counted = (int(hessian) << COUNT_BITS) + 1
        if shift:
            packed[position] = (int(gradient) << shift) + counted
        else:
            packed[2 * position], packed[2 * position + 1] = int(gradient), counted


@inline
def _add_word(cells: Array, first: int, word: int, value: Vector) -> None:
    add_at(cells, first + (word & 255) * LANES, value)
    add_at(cells, first + 1 + (word >> 8 & 255) * LANES, value)
    add_at(cells, first + 2 + (word >> 16 & 255) * LANES, value)
    add_at(cells, first + 3 + (word >> 24) * LANES, value)


@inline
def _add_row(cells: Array, by_row: Array, at: int, width: int, value: Vector) -> None:
    _add_word(cells, 0, read_word(by_row, at), value)
    if width > 4:
        _add_word(cells, 4, read_word(by_row, at + 4), value)
    if width > 8:
        _add_word(cells, GROUP_CELLS, read_word(by_row, at + 8), value)
    if width > 12:
        _add_word(cells, GROUP_CELLS + 4, read_word(by_row, at + 12), value)


@routine
def add_chunk(
    binned: BinnedRows, chunk: Chunk, size: int, group: int, place: int, shift: int
) -> None:
    """Add the packed rows to the cells of `group` and the next, which are at `place`."""
    start, stride = binned.starts[group * LANES], binned.strides[group * LANES]
    by_row, width = binned.by_row, len(binned.starts) - group * LANES
    rows, packed = chunk.rows, chunk.packed
    cells = chunk.cells[place * GROUP_CELLS * (1 if shift else 2) :]
    if shift:
        for position in range(size):
            _add_row(cells, by_row, start + rows[position] * stride, width, packed[position])
    else:
        for position in range(size):
            value = load_pair(packed, 2 * position)
            _add_row(cells, by_row, start + rows[position] * stride, width, value)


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
    rows: Rows,
    chunk: Chunk,
    node: int,
    part: tuple[int, int],
    group: int,
    starts: Array,
    out: Array,
) -> None:
    """Add part of a node's rows to the histogram of one slab, whose groups begin at `starts`."""
    shift, n_groups = rows.derivatives.gradient_shift, len(starts) - 1
    for first in range(part[0], part[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, part[1] - first)
        gather_rows(rows.partition, node, first, first + size, chunk.rows)
        pack_chunk(rows.binned, rows.derivatives, chunk, size, group)
        least = CHUNK_ROWS if first + size < part[1] else 1
        for place in range(n_groups):
            if place % PASS_GROUPS == 0:
                add_chunk(rows.binned, chunk, size, group + place, place, shift)
            target = out[(starts[place] - starts[0]) * BIN_SIZE :]
            drain(chunk.cells, place, shift, target, starts[place + 1] - starts[place], least)
