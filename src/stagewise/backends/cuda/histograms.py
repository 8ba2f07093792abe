"""Builds the histograms of all of a batch's jobs in one launch.

Each block takes an equal run of the listed rows, for a slab of up to 32 features, and adds them up
in shared memory. A thread takes a row. Neighbours visit the features in different orders, so that
at any moment they use different banks of that memory.
"""

from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.cuda.batch import Batch
from stagewise.backends.cuda.blocks import Place, add_to, add_wide, in_block, meet, take_wide
from stagewise.backends.cuda.routing import Rows
from stagewise.backends.records import BIN_SIZE, COUNTS, HESSIANS
from stagewise.backends.rounding import Derivatives, read_scales, rounded
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import to_integer
from stagewise.jit.vectors import LANES, lane, load_aligned

SUMMING_THREADS, MOST_BINS, PLANES = 1024, 256, 5
_GRADIENT, _HESSIAN, _COUNT = 0, 2, 4
"""A cell's planes. Both sums have a second one for their high halves."""
_LEAST_RUN, _MOST_RUN = 1024, 2**16


class _Row(NamedTuple):
    gradient: int
    hessian: int
    is_small: bool
    """Whether a run of such values fits the low halves, so that nothing need be carried."""


def choose_width(n_features: int, shared_bytes: int) -> int:
    """Return the features that a slab has."""
    fitting = [width for width in (8, 16, 32) if 4 * PLANES * MOST_BINS * width <= shared_bytes]
    return next((width for width in fitting if width >= n_features), fitting[-1])


@inline
def _add_eight(cells: Array, first: int, turn: int, codes: int, row: _Row) -> None:
    plane, width = cells.shape[1] * cells.shape[2], cells.shape[2]
    for step in range(8):
        place = step ^ turn
        cell = (codes >> 8 * place & 255) * width + first + place
        gradient, hessian = cell + _GRADIENT * plane, cell + _HESSIAN * plane
        if row.is_small:
            add_to(cells, gradient, row.gradient)
            add_to(cells, hessian, row.hessian)
        else:
            add_wide(cells, gradient, gradient + plane, row.gradient)
            if row.hessian:
                add_wide(cells, hessian, hessian + plane, row.hessian)
        add_to(cells, cell + _COUNT * plane, 1)


@inline
def _read_bins(words: Array, turn: int, width: int) -> tuple[int, int, int, int]:
    """Return a row's words, with word `k ^ turn // 8` in place `k`."""
    half, swaps = turn >> 4, -(turn >> 3 & 1)
    pair = load_aligned(words, 2 * half)
    other = load_aligned(words, 2 - 2 * half) if width > 16 else pair
    pair = pair ^ (lane(pair, 0) ^ lane(pair, 1)) & swaps
    other = other ^ (lane(other, 0) ^ lane(other, 1)) & swaps
    return lane(pair, 0), lane(pair, 1), lane(other, 0), lane(other, 1)


@inline
def _add_row(cells: Array, bins: tuple[int, int, int, int], turn: int, row: _Row) -> None:
    for word in range(cells.shape[2] >> 3):
        _add_eight(cells, 8 * word ^ turn & 24, turn & 7, bins[0], row)
        bins = bins[1], bins[2], bins[3], 0  # Registers cannot be indexed.


@inline
def _drain(at: Place, cells: Array, flat: Any, starts: Array, unit: float, out: Array) -> None:
    """Move the cells to a histogram, for the groups that begin at `starts`."""
    plane, width = cells.shape[1] * cells.shape[2], cells.shape[2]
    for cell in in_block(at, plane):
        count = flat[cell + _COUNT * plane]
        if not count:
            continue
        flat[cell + _COUNT * plane] = 0
        gradient = take_wide(flat, cell + _GRADIENT * plane, cell + (_GRADIENT + 1) * plane)
        hessian = take_wide(flat, cell + _HESSIAN * plane, cell + (_HESSIAN + 1) * plane)
        group = (cell & width - 1) // LANES
        if group < len(starts) - 1:
            place = (starts[group] + cell // width) * BIN_SIZE + cell % LANES
            add_to(out, place, gradient)
            add_to(out, place + HESSIANS, hessian + count * unit)
            add_to(out, place + COUNTS, count)


@routine
def sum_jobs(
    at: Place, rows: Rows, batch: Batch, group_starts: Array, histograms: Array, cells: Array
) -> None:
    """Add each job's listed rows to its slot. `cells` is shared, by plane, bin and feature."""
    head, flat, width = batch.head[0], cells.flat, cells.shape[2]
    scales, shift = read_scales(rows.rounding, False)
    derivatives = Derivatives(rows.values[head.source], rows.paired, rows.weights, scales, shift)
    # Hessians that are all alike follow from the counts.
    unit = scales.hessian if scales.least_squares and not len(rows.weights) else 0.0
    is_small, total = shift > 0 and not unit, batch.starts[head.jobs]
    run = max(_LEAST_RUN, -(-total * len(rows.by_row) // at.n_blocks))
    position, end = at.block * run, min((at.block + 1) * run, total * len(rows.by_row))
    for cell in in_block(at, cells.size if position < end else 0):
        flat[cell] = 0
    meet()
    while position < end:
        slab, first, job = position // total, position % total, 0
        while batch.starts[job + 1] <= first:
            job += 1
        size = min(batch.starts[job + 1] - first, end - position, _MOST_RUN)
        for place in in_block(at, size):
            row, turn = rows.listed[np.uint64(first + place)], place & width - 1
            bins = _read_bins(rows.by_row[slab, row], turn, width)
            gradient, hessian = rounded(derivatives, row)
            whole = to_integer(gradient), to_integer(hessian - unit)
            if is_small:  # Each copy of the loop is rid of the other's branch.
                _add_row(cells, bins, turn, _Row(*whole, True))
            else:
                _add_row(cells, bins, turn, _Row(*whole, False))
        meet()
        starts, slot = group_starts[slab * width // LANES :], batch.searched[2 * job].slot
        _drain(at, cells, flat, starts, unit, histograms[slot])
        meet()
        position += size
