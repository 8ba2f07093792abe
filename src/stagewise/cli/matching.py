"""Finds in a file what a fitted model needs: its predictors, and its classes."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import polars as pl

from stagewise.cli.layout import fold
from stagewise.cli.reading import DataFile
from stagewise.cli.spellings import read_plain_numbers
from stagewise.data.columns import Column
from stagewise.data.scans import Scan
from stagewise.data.schema import Schema


def expected_names(schema: Schema) -> list[str]:
    """Return the names that a file's header should have, if the model knows any."""
    return [str(name) for name in schema.names or ()]


class Predictors:
    """A model's columns in a file. `others` are the columns that serve other ends."""

    def __init__(self, schema: Schema, file: DataFile, others: list[str]) -> None:
        names = file.find(expected_names(schema)) if schema.names else _by_position(file, others)
        if len(set(names)) < len(names):
            raise ValueError("The file lacks a column whose name differs from another's by case.")
        if len(names) != schema.n_columns:
            raise ValueError(
                f"The model reads {schema.n_columns:,} columns by position, but the file has "
                f"{len(names):,} predictors."
            )
        self.known: dict[str, Column] = {name: schema.column(at) for at, name in enumerate(names)}
        self._names = dict(zip(schema.names or names, names, strict=True))

    def select_lazily(self, table: Scan) -> Scan:
        """Return the predictors of a table that is not in memory, under the model's names."""

        def read(keys: list[Any]) -> Iterator[pl.DataFrame]:
            for rows in table.read([self._names[key] for key in keys]):
                yield rows.rename({self._names[key]: key for key in keys})

        return Scan(list(self._names), table.n_rows, read)

    def select(self, table: pl.DataFrame) -> dict[Hashable, pl.Series]:
        """Return the predictors among some rows, under the model's names for them."""
        return {key: table[name] for key, name in self._names.items()}


def respell_labels(labels: list[Any], classes: list[Any]) -> list[Any]:
    """Respell labels as the classes that they mean: "YES" as "yes", or 1.0 as "1".

    A label that could mean several classes, or none, stays as it is.
    """
    alike, exact = defaultdict(list), set(classes)
    for own, meaning in zip(classes, _meanings(classes), strict=True):
        alike[meaning].append(own)
    distinct = [label for label in dict.fromkeys(labels) if label not in exact]
    found = zip(distinct, map(alike.__getitem__, _meanings(distinct)), strict=True)
    respelt = {label: matches[0] for label, matches in found if len(matches) == 1}
    return [respelt.get(label, label) for label in labels]


def _meanings(labels: list[Any]) -> list[Any]:
    texts = [fold(str(label)) for label in labels]
    column = pl.Series(texts, dtype=pl.String).replace({"true": "1", "false": "0"})
    # Whole numbers are tried first, since floats would merge long codes.
    readings = (column.cast(kind, strict=False) for kind in (pl.Int128, pl.Float64))
    return [
        next(meaning for meaning in own if meaning is not None)
        for own in zip(*readings, texts, strict=True)
    ]


def _by_position(file: DataFile, others: list[str]) -> list[str]:
    """Return the predictors of a model that was fitted on an array, and so knows no names."""
    numbered = file.names == [str(position) for position in range(len(file.names))]
    if not numbered and not read_plain_numbers(pl.Series(file.names)).has_nulls():
        raise ValueError("The first row holds numbers, but must be a header. Add one above it.")
    return [name for name in file.names if name not in others]
