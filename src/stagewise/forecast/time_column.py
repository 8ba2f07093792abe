"""Finds the column that puts rows in time order, and reads it."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stagewise.auto.fold_data import SAMPLE_ROWS
from stagewise.data.calendar import DAY
from stagewise.data.columns import DateColumn, DurationColumn, NumberColumn
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import split_words
from stagewise.data.source import Source, SourceRows, find_columns
from stagewise.dataset import Dataset
from stagewise.jit import Array

FEWEST_TIMES = 4
YEAR = 365.25 * DAY
_FEWEST_TIMES_FOUND, _MOST_MISSING, _MOST_CANDIDATES = 6, 0.05, 3
_LONGEST_IRREGULAR_SPAN, _LEAST_REGULAR_SHARE = 30 * YEAR, 0.8
_LEAST_LATE_SHARE = 0.01
"""Of the rows, in the last tenth of the period. Records stop abruptly, but birthdays thin out."""
_ATTRIBUTE_WORD = re.compile(
    r"dob|b(irth)?day|(dateof)?birth(date|day)?|born|hired?|found(ed|ing)|established|built"
    r"|expir\w*|maturity"
)
"""Words of dates that describe a person or a thing, rather than when its row was recorded."""


class Timeline(NamedTuple):
    """A time column's position, and the period that the training rows cover."""

    column: int
    start: float
    end: float

    def scale(self, times: Array) -> Array:
        """Return `times` as running from -1 to 0 over the period."""
        return (times - self.end) / (self.end - self.start)

    def unscale(self, times: Any) -> Any:
        """Return thresholds: the least values that are beyond some scaled `times`."""
        return np.nextafter(self.end + times * (self.end - self.start), np.inf)

    def read(self, schema: Schema, dataset: Dataset) -> Array:
        """Return the scaled time of each row in memory."""
        with np.errstate(over="ignore"):
            return self.scale(read_times(schema, self.column, dataset))


def read_times(schema: Schema, column: int, dataset: Dataset) -> Array:
    """Return a `column` of a `dataset` as float64."""
    if dataset.is_in_memory:
        return schema.reader(dataset.source)(column)[dataset.source_rows]
    rows = dataset.partitioned().source_rows()
    return np.concatenate(rows.map(lambda one: _read(schema, column, one)).gather())


def _read(schema: Schema, column: int, rows: SourceRows) -> Array:
    return rows.narrow(schema.reader(rows.source)(column))


def find_named_column(given: Any, source: Source) -> int | None:
    """Return the position of the column that `time_column` names, if it names one."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return None
    return find_columns("time_column", [given], source.labels)[0]


def require_times(schema: Schema, column: int, dataset: Dataset) -> None:
    """Refuse a named `column` that cannot put the rows in order."""
    name = schema.name(column)
    if not isinstance(schema.column(column), DateColumn | DurationColumn | NumberColumn):
        held = {"category": "text or categories", "time": "times of day", "ignored": "no times"}
        raise ValueError(
            f"time_column needs dates or numbers, but {name!r} holds "
            f"{held[schema.column(column).kind]}."
        )
    times = read_times(schema, column, dataset.load_sample(None, SAMPLE_ROWS))
    if (count := len(np.unique(usual_times(times)))) < FEWEST_TIMES:
        raise ValueError(
            f"time_column needs at least {FEWEST_TIMES} different times to validate on later "
            f"rows, but {name!r} has {count}."
        )


def list_candidates(dates: Mapping[Any, Array]) -> list[Hashable]:
    """Return the names of the `dates` that may say when a row was recorded, the likeliest first.

    Any other date of a row is that time plus a duration that varies, so it is more spread out.
    """
    spreads = {}
    for name, values in dates.items():
        times = usual_times(values)
        is_filled = len(times) >= (1 - _MOST_MISSING) * len(values)
        if is_filled and not _is_named_like_attribute(name) and _looks_recorded(times):
            spreads[name] = float(times.std())
    return sorted(spreads, key=spreads.__getitem__)[:_MOST_CANDIDATES]


def measure_timeline(
    schema: Schema, column: int, dataset: Dataset, sample: Dataset | None = None
) -> Timeline:
    """Return the period of all the rows of a `dataset`, short of any wild times."""
    sample = sample or dataset.load_sample(None, SAMPLE_ROWS)
    low, high = _find_fences(read_times(schema, column, sample))

    def find_ends(rows: SourceRows) -> Array:
        times = _read(schema, column, rows)
        times = times[(times >= low) & (times <= high)]
        return np.array([(-times).max(initial=-np.inf), times.max(initial=-np.inf)])

    ends = dataset.partitioned().source_rows().map(find_ends).reduce(np.maximum)
    return Timeline(column, -float(ends[0]), float(ends[1]))


def _find_fences(times: Array) -> tuple[float, float]:
    """Return the limits beyond which a time is a slip or a code, such as 9999-12-31."""
    if not len(finite := times[np.isfinite(times)]):
        return 0.0, 0.0
    low, high = np.quantile(finite, [0.02, 0.98], method="nearest").tolist()
    return low - (high - low), high + (high - low)


def usual_times(times: Array) -> Array:
    """Return the `times` that are neither missing nor wild."""
    low, high = _find_fences(times)
    return times[(times >= low) & (times <= high)]


def _is_named_like_attribute(name: Hashable) -> bool:
    return any(map(_ATTRIBUTE_WORD.fullmatch, split_words(name)))


def _looks_recorded(times: Array) -> bool:
    if len(distinct := np.unique(times)) < _FEWEST_TIMES_FOUND:
        return False
    span, gaps = distinct[-1] - distinct[0], np.diff(distinct)
    is_regular = np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.15) >= _LEAST_REGULAR_SHARE
    ends_abruptly = np.mean(times >= distinct[-1] - span / 10) >= _LEAST_LATE_SHARE
    return bool(ends_abruptly and (is_regular or span <= _LONGEST_IRREGULAR_SPAN))
