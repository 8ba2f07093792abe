"""Builds histograms of sparse rows, at a cost that follows their stored entries."""

import numpy as np

from stagewise.backends.cpu.histogram import CHUNK_ROWS, Part, Rows
from stagewise.backends.cpu.partition import Partition, gather_rows
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, address_of, kernel, routine
from stagewise.jit.intrinsics import prefetch
from stagewise.jit.vectors import LANES, lane, load, repeat
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS, Scales, add_to_bin
from stagewise.tree.quantization import Derivatives, fetch_row, rounded

_AHEAD = 16


def find_stripe_kernel(binned: BinnedRows, partition: Partition) -> int:
    """Return the address of `sum_stripe`."""
    floats, integers = np.empty(0), np.empty(0, np.int64)
    rows = Rows(binned, partition, Derivatives(floats, False, floats, Scales(1.0, 1.0, False), 0))
    return address_of(sum_stripe, rows, partition.order, 0, (0, 0), 0, integers, floats)


@kernel
def sum_stripe(
    rows: Rows, buffer: Array, node: int, part: Part, stripe: int, starts: Array, out: Array
) -> None:
    """Add part of a node's rows to the histogram of one stripe, whose groups begin at `starts`."""
    entries, size = rows.binned.sparse, part[1] - part[0]
    first = stripe * entries.stripe_groups * LANES
    if size == rows.binned.n_rows:
        gradient, hessian = _add_by_feature(rows, first, starts, out)
    else:
        gradient, hessian = _add_by_row(rows, buffer, node, part, stripe, out)
    _add_zeros(out, starts, entries.zero_codes[first:], (gradient, hessian, float(size)))


@routine
def _add_by_feature(rows: Rows, first: int, starts: Array, out: Array) -> tuple[float, float]:
    """Add all the rows, from the `first` feature on, and return their totals.

    A feature's bins stay in the nearest cache, and no branch depends on a row's length.
    """
    entries, gradients, hessians = rows.binned.sparse, 0, 0
    for place in range(min((len(starts) - 1) * LANES, len(entries.zero_codes) - first)):
        own = out[(starts[place // LANES] - starts[0]) * BIN_SIZE + place % LANES :]
        stored = slice(
            entries.feature_starts[first + place], entries.feature_starts[first + place + 1]
        )
        numbers, codes = entries.rows[stored], entries.codes[stored]
        for entry in range(len(codes)):
            fetch_row(rows.derivatives, numbers[min(entry + _AHEAD, len(codes) - 1)])
            gradient, hessian = rounded(rows.derivatives, numbers[entry])
            add_to_bin(own, codes[entry] * BIN_SIZE, gradient, hessian)
    for row in range(rows.binned.n_rows):
        gradient, hessian = rounded(rows.derivatives, row)
        gradients, hessians = gradients + int(gradient), hessians + int(hessian)
    return float(gradients), float(hessians)


@routine
def _add_by_row(
    rows: Rows, buffer: Array, node: int, part: Part, stripe: int, out: Array
) -> tuple[float, float]:
    """Add part of a node's rows, and return their totals."""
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
                add_to_bin(out, place // LANES * BIN_SIZE + place % LANES, gradient, hessian)
    return gradients, hessians


@routine
def _add_zeros(out: Array, starts: Array, zero_codes: Array, totals: tuple[float, ...]) -> None:
    """Give each feature's bin of zero whatever its stored entries leave of the totals."""
    for group in range(len(starts) - 1):
        first = (starts[group] - starts[0]) * BIN_SIZE
        rests = repeat(totals[0]), repeat(totals[1]), repeat(totals[2])
        for at in range(first, (starts[group + 1] - starts[0]) * BIN_SIZE, BIN_SIZE):
            rests = (
                rests[0] - load(out, at),
                rests[1] - load(out, at + HESSIANS),
                rests[2] - load(out, at + COUNTS),
            )
        for place in range(min(LANES, len(zero_codes) - group * LANES)):
            at = first + zero_codes[group * LANES + place] * BIN_SIZE + place
            for part in range(3):
                out[at + part * LANES] += lane(rests[part], place)
