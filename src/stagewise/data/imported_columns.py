"""The kinds of column that only a model from LightGBM or XGBoost has."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from stagewise.data.bin_mapper import BinMapper
from stagewise.data.columns import FIELD_ERRORS, MOST_DIRECT_LEVELS, LevelColumn, NumberColumn
from stagewise.data.table import DenseTable
from stagewise.data.values import Levels, Numbers, Values
from stagewise.jit import Array

LIGHTGBM, XGBOOST = "LightGBM", "XGBoost"
LARGEST_ZERO = float(np.float32(1e-35))
"""LightGBM reads any number up to this size as zero."""


class ZeroMissingColumn(NumberColumn):
    """Numbers among which zero means missing, as under LightGBM's `zero_as_missing`."""

    @property
    def summary_heading(self) -> str:
        return "Zero is missing"

    def inputs(self, name: Hashable, values: Values) -> list[Array]:
        return [mask_zeros(super().inputs(name, values)[0])]

    def to_entry(self) -> dict[str, Any]:
        return super().to_entry() | {"zero_is_missing": True}

    @classmethod
    def accepts(cls, entry: Mapping[str, Any]) -> bool:
        return super().accepts(entry) and bool(entry.get("zero_is_missing"))


def mask_zeros(numbers: Array) -> Array:
    """Return `numbers` as float64, with NaN for what LightGBM reads as zero."""
    floats = np.ma.filled(numbers.astype(np.float64), np.nan)
    floats[np.abs(floats) <= LARGEST_ZERO] = np.nan
    return floats


@dataclass(frozen=True, eq=False)
class GroupedColumn(LevelColumn):
    """A category whose splits may be any sets of any number of levels.

    A split's set has room for only 30 levels. So each input divides the levels into at most 30
    *groups*, and serves the splits whose sets are unions of its groups.

    The other library knows a level by a number, its *code*, and has rules for any other number.
    """

    groups: Array = field(kw_only=True)
    """Of shape (n_inputs, n_levels + 2): each entry's group, from 0, or NaN if it is missing."""
    code_edges: Array = field(kw_only=True)
    """Ascending. All the numbers between two of them are read as the same code."""
    code_entries: Array = field(kw_only=True)
    """The entry of a number that reaches no edge, one edge, and so on."""
    has_names: bool = field(kw_only=True)
    """Whether `levels` are the values that a frame holds. Otherwise they are the codes."""

    @cached_property
    def entry_inputs(self) -> Array:
        return self.groups.astype(np.float32)

    @cached_property
    def parts(self) -> tuple[str, ...]:
        return "", *(f"grouping {number}" for number in range(2, len(self.groups) + 1))

    @cached_property
    def group_counts(self) -> list[int]:
        """How many groups each input has."""
        return (self.groups[:, :-1].max(axis=1) + 1).astype(int).tolist()

    def group_bits(self, part: int) -> Array:
        """Return each entry's bit in the sets that split one input. Bit 0 is for missing values."""
        return np.nan_to_num(self.groups[part] + 1)

    @cached_property
    def loose_entries(self) -> tuple[dict[str, int], dict[str, int]]:
        """Neither library ignores padding or case, so only the spellings of numbers match."""
        stripped = {
            str(level).strip(): len(self.levels) if isinstance(level, str) else at
            for at, level in enumerate(self.levels)
        }
        return stripped, {}

    def match_levels(self, name: Hashable, values: Values) -> Array:
        if self.has_names:
            return super().match_levels(name, values)
        return self.match_codes(NumberColumn().inputs(name, values)[0])

    def match_codes(self, numbers: Array) -> Array:
        """Return the entry of each of some `numbers`, taken as codes."""
        table, mapper = DenseTable.of_columns([numbers], {}), self._mapper
        bins = np.empty((1, len(numbers)), mapper.dtype)
        mapper.encode(table, mapper.plan(table), slice(None), bins, 0)
        return self._entry_of_bin.take(bins[0])

    def name_codes(self, numbers: Array) -> Values:
        """Return an array's column, which holds codes, as a frame would hold it."""
        if not self.has_names:
            return Numbers(numbers)
        entries = self.match_codes(numbers)
        return Levels(entries, self._level_of_entry, is_declared=True)

    @cached_property
    def _mapper(self) -> BinMapper:
        return BinMapper([0], [self.code_edges])

    @cached_property
    def _entry_of_bin(self) -> Array:
        return np.append(len(self.levels) + 1, self.code_entries).astype(np.intp)

    @cached_property
    def _level_of_entry(self) -> list[Any]:
        """The levels, a value that is none of them, and None."""
        is_text = "text" in self.families
        unseen: Any = "(unseen)" if is_text else -1
        while unseen in self.entries:
            unseen += "_" if is_text else -1
        return [*self.levels, unseen, None]

    @classmethod
    def accepts(cls, entry: Mapping[str, Any]) -> bool:
        return super().accepts(entry) and "groups" in entry

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Self:
        groups = entry["groups"].reshape(-1, len(entry["levels"]) + 2)
        return super().from_entry({**entry, "groups": groups})

    def validate(self) -> None:
        super().validate()
        edges, entries = self.code_edges, self.code_entries
        if not (
            len(self.groups)
            and np.isin(self.groups[:, :-1], np.arange(MOST_DIRECT_LEVELS)).all()
            and np.isnan(self.groups[:, -1]).all()
            and np.isfinite(edges).all()
            and (edges[1:] > edges[:-1]).all()
            and len(entries) == len(edges) + 1
            and np.isin(entries, np.arange(len(self.levels) + 1)).all()
            and (self.has_names or all(type(level) is int for level in self.levels))
        ):
            raise ValueError(FIELD_ERRORS["levels"])
