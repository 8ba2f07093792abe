"""The kinds of column that a model remembers, and the numbers that each gives to the trees."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from stagewise.data.calendar import PARTS, calendar_parts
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
"""With the missing and the unseen level, a split's levels then fit in 32 bits."""
TIME_KINDS = "date", "duration", "time"
KINDS = "number", "category", *TIME_KINDS, "ignored"
REASONS = {
    "id": "id",
    "constant": "constant",
    "empty": "empty",
    "group": "only names the group",
    "rare levels": "only rare levels",
}
"""Why a column may be ignored, and how a summary says so."""


@dataclass(frozen=True, eq=False)
class Column:
    """What a model knows about one of the user's columns."""

    kind: str
    levels: tuple[Level, ...] = ()
    zone: str | None = None
    tables: Array | None = None
    """For a category with many levels: a row of counts, then rows of target statistics.

    Each has an entry for every level, then one for an unseen level, then one for missing values.
    """
    reason: str | None = None
    """For an ignored column: one of `REASONS`, if it is known."""
    is_mixed: bool = False
    """Whether a category held both text and numbers, even if `levels` keeps only one sort."""
    is_ordered: bool = False
    """Whether a category's `levels` ascend as its type declared, and its input is their rank."""

    @property
    def parts(self) -> tuple[str, ...]:
        """What each of its inputs is. The values themselves need no word."""
        if self.tables is None:
            return ("", *PARTS) if self.kind == "date" else ("",)
        return name_statistics(len(self.tables))

    @property
    def n_inputs(self) -> int:
        return len(self.parts)

    @property
    def is_direct(self) -> bool:
        """Whether trees split its levels into sets themselves."""
        return self.kind == "category" and self.tables is None and not self.is_ordered

    @property
    def parsed_kind(self) -> str | None:
        """What text is taken to spell, if the column's values are not text themselves."""
        if self.kind == "category":
            return None if "text" in self.families else "number"
        return self.kind if self.kind in ("number", "date", "time") else None

    def is_like(self, other: "Column") -> bool:
        """Say whether both have the same kind, levels and statistics, up to rounding."""
        if (self.kind, self.levels, self.n_inputs) != (other.kind, other.levels, other.n_inputs):
            return False
        if self.tables is None or other.tables is None:
            return self.tables is other.tables
        sizes = np.abs(other.tables).max(axis=1, keepdims=True)
        return bool((np.abs(self.tables - other.tables) <= 1e-9 * sizes).all())

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        """Return the columns of numbers that stand for these values."""
        if self.kind == "category":
            return list(self.entry_inputs.take(self.match_levels(name, values), axis=1))
        if self.kind == "number":
            return [_read_numbers(name, values)]
        microseconds = self._read_times(name, values)
        parts = calendar_parts(microseconds, self.zone) if self.kind == "date" else []
        return [microseconds, *parts]

    def as_floats(self, name: Hashable, values: Values) -> Array:
        """Return what derived inputs see: numbers, or each row's entry in the tables."""
        own = self.match_levels(name, values) if self.levels else _read_numbers(name, values)
        return np.ma.filled(own.astype(np.float64), np.nan)

    def match_levels(self, name: Hashable, values: Values) -> Array:
        """Return each row's entry in the tables, matching levels by value."""
        if isinstance(values, Times):
            return np.full(len(_nothing(name, values, "categories")), len(self.levels) + 1)
        found = numbers_as_levels(values.values) if isinstance(values, Numbers) else values
        unseen, positions = len(self.levels), self.entries
        entries = np.array([*map(positions.get, found.levels, repeat(unseen)), unseen + 1])
        places = np.flatnonzero(entries == unseen)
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
        return entries[found.codes]

    @cached_property
    def entries(self) -> dict[Level | None, int]:
        """Each level's place in the tables."""
        return {None: len(self.levels) + 1, **{level: at for at, level in enumerate(self.levels)}}

    @cached_property
    def loose_entries(self) -> tuple[dict[str, int], dict[str, int]]:
        """The entry of a text that is no level: without its padding, and then in lower case too.

        What several levels come to is unseen.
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

    def _match_loosely(self, level: Level | None) -> int:
        if not isinstance(level, str):
            return len(self.levels)
        (stripped, lowered), key = self.loose_entries, level.strip()
        return stripped[key] if key in stripped else lowered.get(key.lower(), len(self.levels))

    @cached_property
    def entry_inputs(self) -> Array:
        """A category's inputs, as a row for each with the value of every entry."""
        if self.is_ordered:  # An unseen level has no rank, so it is missing.
            return np.append(np.arange(len(self.levels)), [np.nan, np.nan])[np.newaxis]
        direct = [[*range(len(self.levels) + 1), np.nan]]
        return np.array(direct, np.float32) if self.tables is None else self.tables

    @cached_property
    def families(self) -> set[str]:
        """What a category's values may be: "numbers", "text" or both."""
        return {"numbers", "text"} if self.is_mixed else set(map(_family, self.levels))

    def _read_times(self, name: Hashable, values: Values) -> Array:
        if not isinstance(values, Times) or values.kind != self.kind:
            return _nothing(name, values, f"{self.kind}s")
        # A time without a zone is the same on UTC's clocks and as an instant, but on no others.
        zones = {self.zone, values.zone}
        if None in zones and zones - {None, "UTC"} and not is_all_missing(values):
            raise ValueError(
                f"Column {name!r} has {_describe_zone(values.zone)}, but had "
                f"{_describe_zone(self.zone)} when the model was fitted. Give it the same."
            )
        return values.microseconds


NUMBER, IGNORED = Column("number"), Column("ignored")


def name_statistics(n_tables: int) -> tuple[str, ...]:
    """Return what to call a row of counts and the rows of target statistics after it."""
    suffixes = [""] if n_tables == 2 else [f" {number}" for number in range(1, n_tables)]
    return "rows of level", *(f"target mean{suffix}" for suffix in suffixes)


def _family(level: Level | None) -> str:
    return "text" if isinstance(level, str) else "numbers"


def _describe_zone(zone: str | None) -> str:
    return f"the time zone {zone}" if zone else "no time zone"


def _read_numbers(name: Hashable, values: Values) -> Array:
    if isinstance(values, Numbers):
        return values.values
    if isinstance(values, Levels) and not any(isinstance(level, str) for level in values.levels):
        levels = [*values.levels, None]
        numbers = np.ma.array(
            [level or 0 for level in levels], mask=[one is None for one in levels]
        )
        return numbers[values.codes]
    return _nothing(name, values, "numbers")


def _nothing(name: Hashable, values: Values, expected: str) -> Array:
    """Accept a column of the wrong type only if it is empty."""
    match values:
        case Numbers(array):
            found = "numbers"
        case Levels(array, _):
            found = "text or categories"
        case Times(kind, array, _):
            found = f"{kind}s"
    if not is_all_missing(values):
        raise ValueError(
            f"Column {name!r} holds {found}, but held {expected} when the model was fitted. "
            "Convert it."
        )
    return np.full(len(array), np.nan)
