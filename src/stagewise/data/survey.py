"""Finds the kind and the levels of each column, from what each part of the table holds."""

from collections.abc import Hashable, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.columns import IGNORED, NUMBER, Column
from stagewise.data.joining import Family, find_family, join_families, take_values, to_levels
from stagewise.data.parted import Chosen, outline_of
from stagewise.data.source import Source
from stagewise.data.values import Level
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.params.limits import MAX_LEVELS, require_within
from stagewise.parts import Parts

_FEWEST_IDS = 10
"""Beyond this many rows, a column with a new level on every row is an id."""
_FEWEST_TO_HASH = 1000


class _Findings(NamedTuple):
    """What some rows of one column hold."""

    family: Family
    n_rows: int
    levels: set[Level | None] | Array
    """Or only their hashes, where they seem to be ids, which would take too much room."""


def survey_columns(
    source: Source, parts: Parts[Chosen], categorical: Set[int]
) -> Parts[dict[int, Column]]:
    """Return the columns that are not plain numbers, by position, as one part."""
    positions = sorted(categorical) if source.is_matrix else range(source.n_columns)
    shape = outline_of(source)
    describe = partial(_describe_all, shape)

    def survey(may_hash: Set[int]) -> Parts[dict[int, Any]]:
        def look(part: Chosen) -> dict[int, _Findings]:
            return {at: _look(part, at, at in categorical, at in may_hash) for at in positions}

        return parts.then(look).merged(partial(_merge, shape)).then(describe).kept()

    suspects = set(positions if len(parts) > 1 else ())
    columns = survey(suspects)
    [unsure] = columns.then(lambda found: {at for at in found if found[at] is None}).gather()
    return survey(suspects - unsure) if unsure else columns


def _look(part: Chosen, position: int, is_marked: bool, may_hash: bool) -> _Findings:
    values, n_rows = take_values(part.source.read(position, is_marked), part.rows), part.n_rows
    family = find_family(values, is_marked)
    if family.kind != "category":
        if is_marked and family.kind:
            raise ValueError(
                f"Column {part.source.name(position)!r} holds {family.kind}s. Make it text to use "
                "as levels."
            )
        return _Findings(family, n_rows, {None})
    found = to_levels(values)
    used = np.flatnonzero(np.bincount(found.codes + 1))
    levels = {found.levels[code - 1] if code else None for code in used.tolist()}
    hashes = may_hash and len(levels) == n_rows >= _FEWEST_TO_HASH
    return _Findings(family, n_rows, _hash(levels) if hashes else levels)


def _hash(levels: set[Any] | Array) -> Array:
    return np.fromiter(map(derive_key, levels), np.int64) if isinstance(levels, set) else levels


def _merge(
    source: Source, first: dict[int, _Findings], second: dict[int, _Findings]
) -> dict[int, _Findings]:
    return {at: _join(source.name(at), own, second[at]) for at, own in first.items()}


def _join(name: Hashable, first: _Findings, second: _Findings) -> _Findings:
    family, n_rows = join_families(name, first.family, second.family), first.n_rows + second.n_rows
    if isinstance(first.levels, set) and isinstance(second.levels, set):
        return _Findings(family, n_rows, first.levels | second.levels)
    return _Findings(family, n_rows, np.concatenate([_hash(first.levels), _hash(second.levels)]))


def _describe_all(source: Source, findings: dict[int, _Findings]) -> dict[int, Column | None]:
    columns = {at: _describe(source.name(at), own) for at, own in findings.items()}
    return {at: column for at, column in columns.items() if column is not NUMBER}


def _describe(name: Hashable, findings: _Findings) -> Column | None:
    """Return None for a column whose levels were hashed, but which is no id after all."""
    (kind, zone), n_rows, levels = findings
    if kind is None:
        return IGNORED
    if kind != "category":
        return NUMBER if kind == "number" else Column(kind, zone=zone)
    if not isinstance(levels, set):
        return IGNORED if len(levels) == n_rows and np.diff(np.sort(levels)).all() else None
    if len(levels) < 2 or len(levels) == n_rows > _FEWEST_IDS:
        return IGNORED
    present: set[Any] = levels - {None}
    advice = "Merge its rare levels, or drop it."
    require_within(len(present), MAX_LEVELS, f"Column {name!r} has {{}} levels", advice)
    texts = {level for level in levels if isinstance(level, str)}
    return Column("category", (*sorted(present - texts), *sorted(texts)))
