"""Puts the folds' models, each with inputs of its own, on one schema."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.columns import TargetEncodedColumn
from stagewise.data.derived import Derived, Lookup, Sum
from stagewise.data.schema import Schema
from stagewise.data.text.column import TextColumn
from stagewise.model.forest import Forest


class InputKey(NamedTuple):
    """What an input is, in terms that are equal in any fold that has the same one."""

    origin: Hashable
    """A column's position, or what `_identify_derived` gives."""
    content: int | bytes | str
    """Which of a column's inputs it is, or else its table or weights."""
    repeat: int
    """How many of its schema's earlier inputs are the same."""
    is_common: bool
    """Whether it owes nothing to the targets, so that other folds may have it too."""


def identify_inputs(schema: Schema) -> list[InputKey]:
    """Return a key for each input."""
    keys, repeats = [], Counter[Hashable]()
    for source, part in schema.input_origins():
        origin = source if isinstance(source, int) else _identify_derived(source)
        owner = schema.column(source) if isinstance(source, int) else source
        content: int | bytes | str
        if isinstance(owner, TargetEncodedColumn) and part:
            content = owner.identify(part)
            is_common = isinstance(content, str)
        elif isinstance(owner, Lookup) and part:
            content, is_common = owner.tables[part].tobytes(), False
        elif isinstance(source, Sum):  # Only a pair's sum or difference has a weight of one.
            content, is_common = source.weights.tobytes(), source.weights[0] == 1
        else:
            content, is_common = part, True
        keys.append(InputKey(origin, content, repeats[origin, content], is_common))
        repeats[origin, content] += 1
    return keys


def unite(models: Sequence[tuple[Schema, Forest]]) -> tuple[Schema, list[Forest]]:
    """Return a schema with every input that some forest splits on, and the forests in its terms."""
    keys = [identify_inputs(schema) for schema, _ in models]
    statistics: dict[Hashable, dict[InputKey, tuple[Any, int]]] = defaultdict(dict)
    derived: dict[Hashable, Derived] = {}
    for (schema, forest), names in zip(models, keys, strict=True):
        origins = schema.input_origins()
        for used in np.unique(forest.column[forest.column >= 0]).tolist():
            (source, part), key = origins[used], names[used]
            owner = schema.column(source) if isinstance(source, int) else source
            if part and isinstance(owner, TargetEncodedColumn | Lookup):
                statistics[key.origin][key] = owner, part
            if not isinstance(source, int):
                derived.setdefault(key.origin if isinstance(source, Lookup) else key, source)
    # A column may be ignored in the folds where its levels did not matter, or a plain category
    # where its words did not.
    special = dict(models[0][0].special)
    for kind in TargetEncodedColumn, TextColumn:
        for schema, _ in models:
            special |= schema.columns_of(kind)
    for position, column in special.items():
        if isinstance(column, TargetEncodedColumn):
            special[position] = column.with_inputs([*statistics[position].values()])
    for origin, one in derived.items():
        if isinstance(one, Lookup):
            rows = (lookup.tables[part] for lookup, part in statistics[origin].values())
            derived[origin] = replace(one, tables=np.array([one.tables[0], *rows]))
    united = replace(models[0][0], special=special, derived=tuple(derived.values()))
    pairs = zip(models, keys, strict=True)
    return united, [_renumber(forest, names, united) for (_, forest), names in pairs]


def _identify_derived(derived: Derived) -> Hashable:
    """Return all that defines an input but its weights and statistics.

    The folds of one fit agree in it, but a model and its update need not.
    """
    origin = derived.kind, *derived.columns.tolist(), derived.limits.tobytes()
    if isinstance(derived, Lookup):
        return *origin, derived.rounds_keys, derived.keys.tobytes(), derived.tables[0].tobytes()
    return (*origin, derived.fills.tobytes()) if isinstance(derived, Sum) else origin


def _renumber(forest: Forest, keys: list[InputKey], united: Schema) -> Forest:
    """Restate a forest whose inputs have these keys."""
    places = {key: place for place, key in enumerate(identify_inputs(united))}
    return move_inputs(forest, [places.get(key, -1) for key in keys], len(places))


def move_inputs(forest: Forest, places: Sequence[int], n_inputs: int) -> Forest:
    """Return a `forest` whose inputs are at these `places` among `n_inputs`, or -1 if unused."""
    thresholds = dict(zip(places, forest.thresholds, strict=True))
    by_input = tuple(thresholds.get(place, np.empty(0)) for place in range(n_inputs))
    numbers = np.array([*places, -1], np.int32)
    return replace(forest, column=numbers[forest.column], thresholds=by_input)
