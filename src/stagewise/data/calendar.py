"""The calendar parts of dates."""

import datetime
import zoneinfo

import numpy as np

from stagewise.jit import Array

PARTS = "month", "weekday", "hour"
_HOUR, _EPOCH = 3_600_000_000, datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_QUARTER_HOUR, _DAY = _HOUR // 4, 24 * _HOUR
_INSTANTS_IN_RANGE = (
    -719_000 * _DAY,
    2_932_000 * _DAY,
)  # Within the years that Python's dates cover.


def find_zone(name: str) -> datetime.tzinfo:
    """Return the zone with an IANA name, or with a fixed offset such as `UTC+02:00`."""
    if name == "UTC":
        return datetime.UTC
    try:
        if name.removeprefix("UTC").startswith(("+", "-")):
            offset = datetime.datetime.strptime(name.removeprefix("UTC"), "%z").utcoffset()
            return datetime.timezone(offset or datetime.timedelta())
        return zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        raise ValueError(
            f"The time zone {name!r} is not known by name. Convert the column to a zone such as "
            "'Europe/Paris' or 'UTC'."
        ) from error


def calendar_parts(microseconds: Array, zone: str | None) -> list[Array]:
    """Return the month from 1, the weekday from Monday's 0, and the hour, on the zone's clocks."""
    missing = np.isnan(microseconds)
    local = np.where(missing, 0, microseconds).astype(np.int64)
    if zone not in (None, "UTC"):
        local += _offsets(local, find_zone(zone))
    hours = local // _HOUR
    months = (hours // 24).astype("M8[D]").astype("M8[M]").view(np.int64)
    parts = months % 12 + 1, (hours // 24 + 3) % 7, hours % 24
    return [np.where(missing, np.float32(np.nan), part.astype(np.float32)) for part in parts]


def _offsets(instants: Array, zone: datetime.tzinfo) -> Array:
    """Look offsets up by day, and by quarter of an hour on the days when the clocks change."""
    days = instants // _DAY * _DAY
    offsets = _look_up(days, zone)
    changing = offsets != _look_up(days + _DAY, zone)
    offsets[changing] = _look_up(instants[changing] // _QUARTER_HOUR * _QUARTER_HOUR, zone)
    return offsets


def _look_up(instants: Array, zone: datetime.tzinfo) -> Array:
    distinct, inverse = np.unique(instants.clip(*_INSTANTS_IN_RANGE), return_inverse=True)
    unit = datetime.timedelta(microseconds=1)
    found = ((_EPOCH + one * unit).astimezone(zone).utcoffset() for one in distinct.tolist())
    return np.array([offset // unit if offset else 0 for offset in found], np.int64)[inverse]
