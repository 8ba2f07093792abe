"""Monotonic and interaction constraints, restated from the user's columns to the model's inputs.

Both work as in scikit-learn. Derived inputs add two rules. No input may be derived from a column
with a monotonic constraint. An input belongs to each interaction group that holds all its columns,
and the inputs on a path from the root to a leaf must share a group. Stumps, which are asked for as
an additive model, get no input that is derived from several columns.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stagewise.data.binned import Features, arrange_features
from stagewise.data.binning import ColumnBins
from stagewise.data.schema import Schema
from stagewise.jit import Array
from stagewise.jit.vectors import LANES
from stagewise.params.limits import MAX_GROUPS
from stagewise.params.settings import Settings


@dataclass(frozen=True)
class Constraints:
    """The constraints that `settings` put on the columns of `schema`."""

    schema: Schema
    settings: Settings

    def __post_init__(self) -> None:
        for position in np.flatnonzero(self._directions).tolist():
            column = self.schema.column(position)
            if column.is_categorical and not column.is_ordinal:
                raise ValueError(
                    f"monotonic_cst names {self.schema.labels[position]!r}, whose levels have no "
                    "order. Make it an ordered category or numbers, or leave it unconstrained."
                )

    def admits(self, columns: Iterable[int]) -> bool:
        """Say whether an input may be derived from `columns`."""
        positions = list(columns)
        if self.settings.interaction_cst is None and not self.settings.allows_interactions:
            return len(positions) == 1 and not self._directions[positions].any()
        is_grouped = not self._group_bits.size or self._shared_groups(positions).any()
        return bool(is_grouped) and not self._directions[positions].any()

    def arrange(self, bins: list[ColumnBins]) -> Features:
        """Choose the features among the inputs, whose `bins` are given, and add the constraints."""
        if not (self._directions.any() or self._group_bits.size or self.schema.visible):
            return arrange_features(bins)
        origins = self.schema.input_origins()
        sources = [
            [origin] if isinstance(origin, int) else origin.columns.tolist()
            for origin, _ in origins
        ]
        n_plain = self.schema.n_columns
        allowed = [at < n_plain or self.admits(columns) for at, columns in enumerate(sources)]
        hidden = {at for at, one in enumerate(allowed) if not one} | self.schema.hidden_inputs()
        features = arrange_features(
            [replace(cuts, varies=False) if at in hidden else cuts for at, cuts in enumerate(bins)]
        )
        directions, groups = features.directions, features.interactions
        if self._directions.any():
            directions = np.zeros(len(features.columns) + LANES)
            plain = np.flatnonzero(features.columns < n_plain)
            directions[plain] = self._directions[features.columns[plain]]
        if self._group_bits.size and len(features.columns):
            groups = np.column_stack([self._shared_groups(sources[at]) for at in features.columns])
        return features._replace(directions=directions, interactions=groups)

    @cached_property
    def _directions(self) -> Array:
        return np.array(self.settings.monotonic_cst or np.zeros(self.schema.n_columns))

    @cached_property
    def _group_bits(self) -> Array:
        """(n_columns, n_words): a bit for each interaction group that holds the column."""
        groups = _list_groups(self.settings.interaction_cst, self.schema.n_columns)
        bits = np.zeros((self.schema.n_columns, -(-len(groups) // 64)), np.int64)
        numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)) or 0)
        columns = np.fromiter(itertools.chain.from_iterable(groups), np.intp)
        np.bitwise_or.at(bits, (columns, numbers // 64), 1 << numbers % 64)
        return bits

    def _shared_groups(self, columns: list[int]) -> Array:
        return np.bitwise_and.reduce(self._group_bits[columns])


def _list_groups(given: list[list[int]] | str | None, n_columns: int) -> list[list[int]]:
    if isinstance(given, str):
        size = min(n_columns, 2 if given == "pairwise" else 1)
        found = itertools.islice(itertools.combinations(range(n_columns), size), MAX_GROUPS + 1)
        groups = list(map(list, found))
    elif given is None:
        return []
    else:  # As in scikit-learn, the columns that no group names are one more.
        groups = [*given, sorted(set(range(n_columns)).difference(*given))]
    if len(groups) > MAX_GROUPS:
        raise ValueError(
            f"interaction_cst makes more than {MAX_GROUPS:,} groups of the {n_columns:,} columns, "
            "which is the limit. List the groups that matter."
        )
    return groups
