"""The training rows as bin numbers, laid out for the kernels that read them."""

from typing import NamedTuple

import numpy as np

from stagewise.data.coding import Coder
from stagewise.data.table import Table
from stagewise.data.thresholds import ColumnBins
from stagewise.jit import Array, kernel
from stagewise.jit.vectors import LANES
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


class BinnedRows(NamedTuple):
    """Every row's bins, by column for partitioning and by row for histograms.

    The copy by row is cut into slabs of `SLAB_FEATURES`, each padded to whole 4-byte words. Bins
    wider than a byte are held by column alone, and `by_row` is that same buffer.
    """

    by_column: Array
    by_row: Array
    starts: Array
    """Where each feature's first bin is in `by_row`."""
    strides: Array
    """How far apart each feature's bins are in `by_row`."""
    n_rows: int
    width: int
    """Bytes a bin."""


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
    )


def bin_rows(
    table: Table, bins: list[ColumnBins], features: Features, threads: Threads
) -> BinnedRows:
    """Bin a whole table, a block of rows at a time."""
    columns, n_rows = features.columns.tolist(), table.n_rows
    coder = Coder(columns, [bins[column].thresholds for column in columns])
    width, n_features = coder.dtype.itemsize, len(columns)
    # The spare bytes let any bin be read as a 4-byte word.
    by_column = np.zeros(n_features * n_rows * width + 4, np.uint8)
    codes = by_column[:-4].view(coder.dtype).reshape(n_features, n_rows)
    feature = np.arange(n_features, dtype=np.int64)
    if width == 1:
        padded, slab_first = -(-n_features // 4) * 4, feature - feature % SLAB_FEATURES
        padded += 4 * (padded % SLAB_FEATURES in (12, 28, 60))  # Then no row straddles two lines.
        by_row = np.zeros(padded * n_rows + 128, np.uint8)
        by_row = by_row[-by_row.ctypes.data % 64 :]
        starts = slab_first * n_rows + feature % SLAB_FEATURES
        strides = np.minimum(padded - slab_first, SLAB_FEATURES)
    else:
        by_row, starts, strides = by_column, feature * n_rows * width, np.full_like(feature, width)
    binned = BinnedRows(by_column, by_row, starts, strides, n_rows, width)
    plan = coder.plan(table)

    def encode(rows: slice, worker: int) -> None:
        coder.encode(table, plan, rows, codes, rows.start)
        if width == 1:
            _copy_by_row(binned, rows.start, rows.stop)

    block_rows = min(2**16, max(256, _BLOCK_CELLS // table.matrices[0].shape[1]))
    threads.map(encode, blocks(n_rows, block_rows))
    return binned


@kernel
def _copy_by_row(binned: BinnedRows, start: int, stop: int) -> None:
    by_row, by_column = binned.by_row, binned.by_column
    for first in range(start, stop, 256):
        for feature in range(len(binned.starts)):
            source, target = feature * binned.n_rows, binned.starts[feature]
            stride = binned.strides[feature]
            for row in range(first, min(first + 256, stop)):
                by_row[np.uint64(target + row * stride)] = by_column[np.uint64(source + row)]
