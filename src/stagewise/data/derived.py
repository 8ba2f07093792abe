"""Inputs that are worked out from whole columns: weighted sums, ratios and target statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from stagewise.data.columns import name_statistics
from stagewise.jit import Array

Read = Callable[[int], Array]
"""Gives a column as float64: its numbers, or for a category each row's entry in its tables."""

PAIR_STRIDE = 2.0**26
MOST_PAIRED_LEVELS = int(PAIR_STRIDE) - 2
_MOST_TERMS_NAMED = 2


@dataclass(frozen=True, eq=False)
class Derived(ABC):
    """One input or more that come from some of the user's columns."""

    columns: Array
    shares: Array
    """How the credit for a split on it is divided among those columns."""

    kind: ClassVar[str]

    @property
    def n_inputs(self) -> int:
        return 1

    @abstractmethod
    def inputs(self, read: Read) -> list[Array]:
        """Return its values for some rows."""

    @abstractmethod
    def names(self, labels: Sequence[str]) -> list[str]:
        """Return what to call each of its inputs, given the names of its columns."""


@dataclass(frozen=True, eq=False)
class Sum(Derived):
    """The sum of `weights * values`, in the order of the columns."""

    weights: Array
    fills: Array
    """What stands in for a missing value of each column."""

    kind = "sum"

    def inputs(self, read: Read) -> list[Array]:
        total: Array = np.zeros(1)
        with np.errstate(all="ignore"):
            for column, weight, fill in zip(self.columns, self.weights, self.fills, strict=True):
                values = read(column)
                total = total + weight * np.where(np.isnan(values), fill, values)
        return [total]

    def names(self, labels: Sequence[str]) -> list[str]:
        if len(labels) > _MOST_TERMS_NAMED:
            largest = ", ".join(labels[:_MOST_TERMS_NAMED])
            return [f"linear score of {largest} and {len(labels) - _MOST_TERMS_NAMED} more"]
        terms = [
            label if weight == 1 else f"{weight:.4g} × {label}"
            for weight, label in zip(self.weights, labels, strict=True)
        ]
        return [" + ".join(terms).replace(" + -", " - ")]


@dataclass(frozen=True, eq=False)
class Ratio(Derived):
    """The first column divided by the second."""

    kind = "ratio"

    def inputs(self, read: Read) -> list[Array]:
        with np.errstate(all="ignore"):  # Adding zero clears the sign of a negative zero.
            return [read(self.columns[0]) / (read(self.columns[1]) + 0.0)]

    def names(self, labels: Sequence[str]) -> list[str]:
        return [" / ".join(labels)]


@dataclass(frozen=True, eq=False)
class Lookup(Derived):
    """Counts and target statistics for each pair of two columns' levels, or each value of one."""

    keys: Array
    """Those that the training rows have, ascending."""
    tables: Array
    """A row of counts, then rows of statistics. Each ends with an entry for any other key."""

    kind = "lookup"

    @property
    def n_inputs(self) -> int:
        return len(self.tables)

    def inputs(self, read: Read) -> list[Array]:
        return list(self.tables.take(find_keys(self.keys, read_keys(self.columns, read)), axis=1))

    def names(self, labels: Sequence[str]) -> list[str]:
        return [f"{' & '.join(labels)} ({part})" for part in name_statistics(len(self.tables))]


DERIVED_KINDS: dict[str, type[Derived]] = {kind.kind: kind for kind in (Sum, Ratio, Lookup)}


def read_keys(columns: Array, read: Read) -> Array:
    """Return a number for each row's pair of levels, or its value if there is one column."""
    first = read(columns[0])
    return first if len(columns) == 1 else first * PAIR_STRIDE + read(columns[1])


def find_keys(known: Array, keys: Array) -> Array:
    """Return each key's position among the known ones, or their count if it is not one of them."""
    places = np.searchsorted(known, keys)
    return np.where(known.take(places, mode="clip") == keys, places, len(known))
