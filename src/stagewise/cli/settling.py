"""Settles how each column of a long text file is read, just as if it were seen whole.

Most columns look the same in every batch, which settles them. Any other is then read alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from stagewise.cli.cells import MARKS, CellReader, Reading
from stagewise.cli.spellings import Spelling

Rows = tuple[pl.DataFrame, pl.Series]
"""Text, and each row's line."""


@dataclass
class _Record:
    """What the batches so far say of a column."""

    spellings: dict[str, Spelling] | None = None
    """Those that fit them all, by flag. Whole numbers leave that open."""
    types: set[Any] = field(default_factory=set)
    has_blanks: bool = False
    has_failed: bool = False

    def add(self, texts: pl.Series, found: list[tuple[Spelling, pl.Series]]) -> None:
        self.has_blanks |= texts.has_nulls()
        if not found:
            self.types.add(pl.String)
        elif found[0][1].count():
            self.types |= {values.dtype for _, values in found}
            if found[0][0].hint:
                own = {spelling.flag: spelling for spelling, _ in found}
                before = own if self.spellings is None else self.spellings
                self.spellings = {flag: own[flag] for flag in own if flag in before}

    @property
    def is_ambiguous(self) -> bool:
        return len(self.spellings or ()) > 1

    def settle(self) -> Reading | None:
        types = {pl.Float64} if self.types == {pl.Int64, pl.Float64} else self.types
        spellings = [None] if self.spellings is None else list(self.spellings.values())
        if self.has_failed or len(types) != 1 or len(spellings) != 1:
            return None
        return Reading(spellings[0], next(iter(types)), self.has_blanks)


def settle_columns(
    new_reader: Callable[[], CellReader],
    names: list[str],
    batches: Iterable[Rows],
    read_alone: Callable[[str], Rows],
) -> dict[str, Reading]:
    """Return how to read each of the named columns."""
    records = {name: _Record() for name in names}
    for rows, lines in batches:
        reader = new_reader()
        for name, record in records.items():
            try:
                record.add(*reader.try_spellings(rows[name], lines))
            except ValueError:  # The whole column may excuse it, or else gives the true count.
                record.has_failed = True
    readings = {name: own for name, record in records.items() if (own := record.settle())}
    # Ambiguous columns go last, since the others may show the file's decimal mark.
    unsettled = [name for name in names if name not in readings]
    marks = {own.spelling.flag for own in readings.values() if own.spelling} & MARKS
    for name in sorted(unsettled, key=lambda name: records[name].is_ambiguous):
        readings[name], _ = new_reader().decide(*read_alone(name), marks)[name]
    return readings
