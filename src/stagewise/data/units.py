"""Counts the units that hold each level or key, in a form that adds up over a table's parts.

A *unit* is a row, or all the rows of one group or one set of copies. A level that only one unit
holds can teach a model nothing but that unit's target, so no model keeps it.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from stagewise.jit import Array

_MOST_JOINED = 1 / 3
_MOST_UNITS_COUNTED = 32
"""Beyond this many of a word's 64 bits too many units share one, so rows are counted instead."""


class UnitCounts(NamedTuple):
    """How often each of some levels occurs."""

    rows: Array
    bits: Array | None
    """A bit for each unit that holds the level, by its number modulo 64, unless rows are units."""

    @classmethod
    def of(cls, codes: Array, n_levels: int, units: Array | None) -> Self:
        """Count the levels of some rows."""
        bits = None if units is None else np.uint64(1) << (units & 63).astype(np.uint64)
        return cls(np.bincount(codes, None, n_levels), _unite_bits(codes, n_levels, bits))

    @classmethod
    def pool(cls, parts: list[Self], codes: Array, n_levels: int) -> Self:
        """Add up several counts, given the new level of each of their entries, end to end."""
        rows = np.bincount(codes, np.concatenate([part.rows for part in parts]), n_levels)
        words = [part.bits for part in parts if part.bits is not None]
        bits = _unite_bits(codes, n_levels, np.concatenate(words) if words else None)
        return cls(rows.astype(np.int64), bits)

    @property
    def sizes(self) -> Array:
        """Each level's units, or its rows if it has many."""
        if self.bits is None:
            return self.rows
        units = np.bitwise_count(self.bits)
        return np.where(units <= _MOST_UNITS_COUNTED, units, self.rows)


class KeyCounts(NamedTuple):
    """The distinct numbers of some rows, ascending, and how often each occurs."""

    keys: Array
    counts: UnitCounts

    def join(self, other: "KeyCounts") -> "KeyCounts":
        """Return the counts of both sets of rows together."""
        keys, codes = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        return KeyCounts(keys, UnitCounts.pool([self.counts, other.counts], codes, len(keys)))

    def shared(self) -> tuple[Array, Array]:
        """Return the keys that several units hold, and their sizes."""
        sizes = self.counts.sizes
        kept = (sizes > 1) & ~np.isnan(self.keys)
        return self.keys[kept], sizes[kept]


def count_keys(values: Array, units: Array | None) -> KeyCounts:
    """Count the distinct `values` of rows with these `Dataset.units`."""
    keys, codes = np.unique(values, return_inverse=True)
    return KeyCounts(keys, UnitCounts.of(codes, len(keys), units))


def number_units(units: Array) -> Array:
    """Return numbers from 0 for the distinct `units`, in the order in which they first appear."""
    _, firsts, codes = np.unique(units, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes]


def join_groups(groups: Array, copies: Array) -> Array:
    """Return one number for all `groups` that share `copies`, unless few units would be left."""
    from scipy.sparse.csgraph import connected_components  # Few fits need it.

    _, firsts, places = np.unique(copies, return_index=True, return_inverse=True)
    size = groups.max() + 1
    links = sparse.coo_array((np.ones(len(groups)), (groups, groups[firsts[places]])), (size, size))
    joined = connected_components(links, directed=False)[1].astype(np.int64)[groups]
    return joined if np.bincount(joined).max() <= _MOST_JOINED * len(groups) else groups


def _unite_bits(codes: Array, n_levels: int, bits: Array | None) -> Array | None:
    if bits is None:
        return None
    united = np.zeros(n_levels, np.uint64)
    np.bitwise_or.at(united, codes, bits)
    return united
