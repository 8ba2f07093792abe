"""The binned dataset: each row's bin numbers, or *codes*, laid out for the kernels that read them.

A *feature* is a column that varies. A *group* is `LANES` adjacent features, whose histograms are
interleaved so that one SIMD vector holds the same bin of all of them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.bin_mapper import BinMapper, ReadPlan
from stagewise.data.binning import ColumnBins
from stagewise.data.partitioned import AnyTable
from stagewise.data.table import SparseTable, Table
from stagewise.jit import Array, by_reference, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.threads import Threads, blocks

SLAB_FEATURES = 64
"""The features whose one-byte codes fill a cache line."""
_BLOCK_CELLS = 2**19
_DENSE_FROM = 0.15
"""From this density on, one byte per value is both smaller and faster than a list of entries."""
_ENTRIES_PER_ROW, _STRIPE_BINS = 2, 2**11


@by_reference
class Features(NamedTuple):
    """The columns that vary, ordered so that the features of a group have similar bin counts."""

    columns: Array
    """(n_features,): each feature's column in the table."""
    group_starts: Array
    """(n_groups + 1,): each group's first bin in a histogram. Its largest feature sets its size."""
    positions: Array
    """`ColumnBins.positions` of every feature, end to end."""
    position_starts: Array
    """(n_features + 1,): where each feature begins in `positions`."""
    is_categorical: Array
    """(n_features,): whether the bins are unordered levels."""
    directions: Array = np.zeros(0)
    """(n_features + LANES,): each monotonic constraint, as 1, -1 or 0. Empty if there are none."""
    interactions: Array = np.zeros((0, 0), np.int64)
    """(n_words, n_features): a bit for each interaction constraint that includes the feature."""


@by_reference
class SparseBins(NamedTuple):
    """The stored entries, twice: by feature (CSC) for partitioning and by row (CSR) for histograms.

    The copy by row is cut into *stripes* of adjacent features, so that threads can share a node's
    histogram and each thread's piece stays nearer the cache.
    """

    zero_codes: Array
    """(n_features,): the code of the value 0, which absent entries have."""
    feature_starts: Array
    """(n_features + 1,): where each feature's entries begin in `rows` and `codes`."""
    rows: Array
    codes: Array
    stripe_groups: int
    """The number of feature groups in a stripe."""
    row_starts: Array
    """(n_stripes * n_rows + 1,): where each row's entries begin in `cells`, stripe by stripe."""
    cells: Array
    """(n_entries,): the entry's bin within its stripe's histogram, times `LANES`, plus its lane."""


_OFFSETS, _NUMBERS = np.zeros(0, np.int64), np.zeros(0, np.uint32)
NO_SPARSE_BINS = SparseBins(_NUMBERS, _OFFSETS, _NUMBERS, _NUMBERS, 0, _OFFSETS, _NUMBERS)


@by_reference
class BinnedRows(NamedTuple):
    """Every row's codes, twice: column-major for partitioning, and row-major for histograms.

    The row-major copy is cut into *slabs* of adjacent features. A slab has `SLAB_FEATURES` one-byte
    codes, padded to whole 4-byte words, or one group of 4-byte codes. Both copies are byte arrays.
    """

    by_column: Array
    by_row: Array
    starts: Array
    """(n_features,): the offset of the first row's code in `by_row`."""
    strides: Array
    """(n_features,): the bytes from one row's code to the next row's in `by_row`."""
    n_rows: int
    code_bytes: int
    """1 or 4, or 0 if the rows are sparse and both copies are empty."""
    sparse: SparseBins = NO_SPARSE_BINS


def arrange_features(bins: list[ColumnBins]) -> Features:
    """Choose and order the features, given the `bins` of every column."""
    varying = [column for column, found in enumerate(bins) if found.varies]
    columns = sorted(varying, key=lambda column: -(bins[column].count - 1).bit_length())
    counts = [bins[column].count for column in columns]
    group_sizes = [max(counts[group]) for group in blocks(len(counts), LANES)]
    return Features(
        columns=np.array(columns, np.int64),
        group_starts=np.cumsum([0, *group_sizes], dtype=np.int64),
        positions=np.concatenate([[], *(bins[column].positions() for column in columns)]),
        position_starts=np.cumsum([0, *counts], dtype=np.int64),
        is_categorical=np.array([bins[column].unordered for column in columns], np.bool_),
    )


def bin_rows(
    table: AnyTable, bins: list[ColumnBins], features: Features, threads: Threads
) -> BinnedRows:
    """Bin the `features` of `table`, a block of rows at a time."""
    mapper = new_bin_mapper(bins, features)
    if isinstance(table, SparseTable):
        n_entries = np.diff(table.by_column.indptr)[mapper.columns].sum()
        if n_entries < _DENSE_FROM * table.n_rows * len(mapper.columns):
            entries = _bin_entries(table, mapper, features.group_starts, threads.size)
            no_codes = np.zeros(0, np.uint8)
            return BinnedRows(no_codes, no_codes, _OFFSETS, _OFFSETS, table.n_rows, 0, entries)
    columns = BinnedColumns.allocate(len(mapper.columns), table.n_rows, mapper.dtype)
    codes, (binned, transpose) = columns.values, _allocate_row_major(columns)

    def encode(part: Table, plan: ReadPlan, first: int, rows: slice, worker: int) -> None:
        mapper.encode(part, plan, rows, codes, first + rows.start)
        transpose(first + rows.start, first + rows.stop)

    for rows, part in table.iter_partitions():
        plan = mapper.plan(part)
        size = min(2**16, max(256, _BLOCK_CELLS * len(plan) // table.n_columns))
        threads.map(partial(encode, part, plan, rows.start), blocks(part.n_rows, size))
    return binned


def _bin_entries(
    table: SparseTable, mapper: BinMapper, group_starts: Array, n_threads: int
) -> SparseBins:
    """Bin the stored entries of `mapper.columns`, in stripes that suit `n_threads`."""
    matrix = table.by_column[:, mapper.columns]
    n_rows, n_groups = table.n_rows, len(group_starts) - 1
    matrix.sort_indices()
    features = np.repeat(np.arange(len(mapper.columns)), np.diff(matrix.indptr))
    codes = mapper.encode_entries(features, matrix.data)
    # Each stripe costs a visit to every row, so it must have several entries a row to add.
    n_stripes = min(len(codes) // (n_rows * _ENTRIES_PER_ROW), group_starts[-1] // _STRIPE_BINS)
    n_stripes = max(1, n_stripes // n_threads * n_threads or n_stripes)
    stripe_groups = int(-(-n_groups // n_stripes))
    groups = features // LANES
    stripes = groups // stripe_groups
    bins = group_starts[groups] - group_starts[stripes * stripe_groups] + codes
    cells = (bins * LANES + features % LANES).astype(np.uint32)
    shape = -(-n_groups // stripe_groups) * n_rows, len(mapper.columns)
    by_row = sparse.csc_array(
        (cells, stripes * n_rows + matrix.indices, matrix.indptr), shape
    ).tocsr()
    return SparseBins(
        zero_codes=mapper.zero_codes,
        feature_starts=matrix.indptr.astype(np.int64),
        rows=matrix.indices.astype(np.uint32),
        codes=codes,
        stripe_groups=stripe_groups,
        row_starts=by_row.indptr.astype(np.int64),
        cells=by_row.data,
    )


def new_bin_mapper(bins: list[ColumnBins], features: Features) -> BinMapper:
    """Return the mapper from the values of `features` to their codes."""
    columns = features.columns.tolist()
    return BinMapper(columns, [bins[column].thresholds for column in columns])


class BinnedColumns(NamedTuple):
    """`BinnedRows.by_column` alone, which is all that has to be sent between machines."""

    by_column: Array
    shape: tuple[int, int]
    """(n_features, n_rows)."""
    dtype: np.dtype

    @classmethod
    def allocate(cls, n_features: int, n_rows: int, dtype: np.dtype) -> "BinnedColumns":
        # The spare bytes let any code be read as a 4-byte word.
        by_column = np.zeros(n_features * n_rows * dtype.itemsize + 4, np.uint8)
        return cls(by_column, (n_features, n_rows), dtype)

    @property
    def values(self) -> Array:
        """The codes, with shape (n_features, n_rows)."""
        return self.by_column[:-4].view(self.dtype).reshape(self.shape)


def add_row_major(columns: BinnedColumns, threads: Threads) -> BinnedRows:
    """Add the row-major copy to `columns`, which are already binned."""
    writable = columns._replace(by_column=np.require(columns.by_column, requirements="W"))
    binned, transpose = _allocate_row_major(writable)
    threads.map(lambda rows, _: transpose(rows.start, rows.stop), blocks(binned.n_rows, 2**16))
    return binned


def _allocate_row_major(columns: BinnedColumns) -> tuple[BinnedRows, Callable[[int, int], None]]:
    """Return rows whose `by_row` is unfilled, and a function that fills rows `start` to `stop`."""
    (n_features, n_rows), code_bytes = columns.shape, columns.dtype.itemsize
    if code_bytes == 1:
        slab, padded = SLAB_FEATURES, -(-n_features // 4) * 4
        padded += 4 * (padded % slab in (12, 28, 60))  # Then no row straddles two cache lines.
    else:
        slab, padded = LANES, n_features
    feature = np.arange(n_features, dtype=np.int64)
    first = feature - feature % slab
    starts, strides = first * n_rows + feature % slab, np.minimum(padded - first, slab)
    by_row = aligned_zeros(padded * n_rows + 16, columns.dtype)
    binned = BinnedRows(
        by_column=columns.by_column,
        by_row=by_row.view(np.uint8),
        starts=starts * code_bytes,
        strides=strides * code_bytes,
        n_rows=n_rows,
        code_bytes=code_bytes,
    )
    return binned, partial(_transpose, columns.values, by_row, starts, strides)


@kernel
def _transpose(
    codes: Array, by_row: Array, starts: Array, strides: Array, start: int, stop: int
) -> None:
    for first in range(start, stop, 256):
        for feature in range(len(codes)):
            column, target, stride = codes[feature], starts[feature], strides[feature]
            for row in range(first, min(first + 256, stop)):
                by_row[np.uint64(target + row * stride)] = column[np.uint64(row)]
