"""Finds in a file what a fitted model needs: its predictors, and its classes."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from stagewise.cli.io.batches import scan, select
from stagewise.cli.io.cells import PaddedLevels, unnamed
from stagewise.cli.io.layout import NO_HEADER_HINT, fold
from stagewise.cli.io.reading import DataFile, KnownFormats, TextOptions, open_data
from stagewise.data.cell_formats import CellFormat, NumberFormat, TextFormat
from stagewise.data.columns import Column
from stagewise.data.imported_columns import LIGHTGBM, GroupedColumn
from stagewise.data.scans import Scan
from stagewise.data.schema import Schema
from stagewise.model.fitted import FittedModel


def open_for(
    model: FittedModel, path: Path, others: list[str], options: TextOptions
) -> contextlib.AbstractContextManager[DataFile]:
    """Open a file that has a `model`'s predictors, and the columns named in `others`."""
    schema, targets = model.schema, list(model.target_names)
    names = [str(name) for name in schema.names or ()]
    namings = [names, names + targets] if names else []
    if not schema.format.has_header:
        options = replace(options, has_header=bool(options.has_header))
        whole = list(map(str, schema.format.columns))
        namings = [whole, [name for name in whole if name not in targets], names]
    return open_data(path, [*names, *others], options, namings)


@contextlib.contextmanager
def read_predictors(model: FittedModel, path: Path, options: TextOptions) -> Iterator[Any]:
    """Yield the columns of a file that a `model` reads, as an `X`. Any target is left alone."""
    with open_for(model, path, [], options) as file:
        predictors = Predictors(model.schema, file, list(model.target_names))
        batches = file.read_labelled(predictors.names, [], predictors.known({})).batches
        yield predictors.select_from(scan(predictors.names, batches))


class Predictors:
    """A model's columns in a file. `others` are the columns that serve other ends."""

    def __init__(self, schema: Schema, file: DataFile, others: list[str]) -> None:
        expected = [str(name) for name in schema.names or ()]
        if schema.library == LIGHTGBM:  # It spells a name's padding as underscores.
            present = set(file.names)
            expected = [name if name in present else name.strip("_") for name in expected]
        names = file.find(expected) if expected else _by_position(file, others)
        if len(set(names)) < len(names):
            raise ValueError("The file lacks a column whose name differs from another's by case.")
        if len(names) != schema.n_columns:
            raise ValueError(
                f"The model reads {schema.n_columns:,} columns by position, but the file has "
                f"{len(names):,} predictors."
            )
        self.names, self._schema, self._others = names, schema, others
        self._columns = {name: schema.column(at) for at, name in enumerate(names)}
        self._keys = dict(zip(schema.names or names, names, strict=True))

    def known(self, kinds: Mapping[str, str]) -> KnownFormats:
        """Return what the model knows of the file's columns, given the `kinds` of the others."""
        schema = self._schema
        fitted = {fold(str(name)): one for name, one in schema.format.columns.items()}
        formats: dict[Hashable, CellFormat] = {
            name: fitted[fold(name)] for name in self._others if fold(name) in fitted
        }
        for position, (name, column) in enumerate(self._columns.items()):
            if found := schema.format.columns.get(schema.name(position)):
                formats[name] = found
            elif not column.parsed_kind:
                formats[name] = _choose_text_format(column)
        predictors = {name: one.parsed_kind or "category" for name, one in self._columns.items()}
        return KnownFormats({**kinds, **predictors}, replace(schema.format, columns=formats))  # type: ignore[dict-item]

    def select_from(self, table: Scan) -> Any:
        """Return the predictors of a `table`, lazily if the model's names allow that."""
        is_named = all(isinstance(name, str) for name in self._schema.labels)
        return self.select_lazily(table) if is_named else self.select(table.collect())

    def select_lazily(self, table: Scan) -> Scan:
        """Return the predictors of a `table` that is not in memory, under the model's names."""

        def read(keys: list[Any]) -> Iterator[pl.DataFrame]:
            for rows in table.read(names := [self._keys[key] for key in keys]):
                columns = map(self._check, select(rows, names))
                yield pl.DataFrame(dict(zip(keys, columns, strict=True)))

        return Scan(list(self._keys), table.n_rows, read)

    def select(self, table: pl.DataFrame) -> dict[Hashable, pl.Series]:
        """Return the predictors in a `table`, under the model's names for them."""
        return {key: self._check(table.get_column(name)) for key, name in self._keys.items()}

    def _check(self, values: pl.Series) -> pl.Series:
        if values.dtype == pl.String and (column := self._columns[values.name]).levels:
            _require_leading_zeros(column, values)
        return values


def _choose_text_format(column: Column) -> TextFormat:
    """Files are read without their padding, which to another library is part of a level."""
    na_is_missing = "NA" not in column.levels
    if isinstance(column, GroupedColumn):
        texts = tuple(level for level in column.levels if isinstance(level, str))
        if any(text != text.strip() for text in texts):
            return PaddedLevels(na_is_missing, texts)
    return TextFormat(na_is_missing)


def _require_leading_zeros(column: Column, texts: pl.Series) -> None:
    """Refuse a level that the model knows only with other zeros, which spreadsheets drop."""
    levels = pl.Series([one for one in column.levels if isinstance(one, str)], dtype=pl.String)
    if not (numbers := levels.cast(pl.Float64, strict=False)).count():
        return
    distinct = unnamed(texts).unique(maintain_order=True).drop_nulls()
    # Beside the known spelling, another is a level of its own, which was too rare to keep.
    numbers = numbers.filter(~levels.is_in(distinct.implode())).drop_nulls()
    unseen = distinct.filter(~distinct.is_in(levels.implode()))
    if len(near := unseen.filter(unseen.cast(pl.Float64, strict=False).is_in(numbers.implode()))):
        raise ValueError(
            f"Column {texts.name!r} has {near[0]!r}, but the model knows that level under another "
            "spelling. Were leading zeros dropped?"
        )


def respell_labels(labels: list[Any], classes: list[Any]) -> list[Any]:
    """Respell labels as the classes that they mean: "YES" as "yes", or 1.0 as "1".

    A label that could mean several classes, or none, stays as it is.
    """
    alike, exact = defaultdict(list), set(classes)
    for label, meaning in zip(classes, _meanings(classes), strict=True):
        alike[meaning].append(label)
    distinct = [label for label in dict.fromkeys(labels) if label not in exact]
    found = zip(distinct, map(alike.__getitem__, _meanings(distinct)), strict=True)
    respelt = {label: matches[0] for label, matches in found if len(matches) == 1}
    return [respelt.get(label, label) for label in labels]


def respell_column(labels: pl.Series, classes: list[Any]) -> pl.Series:
    """Return the class that each label means, looking at each distinct one once."""
    cells = unnamed(labels)
    meant = respell_labels(cells.unique().sort().to_list(), classes)
    return pl.Series(meant, strict=False).gather(cells.rank("dense") - 1).alias(labels.name)


def _meanings(labels: list[Any]) -> list[Any]:
    texts = [fold(str(label)) for label in labels]
    column = pl.Series(texts, dtype=pl.String).replace({"true": "1", "false": "0"})
    # Whole numbers are tried first, since floats would merge long codes.
    readings = (column.cast(kind, strict=False) for kind in (pl.Int128, pl.Float64))
    return [
        next(meaning for meaning in candidates if meaning is not None)
        for candidates in zip(*readings, texts, strict=True)
    ]


def _by_position(file: DataFile, others: list[str]) -> list[str]:
    """Return the predictors of a model that was fitted on an array, and so knows no names."""
    numbered = file.names == [str(position) for position in range(len(file.names))]
    if file.options.has_header and not numbered and NumberFormat(".").parse(file.names).fits.all():
        raise ValueError(f"The first row of {file.name} holds only numbers. {NO_HEADER_HINT}")
    return [name for name in file.names if name not in others]
