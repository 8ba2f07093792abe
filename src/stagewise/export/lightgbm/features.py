"""The columns of the matrix that an exported model reads, which LightGBM calls its features.

A feature is one of the schema's inputs, or else a whole category. Every split of a category's
inputs is then written as a set of its levels, so that the file can take the user's own column.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.columns import MOST_DIRECT_LEVELS, LevelColumn, TargetEncodedColumn
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import SparseTable
from stagewise.data.text.column import TextColumn
from stagewise.data.values import Level
from stagewise.export.lightgbm.thresholds import as_lightgbm_values
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest

_MOST_CATEGORIES = 10_000
"""Each split of a category has a bit for every number up to its highest."""


class Categories(NamedTuple):
    """The whole numbers, from 0, that stand for a feature's levels."""

    levels: list[Level]
    """What each number stands for. The last is a made-up level, for all that are unseen."""
    numbers: Array
    """The number of each of the column's entries, which is NaN for a missing value."""
    values: Array
    """The value of each input where it is missing and then at each number."""


@dataclass(frozen=True)
class Feature:
    """A column of the matrix."""

    name: str
    inputs: list[int]
    """The inputs that it stands for. Only a category may have several."""
    categories: Categories | None = None
    position: int | None = None
    """The position of its column, if it is a whole category."""


def list_features(model: FittedModel) -> list[Feature]:
    """Return the features, which begin with one for each of the user's columns."""
    schema, forest = model.schema, model.forest
    whole, owners = _choose_whole_categories(schema), schema.input_columns()
    has_sets = set(np.unique(forest.column[forest.left_levels != 0]).tolist())
    features = []
    for number, name in enumerate(schema.input_names()):
        if number in whole:
            inputs = np.flatnonzero(owners == number).tolist()
            categories = _number_levels(whole[number])
            features.append(Feature(str(schema.labels[number]), inputs, categories, number))
        elif number >= len(owners) or owners[number] not in whole:
            features.append(Feature(name, [number], _POSITIONS if number in has_sets else None))
    return features


def read_features(model: FittedModel, source: Source) -> Any:
    """Return a float64 matrix of shape (n_rows, n_features), which is CSR if the `source` is."""
    schema, forest, features = model.schema, model.forest, list_features(model)
    source = source.loaded().read_once()
    table, read = schema.read(source), schema.reader(source)
    if isinstance(table, SparseTable):
        return _read_sparse(table, forest)
    matrix = np.empty((table.n_rows, len(features)))
    for at, feature in enumerate(features):
        if feature.categories is not None and feature.position is not None:
            matrix[:, at] = feature.categories.numbers[read(feature.position).astype(np.intp)]
        else:
            [number] = feature.inputs
            matrix[:, at] = as_lightgbm_values(table.column(number), forest.thresholds[number])
    return matrix


def _read_sparse(table: SparseTable, forest: Forest) -> Any:
    matrix = table.by_column.astype(np.float64)
    for number, thresholds in enumerate(forest.thresholds):
        if len(thresholds):
            stored = slice(*matrix.indptr[number : number + 2])
            matrix.data[stored] = as_lightgbm_values(table.entries(number)[1], thresholds)
    return sparse.csr_matrix(matrix)  # LightGBM warns of SciPy's newer array types.


def _choose_whole_categories(schema: Schema) -> dict[int, LevelColumn]:
    """Return the columns whose splits are written as sets of levels, by position.

    Target encodings make a much smaller file as numbers. They stay so unless that alone would keep
    the file from taking the user's columns.
    """
    columns = {
        at: column
        for at, column in schema.special.items()
        if isinstance(column, LevelColumn)
        and not isinstance(column, TextColumn)
        and len(column.levels) <= _MOST_CATEGORIES
    }
    others = (column for at, column in schema.special.items() if at not in columns)
    if schema.derived or any(column.n_inputs > 1 for column in others):
        return {at: one for at, one in columns.items() if not isinstance(one, TargetEncodedColumn)}
    return columns


def _number_levels(column: LevelColumn) -> Categories:
    """Let small whole numbers stand for themselves, as in LightGBM, and number other levels."""
    known, unseen = column.levels, len(column.levels)
    own = [one for one in known if isinstance(one, int) and 0 <= one < _MOST_CATEGORIES]
    numbers = list(map(int, own)) if len(own) == unseen else list(range(unseen))
    last = max(numbers, default=-1) + 1
    entries = np.full(last + 1, unseen)
    entries[numbers] = np.arange(unseen)
    levels = [known[entry] if entry < unseen else at for at, entry in enumerate(entries.tolist())]
    spares = itertools.count(last)
    made_up = (f"unseen {one}" if "text" in column.families else one for one in spares)
    levels[last] = next(one for one in made_up if one not in column.entries)
    values = column.entry_inputs[:, np.append(unseen + 1, entries)]
    return Categories(levels, np.array([*numbers, last, np.nan]), values)


_POSITIONS = Categories(
    list(range(MOST_DIRECT_LEVELS + 1)),
    np.append(np.arange(MOST_DIRECT_LEVELS + 1), np.nan),
    np.append(np.nan, np.arange(MOST_DIRECT_LEVELS + 1))[np.newaxis],
)
"""Those of an input that is split into sets, in a column that is not written whole."""
