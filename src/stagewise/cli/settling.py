"""Settles how each column of a long text file is read, just as if it were seen whole.

Most columns look the same in every batch, which settles them. Any other is then read alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import polars as pl

from stagewise.cli.cells import MARKS, CellReader, Reading, map_columns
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
    values: list[pl.Series] | None = field(default_factory=list)
    """Each batch's values, while there is room for them and no doubt about them."""

    def add(self, texts: pl.Series, found: list[tuple[Spelling, pl.Series]]) -> None:
        self.has_blanks |= texts.has_nulls()
        is_kept = self.values is not None and len(found) == 1
        self.values = [*(self.values or ()), found[0][1]] if is_kept else None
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
    room: int,
) -> tuple[dict[str, Reading], dict[str, pl.Series]]:
    """Return how to read each of the named columns, and any values that need no second reading.

    None are kept of a table with more cells than there is `room` for.
    """
    records = {name: _Record() for name in names}

    def look(reader: CellReader, lines: pl.Series, written: pl.Series) -> None:
        record = records[written.name]
        record.values = record.values if room >= 0 else None
        try:
            record.add(*reader.try_spellings(written, lines))
        except ValueError:  # The whole column may excuse it, or else gives the true count.
            record.has_failed = True

    for rows, lines in batches:
        room -= len(rows) * len(names)
        map_columns(partial(look, new_reader(), lines), rows.select(pl.selectors.by_name(names)))
    readings = {name: own for name, record in records.items() if (own := record.settle())}
    kept = {
        name: pl.concat(part.cast(own.dtype) for part in parts).alias(name)
        for name, own in readings.items()
        if (parts := records[name].values)
    }
    # Ambiguous columns go last, since the others may show the file's decimal mark.
    unsettled = [name for name in names if name not in readings]
    marks = {own.spelling.flag for own in readings.values() if own.spelling} & MARKS
    for name in sorted(unsettled, key=lambda name: records[name].is_ambiguous):
        readings[name], _ = new_reader().decide(*read_alone(name), marks)[name]
    return readings, kept
