"""Gives the columns of a text table their types, and refuses to guess where that is unclear.

A column starts with every spelling open, and each batch of rows rules some out. If those that are
left disagree about a cell, or only a few stray cells rule out the last, the user is asked.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import polars as pl

from stagewise.cli.spellings import Spelling, all_spellings, number_spelling, read_plain_numbers
from stagewise.data.columns import Column

Result = TypeVar("Result")

MISSING_WORDS = (
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NaT",
    "NULL",
    "null",
    "None",
    "\\N",
)
TEXT = Column("category")
"""Asks for a column as text, before there is a model to know its levels."""
_SAMPLE = 200
_POINT, _COMMA = number_spelling(".").flag, number_spelling(",").flag
_DECIMAL_POINT = r"\.(?:[0-9]{0,2}|[0-9]{4,})$"
"""A point that cannot mark thousands."""
MARKS = frozenset([_POINT, _COMMA])


class Reading(NamedTuple):
    """How a column is read: as text, as whole numbers, or else in a spelling."""

    spelling: Spelling | None
    dtype: Any
    has_blanks: bool


class CellReader:
    """Reads one file's batches. `known` has the columns whose kind a model or a flag settles."""

    def __init__(
        self,
        known: Mapping[str, Column],
        separator: str,
        decimal: str | None,
        date_format: str | None,
        missing: Sequence[str],
    ) -> None:
        self._known, self._missing = known, list(missing)
        self._spellings = all_spellings(decimal, date_format)
        self._expects_commas = separator == ";"
        self._open: dict[str, list[Spelling]] = {}

    def read(self, batch: pl.DataFrame, lines: pl.Series) -> pl.DataFrame:
        """Return a batch of text with its types. `lines` says where each row is in the file."""
        return pl.DataFrame(
            {name: own for name, (_, own) in self.decide(batch, lines, set()).items()}
        )

    def decide(
        self, batch: pl.DataFrame, lines: pl.Series, marks: set[str]
    ) -> dict[str, tuple[Reading, pl.Series]]:
        """Return how each column is read, and its values. Add to the file's decimal `marks`."""
        tried = map_columns(partial(self.try_spellings, lines=lines), batch)
        # A column that can only have decimal commas, or only points, speaks for the whole file.
        marks |= {found[0][0].flag for _, found in tried.values() if len(found) == 1} & MARKS
        decided = {}
        for name, (texts, found) in tried.items():
            has_blanks, spelling = texts.has_nulls(), None
            if found:
                spelling, values = self._choose(texts, found, marks, lines)
            else:
                values = _read_text(texts, self._known.get(name), lines, has_blanks)
            decided[name] = Reading(spelling, values.dtype, has_blanks), values
        return decided

    def try_spellings(
        self, written: pl.Series, lines: pl.Series
    ) -> tuple[pl.Series, list[tuple[Spelling, pl.Series]]]:
        """Return a column's text, and the spellings that fit it, each with what it reads."""
        if _is_text(column := self._known.get(written.name)):
            return self._strip(written), []
        if (plain := self._read_tidy(written)) is not None:
            return written, self._narrow(written, plain, column, lines)
        values = _blank(texts := self._strip(written), MISSING_WORDS)
        return texts, self._narrow(values, read_plain_numbers(values), column, lines)

    def apply(
        self, batch: pl.DataFrame, lines: pl.Series, readings: Mapping[str, Reading]
    ) -> pl.DataFrame:
        """Return a batch with its types, where the whole file has settled those."""

        def read(written: pl.Series) -> pl.Series:
            spelling, dtype, has_blanks = readings[written.name]
            is_plain = dtype.is_numeric() and (spelling is None or spelling.flag in ("", _POINT))
            if is_plain and not self._missing:
                plain = written.cast(dtype, strict=False)
                if plain.null_count() == written.null_count():
                    return plain
            texts = self._strip(written)
            if dtype == pl.String:
                return _read_text(texts, self._known.get(written.name), lines, has_blanks)
            values = _blank(texts, MISSING_WORDS)
            if is_plain and (plain := values.cast(dtype, strict=False)).count() == values.count():
                return plain
            assert spelling is not None
            return _read_distinct(spelling, values).cast(dtype)

        return pl.DataFrame(map_columns(read, batch))

    def _strip(self, written: pl.Series) -> pl.Series:
        """Return the cells without spaces, blanks, or what the user calls missing."""
        return _blank(written.str.strip_chars(), ["", *self._missing])

    def _read_tidy(self, written: pl.Series) -> pl.Series | None:
        """Return a column's numbers if, like most, it needs no more than one cast."""
        if self._missing or not _has_all(read_plain_numbers(head := written.head(_SAMPLE)), head):
            return None
        return plain if _has_all(plain := read_plain_numbers(written), written) else None

    def _narrow(
        self, texts: pl.Series, plain: pl.Series, column: Column | None, lines: pl.Series
    ) -> list[tuple[Spelling, pl.Series]]:
        """Return the spellings that fit every cell so far, each with what it reads."""
        kind = None if column is None else "number" if column.kind == "category" else column.kind
        spellings = self._open.get(texts.name) or [
            one for one in self._spellings if kind in (None, one.kind)
        ]
        if kind is None and _looks_like_codes(texts.drop_nulls()):
            return []
        plain = plain if kind in (None, "number") else texts.clear(len(texts))
        if plain.null_count() > texts.null_count():
            attempts = _attempt(texts, spellings)
        elif plain.dtype.is_float():  # Its points may yet mark thousands.
            kind, attempts = "number", [(one, plain) for one in spellings if one.flag == _POINT]
            # Without points to fall back on, a failed attempt is needed to name the stray cell.
            if not attempts or not texts.head(_SAMPLE).str.contains(_DECIMAL_POINT).any():
                attempts += _attempt(texts, [one for one in spellings if one.flag == _COMMA])
        else:
            return [(Spelling("number", "", "", read_plain_numbers), plain)]
        found = [one for one in attempts if one[1].null_count() == texts.null_count()]
        if not found:
            _check_strays(texts, attempts, kind, lines)
        self._open[texts.name] = [spelling for spelling, _ in found]
        return found

    def _choose(
        self,
        texts: pl.Series,
        found: list[tuple[Spelling, pl.Series]],
        marks: set[str],
        lines: pl.Series,
    ) -> tuple[Spelling, pl.Series]:
        if len(marks) == 1:
            found = [one for one in found if one[0].flag in marks] or found
        (first, values), *others = found
        # Where nothing hints at decimal commas, 1.234 is what it seems.
        expects_points = others and first.flag == _POINT and not self._expects_commas
        if expects_points and not texts.str.contains(",").any():
            return first, values
        for other, other_values in others:
            if (differ := values != other_values).any():
                row = differ.arg_true()[0]
                raise ValueError(
                    f"Column {texts.name!r} is ambiguous: {texts[row]!r} on line {lines[row]} "
                    f"may be {values[row]} or {other_values[row]}. "
                    f"Pass {first.flag} or {other.flag}."
                )
        return first, values


def map_columns(job: Callable[[pl.Series], Result], batch: pl.DataFrame) -> dict[str, Result]:
    """Do a job for each column, side by side, since Polars gives a column only one thread."""
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return dict(zip(batch.columns, pool.map(job, batch), strict=True))


def _has_all(numbers: pl.Series, texts: pl.Series) -> bool:
    return numbers.null_count() == texts.null_count() and not numbers.is_nan().any()


def _attempt(texts: pl.Series, spellings: list[Spelling]) -> list[tuple[Spelling, pl.Series]]:
    """Read a column in each spelling that fits any of its first distinct values."""
    if not spellings:
        return []
    sample = texts.drop_nulls().head(50 * _SAMPLE).unique(maintain_order=True).head(_SAMPLE)
    hinted = {hint for hint in {one.hint for one in spellings} if sample.str.contains(hint).any()}
    likely = [one for one in spellings if one.hint in hinted and one.read(sample).count()]
    return [(spelling, _read_distinct(spelling, texts)) for spelling in likely]


def _read_distinct(spelling: Spelling, texts: pl.Series) -> pl.Series:
    """Read a column. Patterns are slow, so where values repeat, each is read once."""
    if 2 * (head := texts.head(50 * _SAMPLE)).n_unique() > len(head):
        return spelling.read(texts)
    values = spelling.read(distinct := texts.unique())
    return texts.replace_strict(distinct, values, return_dtype=values.dtype)


def _is_text(column: Column | None) -> bool:
    if column is None or column.kind in ("number", "date", "time"):
        return False
    return not column.levels or "text" in column.families


def _blank(texts: pl.Series, words: Sequence[str]) -> pl.Series:
    return pl.select(pl.when(~texts.is_in(list(words))).then(texts).alias(texts.name)).to_series()


def _looks_like_codes(texts: pl.Series) -> bool:
    """Recognise postcodes and the like: digits after a zero that no number would have."""
    fraction = r"^[+-]?\d*[.,]\d+$"
    if texts.head(_SAMPLE).str.contains(fraction).any():
        return False
    padded = texts.filter(texts.str.starts_with("0")).str.contains(r"^0\d+$")
    return bool(padded.any() and not texts.str.contains(fraction).any())


def _read_text(
    texts: pl.Series, column: Column | None, lines: pl.Series, has_blanks: bool
) -> pl.Series:
    if column is None or not column.levels:
        # R writes NA for what is missing. Where blanks do that job, it is a word, such as Namibia.
        return texts if has_blanks else _blank(texts, ["NA"])
    levels = [level for level in column.levels if isinstance(level, str)]
    texts = texts if "NA" in levels else _blank(texts, ["NA"])
    texts = texts.replace({level.strip(): level for level in levels if level != level.strip()})
    spellings = pl.Series(levels, dtype=pl.String)
    numbers = spellings.cast(pl.Float64, strict=False)
    if numbers.count():
        # Beside the known spelling, another is a level of its own, which was too rare to keep.
        numbers = numbers.filter(~spellings.is_in(texts.unique().implode())).drop_nulls()
        near = ~texts.is_in(levels) & texts.cast(pl.Float64, strict=False).is_in(numbers.implode())
        if near.any():
            row = near.arg_true()[0]
            raise ValueError(
                f"Column {texts.name!r} has {texts[row]!r} on line {lines[row]}, but the model "
                "knows that level under another spelling. Were leading zeros dropped?"
            )
    return _restore_numbers(texts, column) if len(levels) < len(column.levels) else texts


def _restore_numbers(texts: pl.Series, column: Column) -> pl.Series:
    """Give a column of mixed levels its numbers back, since a file spells them as text."""
    pairs = zip(texts, texts.cast(pl.Float64, strict=False), strict=True)
    known = column.entries.keys() - {None}
    values = [number if text not in known and number in known else text for text, number in pairs]
    return pl.Series(texts.name, values, pl.Object)


def _check_strays(
    texts: pl.Series, attempts: list[tuple[Spelling, pl.Series]], kind: str | None, lines: pl.Series
) -> None:
    """Raise an error unless the column is free to be text, and is more than a few cells off."""
    if not attempts and kind is None:
        return
    spelling, values = min(attempts, key=lambda one: one[1].null_count(), default=(None, None))
    failed = texts.is_not_null() if values is None else texts.is_not_null() & values.is_null()
    strays, fitting = texts.filter(failed), texts.filter(~failed).drop_nulls()
    few = 4 * strays.n_unique() <= max(4, fitting.n_unique()) or 9 * len(strays) <= len(fitting)
    if kind is not None or (few and (fitting.n_unique() > 1 or len(fitting) > len(strays))):
        _refuse(
            strays,
            lines[failed.arg_true()[0]],
            kind or (spelling.kind if spelling else ""),
            kind is None,
        )


def _refuse(strays: pl.Series, line: int, kind: str, may_be_text: bool) -> NoReturn:
    name, stray = strays.name, strays[0]
    more = f" (and {len(strays) - 1:,} more cells are not)" if len(strays) > 1 else ""
    fixes = [f"--missing {stray!r} if it means missing"]
    fixes += ["--date-format if dates are spelt otherwise"] * (kind == "date")
    fixes += [f"--categorical-features {name!r} if the column is text"] * may_be_text
    raise ValueError(
        f"Column {name!r} holds {kind}s, but {stray!r} on line {line} is not one{more}. "
        f"Mend it, or pass {' or '.join(fixes)}."
    )
