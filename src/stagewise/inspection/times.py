"""Turns microseconds back into dates, durations and times of day."""

import datetime

import numpy as np

from stagewise.data.calendar import find_zone
from stagewise.jit import Array


def restore_times(kind: str, microseconds: Array, zone: str | None) -> Array:
    """Return NumPy's times where it has a type for them, and otherwise Python's or None."""
    missing = np.isnan(microseconds)
    whole = np.where(missing, np.iinfo(np.int64).min, microseconds).astype(np.int64)  # That is NaT.
    times = whole.view("m8[us]" if kind == "duration" else "M8[us]")
    if kind != "time" and zone is None:
        return times
    clocks = None if zone is None else find_zone(zone)

    def restore(time: datetime.datetime) -> datetime.datetime | datetime.time:
        return time.replace(tzinfo=datetime.UTC).astimezone(clocks) if clocks else time.time()

    return np.array([None if time is None else restore(time) for time in times.tolist()], object)
