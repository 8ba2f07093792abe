"""Type inference and parsing for Polars columns of text.

What the cells mean is decided in `data/type_inference.py`. Plain numbers are most of a large file,
so here Polars casts those, and only a few of them are passed on as examples.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from stagewise.data.cell_formats import (
    MISSING_WORDS,
    CellFormat,
    NumberFormat,
    TableFormat,
    ValueFormat,
)
from stagewise.data.parsing import mask_missing
from stagewise.data.source import open_source
from stagewise.data.type_inference import N_EXAMPLES, Evidence, TypeInference
from stagewise.data.values import Numbers, Times, Values
from stagewise.jit import Array

Result = TypeVar("Result")

_HEAD_ROWS = 2000


class Draft(NamedTuple):
    """Part of a column before the whole has been seen: its text, or its values in some formats."""

    column: pl.Series
    formats: frozenset[ValueFormat] = frozenset()

    def suits(self, cell_format: CellFormat) -> bool:
        """Say whether it has, or can still be given, the values of `cell_format`."""
        if isinstance(cell_format, NumberFormat):
            cell_format = replace(cell_format, decimal=cell_format.decimal or ".")
        return not self.formats or cell_format in self.formats


def unnamed(column: pl.Series) -> pl.Series:
    """Return a `column` that is safe to work on: Polars takes a name like `^a$` for a pattern."""
    return column.alias("")


def map_columns(job: Callable[[Any], Result], columns: Iterable[Any]) -> list[Result]:
    """Do a `job` for each of some `columns`, side by side, as Polars gives each one thread."""
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return list(pool.map(job, columns))


def examine(inference: TypeInference, texts: pl.Series) -> tuple[Evidence, Draft]:
    """Return what some `texts` show of their column's format, and their values if that is clear."""
    name, kind = texts.name, inference.kinds.get(texts.name)
    if kind == "category":
        return Evidence(), Draft(texts)
    cells = unnamed(texts)
    is_plain_possible = inference.is_text_file and kind in (None, "number")
    for mark in (inference.decimal or ".,") if is_plain_possible else "":
        if (cast := _cast(inference, cells, mark)) is not None:
            examples, counts = _pick_examples(*cast)
            marks = mark if cast[1].dtype.is_float() else ".,"
            draft = Draft(cast[1].alias(name), frozenset(map(NumberFormat, marks)))
            return inference.examine(name, examples, counts).evidence, draft
    distinct, codes = _factorize(cells)
    evidence, readings = inference.examine(name, distinct, _count(codes, len(distinct)))
    columns = list(map(_to_series, readings.values()))
    if not columns or not all(map(columns[0].equals, columns)):
        return evidence, Draft(texts)
    return evidence, Draft(columns[0].gather(codes).alias(name), frozenset(readings))


def parse(inference: TypeInference, texts: pl.Series, cell_format: ValueFormat) -> pl.Series:
    """Return the values of some `texts` in a `cell_format`."""
    name, cells = texts.name, unnamed(texts)
    is_plain = isinstance(cell_format, NumberFormat) and not cell_format.unit
    if is_plain and (cast := _cast(inference, cells, getattr(cell_format, "decimal", "") or ".")):
        return cast[1].alias(name)
    distinct, codes = _factorize(cells)
    return _to_series(inference.parse(name, distinct, cell_format)).gather(codes).alias(name)


def clean(table_format: TableFormat, column: pl.Series) -> pl.Series:
    """Return a `column` without the codes that mean missing, nor a text file's padding."""
    name, cells = column.name, unnamed(column)
    if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        if not (codes := table_format.missing_texts(name)):
            return column
        stripped = cells.cast(pl.String).str.strip_chars()
        cells = stripped if name in table_format.columns and cells.dtype == pl.String else cells
        return _keep(cells, ~stripped.is_in(codes)).alias(name)
    if not table_format.missing or not (cells.dtype.is_numeric() or cells.dtype.is_temporal()):
        return column
    masked = mask_missing(open_source({name: cells}).read(0, False), table_format, name)
    return _keep(cells, _to_series(masked).is_not_null()).alias(name)


def _keep(column: pl.Series, is_kept: pl.Series) -> pl.Series:
    return column if is_kept.all() else unnamed(pl.select(pl.when(is_kept).then(column))[:, 0])


def _cast(
    inference: TypeInference, texts: pl.Series, mark: str
) -> tuple[pl.Series, pl.Series] | None:
    """Return the cells and their numbers, if each is missing or plain, with this decimal `mark`."""
    missing = [*MISSING_WORDS, *inference.missing, *inference.fitted.missing]

    def attempt(cells: pl.Series, dtypes: list[Any]) -> tuple[pl.Series, pl.Series] | None:
        if mark == "," and cells.str.contains(".", literal=True).any():
            return None
        plain = cells.str.replace(",", ".", literal=True) if mark == "," else cells
        for dtype in dtypes:
            numbers = plain.cast(dtype, strict=False)
            if numbers.null_count() == cells.null_count():
                return cells, numbers
            if cells.filter(numbers.is_null()).drop_nulls().is_in(missing).all():
                return cells, numbers
        return None

    # The first rows show what is worth trying on all.
    dtypes: list[Any] = [pl.Int64, pl.UInt64, pl.Float64]
    head = texts.head(N_EXAMPLES)
    if (found := attempt(stripped := head.str.strip_chars(), dtypes)) is None:
        return None
    dtypes = dtypes[dtypes.index(type(found[1].dtype)) :]
    found = attempt(texts, dtypes) if head.equals(stripped) else None
    if (found := found or attempt(texts.str.strip_chars(), dtypes)) is None:
        return None
    cells, numbers = found
    numbers = numbers.fill_nan(None) if numbers.dtype.is_float() else numbers
    if codes := [*inference.missing, *inference.fitted.missing]:
        numbers = _keep(numbers, ~cells.is_in(codes))
    return (cells, numbers) if numbers.count() else None


def _pick_examples(cells: pl.Series, numbers: pl.Series) -> tuple[list[str], Array]:
    """Return cells that say as much of their format as all do, and counts that add up to all."""
    present = cells.filter(numbers.is_not_null()) if numbers.has_nulls() else cells
    examples = present.head(_HEAD_ROWS).unique(maintain_order=True).head(N_EXAMPLES)
    if not numbers.dtype.is_float():
        padded = present.filter(present.str.starts_with("0"))
        examples.append(padded.filter(padded.str.len_bytes() > 1).head(1))
    elif not examples.str.contains(r"[.,](\d{0,2}|\d{4,})$").any():
        # No mark so far is sure to be a decimal one.
        for pattern in (
            r"[.,]\d{3}$",
            r"[.,](\d{0,2}|\d{4,})$|^\W?(0|\d{4,})?[.,]",
            r"^0\d+$|^\d{21}",
        ):
            examples.append(present.filter(present.str.contains(pattern)).head(1))
    counts = np.ones(len(examples), np.int64)
    counts[0] += len(present) - len(examples)
    return examples.to_list(), counts


def _factorize(texts: pl.Series) -> tuple[Any, pl.Series]:
    """Return the distinct `texts` in order, which stay in Polars, and each row's place in them."""
    distinct = texts.drop_nulls().unique(maintain_order=True)
    return distinct, texts.cast(pl.Enum(distinct)).to_physical()


def _count(codes: pl.Series, n_distinct: int) -> Array:
    return np.bincount(codes.drop_nulls().to_numpy(), minlength=n_distinct)


def _to_series(values: Values) -> pl.Series:
    if isinstance(values, Times):
        counts = pl.Series(values.microseconds, nan_to_null=True).cast(pl.Int64)
        if values.kind == "time":
            return (1000 * counts).cast(pl.Time)
        return counts.cast(pl.Datetime("us", values.zone and "UTC"))
    assert isinstance(values, Numbers)
    numbers = pl.Series(np.asarray(values.values), nan_to_null=True)
    return _keep(numbers, pl.Series(~np.ma.getmaskarray(values.values)))
