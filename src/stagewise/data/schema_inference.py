"""Schema inference: each column's kind and levels, from what each part of the table holds."""

import re
from collections.abc import Hashable, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.calendar import find_zone
from stagewise.data.columns import (
    MOST_DIRECT_LEVELS,
    NUMBER,
    CategoryColumn,
    Column,
    DateColumn,
    DurationColumn,
    IgnoredColumn,
    OrderedColumn,
    TargetEncodedColumn,
    TimeColumn,
)
from stagewise.data.joining import Family, find_family, join_families, to_levels
from stagewise.data.schema import Schema
from stagewise.data.source import Source, SourceRows
from stagewise.data.units import UnitCounts
from stagewise.data.values import Level, Levels, Numbers
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.params.limits import MAX_LEVELS, require_within
from stagewise.partitions import Partitions

_FEWEST_IDS = 10
"""Up to this many numbers may all differ by chance."""
_FEWEST_TO_HASH = 1000
_FEWEST_ENCODED_LEVELS, _SMALL_LEVEL_ROWS = 5, 30
"""With five or more levels of under 30 rows each, the best set of levels is mostly noise."""
_TEMPORAL_TYPES = {one.kind: one for one in (DateColumn, DurationColumn, TimeColumn)}

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ID_WORD = re.compile(
    r"(u|uu|gu|row|record|user|customer|client|member|employee|student|patient|passenger|account"
    r"|order|case|item|product|store|session|transaction|invoice|loan|policy|claim)?id|identifier"
)
_COUNTER_NAME = re.compile(
    r"(?!(day|week|month|quarter|year|period|step) )(.* )?(no|nr|nbr|num|number|key|serial|pk)"
    r"|(row )?(index|idx)|row(num|number| ?names?)?|unnamed"
)


class ColumnRoles(NamedTuple):
    """What the user's arguments say of some columns, by position."""

    categorical: Set[int] = frozenset()
    group_names: Set[int] = frozenset()
    """The columns that repeat `groups`."""
    encodes_small_levels: bool = False
    """Whether a category of a few levels is target-encoded too, if they have few rows each."""
    monotone: Set[int] = frozenset()
    """The columns with a monotone constraint, in which a category's declared order is used."""
    time: int | None = None
    """A column that the user named as the time, which is no id even if it counts the rows."""
    text: Set[int] | None = None
    """The columns whose words are used, unless their cells are to decide."""


class _LevelCounts(NamedTuple):
    levels: list[Level | None]
    counts: UnitCounts


class _ColumnProfile(NamedTuple):
    """What some rows of one column hold."""

    family: Family
    n_rows: int
    levels: _LevelCounts | None = None
    ids: Array | None = None
    """For a column that may be an id: a row of its values or their hashes, and one of any units."""
    orders: frozenset[tuple[Level, ...]] = frozenset()
    """For a monotone category: each order of its levels that some of the rows declare."""


def split_words(name: Hashable) -> list[str]:
    """Return the words of a column's name in lower case, however they are joined."""
    return [word.lower() for word in _WORDS.findall(name)] if isinstance(name, str) else []


def is_named_like_id(name: Hashable, is_whole: bool = False) -> bool:
    """Recognise names such as `CustomerID`, and for whole numbers also `order_no` or `index`."""
    if any(map(_ID_WORD.fullmatch, words := split_words(name))):
        return True
    return is_whole and (name in ("", "#") or bool(_COUNTER_NAME.fullmatch(" ".join(words))))


def infer_schema(source: Source, parts: Partitions[SourceRows], roles: ColumnRoles) -> Schema:
    """Infer a schema from some rows of a table's parts, without looking at any target."""
    categorical, shape = roles.categorical, source.without_values()
    candidates = categorical if source.is_matrix else range(source.n_columns)
    positions = sorted({*candidates} - roles.group_names)

    def infer_columns(may_hash: Set[int]) -> dict[int, Any]:
        def profile_part(part: SourceRows) -> dict[int, _ColumnProfile]:
            return {at: _profile_column(part, at, roles, at in may_hash) for at in positions}

        # Levels are filtered where they were found, as they may be nearly one a row.
        merged = parts.map(profile_part).combine(partial(_merge, shape))
        return merged.map(partial(_choose_columns, shape, roles.encodes_small_levels)).gather()[0]

    possible_ids = set(positions if len(parts) > 1 else ())
    columns = infer_columns(possible_ids) if positions else {}
    if unsure := {at for at, column in columns.items() if column is None}:
        columns = infer_columns(possible_ids - unsure)
    columns |= dict.fromkeys(roles.group_names, IgnoredColumn("group"))
    special = dict(sorted(columns.items()))
    return Schema(source.n_columns, source.names, special, array_type=source.array_type)


def _profile_column(
    part: SourceRows, position: int, roles: ColumnRoles, may_hash: bool
) -> _ColumnProfile:
    is_marked = position in roles.categorical
    values, name = part.read(position, is_marked), part.source.name(position)
    profile = _ColumnProfile(find_family(values, is_marked), part.n_rows)
    if profile.family.kind is None:
        return profile
    if position in roles.monotone and isinstance(values, Levels) and values.list_orders:
        # Levels that differ only in their Unicode form are one.
        distinct = map(dict.fromkeys, values.list_orders())
        orders = (tuple(level for level in order if level is not None) for order in distinct)
        return profile._replace(orders=frozenset(orders))
    if profile.family.kind == "category":
        counts = _count_levels(to_levels(values), part.units)
        if may_hash and len(counts.levels) == part.n_rows >= _FEWEST_TO_HASH:
            return profile._replace(ids=_hash_levels(counts))
        return profile._replace(levels=counts)
    if is_marked:
        kind = profile.family.kind
        raise ValueError(f"Column {name!r} holds {kind}s. Make it text to use as levels.")
    if isinstance(values, Numbers) and position != roles.time and is_named_like_id(name, True):
        return profile._replace(ids=_list_ids(name, values.values, part.units))
    return profile


def _count_levels(found: Levels, units: Array | None) -> _LevelCounts:
    levels = [None, *found.levels]
    rows, bits = UnitCounts.of(found.codes.astype(np.intp) + 1, len(levels), units)
    used = np.flatnonzero(rows)
    counts = UnitCounts(rows[used], None if bits is None else bits[used])
    counted = _LevelCounts(list(map(levels.__getitem__, used.tolist())), counts)
    return counted if len(set(counted.levels)) == len(used) else _pool_levels([counted])


def _pool_levels(parts: list[_LevelCounts]) -> _LevelCounts:
    """Add up the counts of equal levels."""
    codes: dict[Level | None, int] = {}
    places = [codes.setdefault(level, len(codes)) for part in parts for level in part.levels]
    counts = UnitCounts.pool([part.counts for part in parts], np.array(places), len(codes))
    return _LevelCounts(list(codes), counts)


def _hash_levels(counts: _LevelCounts) -> Array:
    levels: Any = counts.levels
    return np.fromiter(map(derive_key, levels), np.int64)[np.newaxis]


def _list_ids(name: Hashable, column: Array, units: Array | None) -> Array | None:
    """Return `_ColumnProfile.ids` for `column`, or None if it plainly holds no ids."""
    present = ~np.ma.getmaskarray(column) & ~np.isnan(np.asarray(column))
    values = np.asarray(column)[present]
    is_whole = (np.abs(values) < 2**63) & (values == np.floor(values.astype(np.float64)))
    is_whole |= values.dtype.kind != "f"
    if not is_named_like_id(name, bool(is_whole.all())):
        return None
    bits = values.astype(np.float64).view(np.int64)
    keys = np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), bits)
    ids = keys[np.newaxis] if units is None else np.array([keys, units[present]])
    return ids if _count_ids(ids) else None


def _count_ids(ids: Array) -> int:
    """Return how many distinct values there are, or 0 if two units share one."""
    if len(ids) == 1:
        return ids.shape[1] if np.diff(np.sort(ids[0])).all() else 0
    steps = np.diff(ids[:, np.argsort(ids[0])]) != 0
    return 0 if (steps[1] & ~steps[0]).any() else 1 + int(steps[0].sum())


def _merge(
    source: Source, first: dict[int, _ColumnProfile], second: dict[int, _ColumnProfile]
) -> dict[int, _ColumnProfile]:
    return {at: _join(source.name(at), found, second[at]) for at, found in first.items()}


def _join(name: Hashable, first: _ColumnProfile, second: _ColumnProfile) -> _ColumnProfile:
    family, both = join_families(name, first.family, second.family), (first, second)
    joined = _ColumnProfile(family, first.n_rows + second.n_rows)
    filled = [found for found in both if found.family.kind]
    if len(filled) < 2:
        return (filled or both)[0]._replace(n_rows=joined.n_rows)
    if first.orders and second.orders:
        return joined._replace(orders=first.orders | second.orders)
    if first.orders or second.orders:
        raise _unlike_orders(name)
    if first.levels and second.levels:
        return joined._replace(levels=_pool_levels([first.levels, second.levels]))
    ids: Any = [_hash_levels(found.levels) if found.levels else found.ids for found in both]
    return joined if ids[0] is None or ids[1] is None else joined._replace(ids=np.hstack(ids))


def _choose_columns(
    source: Source, encodes_small: bool, profiles: dict[int, _ColumnProfile]
) -> dict[int, Column | None]:
    columns = {
        at: _choose_column(source.name(at), found, encodes_small) for at, found in profiles.items()
    }
    return {at: column for at, column in columns.items() if column is not NUMBER}


def _choose_column(name: Hashable, profile: _ColumnProfile, encodes_small: bool) -> Column | None:
    """Choose a column's class. None means that its levels were hashed, but it is no id."""
    (kind, zone), n_rows, counts, ids, orders = profile
    if kind is None:
        return IgnoredColumn("empty")
    if orders:
        return _ordered_column(name, orders)
    if counts is not None:
        return _level_column(name, counts, n_rows, encodes_small)
    n_ids = 0 if ids is None else _count_ids(ids)
    if kind == "category":
        return IgnoredColumn("id") if n_ids == n_rows else None
    if kind == "number":
        return IgnoredColumn("id") if n_ids > _FEWEST_IDS else NUMBER
    try:
        find_zone(zone or "UTC")
    except ValueError as error:
        raise ValueError(f"Column {name!r} cannot be used. {error}") from error
    return _TEMPORAL_TYPES[kind](zone)


def _ordered_column(name: Hashable, orders: Set[tuple[Level, ...]]) -> Column:
    """Take the longest of the `orders`. A part read from a file may declare only its own levels."""
    levels = max(orders, key=len)
    for order in orders:
        remaining = iter(levels)
        if not all(level in remaining for level in order):
            raise _unlike_orders(name)
    require_within(len(levels), MAX_LEVELS, f"Column {name!r} has {{}} levels")
    return OrderedColumn(levels)


def _unlike_orders(name: Hashable) -> ValueError:
    return ValueError(
        f"monotonic_cst names {name!r}, but the parts of the table do not declare one order for "
        "its levels. Give them all the same ordered type."
    )


def _level_column(name: Hashable, counts: _LevelCounts, n_rows: int, encodes_small: bool) -> Column:
    sizes: dict[Any, int] = dict(zip(counts.levels, counts.counts.sizes.tolist(), strict=True))
    n_present = int(counts.counts.rows.sum())
    if None in sizes:
        n_present -= int(counts.counts.rows[counts.levels.index(None)])
        del sizes[None]
    if len(sizes) == 1 and n_present == n_rows:
        return IgnoredColumn("constant")
    if not (kept := [level for level, size in sizes.items() if size > 1]):
        return IgnoredColumn("id" if len(sizes) == n_present else "rare levels")
    advice = "Merge its rare levels, or drop it."
    require_within(len(kept), MAX_LEVELS, f"Column {name!r} has {{}} levels", advice)
    texts = [level for level in kept if isinstance(level, str)]
    levels = (*sorted({*kept}.difference(texts)), *sorted(texts))
    is_mixed = len({isinstance(level, str) for level in sizes}) > 1
    are_small = len(levels) >= _FEWEST_ENCODED_LEVELS and n_rows < _SMALL_LEVEL_ROWS * len(levels)
    if len(levels) <= MOST_DIRECT_LEVELS and not (encodes_small and are_small):
        return CategoryColumn(levels, is_mixed=is_mixed)
    tables = np.array([[*map(sizes.__getitem__, levels), 0, n_rows - n_present]], np.float64)
    return TargetEncodedColumn(levels, tables=tables, is_mixed=is_mixed)
