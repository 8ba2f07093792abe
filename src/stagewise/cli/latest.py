"""Makes `--test-size` hold out the latest rows of a table that has a time column."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from stagewise.data.source import find_columns, open_source
from stagewise.data.values import Numbers, Times
from stagewise.folds import split_by_time
from stagewise.forecast.time_column import FEWEST_TIMES, list_candidates, usual_times
from stagewise.jit import Array


class TimeSplit(NamedTuple):
    """A time column, and the first of its times that is held out."""

    name: str
    first: float
    text: str
    """That time, as the file has it."""

    def is_late(self, table: pl.DataFrame) -> Array:
        """Say which of the rows of a `table` are that late."""
        return _read_times(table[self.name]) >= self.first

    def describe(self) -> str:
        """Say what was held out, and the way to hold out otherwise."""
        return (
            f"Held out the latest rows, from {self.name} = {self.text} on, since models are used "
            "on later rows. The model has not learnt from them: before using it, fit again without "
            "--test-size. For a random split, pass --time-column none."
        )


def list_time_columns(head: pl.DataFrame, model: Any) -> list[str]:
    """Return the columns that may be the time column of a `model`, given any rows of its table."""
    if model.time_column is None:
        return []
    if model.time_column != "auto":
        return [head.columns[find_columns("time_column", [model.time_column], head.columns)[0]]]
    dates = head.select(pl.selectors.date() | pl.selectors.datetime())
    return dates.columns if model._forecasts else []


def find_time_split(table: pl.DataFrame, share: float, model: Any) -> TimeSplit | None:
    """Find where the latest `share` begins, in a `table` of the `list_time_columns`."""
    times = {name: _read_times(table[name]) for name in table.columns}
    names = list_candidates(times) if model.time_column == "auto" else table.columns
    for name in map(str, names):
        if len(np.unique(usual_times(times[name]))) >= FEWEST_TIMES:
            for _, test in split_by_time(times[name], None, [(1 - share, 1.0)]):
                first = int(test[times[name][test].argmin()])
                text = str(table[first, name]).removesuffix(" 00:00:00")
                return TimeSplit(name, float(times[name][first]), text)
    return None


def _read_times(column: pl.Series) -> Array:
    values = open_source(column.to_frame()).read(0, False)
    if isinstance(values, Numbers):
        return np.ma.filled(values.values.astype(np.float64), np.nan)
    return values.microseconds if isinstance(values, Times) else np.full(len(column), np.nan)
