"""Builds histograms of sparse rows, at a cost that follows their stored entries.

As in LightGBM, the bin of zero is not summed. It gets the node's totals less the other bins.
"""

import numpy as np

from stagewise.backends.cpu.histogram import CHUNK_ROWS, QuantizedRows, example_rows
from stagewise.backends.cpu.partition import RowBlocks, gather_rows
from stagewise.jit import Array, address_of, kernel, routine
from stagewise.jit.intrinsics import prefetch
from stagewise.jit.vectors import LANES, lane, load, repeat
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS, RowRange, add_to_bin
from stagewise.tree.quantization import prefetch_row, quantize

_PREFETCH_ROWS = 16


def sparse_kernel_address(blocks: RowBlocks) -> int:
    """Compile `build_sparse` for `blocks`, and return its address."""
    floats, integers = np.empty(0), np.empty(0, np.int64)
    rows = example_rows(blocks)
    return address_of(build_sparse, rows, blocks.partition.order, 0, (0, 0), 0, integers, floats)


@kernel
def build_sparse(
    rows: QuantizedRows,
    buffer: Array,
    node: int,
    part: RowRange,
    stripe: int,
    starts: Array,
    out: Array,
) -> None:
    """Add `part` of the rows of `node` to `out`, the histogram of `stripe`.

    `starts` is the stripe's slice of `Features.group_starts`.
    """
    entries, size = rows.binned.sparse, part[1] - part[0]
    first = stripe * entries.stripe_groups * LANES
    if size == rows.binned.n_rows:
        gradient, hessian = _add_by_feature(rows, first, starts, out)
    else:
        gradient, hessian = _add_by_row(rows, buffer, node, part, stripe, out)
    _add_zeros(out, starts, entries.zero_codes[first:], (gradient, hessian, float(size)))


@routine
def _add_by_feature(
    rows: QuantizedRows, first: int, starts: Array, out: Array
) -> tuple[float, float]:
    """Add all the rows, from the `first` feature on, and return their totals.

    A feature's bins stay in the nearest cache, and no branch depends on a row's length.
    """
    entries, gradients, hessians = rows.binned.sparse, 0, 0
    for index in range(min((len(starts) - 1) * LANES, len(entries.zero_codes) - first)):
        sums = out[(starts[index // LANES] - starts[0]) * BIN_SIZE + index % LANES :]
        feature = first + index
        stored = slice(entries.feature_starts[feature], entries.feature_starts[feature + 1])
        numbers, codes = entries.rows[stored], entries.codes[stored]
        for entry in range(len(codes)):
            prefetch_row(rows.derivatives, numbers[min(entry + _PREFETCH_ROWS, len(codes) - 1)])
            gradient, hessian = quantize(rows.derivatives, numbers[entry])
            add_to_bin(sums, codes[entry] * BIN_SIZE, gradient, hessian)
    for row in range(rows.binned.n_rows):
        gradient, hessian = quantize(rows.derivatives, row)
        gradients, hessians = gradients + int(gradient), hessians + int(hessian)
    return float(gradients), float(hessians)


@routine
def _add_by_row(
    rows: QuantizedRows, buffer: Array, node: int, part: RowRange, stripe: int, out: Array
) -> tuple[float, float]:
    """Add `part` of the rows of `node`, and return their total gradient and hessian."""
    entries = rows.binned.sparse
    row_starts, cells = entries.row_starts[stripe * rows.binned.n_rows :], entries.cells
    gradients = hessians = 0.0
    for first in range(part[0], part[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, part[1] - first)
        gather_rows(rows.partition, node, first, first + size, buffer)
        for position in range(size):
            row, later = buffer[position], buffer[min(position + _PREFETCH_ROWS, size - 1)]
            prefetch(cells, row_starts[later])
            prefetch_row(rows.derivatives, later)
            gradient, hessian = quantize(rows.derivatives, row)
            gradients, hessians = gradients + gradient, hessians + hessian
            for entry in range(row_starts[row], row_starts[row + 1]):
                cell = cells[np.uint64(entry)]
                add_to_bin(out, cell // LANES * BIN_SIZE + cell % LANES, gradient, hessian)
    return gradients, hessians


@routine
def _add_zeros(out: Array, starts: Array, zero_codes: Array, totals: tuple[float, ...]) -> None:
    """Give each feature's bin of zero what its stored entries leave of `totals`."""
    for group in range(len(starts) - 1):
        first = (starts[group] - starts[0]) * BIN_SIZE
        rest = repeat(totals[0]), repeat(totals[1]), repeat(totals[2])
        for at in range(first, (starts[group + 1] - starts[0]) * BIN_SIZE, BIN_SIZE):
            stored = load(out, at), load(out, at + HESSIANS), load(out, at + COUNTS)
            rest = rest[0] - stored[0], rest[1] - stored[1], rest[2] - stored[2]
        for index in range(min(LANES, len(zero_codes) - group * LANES)):
            at = first + zero_codes[group * LANES + index] * BIN_SIZE + index
            for field in range(3):
                out[at + field * LANES] += lane(rest[field], index)
