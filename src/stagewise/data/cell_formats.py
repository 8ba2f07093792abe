"""The ways in which text spells numbers, booleans, dates and times of day.

The parsers use only the standard library: Polars hangs in a forked child, and is slow on one row.
They are given a column's distinct cells, without surrounding spaces.
"""

import contextlib
import datetime
import functools
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from stagewise.data.values import Numbers, Times, Values
from stagewise.jit import Array

MISSING_WORDS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "None"]
) | {"\\N"}
"""Missing among numbers and dates. Among words they are levels."""
CURRENCIES = "US$", "R$", "USD", "EUR", "GBP", "CHF", *"$€£¥₹"
ISO_DATE = "%Y-%m-%d"
_MONTH_FORMATS = "%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%B %Y", "%B-%Y"
DATE_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")),
    *("%y-%m-%d", "%d-%B-%Y", "%d-%B-%y", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"),
    *("%a, %d %B %Y", "%d%B%Y"),
    *_MONTH_FORMATS,
)
_YEARS_OF_MONTHS = range(1800, 2201)
"""Outside these years, `1234-01` is likelier to be a code than a month."""

_GROUP_MARKS = " \u00a0\u2009\u202f'’"
_SPACE = "[ \u00a0\u2009\u202f]*"
_UNIT = re.compile(rf"\d{_SPACE}([^\W\d_°]|°)((?:[^\W\d_]|[ .²³]|/\d*){{0,11}}[23]?)$")
_CLOCK = re.compile(
    r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([AaPp])[Mm])?"
    r"\s*(Z|UTC|GMT|([+-])([01]\d)(?::?([0-5]\d))?)?"
)
_DAY_AND_CLOCK = re.compile(r"(?:T|,? +)(?=\d\d?:)")
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH, _MICROSECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)


class Parsed(NamedTuple):
    """Cells as numbers, or as microseconds. Both arrays have an entry for each cell."""

    values: Array
    fits: Array
    """False where a cell is not in the format, and its value means nothing."""
    zone: str | None = None

    def to_values(self, kind: str) -> Values:
        """Return a column of the format's `kind`, in which cells that do not fit are missing."""
        if self.values.dtype.kind != "f":
            return Numbers(np.ma.array(self.values, mask=~self.fits))
        values = np.where(self.fits, self.values, np.nan)
        return Numbers(values) if kind == "number" else Times(kind, values, self.zone)


@dataclass(frozen=True)
class NumberFormat:
    """Numbers with any sign, groups of thousands, exponent or percent sign. `(5)` is -5."""

    kind: ClassVar[str] = "number"
    decimal: str | None = None
    """A point or a comma, or None if only whole numbers were seen."""
    unit: str = ""
    """A currency sign, which a cell may lack, or a word such as `km`, which only zero may lack."""
    has_groups: bool = field(default=False, compare=False)
    """Whether any cell had groups of thousands. They are read in any case."""

    def parse(self, cells: Sequence[str]) -> Parsed:
        matches = map(_compile(self).fullmatch, cells)
        fits = np.fromiter(map(bool, matches), bool, len(cells))
        # One long string is cleaned many times faster than each cell is.
        text = "\n".join(itertools.compress(cells, fits.tolist()))
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        if "-\n" in text or text.endswith("-"):
            text = re.sub(r"(?m)^(.+)-$", r"-\1", text)
        numbers = _to_numbers(text)
        values = np.zeros(len(cells), numbers.dtype)
        values[fits] = numbers
        return Parsed(values, fits)

    @property
    def replacements(self) -> dict[str, str]:
        """What turns a cell that fits into a plain number, in order."""
        dropped = [self.unit + "s", self.unit] * bool(self.unit) + [*_GROUP_MARKS, ")"]
        marks = {".": {",": ""}, ",": {".": "", ",": "."}}.get(self.decimal or "", {})
        return dict.fromkeys(dropped, "") | marks | {"(": "-", "−": "-", "%": "e-2"}

    @property
    def pattern(self) -> str:
        """The regular expression of a whole cell, in a syntax that Polars shares."""
        group = f"[{_GROUP_MARKS}{ {'.': ',', ',': '.'}.get(self.decimal or '', '') }]"
        digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
        if self.decimal:
            digits = rf"(?:{digits}(?:[{self.decimal}]\d*)?|[{self.decimal}]\d+)"
        number = rf"{digits}(?:[eE][+-]?\d+)?"
        unit = re.sub(r"([$.])", r"[\1]", self.unit) + ("" if self.unit in CURRENCIES else "s?")
        if self.unit in CURRENCIES:
            size = f"(?:(?:{unit}{_SPACE})?{number}|{number}{_SPACE}{unit})"
            return rf"[+−-]?{size}|{unit}{_SPACE}[−-]{number}|\({size}\)|{size}-"
        if self.unit:
            return f"[+−-]?{number}{_SPACE}{unit}|0"
        size = f"(?:{number}|{digits}{_SPACE}%|(?i:inf(?:inity)?))"
        return rf"[+−-]?{size}|\({size}\)|{size}-"


@dataclass(frozen=True)
class BooleanFormat:
    """`true` and `false`, in any case."""

    kind: ClassVar[str] = "number"

    def parse(self, cells: Sequence[str]) -> Parsed:
        words = [cell.lower() for cell in cells]
        values = np.array([word == "true" for word in words], bool)
        return Parsed(values, np.array([word in ("true", "false") for word in words], bool))


@dataclass(frozen=True)
class DateFormat:
    """A day in the `strptime` format `day` or as `2030-12-31`, with any time and UTC offset.

    If any cell has an offset the column is in UTC, and cells without one do not fit.
    """

    kind: ClassVar[str] = "date"
    day: str = ISO_DATE

    def parse(self, cells: Sequence[str]) -> Parsed:
        pieces = [_DAY_AND_CLOCK.split(cell, 1) for cell in cells]
        days = [piece[0] for piece in pieces]
        clocks = [piece[1] if len(piece) > 1 else "0:00" for piece in pieces]
        midnights = {day: self._parse_day(day) for day in set(days)}
        times = {clock: _parse_clock(clock) for clock in set(clocks)}
        values = np.fromiter(map(midnights.__getitem__, days), float, len(cells))
        values += np.fromiter((times[clock][0] for clock in clocks), float, len(cells))
        if not any(has_offset for _, has_offset in times.values()):
            return Parsed(values, ~np.isnan(values))
        has_offset = np.array([times[clock][1] for clock in clocks])
        return Parsed(values, ~np.isnan(values) & has_offset, "UTC")

    def _parse_day(self, text: str) -> float:
        short_names = self.day.replace("%B", "%b")
        for layout in dict.fromkeys([self.day, short_names, ISO_DATE]):
            with contextlib.suppress(ValueError, re.error):
                day = datetime.datetime.strptime(text, layout).replace(tzinfo=None)
                if layout not in _MONTH_FORMATS or day.year in _YEARS_OF_MONTHS:
                    return (day - _EPOCH) // _MICROSECOND
        return np.nan


@dataclass(frozen=True)
class TimeFormat:
    """A time of day, on a clock of 12 or 24 hours."""

    kind: ClassVar[str] = "time"

    def parse(self, cells: Sequence[str]) -> Parsed:
        values, has_offset = np.array(list(map(_parse_clock, cells)), float).reshape(-1, 2).T
        return Parsed(values, ~np.isnan(values) & (has_offset == 0))


@dataclass(frozen=True)
class TextFormat:
    """Levels. A model records this only of a text file's columns, where a blank is missing."""

    kind: ClassVar[str] = "category"
    na_is_missing: bool = False
    """Whether `NA` means missing, as in a file from R, or is a word, as for Namibia."""


ValueFormat = NumberFormat | BooleanFormat | DateFormat | TimeFormat
CellFormat = ValueFormat | TextFormat


@dataclass(frozen=True)
class TableFormat:
    """How a model's training table was read, which is how later tables are read too."""

    columns: Mapping[Hashable, CellFormat] = field(default_factory=dict)
    """The columns that came as text, by name or else by position. A file's target is among them."""
    missing: tuple[str, ...] = ()
    """The codes that the user said mean missing, such as `-999`."""
    separator: str | None = None
    has_header: bool = True

    def missing_texts(self, name: Hashable) -> list[str]:
        """Return the texts that mean missing among the levels of column `name`."""
        if not isinstance(text := self.columns.get(name), TextFormat):
            return list(self.missing)
        return [*self.missing, "", *["NA"] * text.na_is_missing]

    def missing_values(self, name: Hashable, kind: str) -> list[float]:
        """Return the numbers, or microseconds, that mean missing in a column of some `kind`."""
        plain = {"number": NumberFormat("."), "date": DateFormat(), "time": TimeFormat()}.get(kind)
        values: dict[int, float] = {}
        for cell_format in (plain, self.columns.get(name)) if self.missing else ():
            if isinstance(cell_format, ValueFormat) and cell_format.kind == kind:
                for place, code in enumerate(self.missing):
                    if (parsed := cell_format.parse([code])).fits[0]:
                        values[place] = parsed.values.item()
        return list(values.values())


@functools.lru_cache(100)
def _compile(number_format: NumberFormat) -> re.Pattern[str]:
    return re.compile(number_format.pattern)


def find_unit(cells: Sequence[str]) -> str:
    """Return the commonest currency sign or word after a number, or "" if there is none."""
    units = Counter(sign for cell in cells for sign in CURRENCIES if sign in cell)
    words = ("".join(found.groups()) for found in map(_UNIT.search, cells) if found)
    words = (word for word in words if word not in CURRENCIES)
    # `1 day` and `2 days` have one unit, but `ms` is no plural.
    units.update(word.removesuffix("s") if len(word) > 2 else word for word in words)
    return max(units, key=units.__getitem__, default="")


def find_date_formats(cells: Sequence[str]) -> list[DateFormat]:
    """Return the usual formats that have the same marks, words and numbers as any of `cells`."""
    if all(map(_ISO_START.match, cells)):  # Every format reads those alike.
        return [DateFormat()]
    shapes = {_shape(_DAY_AND_CLOCK.split(cell, 1)[0]) for cell in cells}
    return [DateFormat(day) for day in DATE_FORMATS if _shape_of_format(day) in shapes]


def _shape(day: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", " ".join(day.split())))


@functools.cache
def _shape_of_format(day: str) -> str:
    return _shape(_EPOCH.strftime(day))


def _parse_clock(text: str) -> tuple[float, bool]:
    """Return the microseconds from midnight in UTC, or NaN, and whether there is an offset."""
    if (found := _CLOCK.fullmatch(text)) is None:
        return np.nan, False
    hour, minute, second, half, offset, sign, hours_ahead, minutes_ahead = found.groups()
    if int(hour) > (12 if half else 23):
        return np.nan, False
    hours = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
    minutes = 60 * hours + int(minute)
    if sign:
        minutes -= int(f"{sign}1") * (60 * int(hours_ahead) + int(minutes_ahead or 0))
    seconds = float(second.replace(",", ".")) if second else 0
    return 60_000_000 * minutes + round(1e6 * seconds), offset is not None


def _to_numbers(lines: str) -> Array:
    """Return the plain number on each line. Whole numbers stay exact if 64 bits hold them."""
    numbers = lines.split()
    if not any(mark in lines for mark in ".eEnN"):
        for dtype in np.int64, np.uint64:
            with contextlib.suppress(OverflowError, ValueError):
                return np.array(list(map(int, numbers)), dtype)
    return np.array(list(map(float, numbers)))
