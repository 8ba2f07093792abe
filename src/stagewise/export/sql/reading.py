"""SQL that reads a column as `predict` does: missing codes, levels and calendar parts."""

import datetime
from typing import NamedTuple

import numpy as np

from stagewise.data.calendar import DAY, HOUR, MINUTE, find_zone, list_changes
from stagewise.data.cell_formats import NumberFormat
from stagewise.data.columns import Column, LevelColumn, TemporalColumn
from stagewise.export.fields import Field, list_keys
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.syntax import search

_EXACT, _STRIPPED = " =", " ~"
"""These begin the keys of two of the three lookups. No key of the third begins with a space."""
_FIRST_YEAR, _LAST_YEAR = 1900, 2099
_CLOCK_UNITS = {"hour": HOUR, "minute of day": MINUTE}


def read_numbers(dialect: Dialect, field: Field[Column], as_whole: bool = False) -> str:
    """Read a column of numbers, as doubles or `as_whole` numbers of 64 bits."""
    number = dialect.read_number(field.name)
    read, codes = dialect.read_whole(field.name) if as_whole else number, field.missing("number")
    cases = _text_cases(dialect, field)
    if isinstance(field.cell_format, NumberFormat) and field.cell_format.decimal == ",":
        wrong = dialect.refuse(field.name, "numbers, since a point in its text parted thousands")
        has_point = dialect.contains(dialect.read_text(field.name), "'.'")
        cases.append(f"WHEN {has_point} THEN {wrong}")
    large = [code for code in codes if as_whole and _is_large(code)]
    cases += _code_cases(dialect, read, list(map(dialect.level, large)))
    small = [code for code in codes if code not in large]
    cases += _code_cases(dialect, number, [dialect.number(float(code)) for code in small])
    return _choose(cases + _single_cases(dialect, field), read)


def read_levels(dialect: Dialect, field: Field[LevelColumn]) -> str:
    """Read a category. Text that means missing is left to `find_level_keys`."""
    read = dialect.read_level(field)
    if "numbers" not in field.column.families:
        return read
    cases = [] if "text" in field.column.families else _text_cases(dialect, field)
    codes = [code if _is_large(code) else float(code) for code in field.missing("number")]
    cases += _code_cases(dialect, read, list(map(dialect.level, codes)))
    return _choose(cases + _single_cases(dialect, field), read)


def read_times(dialect: Dialect, field: Field[TemporalColumn]) -> str:
    """Read dates, durations or times of day as microseconds."""
    # The model holds times as doubles, which skip microseconds in far centuries.
    read = f"CAST({dialect.read_time(field)} AS {dialect.double})"
    codes = list(map(dialect.number, field.missing(field.column.kind)))
    return _choose(_text_cases(dialect, field) + _code_cases(dialect, read, codes), read)


def _is_large(code: float) -> bool:
    """Say whether `code` is an integer of 64 bits that a double may not hold."""
    return isinstance(code, int) and abs(code) >= 2**53 and -(2**63) <= code < 2**63


def _text_cases(dialect: Dialect, field: Field[Column]) -> list[str]:
    codes = list(map(dialect.text, field.table_format.missing))
    return _code_cases(dialect, dialect.strip(dialect.read_text(field.name)), codes)


def _single_cases(dialect: Dialect, field: Field[Column]) -> list[str]:
    """Find the codes in a column of float32, which holds -999.9 as another number."""
    codes = np.array(field.missing("number"), np.float64)
    with np.errstate(over="ignore"):
        rounded = codes.astype(np.float32)
    spelt = list(map(dialect.number, rounded[rounded != codes].tolist()))
    single = dialect.read_single(field.name)
    return _code_cases(dialect, single, spelt) if single else []


def _code_cases(dialect: Dialect, value: str, codes: list[str]) -> list[str]:
    return [f"WHEN {dialect.is_among(value, codes)} THEN NULL"] if codes else []


def _choose(cases: list[str], otherwise: str) -> str:
    return f"CASE {' '.join(cases)} ELSE {otherwise} END" if cases else otherwise


class LevelKeys(NamedTuple):
    """How a query finds the level of a value."""

    key: str
    """SQL for the value's key, which is NULL if it is missing."""
    spellings: list[list[str]]
    """Each level's keys, as SQL."""
    order: list[int]
    """The levels' positions, by ascending key."""


def find_level_keys(dialect: Dialect, field: Field[LevelColumn], value: str) -> LevelKeys:
    """Return the keys of a category, given the name of the `value` that `read_level` made."""
    levels = field.column.levels
    numbers = {at: level for at, level in enumerate(levels) if not isinstance(level, str)}
    spellings: list[list[str]] = [[] for _ in levels]
    for at, number in numbers.items():
        spellings[at].append(dialect.level(number))
    order = sorted(numbers, key=numbers.__getitem__)
    if "text" not in field.column.families:
        return LevelKeys(value, spellings, order)

    keys, text = list_keys(field.column), dialect.level_text(value)
    stripped = dialect.strip(text)
    listed = [
        (form, at) for at in keys.lowered.values() for form in dialect.lower_forms(str(levels[at]))
    ]
    cases = []
    if missing := dialect.text_forms(field.missing_texts):
        cases.append(f"WHEN {stripped} IN ({', '.join(map(dialect.text, missing))}) THEN NULL")
    for mark, tested, entries in (_EXACT, text, keys.exact), (_STRIPPED, stripped, keys.stripped):
        forms = {form: at for key, at in entries.items() for form in dialect.text_forms([key])}
        listed += [(mark + form, at) for form, at in forms.items() if at < len(levels)]
        if forms:
            among = ", ".join(map(dialect.text, forms))
            cases.append(f"WHEN {tested} IN ({among}) THEN '{mark}' || {tested}")
    for form, at in sorted(listed):
        spellings[at].append(dialect.level(form))
        order.append(at)
    key = _choose(cases, dialect.lower(stripped, set("".join(keys.lowered))))
    return LevelKeys(dialect.level_key(value, key), spellings, list(dict.fromkeys(order)))


def local_time(dialect: Dialect, field: Field[TemporalColumn], instant: str) -> str:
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
    """Return one of the parts that `calendar_parts` does, of a `local` time."""
    if part in _CLOCK_UNITS:
        return f"{_remainder(dialect, local, DAY)} {dialect.quotient} {_CLOCK_UNITS[part]}"
    if part == "weekday":  # 1970 began on a Thursday.
        since_monday = _remainder(dialect, f"({local} + {3 * DAY})", 7 * DAY)
        return f"{since_monday} {dialect.quotient} {DAY}"
    return dialect.date_part(part, f"({local} - {_remainder(dialect, local, DAY)})")


def _remainder(dialect: Dialect, number: str, divisor: int) -> str:
    """Avoid SQL's remainder, which is negative before 1970."""
    return dialect.remainder(f"({dialect.remainder(number, divisor)} + {divisor})", divisor)
