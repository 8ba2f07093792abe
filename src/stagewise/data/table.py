"""One view of arrays, frames and dicts: numeric columns, each left in its own type and place."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from stagewise.jit import Array

MAX_ROWS = 2**31 - 1


@dataclass(frozen=True)
class Table:
    """Columns held as matrices side by side: one for an array, and one a column for a frame."""

    matrices: Sequence[Array]
    names: tuple[Hashable, ...] | None
    selection: Array | None = None
    """The rows in use, where that is not all of them."""

    @property
    def n_rows(self) -> int:
        return len(self.matrices[0] if self.selection is None else self.selection)

    @property
    def n_columns(self) -> int:
        return self.matrices[0].shape[1] * len(self.matrices)

    def select(self, rows: Array | None) -> Self:
        """Narrow the table to some rows without copying any."""
        return replace(self, selection=rows)

    def locate(self, column: int) -> tuple[int, int]:
        """Return the matrix that holds a column, and the column's position in it."""
        return divmod(column, self.matrices[0].shape[1])

    def read(self, matrix: int, rows: slice | Array, columns: slice | int = slice(None)) -> Array:
        """Return part of one matrix."""
        chosen = rows if self.selection is None else self.selection[rows]
        return self.matrices[matrix][chosen, columns]

    def column(self, column: int, rows: slice | Array = slice(None)) -> Array:
        """Return part of one column."""
        matrix, position = self.locate(column)
        return self.read(matrix, rows, position)


def as_table(data: Any, wanted: Sequence[Hashable] | None = None) -> Table:
    """Wrap a user's `X`. Where its columns have names, `wanted` picks and orders them."""
    if isinstance(data, Mapping) and not sparse.issparse(data):
        names = _choose_names(data.keys(), wanted)
        table = _from_columns(names, [_from_values(name, data[name]) for name in names])
    elif nw.dependencies.is_into_dataframe(data):
        _require_unique(getattr(data, "column_names", None) or data.columns)
        frame = nw.from_native(data, eager_only=True)
        names = _choose_names(frame.columns, wanted)
        table = _from_columns(names, [_from_series(frame.get_column(name)) for name in names])
    else:
        matrix = check_array(data, ensure_all_finite=False, input_name="X")
        if np.ma.is_masked(data):
            matrix = np.ma.array(matrix, mask=data.mask)
        table = Table([_numeric("X", matrix)], None)
    if table.n_rows > MAX_ROWS:
        raise ValueError(f"X has {table.n_rows:,} rows; the limit is {MAX_ROWS:,}.")
    return table


def _require_unique(names: Iterable[Hashable]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {_listed(repeated)}. Rename them.")


def _choose_names(present: Iterable[Any], wanted: Sequence[Hashable] | None) -> tuple[Any, ...]:
    if wanted is None:
        return tuple(present)
    available = set(present)
    if absent := [name for name in wanted if name not in available]:
        raise ValueError(f"X lacks columns that the model was fitted on: {_listed(absent)}.")
    return tuple(wanted)


def _listed(names: Sequence[Hashable]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + more


def _from_columns(names: tuple[Hashable, ...], columns: list[Array]) -> Table:
    if not columns:
        raise ValueError("X has no columns.")
    if len(lengths := {len(column) for column in columns}) > 1:
        raise ValueError(f"The columns of X differ in length: {min(lengths)} to {max(lengths)}.")
    if lengths == {0}:
        raise ValueError("X has no rows.")
    return Table([column[:, np.newaxis] for column in columns], names)


def _from_series(series: "nw.Series[Any]") -> Array:
    kind = series.dtype
    if kind.is_float():
        return _numeric(f"Column {series.name!r}", series.to_numpy())
    if kind.is_integer() or kind == nw.Boolean:
        if not series.null_count():
            return _numeric(f"Column {series.name!r}", series.to_numpy())
        # A mask, because floats with NaN would merge neighbouring large integers.
        filled = series.fill_null(False if kind == nw.Boolean else 0)
        return np.ma.array(filled.to_numpy(), mask=series.is_null().to_numpy())
    if series.null_count() == len(series):
        return np.full(len(series), np.nan)
    if kind == nw.Object:
        return _from_values(series.name, series.to_numpy())
    raise ValueError(
        f"Column {series.name!r} has type {kind}, but only numbers and booleans can be used. "
        "Encode it as numbers, or drop it."
    )


def _from_values(name: Hashable, values: Any) -> Array:
    column = np.atleast_1d(values)
    if column.ndim > 1:
        raise ValueError(f"Column {name!r} must be one-dimensional, not of shape {column.shape}.")
    if column.dtype == object and not any(isinstance(value, str) for value in column):
        missing = np.ma.getmaskarray(column) | [value is None for value in np.asarray(column)]
        column = np.ma.array(np.where(missing, 0, column).tolist(), mask=missing)
    return _numeric(f"Column {name!r}", column)


def _numeric(subject: str, values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"{subject} holds values of type {values.dtype}, but only numbers and booleans can be "
            "used. Encode them as numbers."
        )
    return values
