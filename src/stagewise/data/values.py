"""One column of a user's table, whichever library it came from: numbers, levels or times."""

import datetime
import decimal
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from stagewise.data.calendar import name_zone
from stagewise.jit import Array

Level = str | int | float


@dataclass(frozen=True)
class Numbers:
    """Numbers or booleans. NaN or a mask marks what is missing."""

    values: Array


@dataclass(frozen=True)
class Levels:
    """Text or categories, as each row's position in `levels`, or -1 where it is missing."""

    codes: Array
    levels: list[Level | None]
    """In any order. Some may be unused or equal, and None is missing too."""
    is_declared: bool = False
    """Whether its type, or the user, says that it is a category, whatever its text may spell."""
    list_orders: Callable[[], list[list[Level | None]]] | None = None
    """If its type is ordered: gives each chunk's declared levels, lowest first, used or not."""

    @cached_property
    def has_numbers(self) -> bool:
        return not {str, type(None)}.issuperset(map(type, self.levels))

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What its readers have worked out from it, for the next fold that reads it."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "memo"}


@dataclass(frozen=True)
class Times:
    """Dates, durations or times of day, in microseconds. Dates count from 1970 in UTC."""

    kind: str
    microseconds: Array
    zone: str | None = None


Values = Numbers | Levels | Times


def is_missing(value: Any) -> bool:
    """Recognise None, NaN, and pandas' NA and NaT, none of which but None equals itself."""
    same = value == value
    return value is None or not isinstance(same, bool | np.bool_) or not same


def is_all_missing(values: Values) -> bool:
    """Say whether a column holds nothing, in which case its type says nothing either."""
    if isinstance(values, Levels):
        if (first := values.codes[0]) >= 0 and values.levels[first] is not None:
            return False
        missing = np.array([*(level is None for level in values.levels), True])
        return bool(missing[values.codes].all())
    numbers = values.values if isinstance(values, Numbers) else values.microseconds
    parts = numbers[:1], numbers  # The first row nearly always decides it.
    return all((np.ma.getmaskarray(part) | np.isnan(np.asarray(part))).all() for part in parts)


def as_levels(values: Iterable[Any]) -> list[Level | None]:
    """Give each value the one form in which equal values compare equal and can be saved."""
    return [one if type(one) is str and one.isascii() else _as_level(one) for one in values]


def _as_level(value: Any) -> Level | None:
    if is_missing(value):
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, Real | decimal.Decimal) and not isinstance(value, np.timedelta64):
        return int(float(value)) if float(value).is_integer() else float(value)
    return unicodedata.normalize("NFC", str(value))  # An accent has two spellings in Unicode.


def numbers_as_levels(numbers: Array) -> Levels:
    """Take each distinct number for a level."""
    present, codes = ~np.ma.getmaskarray(numbers), np.full(len(numbers), -1)
    distinct, codes[present] = np.unique(np.asarray(numbers)[present], return_inverse=True)
    return Levels(codes, as_levels(distinct.tolist()))


def from_array(name: Hashable, column: Array, categorical: bool = False) -> Values:
    """Read a one-dimensional array of any type."""
    kind = column.dtype.kind
    if kind in "biuf":
        return Numbers(column)
    if kind in "Mm":
        times = np.asarray(column).astype(f"{kind}8[us]")
        missing = np.isnat(times) | np.ma.getmaskarray(column)
        microseconds = np.where(missing, np.nan, times.view(np.int64))
        return Times("date" if kind == "M" else "duration", microseconds)
    if kind not in "OUT":
        raise ValueError(f"Column {name!r} has type {column.dtype}, which cannot be used. Drop it.")
    return _from_objects(name, column.tolist(), categorical)


def from_instants(name: Hashable, instants: Array, zone: Any) -> Times:
    """Read NumPy dates in UTC, from a column that is in any library's `zone`."""
    times = from_array(name, instants)
    assert isinstance(times, Times)
    return Times("date", times.microseconds, name_zone(zone))


_FAMILIES: dict[str, Any] = {
    "text": str,
    "dates": datetime.date | np.datetime64,
    "durations": datetime.timedelta | np.timedelta64,
    "times of day": datetime.time,
    "numbers": Real | np.bool_ | decimal.Decimal,
}


def _from_objects(name: Hashable, objects: list[Any], categorical: bool) -> Values:
    positions: dict[Any, int] = {}
    try:
        codes = np.array([positions.setdefault(one, len(positions)) for one in objects], np.intp)
    except TypeError as error:
        raise _unusable(name, str(error)) from error
    present = [one for one in positions if not is_missing(one)]
    families = {_family(name, kind) for kind in set(map(type, present))}
    if categorical or ("text" in families and len(families) <= 2):  # Text may spell the other.
        return Levels(codes, as_levels(positions), categorical)
    if len(families) > 1:
        raise ValueError(
            f"Column {name!r} mixes {' and '.join(sorted(families))}. Give it one type, or list "
            "it in categorical_features."
        )
    missing = np.array([is_missing(one) for one in positions])
    if families <= {"numbers"}:
        numbers = [
            0 if gap else _as_level(one) for one, gap in zip(positions, missing, strict=True)
        ]
        array = np.array(numbers)
        array = array.astype(np.float64) if array.dtype == object else array
        return Numbers(np.ma.array(array[codes], mask=missing[codes]))
    microseconds = np.full(len(positions), np.nan)
    microseconds[~missing] = [_microseconds(one) for one in present]
    zones = [getattr(one, "tzinfo", None) for one in present]
    if None in zones and any(zones):
        raise ValueError(f"Column {name!r} mixes times with and without a zone. Give it one kind.")
    distinct = {id(zone): zone for zone in zones if zone}  # dateutil's zones cannot be hashed.
    names = set(map(name_zone, distinct.values()))
    zone = names.pop() if len(names) == 1 else "UTC"
    kind = {"dates": "date", "durations": "duration"}.get(families.pop(), "time")
    return Times(kind, microseconds[codes], zone if zones[0] and kind == "date" else None)


def _family(name: Hashable, kind: type) -> str:
    for family, members in _FAMILIES.items():
        if issubclass(kind, members):
            return family
    raise _unusable(name, f"a {kind.__name__}")


def _unusable(name: Hashable, found: str) -> TypeError:
    return TypeError(
        f"Column {name!r} cannot be used ({found}). Each value of the X argument must be a string, "
        "a number, a boolean, a date or a duration."
    )


def _microseconds(value: Any) -> float:
    if isinstance(value, datetime.time):
        return ((value.hour * 60 + value.minute) * 60 + value.second) * 1e6 + value.microsecond
    if getattr(value, "tzinfo", None):
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    is_duration = isinstance(value, _FAMILIES["durations"])
    return float(np.array(value, "m8[us]" if is_duration else "M8[us]").view(np.int64))
