"""A class for each kind of column that a model remembers.

A column turns a user's values into *inputs*, the numbers that trees split. It also says how text is
parsed for it, what the model file holds of it, and how its thresholds are shown.

To add a kind, subclass `Column`, list the class in `column_types`, return it from
`schema_inference`, and register it in `export/sql/inputs.py` and `export/onnx/inputs.py`.
"""

import datetime
import math
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Self

import numpy as np

from stagewise.data.calendar import ALL_PARTS, PARTS, calendar_parts, find_zone, restore_times
from stagewise.data.values import (
    Level,
    Levels,
    Numbers,
    Times,
    Values,
    is_all_missing,
    numbers_as_levels,
)
from stagewise.jit import Array

MOST_DIRECT_LEVELS = 30
"""The most levels that trees split into sets. With missing and unseen, a set fits in 32 bits."""

_BLANK_FIELDS: dict[str, Any] = dict.fromkeys(["zone", "tables", "reason"])
_BLANK_FIELDS |= {"levels": (), "is_mixed": False, "is_ordered": False}
"""The model file gives every column all of these fields, whatever its kind."""
FIELD_ERRORS = {
    "levels": "a column's levels are wrong",
    "reason": "a column is ignored for an unknown reason",
    "is_ordered": "an ordered column is wrong",
    "tables": "a column's statistics are wrong",
}
_REASONS = {
    "id": "id",
    "constant": "constant",
    "empty": "empty",
    "group": "only names the group",
    "rare levels": "only rare levels",
}
"""Why a column may be ignored, and how a summary says so."""
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_PART_NAMES = {
    "month": dict(enumerate(_MONTHS.split(), 1)),
    "weekday": dict(enumerate(_WEEKDAYS.split())),
}


@dataclass(frozen=True, eq=False)
class Column:  # Not an ABC, whose `isinstance` would slow the prediction of one row.
    """What a model knows about one of the user's columns. Error messages call it `name`."""

    levels: tuple[Level, ...] = field(default=(), init=False, repr=False)
    """Empty, except in a `LevelColumn`."""

    kind: ClassVar[str]
    """What `column_kinds_` and the model file call it. Several classes may share one."""
    is_categorical: ClassVar[bool] = False
    """Whether its values are read as levels, so that they may mix text and numbers."""
    is_ordinal: ClassVar[bool] = False
    """Whether its first input rises with its value, as a monotone constraint needs."""

    @property
    def parts(self) -> tuple[str, ...]:
        """A suffix for the name of each input. It is empty for the values themselves."""
        return ("",)

    @property
    def n_inputs(self) -> int:
        return len(self.parts)

    @property
    def parsed_kind(self) -> str | None:
        """The kind of value that text in this column is parsed as, or None if it stays text."""
        return None

    @property
    def summary_heading(self) -> str | None:
        """The heading under which `summary()` names this column, if it does."""
        return None

    @abstractmethod
    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        """Return an array of shape (n_rows,) for each input."""

    def as_floats(self, name: Hashable, values: Values) -> Array:
        """Return a float64 for each row that identifies its value. Derived inputs read these."""
        return np.ma.filled(self.inputs(name, values)[0].astype(np.float64), np.nan)

    def format_threshold(self, part: int, threshold: float) -> str | None:
        """Return a `threshold` of the input numbered `part` as text, or None for a plain number."""
        return None

    def is_like(self, other: "Column") -> bool:
        """Say whether `other` has the same kind, levels and statistics, up to rounding."""
        return (self.kind, self.levels, self.parts) == (other.kind, other.levels, other.parts)

    def to_entry(self) -> dict[str, Any]:
        """Return the fields of its entry in the model file, as tuples, arrays and scalars."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        return {"kind": self.kind, **_BLANK_FIELDS, **values}

    @classmethod
    def accepts(cls, entry: Mapping[str, Any]) -> bool:
        """Say whether this class can read a model file's `entry`."""
        return entry["kind"] == cls.kind

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Self:
        """Undo `to_entry`."""
        return cls(**{one.name: entry[one.name] for one in fields(cls) if one.init})

    def validate(self) -> None:
        """Raise a ValueError if a column from a model file is unusable."""


class NumberColumn(Column):
    """Numbers or booleans, which trees split as they are."""

    kind = parsed_kind = "number"
    is_ordinal = True

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        if isinstance(values, Numbers):
            return [values.values]
        if isinstance(values, Times) or any(isinstance(level, str) for level in values.levels):
            return [_require_empty(name, values, "numbers")]
        levels = [*values.levels, None]
        is_missing = [level is None for level in levels]
        return [np.ma.array([level or 0 for level in levels], mask=is_missing)[values.codes]]


@dataclass(frozen=True, eq=False)
class IgnoredColumn(Column):
    """A column that the model does not read. Its input is missing in every row."""

    reason: str | None = None

    kind = "ignored"

    @property
    def summary_heading(self) -> str:
        return f"Ignored ({_REASONS[self.reason]})" if self.reason else "Ignored"

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        return [np.full(_describe_values(values)[1], np.nan)]

    def validate(self) -> None:
        if self.reason not in (None, *_REASONS):
            raise ValueError(FIELD_ERRORS["reason"])


@dataclass(frozen=True, eq=False)
class LevelColumn(Column):
    """A categorical column, in any encoding.

    Each value has an *entry*: its position in `levels`, `len(levels)` if it is unseen, or one more
    if it is missing. A subclass says which inputs each entry has.
    """

    levels: tuple[Level, ...]
    is_mixed: bool = field(default=False, kw_only=True)
    """Whether the column held both text and numbers, even if `levels` keeps only one sort."""

    kind, is_categorical = "category", True

    @property
    @abstractmethod
    def entry_inputs(self) -> Array:
        """The inputs of every entry, of shape (n_inputs, n_levels + 2)."""

    @property
    def parsed_kind(self) -> str | None:
        return None if "text" in self.families else "number"

    @cached_property
    def families(self) -> set[str]:
        """What its values may be: "numbers", "text" or both."""
        return {"numbers", "text"} if self.is_mixed else set(map(_family, self.levels))

    @cached_property
    def entries(self) -> dict[Level | None, int]:
        """The entry of each level, and of None."""
        return {None: len(self.levels) + 1, **{level: at for at, level in enumerate(self.levels)}}

    @cached_property
    def loose_entries(self) -> tuple[dict[str, int], dict[str, int]]:
        """The entries by stripped text, and by stripped text in lower case.

        A key that several levels share is unseen.
        """
        unseen = len(self.levels)
        stripped: dict[str, int] = {}
        lowered: dict[str, int] = {}
        for at, level in enumerate(self.levels):
            if isinstance(level, str):
                for entries, key in (stripped, level.strip()), (lowered, level.strip().lower()):
                    entries[key] = unseen if key in entries else at
            else:  # A file can only spell the numbers among a column's mixed levels.
                stripped.setdefault(str(level), at)
        exact = {key: self.entries[key] for key in stripped.keys() & self.entries.keys()}
        return stripped | exact, lowered

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        return list(self.inputs_at(self.match_levels(name, values), values))

    def inputs_at(self, entries: Array, values: Values) -> Array:
        """Return the inputs of `values` that have these `entries`, of shape (n_inputs, n_rows)."""
        return self.entry_inputs.take(entries, axis=1)

    def as_floats(self, name: Hashable, values: Values) -> Array:
        return self.match_levels(name, values).astype(np.float64)

    def match_levels(self, name: Hashable, values: Values) -> Array:
        """Return each row's entry, matching levels by value."""
        if isinstance(values, Times):
            return np.full(len(_require_empty(name, values, "categories")), len(self.levels) + 1)
        found = numbers_as_levels(values.values) if isinstance(values, Numbers) else values
        key = type(self), id(self.levels), self.is_mixed  # Every fold has the same levels.
        if key not in found.memo:
            found.memo[key] = self._match_distinct(name, found), self.levels
        return found.memo[key][0].take(found.codes)

    def _match_distinct(self, name: Hashable, found: Levels) -> Array:
        """Return the entry of each of some levels, and then that of a missing value."""
        unseen, positions = len(self.levels), self.entries
        entries = np.array([*map(positions.get, found.levels, repeat(unseen)), unseen + 1])
        places = np.flatnonzero((entries == unseen) & bool(self.levels))
        new = [found.levels[place] for place in places.tolist()]
        entries[places] = list(map(self._match_loosely, new))
        for level in dict(zip(map(type, reversed(new)), reversed(new), strict=True)).values():
            # The number 1 and the text "1" are surely meant as one level, but "01" may not be.
            if (now := _family(level)) not in self.families:
                [before] = self.families
                raise ValueError(
                    f"Column {name!r} holds {now}, such as {level!r}, but its levels were {before} "
                    f"when the model was fitted, such as {self.levels[0]!r}. Convert it."
                )
        return entries

    def _match_loosely(self, level: Level | None) -> int:
        if not isinstance(level, str):
            return len(self.levels)
        (stripped, lowered), key = self.loose_entries, level.strip()
        return stripped[key] if key in stripped else lowered.get(key.lower(), len(self.levels))

    def validate(self) -> None:
        if not self.levels and self.kind == LevelColumn.kind:
            raise ValueError(FIELD_ERRORS["levels"])
        if len(set(self.levels)) < len(self.levels):
            raise ValueError("a level is listed twice")


class CategoryColumn(LevelColumn):
    """A category of few levels, which trees split into two sets, as in LightGBM.

    An update may add more levels than a set can hold. Sets take those as unseen, and only lookups
    tell them apart.
    """

    @property
    def n_direct_levels(self) -> int:
        """How many of its first levels a set tells apart."""
        return min(len(self.levels), MOST_DIRECT_LEVELS)

    @cached_property
    def entry_inputs(self) -> Array:
        positions = np.minimum(np.arange(len(self.levels) + 1), self.n_direct_levels)
        return np.array([[*positions, np.nan]], np.float32)

    @property
    def entry_bits(self) -> Array:
        """Each entry's bit in a set. Bit 0 is for missing values."""
        return np.nan_to_num(self.entry_inputs[0] + 1).astype(np.int64)


class OrderedColumn(LevelColumn):
    """A category whose `levels` ascend as its type declared. Its input is the level's rank."""

    is_ordinal = True

    @cached_property
    def entry_inputs(self) -> Array:
        # An unseen level has no rank, so it is missing.
        return np.append(np.arange(len(self.levels)), [np.nan, np.nan])[np.newaxis]

    def to_entry(self) -> dict[str, Any]:
        return super().to_entry() | {"is_ordered": True}

    @classmethod
    def accepts(cls, entry: Mapping[str, Any]) -> bool:
        return super().accepts(entry) and bool(entry["is_ordered"])


@dataclass(frozen=True, eq=False)
class TargetEncodedColumn(LevelColumn):
    """A category whose inputs are each level's count and its target encodings."""

    tables: Array = field(kw_only=True)
    """Of shape (n_inputs, n_levels + 2): a row of counts, then a row for each target encoding."""

    @property
    def entry_inputs(self) -> Array:
        return self.tables

    @property
    def parts(self) -> tuple[str, ...]:
        return name_statistics(len(self.tables))

    @property
    def summary_heading(self) -> str:
        return "Target-encoded" if len(self.tables) > 1 else "Count-encoded"

    def with_tables(self, tables: Array) -> Self:
        """Return it with only the inputs in `tables`."""
        return replace(self, tables=tables)

    def identify(self, part: int) -> bytes | str:
        """Return what defines the input numbered `part`, in any fold that has it."""
        return self.tables[part].tobytes()

    def with_inputs(self, inputs: Sequence[tuple["TargetEncodedColumn", int]]) -> Self:
        """Return it with its counts, and then some `inputs` of its forms in several folds."""
        rows = (column.tables[part] for column, part in inputs)
        return replace(self, tables=np.array([self.tables[0], *rows]))

    def is_like(self, other: Column) -> bool:
        if not (isinstance(other, TargetEncodedColumn) and super().is_like(other)):
            return False
        sizes = np.abs(other.tables).max(axis=1, keepdims=True)
        return bool((np.abs(self.tables - other.tables) <= 1e-9 * sizes).all())

    @classmethod
    def accepts(cls, entry: Mapping[str, Any]) -> bool:
        return super().accepts(entry) and entry["tables"] is not None

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Self:
        tables = entry["tables"].reshape(-1, len(entry["levels"]) + 2)
        return super().from_entry({**entry, "tables": tables})

    def validate(self) -> None:
        super().validate()
        if not (len(self.tables) and np.isfinite(self.tables).all()):
            raise ValueError(FIELD_ERRORS["tables"])


@dataclass(frozen=True, eq=False)
class TemporalColumn(Column):
    """Dates, durations or times of day. The first input is in microseconds."""

    zone: str | None = None
    """The time zone, which only dates have."""

    is_ordinal = True

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        if not isinstance(values, Times) or values.kind != self.kind:
            return [_require_empty(name, values, f"{self.kind}s")]
        # A time without a zone is the same on UTC's clocks and as an instant, but on no others.
        zones = {self.zone, values.zone}
        if None in zones and zones - {None, "UTC"} and not is_all_missing(values):
            raise ValueError(
                f"Column {name!r} has {_describe_zone(values.zone)}, but had "
                f"{_describe_zone(self.zone)} when the model was fitted. Give it the same."
            )
        return [values.microseconds]

    def format_threshold(self, part: int, threshold: float) -> str:
        [time] = restore_times(self.kind, np.array([float(math.ceil(threshold))]), self.zone)
        if isinstance(time, np.datetime64):
            return str(time).replace("T", " ").removesuffix(".000000").removesuffix(" 00:00:00")
        return str(time)

    def validate(self) -> None:
        if self.zone is not None:
            find_zone(self.zone)


@dataclass(frozen=True, eq=False)
class DateColumn(TemporalColumn):
    """Instants since 1970. Some of their calendar parts in `zone` are inputs too."""

    calendar: tuple[str, ...] = PARTS
    """The parts that follow the instant, out of `ALL_PARTS`."""

    kind = parsed_kind = "date"

    @property
    def parts(self) -> tuple[str, ...]:
        return "", *self.calendar

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        microseconds = self.as_floats(name, values)
        return [microseconds, *calendar_parts(microseconds, self.zone, self.calendar)]

    def as_floats(self, name: Hashable, values: Values) -> Array:
        return super().inputs(name, values)[0]

    def format_threshold(self, part: int, threshold: float) -> str:
        if not part:
            return super().format_threshold(part, threshold)
        name, bound = self.parts[part], math.ceil(threshold)
        if name == "minute of day":
            return f"{bound // 60:02}:{bound % 60:02}"
        return _PART_NAMES.get(name, {}).get(bound, str(bound))

    def validate(self) -> None:
        super().validate()
        parts = self.calendar
        are_known = isinstance(parts, tuple) and all(part in ALL_PARTS for part in parts)
        if not are_known or len(set(parts)) < len(parts):
            raise ValueError("a date's calendar parts are wrong")


class DurationColumn(TemporalColumn):
    """Lengths of time."""

    kind = "duration"

    def format_threshold(self, part: int, threshold: float) -> str:
        microseconds = math.ceil(threshold)
        return "-" * (microseconds < 0) + str(datetime.timedelta(microseconds=abs(microseconds)))


class TimeColumn(TemporalColumn):
    """Times of day, counted from midnight."""

    kind = parsed_kind = "time"


NUMBER = NumberColumn()


def name_statistics(n_tables: int) -> tuple[str, ...]:
    """Return the suffixes for a row of counts and the `n_tables - 1` target encodings after it."""
    suffixes = [""] if n_tables == 2 else [f" {number}" for number in range(1, n_tables)]
    return "rows of level", *(f"target mean{suffix}" for suffix in suffixes)


def _family(level: Level | None) -> str:
    return "text" if isinstance(level, str) else "numbers"


def _describe_zone(zone: str | None) -> str:
    return f"the time zone {zone}" if zone else "no time zone"


def _describe_values(values: Values) -> tuple[str, int]:
    """Return what a message calls `values`, and their number."""
    if isinstance(values, Numbers):
        return "numbers", len(values.values)
    if isinstance(values, Levels):
        return "text or categories", len(values.codes)
    return f"{values.kind}s", len(values.microseconds)


def _require_empty(name: Hashable, values: Values, expected: str) -> Array:
    """Return NaN for each row of a column of the wrong type, which is accepted only if empty."""
    found, n_rows = _describe_values(values)
    if not is_all_missing(values):
        raise ValueError(
            f"Column {name!r} holds {found}, but held {expected} when the model was fitted. "
            "Convert it."
        )
    return np.full(n_rows, np.nan)
