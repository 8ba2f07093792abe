"""The calendar parts of dates, in integer arithmetic."""

import datetime
import functools

import numpy as np

from stagewise.data.calendar import (
    DAY,
    INSTANTS_IN_RANGE,
    MINUTE,
    calendar_parts,
    find_offsets,
    find_zone,
    list_changes,
)
from stagewise.export.onnx.graph import Graph, Tensor, count_reached
from stagewise.jit import Array

_CYCLE_DAYS, _LEAP_CYCLE_DAYS = 146_097, 1_461
"""The calendar repeats after 400 years, weekdays included. A leap day comes every four."""
_FIRST_DAY, _REGULAR_DAY, _MARCH_DAY = (
    np.array(["1800-01-01", "2100-01-01", "2000-03-01"], "M8[D]").view(np.int64).tolist()
)
"""No clocks changed before the first. From the second, they follow yearly rules."""
_DAYS_CHECKED = 3_653
_DAY_MINUTES, _DAYS_FROM_MARCH_TO_JANUARY = DAY // MINUTE, 306


def count_minutes(graph: Graph, instants: Tensor, zone: str | None) -> Tensor:
    """Turn microseconds since 1970 in UTC into whole minutes since 1970 on a zone's clocks."""
    if zone is not None:
        instants = graph.apply("Add", instants, _look_up_offsets(graph, instants, zone))
    return _divide_down(graph, instants, MINUTE)


def find_part(graph: Graph, minutes: Tensor, part: str) -> Tensor:
    """Return one of the parts that `calendar_parts` does."""
    if part in ("hour", "minute of day"):
        minute = graph.apply("Mod", minutes, _DAY_MINUTES)
        return graph.apply("Div", minute, 60) if part == "hour" else minute
    days = _divide_down(graph, minutes, _DAY_MINUTES)
    if part == "weekday":
        return graph.apply("Mod", graph.apply("Add", days, 3), 7)
    since_march = _count_days_since_march(graph, days)
    # From March 1999 to the leap day of 2000.
    [table] = calendar_parts((_MARCH_DAY - 366.0 + np.arange(366)) * DAY, None, [part])
    found = graph.apply("Gather", table.astype(np.int64), since_march)
    if part != "day of year":
        return found
    # After a leap day, the rest of the calendar year is one day further on than in 1999.
    end_of_february = graph.apply("Sub", graph.apply("Sub", days, since_march), 1)
    leap_days = graph.apply("Sub", _count_days_since_march(graph, end_of_february), 364)
    is_same_year = graph.apply("Less", since_march, _DAYS_FROM_MARCH_TO_JANUARY)
    return graph.apply("Where", is_same_year, graph.apply("Add", found, leap_days), found)


def _count_days_since_march(graph: Graph, days: Tensor) -> Tensor:
    """Years that begin in March end with their leap day, so each period's odd day comes last."""
    days = graph.apply("Mod", graph.apply("Sub", days, _MARCH_DAY), _CYCLE_DAYS)
    for four_periods in _CYCLE_DAYS, _LEAP_CYCLE_DAYS:  # The day of the century, then of the year.
        quarters = graph.apply("Add", graph.apply("Mul", days, 4), 3)
        days = graph.apply("Div", graph.apply("Mod", quarters, four_periods), 4)
    return days


def _divide_down(graph: Graph, values: Tensor, divisor: int) -> Tensor:
    """Round down, where ONNX's division rounds towards zero."""
    multiples = graph.apply("Sub", values, graph.apply("Mod", values, divisor))
    return graph.apply("Div", multiples, divisor)


def _look_up_offsets(graph: Graph, instants: Tensor, zone: str) -> Tensor:
    changes, offsets = _list_all_changes(zone)
    if not len(changes):
        return graph.constant(offsets[0])
    start, last = _REGULAR_DAY * DAY, INSTANTS_IN_RANGE[1]
    instants = graph.apply("Where", graph.apply("Less", instants, last), instants, last)
    phase = graph.apply("Mod", graph.apply("Sub", instants, start), _CYCLE_DAYS * DAY)
    is_early = graph.apply("Less", instants, start)
    instants = graph.apply("Where", is_early, instants, graph.apply("Add", phase, start))
    return graph.apply("Gather", offsets, count_reached(graph, instants, changes))


@functools.cache
def _list_all_changes(name: str) -> tuple[Array, Array]:
    """Return when the clocks change, up to the end of one regular cycle, and each offset."""
    zone = find_zone(name)
    if isinstance(zone, datetime.timezone):
        return np.empty(0, np.int64), find_offsets(np.zeros(1, np.int64), zone)
    days = np.arange(_FIRST_DAY, _REGULAR_DAY + _CYCLE_DAYS + _DAYS_CHECKED) * DAY
    daily = find_offsets(days, zone)
    repeats = (daily[-_DAYS_CHECKED:] == daily[_REGULAR_DAY - _FIRST_DAY :][:_DAYS_CHECKED]).all()
    if not repeats or daily[0] != find_offsets(np.array(INSTANTS_IN_RANGE[:1]), zone)[0]:
        raise ValueError(
            f"The clocks of the time zone {name!r} follow no rule that an ONNX graph can hold. "
            "Convert the column to 'UTC', and fit again."
        )
    return list_changes(days, zone)
