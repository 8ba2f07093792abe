"""Time zones, the calendar parts of dates, and times as microseconds."""

import datetime
import re
import zoneinfo
from collections.abc import Callable, Sequence

import numpy as np

from stagewise.jit import Array

PARTS = "month", "weekday", "hour"
"""The calendar parts that a date has by default."""
ALL_PARTS = *PARTS, "day of month", "day of year", "minute of day"
MINUTE, _EPOCH = 60_000_000, datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_QUARTER_HOUR, HOUR, DAY = 15 * MINUTE, 60 * MINUTE, 24 * 60 * MINUTE
INSTANTS_IN_RANGE = -719_000 * DAY, 2_932_000 * DAY
"""Within the years that Python's dates cover."""
_UTC_NAMES = "UTC", "ETC/UTC", "Z"
_OFFSET = re.compile(r"(?:UTC)?([+-])([01]\d|2[0-3])(?::?([0-5]\d))?")
_FORMULAS: dict[str, Callable[[Array], Array]] = {
    "month": lambda local: _find_periods(local, "M").view(np.int64) % 12 + 1,
    "weekday": lambda local: (local // DAY + 3) % 7,  # 1970 began on a Thursday.
    "hour": lambda local: local // HOUR % 24,
    "day of month": lambda local: _number_days(local, "M"),
    "day of year": lambda local: _number_days(local, "Y"),
    "minute of day": lambda local: local % DAY // MINUTE,
}
"""Each part, from the microseconds since 1970 on a zone's clocks."""


def name_zone(zone: datetime.tzinfo | str) -> str:
    """Return the name that `find_zone` knows for any library's `zone`, or else a description."""
    if isinstance(zone, str):
        if found := _OFFSET.fullmatch(zone):
            sign, hours, minutes = found.groups("0")
            offset = datetime.timedelta(hours=int(hours), minutes=int(minutes))
            return str(datetime.timezone(-offset if sign == "-" else offset))
        return "UTC" if zone.upper() in _UTC_NAMES else zone
    # The first is zoneinfo's attribute, and the second is that of pytz.
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name_zone(name)
    if (fixed := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(fixed))
    # dateutil shows only the file that it read.
    path = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", repr(zone))
    return name_zone(path[1]) if path else str(zone)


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


def calendar_parts(
    microseconds: Array, zone: str | None, parts: Sequence[str] = PARTS
) -> list[Array]:
    """Return each of `parts` on the zone's clocks. Months and days count from 1, the rest from 0.

    The week begins on Monday.
    """
    missing = np.isnan(microseconds)
    local = np.where(missing, 0, microseconds).astype(np.int64)
    if parts and zone not in (None, "UTC"):
        local += find_offsets(local, find_zone(zone))
    found = (_FORMULAS[part](local).astype(np.float32) for part in parts)
    return [np.where(missing, np.float32(np.nan), values) for values in found]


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


def find_offsets(instants: Array, zone: datetime.tzinfo) -> Array:
    """Look offsets up by day, and by quarter of an hour on the days when the clocks change."""
    days = instants // DAY * DAY
    offsets = _look_up(days, zone)
    changing = offsets != _look_up(days + DAY, zone)
    offsets[changing] = _look_up(instants[changing] // _QUARTER_HOUR * _QUARTER_HOUR, zone)
    return offsets


def list_changes(days: Array, zone: datetime.tzinfo) -> tuple[Array, Array]:
    """Return when the clocks change between some midnights in a row, and the offsets in between."""
    changing = days[np.flatnonzero(np.diff(find_offsets(days, zone))), np.newaxis]
    instants = np.append(days[0], changing + np.arange(0, DAY + 1, _QUARTER_HOUR))
    offsets = find_offsets(instants, zone)
    firsts = np.flatnonzero(np.diff(offsets)) + 1
    return instants[firsts], offsets[np.append(0, firsts)]


def _find_periods(local: Array, unit: str) -> Array:
    """Return the month or year of each time, by NumPy's letter for that `unit`."""
    return (local // DAY).astype("M8[D]").astype(f"M8[{unit}]")


def _number_days(local: Array, unit: str) -> Array:
    return local // DAY - _find_periods(local, unit).astype("M8[D]").view(np.int64) + 1


def _look_up(instants: Array, zone: datetime.tzinfo) -> Array:
    distinct, inverse = np.unique(instants.clip(*INSTANTS_IN_RANGE), return_inverse=True)
    unit = datetime.timedelta(microseconds=1)
    found = ((_EPOCH + one * unit).astimezone(zone).utcoffset() for one in distinct.tolist())
    return np.array([offset // unit if offset else 0 for offset in found], np.int64)[inverse]
