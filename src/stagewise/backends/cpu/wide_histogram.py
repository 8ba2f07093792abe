"""Builds histograms with any number of bins, and small ones for nodes with few rows.

Where a node has far fewer rows than bins, the bins it touches are ranked, and its histogram has
one entry a rank. The cost then follows the rows, which is what makes deep exact trees affordable.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.histogram import CHUNK_ROWS, Part, Rows
from stagewise.backends.cpu.partition import gather_rows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import lowest_bit, prefetch, read_word
from stagewise.jit.vectors import LANES
from stagewise.tree.nodes import BIN_SIZE, add_to_bin
from stagewise.tree.quantization import fetch_row, rounded

_AHEAD = 32


class Ranking(NamedTuple):
    """One thread's tables, with a row for each feature of a group."""

    touched: Array
    """A bit for each bin. All zeros between tasks."""
    touched_words: Array
    """A bit for each word of `touched`, so that empty stretches cost nothing."""
    ranks: Array
    bins: Array
    """The inverse of `ranks`."""
    places: Array
    """The rank or bin of each row of a chunk."""


def new_ranking(most_bins: int) -> Ranking:
    """Allocate one thread's tables."""
    return Ranking(
        touched=np.zeros((LANES, (most_bins >> 6) + 1), np.int64),
        touched_words=np.zeros((LANES, (most_bins >> 12) + 1), np.int64),
        ranks=np.zeros((LANES, most_bins), np.uint32),
        bins=np.zeros((LANES, most_bins), np.uint32),
        places=np.zeros((CHUNK_ROWS, LANES), np.uint32),
    )


@inline
def _number_touched(ranking: Ranking, lane: int) -> int:
    touched, words, rank = ranking.touched[lane], ranking.touched_words[lane], 0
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
                ranking.ranks[lane, np.uint64(code)], ranking.bins[lane, rank] = rank, code
                rank += 1
    return rank


@routine
def rank_bins(rows: Rows, buffer: Array, ranking: Ranking, node: int, size: int, group: int) -> int:
    """Rank the bins that a node's rows touch in each feature of a group; return the most ranks."""
    binned, mask = rows.binned, (1 << 8 * rows.binned.width) - 1
    n_lanes = min(LANES, len(binned.starts) - group * LANES)
    for first in range(0, size, CHUNK_ROWS):
        last = min(first + CHUNK_ROWS, size)
        gather_rows(rows.partition, node, first, last, buffer)
        for lane in range(n_lanes):
            start, stride = (
                binned.starts[group * LANES + lane],
                binned.strides[group * LANES + lane],
            )
            touched, words = ranking.touched[lane], ranking.touched_words[lane]
            for position in range(last - first):
                code = read_word(binned.by_row, start + buffer[position] * stride) & mask
                touched[code >> 6] |= 1 << (code & 63)
                words[code >> 12] |= 1 << (code >> 6 & 63)
    most = 0
    for lane in range(n_lanes):
        most = max(most, _number_touched(ranking, lane))
    return most


@routine
def sum_group(
    rows: Rows,
    buffer: Array,
    ranking: Ranking,
    node: int,
    part: Part,
    group: int,
    ranked: bool,
    out: Array,
) -> None:
    """Add part of a node's rows to one group's histogram, by rank or by bin."""
    binned, mask, places = rows.binned, (1 << 8 * rows.binned.width) - 1, ranking.places
    n_lanes = min(LANES, len(binned.starts) - group * LANES)
    bins, stride = binned.by_row[binned.starts[group * LANES] :], binned.strides[group * LANES]
    for first in range(part[0], part[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, part[1] - first)
        gather_rows(rows.partition, node, first, first + size, buffer)
        for position in range(size):  # All reads come first, so that their cache misses overlap.
            fetch_row(rows.derivatives, buffer[position])
            prefetch(bins, buffer[position + _AHEAD] * stride)
            for lane in range(n_lanes):
                code = read_word(bins, buffer[position] * stride + lane * binned.width) & mask
                places[position, lane] = ranking.ranks[lane, code] if ranked else code
        for position in range(size):
            gradient, hessian = rounded(rows.derivatives, buffer[position])
            for lane in range(n_lanes):
                add_to_bin(out, places[position, lane] * BIN_SIZE + lane, gradient, hessian)
