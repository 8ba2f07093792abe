"""Infers the schema of an update's rows, in a form that can be merged with the model's."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from stagewise.data.columns import (
    MOST_DIRECT_LEVELS,
    NUMBER,
    CategoryColumn,
    Column,
    IgnoredColumn,
    LevelColumn,
    TargetEncodedColumn,
)
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles, is_named_like_id
from stagewise.data.source import SourceRows
from stagewise.data.text.column import TextCandidate, TextColumn
from stagewise.data.text.detection import count_cells
from stagewise.dataset import Dataset
from stagewise.model.fitted import FittedModel
from stagewise.updating.levels import join_levels

_IGNORED_FOR_NOW = "constant", "empty", "rare levels"


def find_roles(model: FittedModel, categorical: Set[int], group_names: Set[int]) -> ColumnRoles:
    """Return the roles that make a `model`'s categories and text be read so again."""
    schema, time = model.schema, None if model.future is None else model.future.column
    return ColumnRoles(
        categorical={at for at, one in schema.special.items() if one.is_categorical} | categorical,
        group_names=group_names - {time},
        encodes_small_levels=True,
        time=time,
        text=schema.columns_of(TextColumn).keys(),
    )


def match_schema(inferred: Schema, fitted: Schema, dataset: Dataset) -> Schema:
    """Return the schema that was `inferred` from a `dataset`, with the `fitted` kinds of column."""
    special: dict[int, Column] = {}
    for at in sorted(inferred.special.keys() | fitted.special.keys()):
        own, known = inferred.column(at), fitted.column(at)
        if isinstance(own, IgnoredColumn) and own.reason == "group":
            special[at] = own
        elif isinstance(known, IgnoredColumn):
            may_matter = known.reason in _IGNORED_FOR_NOW and not is_named_like_id(fitted.name(at))
            special[at] = own if may_matter else known
        elif isinstance(known, CategoryColumn | TargetEncodedColumn):
            special[at] = _match_category(own, known, at, dataset)
        else:
            special[at] = known
    special = {at: column for at, column in special.items() if column is not NUMBER}
    return replace(fitted, special=special, derived=())


def _match_category(own: Column, known: LevelColumn, position: int, dataset: Dataset) -> Column:
    if isinstance(known, TextColumn):
        # A cell's score depends on all of the vocabulary, so a column can have only one.
        if isinstance(own, TextCandidate) and len(known.vocabulary):
            return replace(own, vocabulary=known.vocabulary)
        return own
    name, rows = dataset.source.name(position), SourceRows(dataset.source, dataset.rows)
    if isinstance(own, IgnoredColumn) and own.reason == "constant" and dataset.n_units > 1:
        # It tells these rows from the model's, so it is stored after all.
        cells = count_cells(rows.read(position, True))
        own = CategoryColumn(tuple(level for level in cells if level is not None))
    if not isinstance(own, CategoryColumn):
        return own
    fits_in_sets = len(join_levels(name, known, own).levels) <= MOST_DIRECT_LEVELS
    if isinstance(known, CategoryColumn) and fits_in_sets:
        return own
    entries, unseen = own.match_levels(name, rows.read(position, True)), len(own.levels)
    counts = np.bincount(entries, entries != unseen, unseen + 2)
    return TargetEncodedColumn(own.levels, tables=counts[np.newaxis], is_mixed=own.is_mixed)
