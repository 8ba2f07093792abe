"""Makes a schema smaller: first its derived inputs and statistics, then its rare levels and tokens.

Every column keeps its kind. A level that is dropped is read as an unseen one.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from stagewise.auto.union import unite
from stagewise.data.columns import TargetEncodedColumn
from stagewise.data.derived import Derived, Lookup
from stagewise.data.derived_kernel import PAIR_STRIDE
from stagewise.data.schema import Schema
from stagewise.data.table import Table
from stagewise.data.text.column import TextColumn
from stagewise.jit import Array
from stagewise.losses.elementary import portable_exp
from stagewise.model.forest import Forest
from stagewise.model.rounding import round_rows, round_words
from stagewise.model.serialization import measure_part

_STATISTIC_STEPS, _KEPT_SHARE = 64, 0.7
_LEAST_CORRELATION = 0.7
_Owner = TypeVar("_Owner", TargetEncodedColumn, Lookup)


def merge_statistics(schema: Schema, table: Table) -> Schema:
    """Average the target statistics of a column or lookup that are alike in a `table` of inputs.

    A blend has a copy of each for every fold, and their mean says more than any one of them.
    """
    inputs: dict[int | Derived, list[int]] = defaultdict(list)
    for at, (origin, _) in enumerate(schema.input_origins()):
        inputs[origin].append(at)

    def merge(origin: int | Derived, owner: _Owner) -> _Owner:
        statistics = inputs[origin][1 : len(owner.tables)]
        alike: list[Array] = _group_alike([table.column(at, slice(None)) for at in statistics])

        def average(rows: Array) -> Array:
            return np.array([rows[0], *(rows[1 + group].mean(axis=0) for group in alike)])

        owner = replace(owner, tables=average(owner.tables))
        if isinstance(owner, TextColumn):
            return replace(owner, weights=average(owner.weights.T).T.copy())
        return owner

    columns = {at: merge(at, one) for at, one in schema.target_encoded.items()}
    derived = tuple(merge(one, one) if isinstance(one, Lookup) else one for one in schema.derived)
    return replace(schema, special={**schema.special, **columns}, derived=derived)


def _group_alike(inputs: list[Array]) -> list[Array]:
    """Return groups of places in `inputs`, which each correlate with the first of their group."""
    if not inputs:
        return []
    with np.errstate(all="ignore"):  # A constant input is like no other.
        scaled = [one / np.abs(one).max() for one in inputs]
        is_alike = np.atleast_2d(np.corrcoef(scaled)) >= _LEAST_CORRELATION
    left, groups = np.arange(len(inputs)), []
    while len(left):
        joins = is_alike[left[0], left] | (left == left[0])
        groups.append(left[joins])
        left = left[~joins]
    return groups


def keep_best_inputs(schema: Schema, forest: Forest, n_kept: int) -> Schema:
    """Keep the `n_kept` further inputs that gain most in a `forest`, and each column's best."""
    shares = np.zeros(len(forest.thresholds) + 1)
    for nodes in forest.group_nodes():  # Targets count alike, whatever their units.
        gains = np.bincount(forest.column[nodes] + 1, forest.gain[nodes], len(shares))
        shares += gains / (gains.sum() or 1)
    order = schema.n_columns + np.argsort(-shares[1 + schema.n_columns :], kind="stable")
    owners = schema.input_columns()
    of_columns = order[order < len(owners)]
    bests = of_columns[np.unique(owners[of_columns], return_index=True)[1]]
    columns = np.where(np.isin(forest.column, [*order[:n_kept], *bests]), forest.column, -1)
    return unite([(schema, replace(forest, column=columns))])[0]


def shrink_schema(schema: Schema, n_bytes: float) -> tuple[Schema, int]:
    """Cut the largest part of a `schema` until the parts fit `n_bytes`. Return their size too."""
    while True:
        parts = _list_parts(schema)
        if (size := sum(part[0] for part in parts)) <= n_bytes:
            return schema, size
        schema = max(parts, key=lambda part: part[0])[1]()


def find_entries(before: TargetEncodedColumn, after: TargetEncodedColumn) -> Array:
    """Return for each entry of a column `after` pruning, which it was `before`."""
    kept, unseen = map(before.entries.__getitem__, after.levels), len(before.levels)
    return np.array([*kept, unseen, unseen + 1])


def round_statistics(schema: Schema) -> Schema:
    """Return `schema` with its target statistics and its tokens' weights rounded."""

    def rounded(tables: Array) -> Array:
        return np.vstack([tables[:1], round_rows(tables[1:], _STATISTIC_STEPS)])

    encoded = schema.target_encoded.items()
    columns = {at: replace(one, tables=rounded(one.tables)) for at, one in encoded}
    derived = tuple(
        replace(one, tables=rounded(one.tables)) if isinstance(one, Lookup) else one
        for one in schema.derived
    )
    return round_words(replace(schema, special={**schema.special, **columns}, derived=derived))


def _list_parts(schema: Schema) -> list[tuple[int, Callable[[], Schema]]]:
    """Return the bytes of each part that can be cut, and what gives the schema with less of it."""
    parts: list[tuple[int, Callable[[], Schema]]] = [
        (measure_part(one), partial(_cut_derived, schema, one)) for one in schema.derived
    ]
    for at, column in schema.target_encoded.items():
        if len(column.levels) > 1:
            size = measure_part([column.levels, column.tables])
            parts.append((size, partial(_cut_levels, schema, at)))
        if isinstance(column, TextColumn) and len(column.vocabulary):
            size = measure_part([column.vocabulary, column.weights])
            parts.append((size, partial(_cut_tokens, schema, at, column)))
    return parts


def _choose(merits: Array) -> Array:
    """Return the ascending places of the highest `merits`, which are fewer than all."""
    return np.sort(np.argsort(-merits, kind="stable")[: int(_KEPT_SHARE * len(merits))])


def _cut_derived(schema: Schema, cut: Derived) -> Schema:
    """Drop a lookup's rarest keys, or the whole of any other input."""
    left = _with_keys(cut, _choose(cut.tables[0, :-1])) if isinstance(cut, Lookup) else None
    derived = (left if one is cut else one for one in schema.derived)
    return replace(schema, derived=tuple(filter(None, derived)))


def _with_keys(lookup: Lookup, kept: Array) -> Lookup | None:
    tables = lookup.tables.take(np.append(kept, -1), axis=1)
    return replace(lookup, keys=lookup.keys[kept], tables=tables) if len(kept) else None


def _cut_levels(schema: Schema, position: int) -> Schema:
    before = schema.target_encoded[position]
    kept = _choose(before.tables[0, :-2])
    after = replace(before, levels=tuple(before.levels[at] for at in kept.tolist()))
    entries = find_entries(before, after)
    after = replace(after, tables=before.tables.take(entries, axis=1))
    derived = (
        _renumber_keys(one, position, entries) if isinstance(one, Lookup) else one
        for one in schema.derived
    )
    special = {**schema.special, position: after}
    return replace(schema, special=special, derived=tuple(filter(None, derived)))


def _renumber_keys(lookup: Lookup, position: int, entries: Array) -> Lookup | None:
    """Restate a `lookup` for a column that has only these ascending `entries` left."""
    if position not in (columns := lookup.columns.tolist()):
        return lookup
    parts, place = list(lookup.split_keys()), columns.index(position)
    kept = np.flatnonzero(np.isin(parts[place], entries))
    parts[place] = np.searchsorted(entries, parts[place]).astype(np.float64)
    keys = parts[0] * PAIR_STRIDE + parts[1] if len(parts) > 1 else parts[0]
    return _with_keys(replace(lookup, keys=keys), kept)


def _cut_tokens(schema: Schema, position: int, column: TextColumn) -> Schema:
    """Keep the tokens that move the scores most: a squared weight times a frequency."""
    tokens, idfs, weights = column.vocabulary.tokens, column.vocabulary.idfs, column.weights
    scaled = weights / np.abs(weights).max(axis=0).clip(np.finfo(float).tiny)
    kept = _choose(np.square(scaled).sum(axis=1) * portable_exp(-idfs))
    vocabulary = replace(
        column.vocabulary, tokens=tuple(tokens[at] for at in kept), idfs=idfs[kept]
    )
    after = replace(column, vocabulary=vocabulary, weights=weights[kept])
    return replace(schema, special={**schema.special, position: after})
