"""Joins the partitions of a column, whose types may differ, as they would be in one table."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.values import (
    Level,
    Levels,
    Numbers,
    Times,
    Values,
    is_all_missing,
    numbers_as_levels,
)
from stagewise.jit import Array


class Family(NamedTuple):
    """What some values are: `number`, `category`, a kind of time, or None if all are missing."""

    kind: str | None
    zone: str | None = None


NOTHING = Family(None)


def find_family(values: Values, categorical: bool) -> Family:
    """Say what one partition of a column holds."""
    if is_all_missing(values):
        return NOTHING
    if isinstance(values, Times):
        return Family(values.kind, values.zone)
    return Family("category" if categorical or isinstance(values, Levels) else "number")


def join_families(name: Hashable, first: Family, second: Family) -> Family:
    """Say what two partitions of a column hold together."""
    if first == second or NOTHING in (first, second):
        return second if first == NOTHING else first
    if first.kind != second.kind:
        kinds = ("text" if one.kind == "category" else f"{one.kind}s" for one in (first, second))
        raise ValueError(
            f"Column {name!r} mixes {' and '.join(sorted(kinds))}, in different parts of the "
            "table. Give it one type, or list it in categorical_features."
        )
    if None in (first.zone, second.zone):
        raise ValueError(f"Column {name!r} mixes times with and without a zone. Give it one kind.")
    return Family(first.kind, "UTC")


def join_values(name: Hashable, parts: Sequence[Values], categorical: bool) -> Values:
    """Return a whole column."""
    families, family = [find_family(part, categorical) for part in parts], NOTHING
    for other in families:
        family = join_families(name, family, other)
    if family.kind == "category":
        return _join_levels(parts)
    pairs = zip(map(_per_row, parts), families, strict=True)
    arrays = [_blank(part) if found == NOTHING else part for part, found in pairs]
    if family.kind is None or family.kind == "number":
        return Numbers(join_numbers(arrays))
    return Times(family.kind, np.ma.filled(join_numbers(arrays), np.nan), family.zone)


def join_numbers(parts: Sequence[Array]) -> Array:
    """Return numbers end to end, in a type that holds them all."""
    join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, parts)) else np.concatenate
    return join(parts)


def take_values(values: Values, rows: slice | Array | None) -> Values:
    """Return some rows of a column, or all."""
    if rows is None:
        return values
    taken = _per_row(values)[rows]
    if isinstance(values, Times):
        return Times(values.kind, taken, values.zone)
    if not isinstance(values, Levels):
        return Numbers(taken)
    levels = values.levels
    if len(levels) > len(taken):  # Each reader would go through them all.
        taken, levels = drop_unused_levels(taken, levels)
    return Levels(taken, levels, values.is_declared, values.list_orders)


def drop_unused_levels(
    codes: Array, levels: Sequence[Level | None]
) -> tuple[Array, list[Level | None]]:
    """Return the same cells, as codes into only the `levels` that occur."""
    used, codes = np.unique(codes, return_inverse=True)
    return codes, [None if at < 0 else levels[at] for at in used.tolist()]


def to_levels(values: Values) -> Levels:
    """Take the values of a column of categories for levels. Its times are all missing."""
    return values if isinstance(values, Levels) else numbers_as_levels(_per_row(values))


def _join_levels(parts: Sequence[Values]) -> Levels:
    codes, whole = [], Levels(np.zeros(0), [])
    for part in map(to_levels, parts):
        codes.append(np.where(part.codes < 0, -1, part.codes.astype(np.intp) + len(whole.levels)))
        whole.levels.extend(part.levels)
    is_declared = any(isinstance(part, Levels) and part.is_declared for part in parts)
    return Levels(np.concatenate(codes), whole.levels, is_declared)


def _per_row(values: Values) -> Array:
    if isinstance(values, Times):
        return values.microseconds
    return values.codes if isinstance(values, Levels) else values.values


def _blank(values: Array) -> Array:
    """Return as many missing values, in a type that gives way to any other."""
    return np.ma.array(np.zeros(len(values), bool), mask=True)
