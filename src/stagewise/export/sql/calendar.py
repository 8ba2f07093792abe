"""The calendar parts of dates, on the clocks of the fit's zone."""

import datetime

import numpy as np

from stagewise.data.calendar import DAY, HOUR, find_zone, list_changes
from stagewise.export.sql.dialect import Dialect, Field
from stagewise.export.sql.searching import search

_FIRST_YEAR, _LAST_YEAR = 1900, 2099


def local_time(dialect: Dialect, field: Field, instant: str) -> str:
    """Return what the zone's clocks show at an instant. Both are in microseconds.

    The query lists the changes of the clocks, since an engine's own list may differ or be absent.
    """
    zone, whole = find_zone(field.column.zone or "UTC"), f"CAST({instant} AS BIGINT)"
    if isinstance(zone, datetime.timezone):
        return f"{whole} + {zone.utcoffset(None) // datetime.timedelta(microseconds=1)}"
    start, end = np.array([str(_FIRST_YEAR), str(_LAST_YEAR + 1)], "M8[us]").view(np.int64)
    changes, offsets = list_changes(np.arange(start, end + 1, DAY), zone)
    offset = search(instant, list(map(str, changes)), offsets.tolist())
    beyond = dialect.fail(
        f"Column {field.name!r} has a date outside the years {_FIRST_YEAR} to {_LAST_YEAR}, for "
        f"which the query knows the clocks of {field.column.zone}. In seconds since 1970 it is ",
        f"{whole} {dialect.quotient} 1000000",
    )
    is_known = f"{instant} BETWEEN {start} AND {end - 1} OR {instant} IS NULL"
    return f"CASE WHEN {is_known} THEN {whole} + {offset} ELSE {beyond} END"


def calendar_part(dialect: Dialect, part: str, local: str) -> str:
    """Return the month, weekday or hour of a local time."""
    if part == "month":
        return dialect.month(f"({local} - {_remainder(local, DAY)})")
    if part == "weekday":  # 1970 began on a Thursday.
        return f"{_remainder(f'({local} + {3 * DAY})', 7 * DAY)} {dialect.quotient} {DAY}"
    return f"{_remainder(local, DAY)} {dialect.quotient} {HOUR}"


def _remainder(number: str, divisor: int) -> str:
    """SQL's own is negative before 1970."""
    return f"({number} % {divisor} + {divisor}) % {divisor}"
