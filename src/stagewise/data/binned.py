"""The training rows as bin numbers, laid out for the kernels that read them."""

from functools import partial
from typing import NamedTuple

import numpy as np

from stagewise.data.bin_mapper import BinMapper, ReadPlan
from stagewise.data.binning import ColumnBins
from stagewise.data.partitioned import AnyTable
from stagewise.data.sparse import NO_SPARSE_BINS, SparseBins, bin_entries, is_worth_keeping_sparse
from stagewise.data.table import SparseTable, Table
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
    table: AnyTable, bins: list[ColumnBins], features: Features, threads: Threads
) -> BinnedRows:
    """Bin a whole table, a block of rows at a time."""
    coder = new_bin_mapper(bins, features)
    if isinstance(table, SparseTable) and is_worth_keeping_sparse(table, coder.columns):
        sparse = bin_entries(table, coder, features.group_starts, threads.size)
        nothing, no_places = np.zeros(0, np.uint8), np.zeros(0, np.int64)
        return BinnedRows(nothing, nothing, no_places, no_places, table.n_rows, 0, sparse)
    room = _Room(BinnedColumns.allocate(len(coder.columns), table.n_rows, coder.dtype))

    def encode(part: Table, plan: ReadPlan, first: int, rows: slice, worker: int) -> None:
        coder.encode(part, plan, rows, room.codes, first + rows.start)
        room.copy_by_row(first + rows.start, first + rows.stop)

    for rows, part in table.iter_partitions():
        plan = coder.plan(part)
        size = min(2**16, max(256, _BLOCK_CELLS * len(plan) // table.n_columns))
        threads.map(partial(encode, part, plan, rows.start), blocks(part.n_rows, size))
    return room.binned


def new_bin_mapper(bins: list[ColumnBins], features: Features) -> BinMapper:
    """Return what turns the features' values into their bins."""
    columns = features.columns.tolist()
    return BinMapper(columns, [bins[column].thresholds for column in columns])


class BinnedColumns(NamedTuple):
    """`BinnedRows.by_column` by itself, which is all that need travel."""

    by_column: Array
    shape: tuple[int, int]
    """Features and rows."""
    kind: np.dtype

    @classmethod
    def allocate(cls, n_features: int, n_rows: int, kind: np.dtype) -> "BinnedColumns":
        # The spare bytes let any bin be read as a 4-byte word.
        by_column = np.zeros(n_features * n_rows * kind.itemsize + 4, np.uint8)
        return cls(by_column, (n_features, n_rows), kind)

    @property
    def values(self) -> Array:
        return self.by_column[:-4].view(self.kind).reshape(self.shape)


def add_row_major(codes: BinnedColumns, threads: Threads) -> BinnedRows:
    """Add the copy by row to rows that are already coded."""
    room = _Room(codes._replace(by_column=np.require(codes.by_column, requirements="W")))
    parts = blocks(room.binned.n_rows, 2**16)
    threads.map(lambda rows, _: room.copy_by_row(rows.start, rows.stop), parts)
    return room.binned


class _Room:
    """Both copies of some rows' bins, which are written to `codes` first."""

    def __init__(self, codes: BinnedColumns) -> None:
        by_column, (n_features, n_rows), kind = codes
        self.codes, width = codes.values, kind.itemsize
        if width == 1:
            slab, padded = SLAB_FEATURES, -(-n_features // 4) * 4
            padded += 4 * (padded % slab in (12, 28, 60))  # Then no row straddles two cache lines.
        else:
            slab, padded = LANES, n_features
        feature = np.arange(n_features, dtype=np.int64)
        first = feature - feature % slab
        starts, strides = first * n_rows + feature % slab, np.minimum(padded - first, slab)
        by_row = aligned_zeros(padded * n_rows + 16, kind)
        self._by_row = by_row, starts, strides
        in_bytes = by_row.view(np.uint8), starts * width, strides * width
        self.binned = BinnedRows(by_column, *in_bytes, n_rows, width)

    def copy_by_row(self, start: int, stop: int) -> None:
        _copy_by_row(self.codes, start, stop, *self._by_row)


@kernel
def _copy_by_row(
    codes: Array, start: int, stop: int, by_row: Array, starts: Array, strides: Array
) -> None:
    for first in range(start, stop, 256):
        for feature in range(len(codes)):
            own, target, stride = codes[feature], starts[feature], strides[feature]
            for row in range(first, min(first + 256, stop)):
                by_row[np.uint64(target + row * stride)] = own[np.uint64(row)]
