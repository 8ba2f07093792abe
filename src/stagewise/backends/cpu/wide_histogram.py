"""Builds histograms of 4-byte codes, which exact splits and more than 255 bins need.

Where a node has far fewer rows than bins, the bins it touches are ranked, and its histogram has
one bin per rank. The cost then follows the rows, which makes deep, exact trees affordable.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.histogram import CHUNK_ROWS, QuantizedRows, example_rows
from stagewise.backends.cpu.partition import RowBlocks, gather_rows
from stagewise.jit import Array, address_of, by_reference, inline, kernel, routine
from stagewise.jit.intrinsics import lowest_bit, prefetch, read_word
from stagewise.jit.vectors import LANES
from stagewise.tree.nodes import BIN_SIZE, RowRange, add_to_bin
from stagewise.tree.quantization import prefetch_row, quantize

_PREFETCH_ROWS = 32


@by_reference
class BinRanks(NamedTuple):
    """One thread's tables for ranking the bins of a group's features."""

    first_rank: int
    """Lower codes are their own ranks, so that categorical features keep theirs."""
    n_ranks: Array
    """(1,): the bins of the last histogram by rank."""
    touched: Array
    """(LANES, n_words): a bit for each bin. All zeros between tasks."""
    touched_words: Array
    """A bit for each word of `touched`, so that runs of empty bins cost nothing."""
    ranks: Array
    """(LANES, max_bins): each touched bin's rank."""
    codes: Array
    """(LANES, max_bins): the inverse of `ranks`."""
    row_bins: Array
    """(CHUNK_ROWS, LANES): the rank or code of each row of a chunk."""


@inline
def _number_touched(bin_ranks: BinRanks, lane: int) -> int:
    touched, words, rank = bin_ranks.touched[lane], bin_ranks.touched_words[lane], 0
    # The missing bin is always ranked, so that rank 0 means what bin 0 does.
    touched[0] |= 1
    words[0] |= 1
    for top in range(len(words)):
        while words[top]:
            word = top * 64 + lowest_bit(words[top])
            words[top] &= words[top] - 1
            bits, touched[word] = touched[word], 0
            while bits:
                code = word * 64 + lowest_bit(bits)
                bits &= bits - 1
                rank = min(code, max(rank, bin_ranks.first_rank))
                bin_ranks.ranks[lane, np.uint64(code)], bin_ranks.codes[lane, rank] = rank, code
                rank += 1
    return rank


@routine
def _rank_bins(
    rows: QuantizedRows, buffer: Array, bin_ranks: BinRanks, node: int, size: int, group: int
) -> int:
    """Rank the bins of `group` that the `size` rows of `node` touch. Return the most ranks."""
    binned, mask = rows.binned, (1 << 8 * rows.binned.code_bytes) - 1
    n_lanes = min(LANES, len(binned.starts) - group * LANES)
    for first in range(0, size, CHUNK_ROWS):
        stop = min(first + CHUNK_ROWS, size)
        gather_rows(rows.partition, node, first, stop, buffer)
        for lane in range(n_lanes):
            feature = group * LANES + lane
            start, stride = binned.starts[feature], binned.strides[feature]
            touched, words = bin_ranks.touched[lane], bin_ranks.touched_words[lane]
            for position in range(stop - first):
                code = read_word(binned.by_row, start + buffer[position] * stride) & mask
                touched[code >> 6] |= 1 << (code & 63)
                words[code >> 12] |= 1 << (code >> 6 & 63)
    max_ranks = 0
    for lane in range(n_lanes):
        max_ranks = max(max_ranks, _number_touched(bin_ranks, lane))
    return max_ranks


def wide_kernel_address(blocks: RowBlocks, bin_ranks: BinRanks) -> int:
    """Compile `build_wide` for `blocks`, and return its address."""
    rows, buffer = example_rows(blocks), blocks.partition.order
    return address_of(build_wide, rows, buffer, bin_ranks, 0, (0, 0), 0, False, np.empty(0))


@kernel
def build_wide(
    rows: QuantizedRows,
    buffer: Array,
    bin_ranks: BinRanks,
    node: int,
    part: RowRange,
    group: int,
    by_rank: bool,
    out: Array,
) -> None:
    """Sum `part` of the rows of `node` into `out`, the histogram of `group`, by rank or by code."""
    size = len(out)
    if by_rank:
        bin_ranks.n_ranks[0] = _rank_bins(rows, buffer, bin_ranks, node, part[1], group)
        size = bin_ranks.n_ranks[0] * BIN_SIZE
    for index in range(size):
        out[index] = 0.0
    binned, mask, row_bins = rows.binned, (1 << 8 * rows.binned.code_bytes) - 1, bin_ranks.row_bins
    n_lanes = min(LANES, len(binned.starts) - group * LANES)
    codes, stride = binned.by_row[binned.starts[group * LANES] :], binned.strides[group * LANES]
    for first in range(part[0], part[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, part[1] - first)
        gather_rows(rows.partition, node, first, first + size, buffer)
        for position in range(size):  # All reads come first, so that their cache misses overlap.
            prefetch_row(rows.derivatives, buffer[position])
            prefetch(codes, buffer[position + _PREFETCH_ROWS] * stride)
            for lane in range(n_lanes):
                code = read_word(codes, buffer[position] * stride + lane * binned.code_bytes) & mask
                row_bins[position, lane] = bin_ranks.ranks[lane, code] if by_rank else code
        for position in range(size):
            gradient, hessian = quantize(rows.derivatives, buffer[position])
            for lane in range(n_lanes):
                add_to_bin(out, row_bins[position, lane] * BIN_SIZE + lane, gradient, hessian)
