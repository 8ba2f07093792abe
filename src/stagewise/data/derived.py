"""Inputs that are worked out from whole columns: sums, ratios, date differences and lookups."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from stagewise.data.columns import (
    NUMBER,
    Column,
    DateColumn,
    DurationColumn,
    LevelColumn,
    NumberColumn,
    name_statistics,
)
from stagewise.data.derived_kernel import (
    BLOCK_ROWS,
    KEY,
    LOOKUP,
    PAIR_STRIDE,
    RATIO,
    STEP,
    SUM,
    TERM,
    Packed,
    compute_inputs,
)
from stagewise.jit import Array

Read = Callable[[int], Array]
"""Gives a column as float64: its numbers, its microseconds, or its entries in a `LevelColumn`."""

MOST_PAIRED_LEVELS = int(PAIR_STRIDE) - 2
_MOST_TERMS_NAMED, _N_QUANTILES = 2, 64
_FLOAT32_WHOLE = 2.0**24
"""Up to here, float32 holds every whole number."""
_FLOAT32_OVERFLOW = 2.0**128


@dataclass(frozen=True, eq=False)
class Derived(ABC):
    """One input or more that come from some of the user's columns."""

    columns: Array
    shares: Array
    """How the credit for a split on it is divided among those columns."""
    limits: Array
    """Of shape (n_columns, 2): the lowest and highest value, to which each column is clipped."""

    kind: ClassVar[str]
    shown_as: ClassVar[Column] = NUMBER
    """The kind of column in whose terms its thresholds are printed."""

    @property
    def n_inputs(self) -> int:
        return 1

    def inputs(self, read: Read) -> list[Array]:
        """Return each input's values for the rows of `read`. For many, `DerivedBatch` is faster."""
        return list(DerivedBatch([self]).inputs(read))

    @abstractmethod
    def names(self, labels: Sequence[str]) -> list[str]:
        """Return what to call each of its inputs, given the names of its columns."""

    @abstractmethod
    def suits(self, columns: Sequence[Column]) -> bool:
        """Say whether it can be computed from `columns`, the schema's at its positions."""

    def validate(self, columns: Sequence[Column]) -> None:
        """Raise a ValueError if an input from a model file cannot be computed from `columns`."""
        if len(self.shares) != len(columns) or not self.suits(columns):
            raise ValueError("a derived input does not suit its columns")
        low, high = self.limits.T
        clips = (low > -np.inf).any() or (high < np.inf).any()
        is_allowed = not clips or self._may_clip(columns)
        if len(low) != len(columns) or not is_allowed or not (low <= high).all():
            raise ValueError("a derived input's limits are wrong")

    def _may_clip(self, columns: Sequence[Column]) -> bool:
        return _are_numbers(columns)


@dataclass(frozen=True, eq=False)
class Sum(Derived):
    """The sum of `weights * values`, in the order of the columns."""

    weights: Array
    fills: Array
    """What stands in for a missing value of each column."""

    kind = "sum"

    def suits(self, columns: Sequence[Column]) -> bool:
        return _are_numbers(columns) and len(columns) == len(self.weights) == len(self.fills)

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

    def suits(self, columns: Sequence[Column]) -> bool:
        return _are_numbers(columns) and len(columns) == 2

    def names(self, labels: Sequence[str]) -> list[str]:
        return [" / ".join(labels)]


@dataclass(frozen=True, eq=False)
class Difference(Derived):
    """The microseconds from the second column's date to the first's.

    It has no limits, since new rows are usually later than all the training rows.
    """

    quantiles: Array
    """Of shape (2, n): evenly spaced quantiles of each column in training, where NaN comes last.

    SHAP values need them, since trees that split only the difference say nothing of either date.
    """

    kind, shown_as = "difference", DurationColumn()

    @classmethod
    def between(cls, first: int, second: int, read: Read) -> Self:
        """Return the difference of two columns, given some training rows to `read`."""
        ordered = np.sort([read(first), read(second)])
        ranks = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES * ordered.shape[1]
        return cls(*_without_limits([first, second]), ordered[:, ranks.astype(np.intp)])

    def suits(self, columns: Sequence[Column]) -> bool:
        return len(columns) == 2 and all(isinstance(one, DateColumn) for one in columns)

    def validate(self, columns: Sequence[Column]) -> None:
        super().validate(columns)
        if not self.quantiles.size or np.isinf(self.quantiles).any():
            raise ValueError("a difference's quantiles are wrong")

    def names(self, labels: Sequence[str]) -> list[str]:
        return [" - ".join(labels)]


@dataclass(frozen=True, eq=False)
class Lookup(Derived):
    """Counts and target encodings for each value of a column, or each pair of values of two.

    A column holds levels or numbers. In a pair, a number is an *id*: it is whole, from 0 and below
    `PAIR_STRIDE`. A row with any other number has no key. Only a lone number may have limits.
    """

    keys: Array
    """Those that `read_keys` gives for the training rows, ascending."""
    tables: Array
    """A row of counts, then rows of encodings. Each ends with an entry for any other key."""
    rounds_keys: bool = True
    """Whether a number's float32 and float64 forms have the same entry."""

    kind = "lookup"

    @classmethod
    def template(cls, columns: Sequence[int]) -> Self:
        """Return a lookup that matches `columns` exactly, and has no keys or tables yet."""
        return cls(*_without_limits(columns), np.empty(0), np.empty((0, 1)), rounds_keys=False)

    @property
    def n_inputs(self) -> int:
        return len(self.tables)

    @property
    def rounds_below(self) -> float:
        """A key of less than this magnitude is rounded to float32's precision.

        Rounding larger ones would merge whole numbers, such as codes. They are rounded only if
        all the known keys are float32 already, as after a fit on float32.
        """
        if not self.rounds_keys or len(self.columns) > 1:
            return 0.0
        large = self.keys[np.abs(self.keys) > _FLOAT32_WHOLE]
        is_float32 = len(large) > 0 and (_as_float32(large) == large).all()
        return _FLOAT32_OVERFLOW if is_float32 else _FLOAT32_WHOLE

    def suits(self, columns: Sequence[Column]) -> bool:
        are_keys = all(isinstance(one, LevelColumn | NumberColumn) for one in columns)
        return are_keys and len(columns) in (1, 2) and len(self.keys) > 0 and len(self.tables) > 0

    def validate(self, columns: Sequence[Column]) -> None:
        if not (self.keys[1:] > self.keys[:-1]).all():
            raise ValueError("a lookup's keys are out of order")
        super().validate(columns)
        if len(columns) == 1 and _are_numbers(columns):
            return
        with np.errstate(invalid="ignore"):  # A key may be infinite.
            parts = self.split_keys()
        for column, values in zip(columns, parts, strict=True):
            end = len(column.levels) + 2 if isinstance(column, LevelColumn) else PAIR_STRIDE
            if not ((values >= 0) & (values < end) & (values == np.floor(values))).all():
                raise ValueError("a lookup's keys do not suit its columns")

    def _may_clip(self, columns: Sequence[Column]) -> bool:
        return len(columns) == 1 and _are_numbers(columns)

    def split_keys(self) -> tuple[Array, ...]:
        """Return each column's value in each of `keys`: a number, or a level's entry."""
        return np.divmod(self.keys, PAIR_STRIDE) if len(self.columns) > 1 else (self.keys,)

    def list_matches(self) -> tuple[Array, Array]:
        """Return all the keys that have an entry in `tables`, ascending, and the entry of each.

        A key that is too large to round is also found by its float32 form, if no other shares it.
        """
        entries = np.arange(len(self.keys))
        if not self.rounds_below:
            return self.keys, entries
        rounded = _as_float32(self.keys)
        forms, firsts, counts = np.unique(rounded, return_index=True, return_counts=True)
        is_alias = (counts == 1) & np.isfinite(forms) & (np.abs(forms) >= _FLOAT32_WHOLE)
        keys, kept = np.unique(np.append(self.keys, forms[is_alias]), return_index=True)
        return keys, np.append(entries, firsts[is_alias])[kept]

    def read_keys(self, read: Read) -> Array:
        """Return the key of each row of `read`, or NaN if its number is missing or is no id.

        It is a number for the row's pair of values, or one column's value, clipped and rounded.
        """
        return DerivedBatch([self], lookup_step=KEY).inputs(read)[0]

    def find_entries(self, read: Read) -> Array:
        """Return each row's position in `keys` as prediction finds it, or else `len(keys)`."""
        positions = np.arange(len(self.keys) + 1.0)[np.newaxis]
        return replace(self, tables=positions).inputs(read)[0].astype(np.intp)

    def names(self, labels: Sequence[str]) -> list[str]:
        return [f"{' & '.join(labels)} ({part})" for part in name_statistics(len(self.tables))]


DERIVED_KINDS: dict[str, type[Derived]] = {
    kind.kind: kind for kind in (Sum, Ratio, Difference, Lookup)
}


class DerivedBatch:
    """Computes the inputs of several `Derived` in one pass, reading each column once."""

    def __init__(self, derived: Sequence[Derived], lookup_step: int = LOOKUP) -> None:
        """With `lookup_step=KEY`, a lookup's only input is its key."""
        self.columns: list[int] = sorted({at for one in derived for at in one.columns.tolist()})
        """The positions of the user's columns that they need."""
        steps, terms = np.zeros(len(derived), STEP), [np.empty(0, TERM)]
        keys, entries, cells = [np.empty(0)], [np.empty(0, np.int64)], [np.empty(0)]
        steps["n_inputs"] = 1
        for step, one in zip(steps, derived, strict=True):
            terms.append(_list_terms(one, self.columns))
            step["kind"], step["n_terms"] = (
                RATIO if isinstance(one, Ratio) else SUM,
                len(one.columns),
            )
            if isinstance(one, Lookup):
                step["kind"], step["rounds_below"] = lookup_step, one.rounds_below
            if isinstance(one, Lookup) and lookup_step == LOOKUP:
                matched, places = one.list_matches()
                step["n_keys"], (step["n_inputs"], step["width"]) = len(matched), one.tables.shape
                keys.append(matched)
                entries.append(places)
                cells.append(one.tables.ravel())
        for part in "term", "input", "key":
            steps[f"first_{part}"] = _starts(steps[f"n_{part}s"])
        steps["first_cell"] = _starts(steps["n_inputs"] * steps["width"])
        self.n_inputs = int(steps["n_inputs"].sum())
        parts: list[list[Array]] = [terms, keys, entries, cells]
        self._packed = Packed(steps, *(np.concatenate(arrays) for arrays in parts))

    def inputs(self, read: Read) -> Array:
        """Return an array of shape (n_inputs, n_rows). The columns of `read` are broadcast."""
        columns = np.array(np.broadcast_arrays(*map(read, self.columns)), np.float64, order="C")
        inputs = np.empty((self.n_inputs, *columns.shape[1:]))
        n_rows = math.prod(columns.shape[1:])
        self.fill(columns.reshape(len(columns), n_rows), inputs.reshape(len(inputs), n_rows))
        return inputs

    def fill(self, values: Array, inputs: Array) -> None:
        """Compute `inputs`, of shape (n_inputs, n_rows), from a row of `values` for each column."""
        compute_inputs(self._packed, values, inputs, np.empty(BLOCK_ROWS, np.int64))


def no_limits(n_columns: int) -> Array:
    """Return the limits that clip nothing, of shape (n_columns, 2)."""
    return np.tile([-np.inf, np.inf], (n_columns, 1))


def _without_limits(columns: Sequence[int]) -> tuple[Array, Array, Array]:
    """Return the `columns`, `shares` and `limits` of an input that credits its columns equally."""
    size = len(columns)
    return np.array(columns, np.int64), np.full(size, 1 / size), no_limits(size)


def _are_numbers(columns: Sequence[Column]) -> bool:
    return all(isinstance(column, NumberColumn) for column in columns)


def _list_terms(derived: Derived, columns: list[int]) -> Array:
    """Return a `TERM` for each of the columns of `derived`, numbered by its place in `columns`."""
    terms = np.zeros(len(derived.columns), TERM)
    terms["column"] = np.searchsorted(columns, derived.columns)
    terms["low"], terms["high"] = derived.limits.T
    if isinstance(derived, Sum):
        terms["weight"], terms["fill"] = derived.weights, derived.fills
    elif isinstance(derived, Difference):
        terms["weight"], terms["fill"] = [1.0, -1.0], np.nan
    elif isinstance(derived, Lookup):  # One column's key is a sum of one term.
        terms["weight"], terms["fill"] = 1.0, np.nan
    return terms


def _starts(sizes: Array) -> Array:
    return np.cumsum(sizes) - sizes


def _as_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)
