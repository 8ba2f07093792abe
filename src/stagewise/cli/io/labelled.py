"""Leaves out the rows that there is nothing to learn from: totals, and those with no target."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from stagewise.cli.io.batches import Batch, select
from stagewise.cli.io.cells import nan_to_null, unnamed

_TOTALS = re.compile(
    r"(?i)\W*((grand|sub|overall)[ -]?)?"
    r"(totals?|totale[sn]?|totaux|totaal|sum|summe|summa|somme|soma|gesamt(ergebnis|summe)?"
    r"|итого|合計|合计|总计)( (general|général|geral))?\W*"
)
_FEWEST_SUMMED = 5


@dataclass
class LeftOut:
    """Counts the rows that were left out."""

    n_unlabelled: int = 0
    has_totals: bool = False

    def describe(self) -> list[str]:
        """Return a sentence for each reason."""
        rows = f"{self.n_unlabelled:,} row{'s' * (self.n_unlabelled > 1)}"
        totals = "Left out the last row, which holds totals."
        unlabelled = f"Left out {rows} whose target is blank, NA or otherwise missing."
        return [totals] * self.has_totals + [unlabelled] * bool(self.n_unlabelled)


class _Targets(NamedTuple):
    """What a batch's labelled rows hold."""

    n_rows: int
    sums: list[float]
    highest: list[float]
    last: list[float]


def is_filled(columns: Iterable[pl.Series], n_rows: int) -> pl.Series:
    """Say in which rows any of some `columns` has more than spaces."""
    filled = pl.repeat(False, n_rows, eager=True)
    for column in columns:
        if filled.all():
            break
        cells = unnamed(column)
        if cells.dtype == pl.String:
            filled |= (cells.str.strip_chars() != "").fill_null(False)
        else:
            filled |= cells.is_not_null()
    return filled


def keep_labelled_text(
    batches: Iterable[pl.DataFrame], targets: Sequence[str], left_out: LeftOut
) -> Iterator[pl.DataFrame]:
    """Drop blank rows, rows with a blank target, and a last row that says it holds totals.

    This comes before type inference, as a footnote or the word `Total` would be a stray cell.
    """
    left_out.n_unlabelled, left_out.has_totals, held = 0, False, list[pl.DataFrame]()
    for rows in batches:
        is_labelled = pl.repeat(True, len(rows), eager=True)
        for name in targets:
            is_labelled &= is_filled([rows.get_column(name)], len(rows))
        if not is_labelled.all():
            others = rows.filter(~is_labelled)
            others = others.filter(is_filled(others, len(others)))
            is_totals = not left_out.has_totals and any(map(_says_totals, others[-1:]))
            left_out.has_totals |= is_totals
            left_out.n_unlabelled += len(others) - is_totals
        if is_labelled.any():
            held.append(rows if is_labelled.all() else rows.filter(is_labelled))
            yield from [held.pop(0)] if len(held) > 2 else []
    if held and _ends_in_totals(pl.concat(held)):
        left_out.has_totals, held[-1] = True, held[-1][:-1]
    yield from filter(len, held)


def _says_totals(column: pl.Series) -> bool:
    last = column[-1] if column.dtype == pl.String and len(column) else None
    return bool(_TOTALS.fullmatch(last or ""))


def _ends_in_totals(rows: pl.DataFrame) -> bool:
    # Where other rows have the word too, it is an ordinary level.
    columns = filter(_says_totals, map(unnamed, rows))
    return len(rows) > 1 and any(column[-1] not in column[:-1] for column in columns)


def keep_labelled(
    batches: list[Batch],
    targets: list[str],
    left_out: LeftOut,
    map_batches: Callable[[Any, list[Batch]], Iterable[Any]] = map,
) -> list[Batch]:
    """Drop the rows whose target is missing, and a last row whose target is the others' sum."""
    if not targets:
        return [batch for batch in batches if batch.n_rows]
    kept, found = [], []
    for batch, one in zip(batches, map_batches(partial(_summarise, targets), batches), strict=True):
        left_out.n_unlabelled += batch.n_rows - one.n_rows
        if one.n_rows:
            read = partial(_read_labelled, batch.read, targets, one.n_rows)
            is_whole = one.n_rows == batch.n_rows
            kept.append(batch if is_whole else replace(batch, n_rows=one.n_rows, read=read))
            found.append(one)
    if not left_out.has_totals and _ends_in_sum(found):
        left_out.has_totals, last = True, kept.pop()
        read = partial(_read_labelled, last.read, targets, last.n_rows - 1)
        kept += [replace(last, n_rows=last.n_rows - 1, read=read)] * (last.n_rows > 1)
    return kept


def _has_targets(rows: pl.DataFrame, targets: list[str]) -> pl.Series:
    has_all = pl.repeat(True, len(rows), eager=True)
    for column in map(unnamed, select(rows, targets)):
        has_all &= nan_to_null(column).is_not_null()
    return has_all


def _summarise(targets: list[str], batch: Batch) -> _Targets:
    rows = batch.read(targets)
    rows = rows.filter(_has_targets(rows, targets))
    numbers = [
        one.cast(pl.Float64).to_numpy() for one in rows if one.dtype.is_numeric() and len(one)
    ]
    return _Targets(
        len(rows),
        [float(one.sum()) for one in numbers],
        [float(abs(one[:-1]).max(initial=0)) for one in numbers],
        [float(one[-1]) for one in numbers],
    )


def _ends_in_sum(found: list[_Targets]) -> bool:
    if sum(one.n_rows for one in found) <= _FEWEST_SUMMED:
        return False
    for at, last in enumerate(found[-1].last):
        others = sum(one.sums[at] for one in found) - last
        ends = [abs(one.last[at]) for one in found[:-1]]
        highest = max(*(one.highest[at] for one in found), *ends, 0)
        # The sum of rounded cells differs a little from their rounded sum.
        if abs(last) > 2 * highest > 0 and math.isclose(last, others, rel_tol=1e-3):
            return True
    return False


def _read_labelled(
    read: Callable[[list[str]], pl.DataFrame], targets: list[str], n_rows: int, names: list[str]
) -> pl.DataFrame:
    rows = read(list(dict.fromkeys([*names, *targets])))
    return select(rows.filter(_has_targets(rows, targets))[:n_rows], names)
