"""Appends an update's trees, which have a schema of their own, to a model's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stagewise.auto.union import move_inputs, unite
from stagewise.data.columns import (
    NUMBER,
    CategoryColumn,
    Column,
    IgnoredColumn,
    TargetEncodedColumn,
)
from stagewise.data.derived import Derived, Lookup
from stagewise.data.schema import Schema
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import NODE_FIELDS, Forest, chain_forests
from stagewise.model.predict.predictor import Predictor
from stagewise.updating.levels import (
    JoinedLevels,
    join_schemas,
    restate_calibration,
    restate_levels,
)


@dataclass(frozen=True)
class BaseModel:
    """The rounds that a `model` predicts with, restated for an update's levels and columns."""

    model: FittedModel
    schema: Schema
    forest: Forest
    joined: dict[int, JoinedLevels]
    """By the position of the column."""

    @classmethod
    def restate(cls, model: FittedModel, own: Schema) -> Self:
        """Restate a `model` for an update's `own` schema."""
        joined, forest = join_schemas(model.schema, own), model.forest
        maps = {at: levels.known for at, levels in joined.items()}
        schema, forest = restate_levels(model.schema, forest.rounds(slice(model.best_round)), maps)
        ignored = schema.columns_of(IgnoredColumn)
        used = {at: own.column(at) for at in ignored if own.column(at).kind != "ignored"}
        return cls(model, *_replace_columns(schema, forest, used, {}), joined)

    @property
    def added_levels(self) -> dict[int, int]:
        """How many levels each category gains, if it gains any."""
        return {at: levels.n_added for at, levels in self.joined.items() if levels.n_added}

    @property
    def may_differ(self) -> bool:
        """Whether its scores may differ from the model's, as in a lookup of a new level."""
        lookups = (one for one in self.schema.derived if isinstance(one, Lookup))
        return any(self.added_levels.keys() & one.columns.tolist() for one in lookups)

    def score(self, dataset: Dataset, n_threads: int) -> Array:
        """Return a `dataset`'s scores, of shape `(n_outputs, n_rows)`."""
        rows = dataset.hold_out(self.schema)
        return rows.score(Predictor(self.forest), self.forest.n_rounds, n_threads)

    def restate_update(self, schema: Schema, forest: Forest) -> tuple[Schema, Forest]:
        """Return an update's `schema` and `forest` with this model's levels and kinds of column."""
        maps = {at: levels.own for at, levels in self.joined.items()}
        schema, forest = restate_levels(schema, forest, maps)
        columns: dict[int, Column] = {}
        lookups: dict[int | Derived, Derived] = {}
        for at, own in schema.special.items():
            known = self.schema.column(at)
            if isinstance(own, TargetEncodedColumn) and isinstance(known, TargetEncodedColumn):
                # The update does not split on its counts, which therefore give way.
                tables = np.vstack([known.tables[:1], own.tables[1:]])
                columns[at] = replace(own, tables=tables, is_mixed=known.is_mixed)
            elif isinstance(own, TargetEncodedColumn) and isinstance(known, CategoryColumn):
                columns[at], lookups[at] = known, _as_lookup(at, own)
            elif isinstance(own, IgnoredColumn):
                columns[at] = known
        return _replace_columns(schema, forest, columns, lookups)

    def append(self, schema: Schema, forest: Forest) -> tuple[Schema, Forest]:
        """Return its rounds, and then those of a restated `forest` that has no intercept."""
        united, (first, second) = unite([(self.schema, self.forest), (schema, forest)])
        if second.shares_trees and not first.shares_trees:
            second = _separate_outputs(second)
        return united, chain_forests([first, second])

    def with_trees(self, schema: Schema, forest: Forest) -> FittedModel:
        """Return the model with what `append` gave. It keeps its calibrations."""
        model, maps = self.model, {at: levels.known for at, levels in self.joined.items()}
        if (future := model.future) is not None:
            calibration = restate_calibration(future.calibration, model.schema, schema, maps)
            future = replace(future, calibration=calibration)
        return replace(
            model,
            schema=schema,
            forest=forest,
            best_round=forest.n_rounds,
            calibration=restate_calibration(model.calibration, model.schema, schema, maps),
            future=future,
        )


def _as_lookup(position: int, column: TargetEncodedColumn) -> Lookup:
    """Return a `column`'s inputs as derived ones, which can stand beside its sets of levels."""
    keys, unseen = np.arange(len(column.levels) + 2.0), len(column.levels)
    tables = np.column_stack([column.tables, column.tables[:, unseen]])
    return replace(Lookup.template([position]), keys=keys, tables=tables)


def _replace_columns(
    schema: Schema,
    forest: Forest,
    columns: dict[int, Column],
    moved: Mapping[int | Derived, Derived],
) -> tuple[Schema, Forest]:
    """Put other `columns` in a `schema`. The inputs of some are `moved` to derived ones."""
    special = {at: one for at, one in {**schema.special, **columns}.items() if one is not NUMBER}
    changed = replace(schema, special=special, derived=(*schema.derived, *moved.values()))
    places = {origin: at for at, origin in enumerate(changed.input_origins())}
    numbers = [places[moved.get(owner, owner), part] for owner, part in schema.input_origins()]
    return changed, move_inputs(forest, numbers, len(places))


def _separate_outputs(forest: Forest) -> Forest:
    """Return a `forest` of vector leaves with a copy of each tree for each output."""
    n_outputs, roots = forest.n_outputs, forest.tree_starts[:-1]
    sizes = np.diff(forest.tree_starts).repeat(n_outputs)
    starts = np.append(0, sizes.cumsum())
    places = np.arange(starts[-1]) + (roots.repeat(n_outputs) - starts[:-1]).repeat(sizes)
    nodes = {name: vars(forest)[name][places] for name in NODE_FIELDS}
    nodes["value"] = forest.value[places, (np.arange(len(sizes)) % n_outputs).repeat(sizes)]
    nodes["gain"] /= n_outputs
    return replace(
        forest, round_starts=forest.round_starts * n_outputs, tree_starts=starts, **nodes
    )
