"""Type inference and parsing for Polars columns of text.

What the cells mean is decided in `data/type_inference.py`, in plain Python. So that a long file
reads quickly, that is shown a sample, and Polars then applies the formats that fit to all the rows.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from stagewise.data.cell_formats import (
    MISSING_WORDS,
    CellFormat,
    DateFormat,
    NumberFormat,
    TableFormat,
    TextFormat,
    ValueFormat,
)
from stagewise.data.parsing import mask_missing
from stagewise.data.source import open_source
from stagewise.data.type_inference import Evidence, TypeInference
from stagewise.data.values import Numbers, Times, Values
from stagewise.jit import Array

Result = TypeVar("Result")

_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class PaddedLevels(TextFormat):
    """A category of an imported model, some of whose `levels` begin or end with white space."""

    levels: tuple[str, ...] = ()

    def restore(self, cells: pl.Series, stripped: pl.Series) -> pl.Series:
        """Return each cell that is a level, or else the only level that is the same if stripped."""
        counts = Counter(level.strip() for level in self.levels)
        padded = {one.strip(): one for one in self.levels if counts[one.strip()] == 1}
        padded.pop("", None)
        is_level = cells.is_in(self.levels).fill_null(False)
        return cells.zip_with(is_level, stripped.replace(padded))


class Draft(NamedTuple):
    """Part of a column before the whole has been seen: its text, or its values in some formats."""

    column: pl.Series
    formats: frozenset[ValueFormat] = frozenset()

    def suits(self, decided: Mapping[Any, CellFormat]) -> bool:
        """Say whether it has, or can still be given, the values of its `decided` format."""
        cell_format = decided.get(self.column.name)
        if isinstance(cell_format, NumberFormat):
            cell_format = replace(cell_format, decimal=cell_format.decimal or ".")
        return not self.formats or cell_format in self.formats


def unnamed(column: pl.Series) -> pl.Series:
    """Return a `column` that is safe to work on: Polars takes a name like `^a$` for a pattern."""
    return column.alias("")


def nan_to_null(column: pl.Series) -> pl.Series:
    """Return a `column` of any type in which only nulls are missing."""
    return column.fill_nan(None) if column.dtype.is_float() else column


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
    present = cells.drop_nulls() if cells.has_nulls() else cells
    sample = list(dict.fromkeys(present[:: len(present) // _SAMPLE_ROWS + 1].to_list()))
    evidence, readings = inference.examine(name, sample, share_rows(len(sample), len(present)))
    if not evidence.may_have_type and len(present) > _SAMPLE_ROWS:
        return evidence, Draft(texts)
    # Whether digits are codes depends on how often each occurs.
    found = {} if evidence.code_counts else _parse_in_each(inference, cells, list(readings))
    if fitting := {one: values for one, (values, stray) in found.items() if stray is None}:
        values = next(iter(fitting.values()))
        more = [stray for _, stray in found.values() if stray is not None]
        others = {one: other for one, other in fitting.items() if other is not values}
        differences = {one: (other != values).arg_true() for one, other in others.items()}
        more += [cells[rows[0]] for rows in differences.values() if len(rows)]
        more += _find_digit_codes(present, sample) if values.dtype.is_numeric() else []
        if more or values.null_count() > cells.null_count():
            sample = [*evidence.examples, *more]
            evidence, _ = inference.examine(name, sample, share_rows(len(sample), values.count()))
        same = frozenset(one for one in fitting if not len(differences.get(one, ())))
        return evidence, Draft(values.alias(name), same)
    distinct, codes = _factorize(cells)
    counts = np.bincount(codes.drop_nulls().to_numpy(), minlength=len(distinct))
    evidence, readings = inference.examine(name, distinct, counts)
    columns = list(map(_to_series, readings.values()))
    if not columns or not all(map(columns[0].equals, columns)):
        return evidence, Draft(texts)
    return evidence, Draft(columns[0].gather(codes).alias(name), frozenset(readings))


def parse(inference: TypeInference, texts: pl.Series, cell_format: ValueFormat) -> pl.Series:
    """Return the values of some `texts` in a `cell_format`."""
    name, cells = texts.name, unnamed(texts)
    values, stray = _parse_in_bulk(inference, cells, cell_format)
    if stray is None:
        return values.alias(name)
    distinct, codes = _factorize(cells)
    return _to_series(inference.parse(name, distinct, cell_format)).gather(codes).alias(name)


def clean(table_format: TableFormat, column: pl.Series) -> pl.Series:
    """Return a `column` without the codes that mean missing, nor a text file's padding."""
    name, cells = column.name, unnamed(column)
    if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        if not (codes := table_format.missing_texts(name)):
            return column
        stripped = cells.cast(pl.String).str.strip_chars()
        if isinstance(known := table_format.columns.get(name), PaddedLevels):
            stripped = known.restore(cells.cast(pl.String), stripped)
        cells = stripped if name in table_format.columns and cells.dtype == pl.String else cells
        return _keep(cells, ~stripped.is_in(codes)).alias(name)
    if not table_format.missing or not (cells.dtype.is_numeric() or cells.dtype.is_temporal()):
        return column
    masked = mask_missing(open_source({name: cells}).read(0, False), table_format, name)
    return _keep(cells, _to_series(masked).is_not_null()).alias(name)


def _keep(column: pl.Series, is_kept: pl.Series) -> pl.Series:
    return column if is_kept.all() else unnamed(pl.select(pl.when(is_kept).then(column))[:, 0])


def share_rows(n_cells: int, n_rows: int) -> Array:
    """Return a count for each of some cells that stand for `n_rows`."""
    return np.diff(np.arange(n_cells + 1) * max(n_rows, n_cells) // max(1, n_cells))


def _parse_in_each(
    inference: TypeInference, cells: pl.Series, formats: list[ValueFormat]
) -> dict[ValueFormat, tuple[pl.Series, str | None]]:
    found: dict[ValueFormat, tuple[pl.Series, str | None]] = {}
    for cell_format in formats:
        found[cell_format] = values, stray = _parse_in_bulk(inference, cells, cell_format)
        is_whole = stray is None and values.dtype.is_integer()
        if is_whole and len(formats) > 1 and not cells.str.contains("[.,]").any():
            return dict.fromkeys(formats, (values, None))  # No decimal mark makes a difference.
    return found


def _parse_in_bulk(
    inference: TypeInference, cells: pl.Series, cell_format: ValueFormat
) -> tuple[pl.Series, str | None]:
    """Return the values of some `cells`, or else one of them that Polars could not read."""
    codes = [*inference.missing, *inference.fitted.missing]
    attempts: list[Callable[[pl.Series], pl.Series]]
    if isinstance(cell_format, NumberFormat):
        attempts = [partial(_cast_plain, cell_format.decimal)] * (not cell_format.unit)
        attempts.append(partial(_cast_matches, cell_format))
    elif isinstance(cell_format, DateFormat):
        attempts = [partial(_cast_timestamps, cell_format), partial(_parse_dates, cell_format)]
    else:
        attempts = [partial(_parse_few, cell_format)]
    for attempt in attempts:
        values = attempt(cells)
        if values.null_count() == cells.null_count() and not codes:
            return values, None
        cells = cells.str.strip_chars()
        cells = _keep(cells, ~cells.is_in([*MISSING_WORDS, *codes]))
        values = _keep(values, cells.is_not_null())
        if values.null_count() > cells.null_count() and attempt is attempts[-1]:
            values = attempt(cells)
        if values.null_count() == cells.null_count():
            return values, None
    return values, cells.filter(values.is_null()).drop_nulls()[0]


def _cast_plain(mark: str | None, cells: pl.Series) -> pl.Series:
    if mark == ",":
        cells = cells.str.replace_many([",", "."], [".", "?"])
    first = next(filter(None, cells.head(_SAMPLE_ROWS).to_list()), "0")
    floats = None
    for dtype in (pl.Int64, pl.UInt64) if "." not in first else ():
        if (numbers := cells.cast(dtype, strict=False)).null_count() == cells.null_count():
            return numbers
        floats = cells.cast(pl.Float64, strict=False).fill_nan(None) if floats is None else floats
        if numbers.null_count() == floats.null_count():
            return numbers
    return cells.cast(pl.Float64, strict=False) if floats is None else floats


def _cast_matches(number_format: NumberFormat, cells: pl.Series) -> pl.Series:
    fitting = _keep(cells, cells.str.contains(f"^(?:{number_format.pattern})$").fill_null(True))
    return _cast_plain(".", fitting.str.replace_many(number_format.replacements, leftmost=True))


def _cast_timestamps(date_format: DateFormat, cells: pl.Series) -> pl.Series:
    """Read the commonest layout, with four digits of year and a 24-hour clock, at full speed."""
    first = next(filter(None, cells.head(_SAMPLE_ROWS).to_list()), "")
    found = re.fullmatch(r"[\d./-]{10}([T ])\d\d:\d\d(:\d\d(\.\d+)?)?", first)
    if not found or "%Y" not in date_format.day:
        return _parse_dates(date_format, cells)
    layout = f"{date_format.day}{found[1]}%H:%M" + ":%S" * bool(found[2]) + "%.f" * bool(found[3])
    times = cells.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
    return _keep(times, (times.dt.year() >= 1000).fill_null(True))


def _parse_dates(date_format: ValueFormat, cells: pl.Series) -> pl.Series:
    """Parse each day and each time of day once, as far fewer of those differ than cells do."""
    clocks = cells.str.extract(r"[T ](\d\d?:.*)$")
    if clocks.null_count() == len(cells):
        return _parse_few(date_format, cells)
    lengths = cells.str.len_chars() - clocks.str.len_chars().fill_null(0)
    days = _parse_few(date_format, cells.str.head(lengths).str.strip_chars_end("T, "))
    times = _parse_few(date_format, "1970-01-01 " + clocks.fill_null("0:00"))
    return (days.to_physical() + times.to_physical()).cast(times.dtype)


def _parse_few(cell_format: ValueFormat, cells: pl.Series) -> pl.Series:
    distinct, codes = _factorize(cells)
    return _to_series(cell_format.parse(distinct).to_values(cell_format.kind)).gather(codes)


def _find_digit_codes(cells: pl.Series, sample: list[str]) -> list[str]:
    """Return a fraction, or else a cell such as `01234`, unless the `sample` has a fraction."""
    if any("." in cell or "," in cell for cell in sample):
        return []
    found = cells.filter(cells.str.contains(r"^\s*0\d|[.,]|\d{21}"))
    return [*found.head(1), *found.filter(found.str.contains("[.,]")).head(1)] if len(found) else []


def _factorize(texts: pl.Series) -> tuple[list[str], pl.Series]:
    """Return the distinct `texts`, and each row's place among them."""
    categories = pl.Categories.random()
    encoded = texts.cast(pl.Categorical(categories))
    return categories.to_series().to_list(), encoded.to_physical()


def _to_series(values: Values) -> pl.Series:
    if isinstance(values, Times):
        counts = pl.Series(values.microseconds, nan_to_null=True).cast(pl.Int64)
        if values.kind == "time":
            return (1000 * counts).cast(pl.Time)
        return counts.cast(pl.Datetime("us", values.zone and "UTC"))
    assert isinstance(values, Numbers)
    numbers = pl.Series(np.asarray(values.values), nan_to_null=True)
    return _keep(numbers, pl.Series(~np.ma.getmaskarray(values.values)))
