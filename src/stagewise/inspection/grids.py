"""The values at which a column's partial dependence is found."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.binning import sort_present
from stagewise.data.calendar import restore_times
from stagewise.data.columns import (
    Column,
    IgnoredColumn,
    NumberColumn,
    OrderedColumn,
    TemporalColumn,
)
from stagewise.data.parsing import parse_as_fitted
from stagewise.data.schema import Schema
from stagewise.data.source import keep_types, open_source
from stagewise.data.table import SparseTable
from stagewise.data.text.column import TextColumn
from stagewise.data.values import Levels, Numbers, Times, Values, numbers_as_levels
from stagewise.inspection.data import InspectionData
from stagewise.jit import Array

_LARGEST_EXACT_INTEGER = 2**53
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_POINT = 2**12, 40


class Grid(NamedTuple):
    """The same values twice: as the user sees them, and as the schema reads them."""

    shown: Array
    values: Values


@dataclass(frozen=True)
class ValueCounts:
    """How many of a column's rows, or how much of their weight, each value has."""

    kind: str
    ordered: Array
    """Ascending numbers or microseconds, or levels. Any may be repeated."""
    masses: Array | None
    """The weight of each of those, unless all weigh one."""
    missing: float
    zone: str | None = None
    is_ordinal: bool = False
    """Whether its levels are in their declared order."""

    @property
    def distinct(self) -> Array:
        return self.ordered[self._is_first]

    @property
    def weights(self) -> Array:
        """The weight of each distinct value."""
        return np.bincount(np.cumsum(self._is_first) - 1, self.masses)

    @cached_property
    def _is_first(self) -> Array:
        is_first = np.ones(len(self.ordered), np.bool_)
        is_first[1:] = self.ordered[1:] != self.ordered[:-1]
        return is_first

    def quantiles(self, shares: Array) -> Array:
        """Return the column's values at which these `shares` of the weight are reached."""
        if self.masses is None:
            places = np.ceil(shares * len(self.ordered)).astype(np.intp) - 1
        else:
            reached = np.cumsum(self.masses)
            places = np.searchsorted(reached, shares * reached[-1])
        return self.ordered.take(places, mode="clip")

    def grid(self, resolution: int, percentiles: tuple[float, float]) -> Grid:
        """Return all the values or evenly spaced quantiles, and then missing if any row is."""
        if self.kind == "category" or np.count_nonzero(self._is_first) <= resolution:
            return self.grid_of(self.distinct)
        return self.grid_of(np.unique(self.quantiles(np.linspace(*percentiles, resolution))))

    def grid_of(self, chosen: Array) -> Grid:
        """Return some of the distinct values, and then missing if any row is."""
        if self.kind == "category":
            levels = [*chosen, None] if self.missing else list(chosen)
            return Grid(np.array(levels, object), Levels(np.arange(len(levels)), levels))
        if self.kind != "number":
            times = np.append(chosen, np.nan) if self.missing else chosen
            shown = restore_times(self.kind, times, self.zone)
            return Grid(shown, Times(self.kind, times, self.zone))
        if not self.missing:
            return Grid(chosen, Numbers(chosen))
        padded = np.concatenate([chosen, np.zeros(1, chosen.dtype)])
        numbers = np.ma.array(padded, mask=np.arange(len(padded)) == len(chosen))
        huge = chosen.dtype.kind in "iu" and max(map(abs, padded.tolist())) > _LARGEST_EXACT_INTEGER
        if huge or chosen.dtype.kind == "b":
            return Grid(np.array([*chosen.tolist(), None], object), Numbers(numbers))
        return Grid(np.append(chosen, np.nan), Numbers(numbers))


def count_values(data: InspectionData, position: int) -> ValueCounts:
    """Count one column's values in the rows that have weight."""
    column = data.model.schema.column(position)
    if isinstance(column, NumberColumn):
        return _count("number", data.table.column(position, slice(None)), data.weights)
    if isinstance(data.table, SparseTable) and isinstance(column, IgnoredColumn):
        # The table lacks its entries.
        whole = SparseTable(data.open_source().matrix)
        return _count("number", whole.column(position, slice(None)), data.weights)
    if isinstance(column, TemporalColumn):
        return _count(
            column.kind, data.table.column(position, slice(None)), data.weights, column.zone
        )
    values = data.open_source().read(position, True)
    if isinstance(values, Times):
        return _count(values.kind, values.microseconds, data.weights, values.zone)
    if isinstance(values, Numbers) and not column.is_categorical:
        return _count("number", values.values, data.weights)
    levels = values if isinstance(values, Levels) else numbers_as_levels(values.values)
    return _count_levels(column, levels, data.weights)


def default_grid(
    data: InspectionData, position: int, resolution: int, percentiles: tuple[float, float]
) -> Grid:
    """Return a column's grid, sparing a long column of many numbers the sort of all its rows."""
    size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_POINT * resolution)
    if isinstance(column := data.model.schema.column(position), TextColumn):
        return _text_grid(column, count_values(data, position), resolution)
    is_number = isinstance(column, NumberColumn)
    if is_number and data.weights is None and data.table.n_rows > 2 * size:
        sample = _sample(data.table.column(position, slice(None)), size)
        if len(sample.distinct) > resolution:
            return sample.grid(resolution, percentiles)
    return count_values(data, position).grid(resolution, percentiles)


def _text_grid(column: TextColumn, counts: ValueCounts, resolution: int) -> Grid:
    """Return the cells that are known levels, and the commonest others up to `resolution`."""
    is_other = np.array([cell not in column.entries for cell in counts.distinct], bool)
    size = max(resolution, np.count_nonzero(~is_other))
    return counts.grid_of(counts.distinct[np.sort(np.lexsort((-counts.weights, is_other))[:size])])


def _sample(column: Array, size: int) -> ValueCounts:
    """Draw the same rows each time, and add the two extremes."""
    values, missing = np.ascontiguousarray(column), np.ma.getmaskarray(column)
    missing = missing | np.isnan(values)
    if missing.all():
        return ValueCounts("number", values[:0], None, size)
    present = values[~missing] if missing.any() else values
    rows = np.random.default_rng(0).integers(len(present), size=size)
    ordered = np.sort(present[np.append(rows, [present.argmin(), present.argmax()])])
    return ValueCounts("number", ordered, None, size * (len(values) / len(present) - 1))


def read_grid(data: InspectionData, position: int, given: Any) -> Grid:
    """Read the user's own values for a column."""
    schema, shown = data.model.schema, keep_types(given)
    name, column = schema.labels[position], schema.column(position)
    if shown.ndim != 1 or not len(shown):
        raise ValueError(f"The grid for column {name!r} must be a list of one or more values.")
    is_level = column.is_categorical or isinstance(column, IgnoredColumn)
    alone = Schema(1, (schema.name(position),), {0: column}, format=schema.format)
    source = parse_as_fitted(alone, open_source({name: given}))
    return Grid(shown, source.read(0, is_level))


def _count(kind: str, column: Array, weights: Array | None, zone: str | None = None) -> ValueCounts:
    if weights is not None:
        column, weights = column[weights > 0], weights[weights > 0]
    ordered, masses = sort_present(column, weights)
    if weights is None:
        return ValueCounts(kind, ordered, None, len(column) - len(ordered), zone)
    missing = np.ma.getmaskarray(column) | np.isnan(np.asarray(column))
    return ValueCounts(kind, ordered, masses, weights[missing].sum(), zone)


def _count_levels(column: Column, values: Levels, weights: Array | None) -> ValueCounts:
    totals: dict[Any, float] = {}
    sums = np.bincount(values.codes + 1, weights, len(values.levels) + 1).tolist()
    for level, weight in zip([None, *values.levels], sums, strict=True):
        if weight:
            totals[level] = totals.get(level, 0) + weight
    missing = totals.pop(None, 0)
    levels = sorted(totals, key=lambda level: (isinstance(level, str), level))
    if isinstance(column, OrderedColumn):  # Unseen levels come last.
        entries = column.match_levels(None, Levels(np.arange(len(levels)), list(levels)))
        levels = [levels[at] for at in np.argsort(entries, kind="stable")]
    masses = np.array([totals[level] for level in levels], np.float64)
    ordered = np.array(levels, object)
    return ValueCounts("category", ordered, masses, missing, is_ordinal=column.is_ordinal)
