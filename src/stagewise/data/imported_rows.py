"""Reads arrays and sparse matrices as the library that a model came from would."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.columns import Column, IgnoredColumn
from stagewise.data.imported_columns import (
    LIGHTGBM,
    XGBOOST,
    GroupedColumn,
    ZeroMissingColumn,
    mask_zeros,
)
from stagewise.data.source import Source
from stagewise.data.table import SparseTable
from stagewise.data.values import Levels, Numbers, Values, is_all_missing
from stagewise.jit import Array


def reopen_matrix(source: Source, library: str, special: Mapping[int, Column]) -> Source:
    """Return a `source` that is one matrix, with the codes of its categories read as levels."""
    matrix = source.matrix
    if library == LIGHTGBM and matrix.dtype not in (np.float32, np.float64):
        matrix = matrix.astype(np.float32)

    def read(position: int, categorical: bool) -> Values:
        if sparse.issparse(matrix):
            stored = matrix[:, [position]].tocoo()
            numbers = np.full(source.n_rows, np.nan if library == XGBOOST else 0.0)
            numbers[stored.row] = stored.data
        else:
            numbers = matrix[:, position]
        column = special.get(position)
        return column.name_codes(numbers) if isinstance(column, GroupedColumn) else Numbers(numbers)

    def take(rows: slice | Array) -> Source:
        return reopen_matrix(source.take(rows), library, special)

    return replace(source, read=read, take=take, matrix=matrix)


def read_sparse(
    matrix: Any,
    library: str,
    special: Mapping[int, Column],
    inputs: Callable[[int], list[Array]],
) -> SparseTable:
    """Return the inputs of a CSR `matrix`. `inputs` gives a column's, of shape (n_rows, n)."""
    n_columns, added = matrix.shape[1], dict[int, Array]()
    is_missing = np.full(n_columns, library == XGBOOST)
    masks_zeros, further = np.zeros(n_columns, bool), []
    for position, column in special.items():
        if isinstance(column, ZeroMissingColumn):
            is_missing[position] = masks_zeros[position] = True
        elif not isinstance(column, IgnoredColumn):
            is_missing[position] = False
            added[position], *others = inputs(position)[0][:, :].T
            further += others
    if masks_zeros.any():
        data = np.where(masks_zeros[matrix.indices], mask_zeros(matrix.data), matrix.data)
        matrix = sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
    table = SparseTable(matrix).with_columns(added | dict(enumerate(further, n_columns)))
    if not (added or is_missing.any()):
        return table
    return replace(table, absent_is_missing=np.append(is_missing, np.zeros(len(further), bool)))


def require_codes(name: Hashable, values: Values) -> None:
    """Refuse a declared category for a column whose levels the model knows only by their codes."""
    if isinstance(values, Levels) and values.is_declared and not is_all_missing(values):
        raise ValueError(
            f"Column {name!r} has a categorical type, but the model's file has no names for its "
            "levels. Pass their codes in training as plain numbers, with NaN for missing."
        )
