"""Turns `evaluate`'s `by` into groups of rows: a column's levels, bands or periods."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.calendar import DAY, find_offsets, find_zone, restore_times
from stagewise.data.joining import join_values, take_values
from stagewise.data.parsing import infer_types
from stagewise.data.source import Source, find_columns, is_frame, open_source
from stagewise.data.targets import collect
from stagewise.data.values import Levels, Times, Values, as_levels, numbers_as_levels
from stagewise.estimators.arguments import open_table
from stagewise.evaluation.bands import N_BANDS
from stagewise.evaluation.groups import MISSING, OTHER
from stagewise.inspection.bands import name_band
from stagewise.jit import Array

_MOST_VALUES, _MOST_LEVELS, _MOST_UNPARSED = 30, 1000, 100
_PERIODS = {"year": "Y", "quarter": "3M", "month": "M", "week": "W", "day": "D", "hour": "h"}
_THURSDAY_TO_MONDAY = np.timedelta64(3, "D")
"""NumPy's weeks begin on Thursday."""


class NamedValues(NamedTuple):
    """A column to split by, and what to call it."""

    name: str
    values: Values


class Groups(NamedTuple):
    """A division of some rows."""

    title: str
    keys: list[Hashable]
    codes: Array
    """Each row's position in `keys`, or -1 if its value is missing."""
    is_ordered: bool

    def members(self) -> dict[Hashable, Array]:
        """Return the positions of the rows of each group that has any."""
        codes = np.where(self.codes < 0, len(self.keys), self.codes).astype(np.int16)
        sizes = np.bincount(codes, minlength=len(self.keys) + 1)
        parts = np.split(np.argsort(codes, kind="stable"), sizes.cumsum()[:-1])
        found: dict[Hashable, Array] = {}
        for key, rows in zip([*self.keys, MISSING], parts, strict=True):
            if len(rows):  # A level may itself be spelt "(missing)".
                found[f"{key} " if key in found else key] = rows
        return found


def is_column_name(by: Any) -> bool:
    """Say whether `by` names a column, and does not hold its values."""
    return isinstance(by, str | Integral)


def read_by(estimator: Any, X: Any, by: Any, n_rows: int) -> NamedValues:
    """Return the column of `X` that `by` names, which the model need not read, or its values."""
    if isinstance(by, NamedValues):
        return by
    if not is_column_name(by):
        return _read_values(collect(by), n_rows)
    schema = estimator.schema_
    if isinstance(by, str) and by not in schema.labels:
        whole = open_table(X).labels
        if by not in whole:
            find_columns("by", [by], whole)
        return _parse(by, _read_whole(open_table(X, [by]), 0, False))
    [position] = find_columns("by", [by], schema.labels)
    column, name = schema.column(position), str(schema.labels[position])
    source = estimator._open(X)
    if source.is_matrix and not isinstance(source.matrix, np.ndarray):
        source, position = open_source(source.matrix[:, [position]].toarray()), 0
    values = _read_whole(source, position, column.is_categorical)
    if column.is_categorical and not isinstance(values, Levels | Times):
        values = numbers_as_levels(values.values)
    return NamedValues(name, values)


def _read_whole(source: Source, position: int, is_categorical: bool) -> Values:
    parts = [part.read(position, is_categorical) for _, part in source.iter_partitions()]
    return join_values(source.name(position), parts, is_categorical) if parts[1:] else parts[0]


def _read_values(by: Any, n_rows: int) -> NamedValues:
    name = getattr(by, "name", None)
    name = name if isinstance(name, str) and name else "group"
    source = open_source(by if is_frame(by) else {name: by})
    if (source.n_rows, source.n_columns) != (n_rows, 1):
        raise ValueError(
            f"by must be one column's name, or one value for each of the {n_rows:,} rows, but has "
            f"{source.n_rows * source.n_columns:,} values."
        )
    return _parse(str(source.name(0)), source.read(0, False))


def _parse(name: str, values: Values) -> NamedValues:
    """Read many different texts as any dates or numbers that they spell. A few are levels."""
    if isinstance(values, Levels) and len(values.levels) > _MOST_UNPARSED:
        shape = open_source({name: values.codes})
        values = infer_types(shape.with_reader(lambda *_: values), set())[0].read(0, False)
    return NamedValues(name, values)


def divide(column: NamedValues, rows: Array | slice) -> Groups:
    """Group some `rows` of a `column`: by level, by period, or by band of a number."""
    name, values = column.name, take_values(column.values, rows)
    if isinstance(values, Levels):
        return _by_level(name, values)
    if not isinstance(values, Times):
        numbers = np.ma.masked_where(values.values != values.values, values.values)
        return _by_band(name, numbers, lambda number: as_levels([number])[0])
    if values.kind == "date":
        return _by_period(name, values)
    times = np.ma.masked_invalid(values.microseconds)
    return _by_band(name, times, partial(_spell_time, values.kind))


def _by_level(name: str, values: Levels) -> Groups:
    declared = [level for order in (values.list_orders or list)() for level in order]
    found = {level for level in values.levels if level is not None}
    ordered = sorted(found, key=lambda level: (isinstance(level, str), level))
    keys = [level for level in dict.fromkeys([*declared, *ordered]) if level in found]
    places: dict[Any, int] = {level: at for at, level in enumerate(keys)}
    codes = np.array([*(places.get(level, -1) for level in values.levels), -1])[values.codes]
    if len(keys) <= _MOST_LEVELS:
        return Groups(name, [*keys], codes, bool(declared))
    sizes = np.bincount(codes + 1, minlength=len(keys) + 1)[1:]
    kept = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_LEVELS])
    renumbered = np.append(np.full(len(keys), len(kept)), -1)
    renumbered[kept] = np.arange(len(kept))
    return Groups(name, [*(keys[at] for at in kept), OTHER], renumbered[codes], False)


def _by_band(name: str, numbers: Array, spell: Callable[[Any], Hashable]) -> Groups:
    """Give each of a few values a group. Of more, make bands with about equal numbers of rows."""
    is_present, codes = ~np.ma.getmaskarray(numbers), np.full(len(numbers), -1)
    present = np.asarray(numbers)[is_present]
    if len(distinct := np.unique(present)) <= _MOST_VALUES:
        codes[is_present] = distinct.searchsorted(present)
        return Groups(name, [*map(spell, distinct.tolist())], codes, True)
    edges = _choose_edges(present[np.isfinite(present)], distinct)
    codes[is_present] = np.searchsorted(edges, present, "right")
    bounds = [None, *(str(spell(edge)) for edge in edges), None]
    return Groups(name, [*map(name_band, bounds[:-1], bounds[1:])], codes, True)


def _choose_edges(values: Array, distinct: Array) -> list[float]:
    """Return round numbers near the deciles. Each is the least value of its band."""
    deciles = np.quantile(values, np.arange(1, N_BANDS) / N_BANDS, method="inverted_cdf")
    # An edge lies above its decile, so that a value which most rows share ends a band.
    following = distinct[distinct.searchsorted(deciles, "right").clip(0, len(distinct) - 1)]
    edges = np.unique(following[np.isfinite(following)]).astype(np.float64)
    ends = np.unique([*edges, float(values.min()), float(values.max())])
    gaps = np.diff(ends, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:])[ends.searchsorted(edges)]
    pairs = zip(edges.tolist(), nearest.clip(1e-300, 1e300).tolist(), strict=True)
    return [round(edge, 1 - math.floor(math.log10(gap))) for edge, gap in pairs]


def _spell_time(kind: str, microseconds: float) -> str:
    return str(restore_times(kind, np.array([microseconds]), None).tolist()[0])


def _by_period(name: str, times: Times) -> Groups:
    """Use the shortest period of which there are not too many, on the clocks of the times' zone."""
    is_present, codes = ~np.isnan(times.microseconds), np.full(len(times.microseconds), -1)
    local = times.microseconds[is_present].astype(np.int64)
    if times.zone not in (None, "UTC") and len(local):
        local += find_offsets(local, find_zone(str(times.zone)))
    hours, inverse = np.unique(local // (DAY // 24), return_inverse=True)
    starts = {word: _find_starts(hours.astype("M8[h]"), unit) for word, unit in _PERIODS.items()}
    counts = {word: len(np.unique(found)) for word, found in starts.items()}
    fitting = [word for word in _PERIODS if counts[word] <= _MOST_VALUES] or ["year"]
    # Of those that divide the rows alike, the longest names them best.
    word = max(fitting, key=counts.__getitem__)
    firsts, places = np.unique(starts[word], return_inverse=True)
    codes[is_present] = places[inverse]
    return Groups(f"{word} of {name}", [_name_period(word, one) for one in firsts], codes, True)


def _find_starts(hours: Array, unit: str) -> Array:
    if unit == "W":
        return (hours + _THURSDAY_TO_MONDAY).astype("M8[W]") - _THURSDAY_TO_MONDAY
    return hours.astype(f"M8[{unit}]")


def _name_period(word: str, start: np.datetime64) -> str:
    if word == "quarter":
        year, _, month = str(start).rpartition("-")
        return f"{year} Q{(int(month) + 2) // 3}"
    return f"{str(start).replace('T', ' ')}:00" if word == "hour" else str(start)
