"""The bins of a sparse table's stored entries, laid out for the kernels that read them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.bin_mapper import BinMapper
from stagewise.data.table import SparseTable
from stagewise.jit import Array
from stagewise.jit.vectors import LANES

_DENSE_FROM = 0.15
"""From this density on, one byte per value is both smaller and faster than a list of entries."""
_ENTRIES_PER_ROW, _STRIPE_BINS = 2, 2**11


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


def is_worth_keeping_sparse(table: SparseTable, columns: list[int]) -> bool:
    """Say whether `table` stores few enough entries in `columns`."""
    n_entries = np.diff(table.by_column.indptr)[columns].sum()
    return n_entries < _DENSE_FROM * table.n_rows * len(columns)


def bin_entries(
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
