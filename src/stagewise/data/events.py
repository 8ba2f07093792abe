"""Checks survival targets: a time for each row, and whether its event was seen."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from stagewise.data.frames import as_frame, plain_series
from stagewise.data.source import is_frame, keep_types
from stagewise.data.targets import as_numbers
from stagewise.jit import Array


def read_outcomes(y: Any, n_rows: int) -> Array:
    """Return a column of times, and one with 1 for an event and 0 for a censored row."""
    first, second = _split_columns(y)
    times = read_times("y's time column", first, n_rows)
    return np.column_stack([times, _read_events(second, times)])


def _split_columns(y: Any) -> list[Any]:
    """Return the times and the events apart, since one array could not hold both of their types."""
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    if isinstance(y, Mapping):
        columns = list(y.values())
    elif is_frame(y):
        columns = [plain_series(column).to_numpy() for column in as_frame(y).iter_columns()]
    elif (array := np.asanyarray(keep_types(y))).dtype.names:
        # scikit-survival puts a boolean event first.
        columns = sorted((array[name] for name in array.dtype.names), key=lambda c: c.dtype == bool)
    else:
        columns = list(array.T) if array.ndim == 2 else [array]
    if len(columns) != 2:
        raise ValueError(
            f"y must have two columns, the time and then the event, but has {len(columns):,}. "
            'Pass, for instance, table[["time", "event"]] or np.column_stack([time, event]).'
        )
    return columns


def read_times(name: str, values: Any, n_rows: int) -> Array:
    """Return times from zero up. Durations are counted in days."""
    array, day = np.asanyarray(values), np.timedelta64(1, "D")
    if array.dtype.kind == "M":
        raise ValueError(f"{name} holds dates. Subtract each row's start, to give durations.")
    if array.dtype.kind == "m":
        values = array / day
    elif array.dtype == object and array.ndim == 1:
        values = [
            time / day if isinstance(time, timedelta | np.timedelta64) else time for time in array
        ]
    times = as_numbers(name, values, (n_rows,)).astype(np.float64)
    if negative := np.count_nonzero(times < 0):
        raise ValueError(
            f"{name} has {negative:,} negative values, such as {times.min():g}. Times must be >= 0."
        )
    return times


def _read_events(values: Any, times: Array) -> Array:
    could_be_swapped = np.isin(times, (0, 1)).all()
    swap = "The columns look swapped: the time comes first, and then the event."
    if could_be_swapped and np.asarray(values).dtype.kind == "m":
        raise ValueError(f"y's event column holds durations. {swap}")
    events = as_numbers("y's event column", values, times.shape)
    if len(others := events[(events != 0) & (events != 1)]):
        advice = "Compare it with the code of the event, as in status == 2."
        raise ValueError(
            "y's event column must be 1 or True for an event and 0 or False for a censored row, "
            f"but has {len(others):,} other values, such as {others[0]:g}. "
            + (swap if could_be_swapped else advice)
        )
    return events
