"""The training rows as bin numbers, laid out for the kernels that read them."""

from typing import NamedTuple

import numpy as np

from stagewise.data.coding import Coder
from stagewise.data.sparse import NO_SPARSE_BINS, SparseBins, bin_entries, is_worth_keeping_sparse
from stagewise.data.table import SparseTable, Table
from stagewise.data.thresholds import ColumnBins
from stagewise.jit import Array, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.threads import Threads, blocks

SLAB_FEATURES = 64
"""One cache line of a row's bins."""
_BLOCK_CELLS = 2**19


class Features(NamedTuple):
    """The columns that vary, ordered so that each group of `LANES` has similar numbers of bins."""

    columns: Array
    """Each feature's column in the user's table."""
    group_starts: Array
    """Where each group's bins begin in a histogram; a group has as many as its largest feature."""
    positions: Array
    """`ColumnBins.positions` of every feature, end to end."""
    position_starts: Array
    unordered: Array
    """Whether each feature's bins are levels."""
    directions: Array = np.zeros(0)
    """For each feature, 1 or -1 if the scores must rise or fall with it. Empty if none must."""
    groups: Array = np.zeros((0, 0), np.int64)
    """Rows of words, one a feature, with a bit for each interaction group that it is in."""


class BinnedRows(NamedTuple):
    """Every row's bins, by column for partitioning and by row for histograms.

    The copy by row is cut into slabs: of `SLAB_FEATURES` where bins are bytes, padded to whole
    4-byte words, and of one group where they are words. Both copies are viewed as bytes.
    """

    by_column: Array
    by_row: Array
    starts: Array
    """Where each feature's first bin is in `by_row`."""
    strides: Array
    """How far apart each feature's bins are in `by_row`."""
    n_rows: int
    width: int
    """Bytes a bin, or 0 where the rows are sparse and both copies are empty."""
    sparse: SparseBins = NO_SPARSE_BINS


def arrange_features(bins: list[ColumnBins]) -> Features:
    """Choose and order the features."""
    varying = [column for column, found in enumerate(bins) if found.varies]
    columns = sorted(varying, key=lambda column: -(bins[column].count - 1).bit_length())
    counts = [bins[column].count for column in columns]
    group_sizes = [max(counts[group]) for group in blocks(len(counts), LANES)]
    return Features(
        columns=np.array(columns, np.int64),
        group_starts=np.cumsum([0, *group_sizes], dtype=np.int64),
        positions=np.concatenate([[], *(bins[column].positions() for column in columns)]),
        position_starts=np.cumsum([0, *counts], dtype=np.int64),
        unordered=np.array([bins[column].unordered for column in columns], np.bool_),
    )


def bin_rows(
    table: Table, bins: list[ColumnBins], features: Features, threads: Threads
) -> BinnedRows:
    """Bin a whole table, a block of rows at a time."""
    columns, n_rows = features.columns.tolist(), table.n_rows
    coder = Coder(columns, [bins[column].thresholds for column in columns])
    if isinstance(table, SparseTable) and is_worth_keeping_sparse(table, columns):
        sparse = bin_entries(table, coder, features.group_starts, threads.size)
        nothing, no_places = np.zeros(0, np.uint8), np.zeros(0, np.int64)
        return BinnedRows(nothing, nothing, no_places, no_places, n_rows, 0, sparse)
    width, n_features = coder.dtype.itemsize, len(columns)
    # The spare bytes let any bin be read as a 4-byte word.
    by_column = np.zeros(n_features * n_rows * width + 4, np.uint8)
    codes = by_column[:-4].view(coder.dtype).reshape(n_features, n_rows)
    if width == 1:
        slab, padded = SLAB_FEATURES, -(-n_features // 4) * 4
        padded += 4 * (padded % slab in (12, 28, 60))  # Then no row straddles two cache lines.
    else:
        slab, padded = LANES, n_features
    feature = np.arange(n_features, dtype=np.int64)
    slab_first = feature - feature % slab
    starts, strides = slab_first * n_rows + feature % slab, np.minimum(padded - slab_first, slab)
    by_row, plan = aligned_zeros(padded * n_rows + 16, coder.dtype), coder.plan(table)

    def encode(rows: slice, worker: int) -> None:
        coder.encode(table, plan, rows, codes, rows.start)
        _copy_by_row(codes, rows.start, rows.stop, by_row, starts, strides)

    block_rows = min(2**16, max(256, _BLOCK_CELLS * len(plan) // table.n_columns))
    threads.map(encode, blocks(n_rows, block_rows))
    in_bytes = by_row.view(np.uint8), starts * width, strides * width
    return BinnedRows(by_column, *in_bytes, n_rows, width)


@kernel
def _copy_by_row(
    codes: Array, start: int, stop: int, by_row: Array, starts: Array, strides: Array
) -> None:
    for first in range(start, stop, 256):
        for feature in range(len(codes)):
            own, target, stride = codes[feature], starts[feature], strides[feature]
            for row in range(first, min(first + 256, stop)):
                by_row[np.uint64(target + row * stride)] = own[np.uint64(row)]
