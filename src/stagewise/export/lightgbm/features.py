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
from stagewise.model.training_summary import MISSING, OUTSIDE, TrainingSummary

_MOST_CATEGORIES = 10_000
"""Each split of a category has a bit for every number up to its highest."""


class Categories(NamedTuple):
    """The whole numbers, from 0, that stand for a feature's levels."""

    levels: list[Level]
    """What each number stands for. Those for unseen and missing values are made up."""
    numbers: Array
    """The number of each of the column's entries. That of a missing value may be NaN."""
    values: Array
    """The value of each input at NaN, and then at each number."""


@dataclass(frozen=True)
class Feature:
    """A column of the matrix."""

    name: str
    inputs: list[int]
    """The inputs that it stands for. Only a category may have several."""
    categories: Categories | None = None
    is_whole: bool = False
    """Whether it is a whole category, whose position is then the first of `inputs`."""


def list_features(model: FittedModel) -> list[Feature]:
    """Return the features, which begin with one for each of the user's columns."""
    schema, forest = model.schema, model.forest
    whole, owners = _choose_whole_categories(schema), schema.input_columns()
    has_sets = set(np.unique(forest.column[forest.left_levels != 0]).tolist())
    features = []
    for number, name in enumerate(schema.input_names()):
        if number in whole:
            inputs = np.flatnonzero(owners == number).tolist()
            categories = _number_levels(whole[number], _is_unseen_commoner(model.training, number))
            features.append(Feature(str(schema.labels[number]), inputs, categories, True))
        elif number >= len(owners) or owners[number] not in whole:
            features.append(Feature(name, [number], _POSITIONS if number in has_sets else None))
    return features


def read_features(model: FittedModel, source: Source) -> Any:
    """Return a float64 matrix of shape (n_rows, n_features), which is CSR for a sparse `source`."""
    schema, forest, features = model.schema, model.forest, list_features(model)
    source = source.loaded().read_once()
    table = schema.read(source)
    # An imported model may take an absent entry for missing, which LightGBM would not.
    if isinstance(table, SparseTable) and table.absent_is_missing is None:
        return _read_sparse(table, forest)
    matrix = np.empty((table.n_rows, len(features)))
    for at, feature in enumerate(features):
        number = feature.inputs[0]
        if feature.categories is not None and feature.is_whole:
            cells = schema.name(number), source.read(number, True)
            entries = schema.column(number).as_floats(*cells).astype(np.intp)
            matrix[:, at] = feature.categories.numbers[entries]
        else:
            values = table.column(number, slice(None))
            matrix[:, at] = as_lightgbm_values(values, forest.thresholds[number])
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


def _is_unseen_commoner(summary: TrainingSummary | None, position: int) -> bool:
    """Say whether more training rows had a level that was too rare to keep than had none."""
    if summary is None or position not in summary.positions:
        return False
    counts = summary.histograms.counts[np.searchsorted(summary.positions, position)]
    return bool(counts[OUTSIDE] > counts[MISSING])


def _number_levels(column: LevelColumn, nan_is_unseen: bool) -> Categories:
    """Let small whole numbers stand for themselves, as in LightGBM, and number other levels.

    The next number is for unseen levels. In a user's frame LightGBM turns those into NaN, as it
    does missing values. So if `nan_is_unseen`, missing values need a number too.
    """
    known, unseen = column.levels, len(column.levels)
    own = [one for one in known if isinstance(one, int) and 0 <= one < _MOST_CATEGORIES]
    numbers = list(map(int, own)) if len(own) == unseen else list(range(unseen))
    end = max(numbers, default=-1) + 1
    entries = np.append(np.full(end + 1, unseen), np.full(int(nan_is_unseen), unseen + 1))
    entries[numbers] = np.arange(unseen)
    levels = [known[one] if one < unseen else at for at, one in enumerate(entries[:end].tolist())]
    spares = itertools.count(end)
    for word in ("unseen", "missing")[: 1 + nan_is_unseen]:
        made_up = (f"{word} {one}" if "text" in column.families else one for one in spares)
        levels.append(next(one for one in made_up if one not in column.entries))
    values = column.entry_inputs[:, np.append(unseen if nan_is_unseen else unseen + 1, entries)]
    return Categories(
        levels, np.array([*numbers, end, end + 1 if nan_is_unseen else np.nan]), values
    )


_POSITIONS = Categories(
    list(range(MOST_DIRECT_LEVELS + 1)),
    np.append(np.arange(MOST_DIRECT_LEVELS + 1), np.nan),
    np.append(np.nan, np.arange(MOST_DIRECT_LEVELS + 1))[np.newaxis],
)
"""Those of an input that is split into sets, in a column that is not written whole."""
