"""Builds histograms of sparse rows, at a cost that follows their stored entries."""

import numpy as np

from stagewise.backends.cpu.histograms import CHUNK_ROWS, Part, Rows
from stagewise.backends.cpu.partition import gather_rows
from stagewise.backends.records import BIN_SIZE, COUNTS, HESSIANS
from stagewise.backends.rounding import fetch_row, rounded
from stagewise.jit import Array, routine
from stagewise.jit.intrinsics import prefetch
from stagewise.jit.vectors import LANES, lane, load, repeat

_AHEAD = 16


@routine
def sum_stripe(
    rows: Rows, buffer: Array, node: int, part: Part, stripe: int, starts: Array, out: Array
) -> None:
    """Add part of a node's rows to the histogram of one stripe, whose groups begin at `starts`."""
    entries = rows.binned.sparse
    row_starts, places = entries.row_starts[stripe * rows.binned.n_rows :], entries.places
    gradients = hessians = 0.0
    for first in range(part[0], part[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, part[1] - first)
        gather_rows(rows.partition, node, first, first + size, buffer)
        for position in range(size):
            row, later = buffer[position], buffer[min(position + _AHEAD, size - 1)]
            prefetch(places, row_starts[later])
            fetch_row(rows.derivatives, later)
            gradient, hessian = rounded(rows.derivatives, row)
            gradients, hessians = gradients + gradient, hessians + hessian
            for entry in range(row_starts[row], row_starts[row + 1]):
                place = places[np.uint64(entry)]
                at = place // LANES * BIN_SIZE + place % LANES
                out[at] += gradient
                out[at + HESSIANS] += hessian
                out[at + COUNTS] += 1.0
    zero_codes = entries.zero_codes[stripe * entries.stripe_groups * LANES :]
    _add_zeros(out, starts, zero_codes, (gradients, hessians, float(part[1] - part[0])))


@routine
def _add_zeros(out: Array, starts: Array, zero_codes: Array, totals: tuple[float, ...]) -> None:
    """Give each feature's bin of zero whatever its stored entries leave of the totals."""
    for group in range(len(starts) - 1):
        first = (starts[group] - starts[0]) * BIN_SIZE
        for part in range(3):
            rest = repeat(totals[part])
            for index in range(starts[group + 1] - starts[group]):
                rest = rest - load(out, first + index * BIN_SIZE + part * LANES)
            for place in range(min(LANES, len(zero_codes) - group * LANES)):
                at = first + zero_codes[group * LANES + place] * BIN_SIZE + part * LANES + place
                out[at] += lane(rest, place)
