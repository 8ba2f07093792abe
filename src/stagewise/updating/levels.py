"""Restates a model for a longer list of each category's levels."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.data.binning import bin_levels
from stagewise.data.columns import CategoryColumn, LevelColumn, TargetEncodedColumn
from stagewise.data.derived import Derived, Lookup
from stagewise.data.derived_kernel import PAIR_STRIDE
from stagewise.data.schema import Schema
from stagewise.data.text.column import TextCandidate
from stagewise.data.values import Level, Levels
from stagewise.jit import Array
from stagewise.model.calibration import Calibration, DifficultyModel, count_levels, plain_schema
from stagewise.model.forest import Forest
from stagewise.params.limits import MAX_LEVELS, require_within


class EntryMap(NamedTuple):
    """How a column's entries stand to those of a longer list of `levels`."""

    levels: tuple[Level, ...]
    places: Array
    """For each of the column's entries, the same one in the longer list."""
    sources: Array
    """For each entry of the longer list, the one that the column reads it as."""


class JoinedLevels(NamedTuple):
    """The levels of a model's column, followed by those that only an update's has."""

    known: EntryMap
    own: EntryMap

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.known.levels

    @property
    def n_added(self) -> int:
        return len(self.known.sources) - len(self.known.places)


def join_levels(name: Hashable, known: LevelColumn, own: LevelColumn) -> JoinedLevels:
    """Match an update's `own` levels with the `known` ones, as prediction would."""
    n_known, n_own = len(known.levels), len(own.levels)
    matches = known.match_levels(name, Levels(np.arange(n_own), list(own.levels)))
    # Several spellings may match one level. The exact one keeps it, and the others become levels.
    is_loose = np.array([level not in known.entries for level in own.levels], bool)
    order, is_new = np.argsort(is_loose, kind="stable"), np.ones(n_own, bool)
    is_new[order[np.unique(matches[order], return_index=True)[1]]] = False
    is_new |= matches == n_known
    stored = own.stored_levels if isinstance(own, TextCandidate) else own.levels
    levels = (*known.levels, *(stored[at] for at in np.flatnonzero(is_new).tolist()))
    require_within(len(levels), MAX_LEVELS, f"Column {name!r} would have {{}} levels")
    others = [len(levels), len(levels) + 1]
    places = np.append(np.where(is_new, n_known + np.cumsum(is_new) - 1, matches), others)
    own_sources = np.full(len(levels) + 2, n_own)
    own_sources[places] = np.arange(n_own + 2)
    sources = np.concatenate([np.arange(n_known), matches[is_new], [n_known, n_known + 1]])
    return JoinedLevels(
        EntryMap(levels, np.append(np.arange(n_known), others), sources),
        EntryMap(levels, places, own_sources),
    )


def join_schemas(fitted: Schema, own: Schema) -> dict[int, JoinedLevels]:
    """Join the levels of each unordered category that both schemas have, by position."""
    return {
        at: join_levels(fitted.name(at), known, column)
        for at, column in own.special.items()
        if isinstance(column, LevelColumn)
        and isinstance(known := fitted.column(at), CategoryColumn | TargetEncodedColumn)
    }


def restate_levels(
    schema: Schema, forest: Forest, maps: Mapping[int, EntryMap]
) -> tuple[Schema, Forest]:
    """Return a `schema` with the levels in `maps`, and a `forest` that scores them as before.

    Only a lookup may differ: it takes a key with an added level as any other that it lacks.
    """
    special = dict(schema.special)
    for at, (levels, _, sources) in maps.items():
        if isinstance(column := special[at], TargetEncodedColumn):
            special[at] = replace(column, levels=levels, tables=column.tables[:, sources])
        elif isinstance(column, CategoryColumn):
            special[at] = replace(column, levels=levels)
            forest = _restate_sets(forest, at, column, maps[at])
    derived = tuple(_restate_keys(one, maps) for one in schema.derived)
    return replace(schema, special=special, derived=derived), forest


def restate_calibration(
    calibration: Calibration | None, schema: Schema, united: Schema, maps: Mapping[int, EntryMap]
) -> Calibration | None:
    """Return a `calibration` of a `schema` for a `united` one, which has the levels in `maps`."""
    if not isinstance(calibration, tuple):
        return calibration
    plain = plain_schema(schema)
    origins = plain.input_origins()
    places = {origin: at for at, origin in enumerate(plain_schema(united).input_origins())}

    def restate(difficulty: DifficultyModel) -> DifficultyModel:
        inputs, forest, effects = difficulty.inputs, difficulty.forest, {**difficulty.level_effects}
        categories, direct = schema.columns_of(CategoryColumn), count_levels(plain, inputs)[0]
        for place, at in enumerate(plain.input_columns()[inputs].tolist()):
            if at in maps and place in direct:
                forest = _restate_sets(forest, place, categories[at], maps[at])
            elif at in maps and place in effects:
                effects[place] = effects[place][maps[at].sources]
        moved = np.array([places[origins[at]] for at in inputs.tolist()], np.int64)
        return DifficultyModel(moved, effects, forest)

    return tuple(
        replace(errors, difficulty=errors.difficulty and restate(errors.difficulty))
        for errors in calibration
    )


def _restate_sets(forest: Forest, number: int, column: CategoryColumn, entries: EntryMap) -> Forest:
    """Restate the splits of the input of this `number`, which is a `column`'s."""
    longer, is_split = CategoryColumn(entries.levels), forest.column == number
    old_bits = dict(
        zip(longer.entry_bits.tolist(), column.entry_bits[entries.sources], strict=True)
    )
    sets, left_levels = forest.left_levels[is_split], forest.left_levels.copy()
    left_levels[is_split] = sum((sets >> old & 1) << new for new, old in old_bits.items())
    thresholds = list(forest.thresholds)
    thresholds[number] = bin_levels(longer.n_direct_levels).thresholds
    return replace(forest, left_levels=left_levels, thresholds=tuple(thresholds))


def _restate_keys(derived: Derived, maps: Mapping[int, EntryMap]) -> Derived:
    if not isinstance(derived, Lookup) or maps.keys().isdisjoint(derived.columns.tolist()):
        return derived
    keys = np.zeros(len(derived.keys))
    for at, values in zip(derived.columns.tolist(), derived.split_keys(), strict=True):
        keys = keys * PAIR_STRIDE + (maps[at].places[values.astype(int)] if at in maps else values)
    order = np.argsort(keys)
    return replace(derived, keys=keys[order], tables=derived.tables[:, [*order, -1]])
