"""Reads a row or a few without the machinery of whole columns, which would take far longer.

It takes only plain values. For anything else it gives None, and leaves the reading and any error
to `Schema.read`.
"""

import datetime
from collections.abc import Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.cell_formats import DateFormat, NumberFormat
from stagewise.data.columns import Column, DateColumn, IgnoredColumn, LevelColumn, TemporalColumn
from stagewise.data.imported_columns import GroupedColumn
from stagewise.data.schema import Schema
from stagewise.data.text.column import TextColumn
from stagewise.data.values import Levels, Values, as_levels, from_array
from stagewise.jit import Array

_MOST_ROWS, _FIRST_ROW = 12, np.zeros(1, np.intp)
_NUMBERS = {float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32, np.bool_}
_LEVELS = {str, *_NUMBERS}
_TIMES = datetime.date, datetime.timedelta, datetime.time, type(None)


class RowReader:
    """Turns a short array, or one row of a frame or a dict, into a float64 matrix of inputs."""

    def __init__(self, schema: Schema) -> None:
        self._schema, owners = schema, schema.input_columns()
        self._n_plain, self._names = len(owners), list(schema.names or ())
        is_plain = not (schema.special or schema.derived or schema.format.missing)
        lengths = range(1, _MOST_ROWS + 1) if is_plain else ()
        self._missing_codes = _list_missing_codes(schema)
        self._direct_shapes = {(length, schema.n_columns) for length in lengths}
        self._numbers = [at for at in range(schema.n_columns) if at not in schema.special]
        self._others = [
            (at, schema.name(at), column, np.flatnonzero(owners == at).tolist())
            for at, column in schema.special.items()
            if not isinstance(column, IgnoredColumn)
        ]
        # LightGBM rounds an array of integers to float32.
        self._array_kinds = "fiub" if schema.library is None else "f"
        self._is_container_read = bool(schema.columns_of(GroupedColumn))
        """Whether a number may be a level or a code, by the type of what holds it."""

    def read(self, X: Any) -> Array | None:
        """Return the inputs, in the shape `(rows, inputs)`."""
        if not self._numbers and not self._others:  # No value would show that it is only one row.
            return None
        if self._is_container_read and type(X) is not dict:
            return None
        if type(X) is not np.ndarray:
            return None if (values := self._find_values(X)) is None else self._convert(values)
        shape, kind = X.shape, X.dtype.kind
        if shape in self._direct_shapes and kind in self._array_kinds:
            return X.astype(np.float64, "C")
        is_row = shape == (1, self._schema.n_columns) and kind in self._array_kinds + "O"
        return self._convert(X[0].tolist()) if is_row else None

    def _find_values(self, X: Any) -> Sequence[Any] | None:
        if type(X) is list and len(X) == 1 and self._names:
            X = X[0] if type(X[0]) is dict else None
        if type(X) is dict:
            names, values = list(X), list(X.values())
        elif nw.dependencies.is_polars_dataframe(X) and len(X) == 1:
            names, values = X.columns, list(X.row(0))
        elif nw.dependencies.is_pandas_dataframe(X) and len(X) == 1:
            try:
                names, values = X.columns.tolist(), X.to_numpy(object)[0].tolist()
            except (NotImplementedError, ValueError, TypeError, KeyError):
                return None  # pandas cannot convert every Arrow type that it can hold.
        elif nw.dependencies.is_pandas_series(X) and self._names:
            names, values = X.index.tolist(), X.tolist()
        else:
            return None
        if names == self._names or (not self._names and len(names) == self._schema.n_columns):
            return values if len(set(names)) == self._schema.n_columns else None
        by_name = dict(zip(names, values, strict=True))
        is_whole = self._names and len(by_name) == len(names) and by_name.keys() >= {*self._names}
        return [by_name[name] for name in self._names] if is_whole else None

    def _convert(self, values: Sequence[Any]) -> Array | None:
        inputs: list[Any] = [np.nan] * self._n_plain
        for position in self._numbers:
            inputs[position] = values[position]
        if not _NUMBERS.issuperset(map(type, inputs)):
            for position in self._numbers:
                if type(value := values[position]) is str:
                    inputs[position] = self._parse_number(position, value)
            if not _NUMBERS.issuperset(map(type, inputs)):
                return None
        entries = {}
        for position, name, column, places in self._others:
            value = values[position]
            if isinstance(column, LevelColumn):
                if type(value) not in (_NUMBERS if column.parsed_kind else _LEVELS):
                    return None
                entries[position] = entry = _find_entry(name, column, value)
                if isinstance(column, TextColumn):
                    cell = Levels(_FIRST_ROW, as_levels([value]))
                    parts = column.inputs_at(np.array([entry]), cell)[:, 0].tolist()
                else:
                    parts = column.entry_inputs[:, entry].tolist()
            elif isinstance(value, _TIMES) and isinstance(column, TemporalColumn):
                parts = [part[0] for part in column.inputs(name, _as_values(name, value, False))]
            elif type(value) is str and (time := self._parse_time(name, column, value)):
                parts = [part[0] for part in column.inputs(name, time)]
            else:
                return None
            for place, part in zip(places, parts, strict=True):
                inputs[place] = part
        if self._missing_codes:
            plain = (one for one in values if type(one) in _LEVELS)
            cells = [one.strip() if type(one) is str else one for one in plain]
            if not self._missing_codes.isdisjoint([*cells, *inputs]):
                return None
        if not self._schema.derived:
            return np.array([inputs], np.float64)
        batch = self._schema.derived_batch
        row = np.empty((1, self._n_plain + batch.n_inputs))
        row[0, : self._n_plain] = inputs
        columns = np.array([entries.get(at, inputs[at]) for at in batch.columns], np.float64)
        batch.fill(columns.reshape(-1, 1), row[0, self._n_plain :].reshape(-1, 1))
        return row

    def _parse_number(self, position: int, cell: str) -> Any:
        """Return the number, if `cell` is spelt as at the fit or plainly, and otherwise `cell`."""
        fitted = self._schema.format.columns.get(self._schema.name(position))
        if not isinstance(fitted, NumberFormat) or fitted.decimal is None:
            if "," in cell:
                return cell
            fitted = NumberFormat(".", getattr(fitted, "unit", ""))
        parsed = fitted.parse([cell])
        return parsed.values.item() if parsed.fits[0] else cell

    def _parse_time(self, name: Hashable, column: Column, cell: str) -> Values | None:
        """Return the date, if `cell` is spelt as at the fit or as in ISO 8601."""
        fitted = self._schema.format.columns.get(name, DateFormat())
        if not (isinstance(column, DateColumn) and isinstance(fitted, DateFormat)):
            return None
        parsed = fitted.parse([cell])
        return parsed.to_values(fitted.kind) if parsed.fits[0] else None


def _list_missing_codes(schema: Schema) -> set[Any]:
    """Return whatever means missing in any column, at either precision."""
    codes: set[Any] = set()
    for name in None, *schema.format.columns:
        codes.update(schema.format.missing_texts(name))
        for kind in "number", "date", "time":
            values = schema.format.missing_values(name, kind)
            codes.update(values, np.array(values, np.float32).tolist())
    return codes


def _as_values(name: Hashable, value: Any, categorical: bool) -> Any:
    return from_array(name, np.array([value], object), categorical)


def _find_entry(name: Hashable, column: LevelColumn, value: Any) -> int:
    if (entry := column.entries.get(value)) is not None:
        return entry
    return int(column.match_levels(name, _as_values(name, value, True))[0])
