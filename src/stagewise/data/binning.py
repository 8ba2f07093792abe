"""Chooses where each column is cut into bins.

Bin 0 holds missing values. Bin `b` holds the values that reach exactly `b - 1` thresholds, so a
split after bin `b` sends `x < thresholds[b - 1]` left.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from stagewise.data.partitioned import AnyTable
from stagewise.data.table import SparseTable
from stagewise.data.weights import Weights, on_grid
from stagewise.jit import Array
from stagewise.partitions import Partitions
from stagewise.threads import Threads

_SAMPLE_ROWS, _ROWS_PER_BIN = 2**15, 64
_LARGEST_EXACT_INTEGER = 2**52


@dataclass(frozen=True)
class ColumnBins:
    """The bins of one column."""

    thresholds: Array
    """Ascending float64 values, or integers where float64 could not tell the column's apart."""
    varies: bool
    values: Array | None = None
    """Each bin's single value, where splits are exact."""
    unordered: bool = False
    """Whether the bins are levels, which a split may part into any two sets."""

    @property
    def count(self) -> int:
        return len(self.thresholds) + 2

    def coarsened(self, max_bins: int | None) -> "ColumnBins":
        """Merge neighbouring bins of numbers until there are at most `max_bins`."""
        if max_bins is None or self.unordered or len(self.thresholds) < max_bins:
            return self
        kept = np.arange(1, max_bins) * (len(self.thresholds) + 1) // max_bins - 1
        return ColumnBins(self.thresholds[kept], self.varies)

    def positions(self) -> Array:
        """Place each bin on a line, on which a split goes midway between the bins it parts."""
        if self.values is None:
            return np.arange(self.count, dtype=np.float64)
        return np.concatenate([[-np.inf], self.values])

    def split_thresholds(self, last_left: Array, below: Array, above: Array) -> Array:
        """Return the thresholds of splits after `last_left`, between two bins that hold rows."""
        if self.values is None:
            return self.thresholds[last_left - 1]
        middle = midpoints(self.values[below - 1], self.values[above - 1])
        # Rounding must not move a training row to the other side than training sent it.
        agrees = (self.values[last_left - 1] < middle) & (middle <= self.values[last_left])
        return np.where(agrees, middle, self.thresholds[last_left - 1])


_CONSTANT = ColumnBins(np.empty(0), varies=False)


def midpoints(low: Array, high: Array) -> Array:
    """Return values midway between two arrays, always above `low` and never above `high`."""
    if low.dtype.kind != "f":
        return (low >> 1) + (high >> 1) + ((low | high) & 1)
    with np.errstate(all="ignore"):
        middle = low / 2 + high / 2
        return np.where(middle > low, middle, np.nextafter(low, np.inf))


def add_bins(bins: list[ColumnBins], table: AnyTable, threads: Threads) -> list[ColumnBins]:
    """Give the values of another `table` exact bins too, so that no split falls inside one."""
    exact = {at: one.values for at, one in enumerate(bins) if one.values is not None and one.varies}
    if not exact:
        return bins
    widened = list(bins)
    found = table.map_columns(sort_present, [*exact], threads)
    for column, (more, _) in zip(exact, found, strict=True):
        with np.errstate(invalid="ignore"):
            values = np.union1d(exact[column], more.astype(exact[column].dtype))
        widened[column] = ColumnBins(midpoints(values[:-1], values[1:]), True, values)
    return widened


def choose_bins(
    table: AnyTable,
    weights: Weights,
    max_bins: int | None,
    threads: Threads,
    skipped: Iterable[int] = (),
) -> list[ColumnBins]:
    """Cut each column into at most `max_bins` bins of similar weight, or one a distinct value.

    The `skipped` columns are taken as constant.
    """
    sample = None if max_bins is None else _sample_by_weight(table, weights, max_bins)
    bins = _list_fixed_bins(table) | dict.fromkeys(skipped, _CONSTANT)
    columns = [column for column in range(table.n_columns) if column not in bins]
    if sample is not None and columns:
        cut = partial(_cut_column, max_bins=max_bins, sampled=True)
        bins |= zip(columns, table.map_columns(cut, columns, threads, rows=sample), strict=True)
        # The sample may have missed a rare value.
        columns = [column for column in columns if not bins[column].varies]
    if columns:
        cut = partial(_cut_column, max_bins=max_bins, sampled=False)
        found = table.map_columns(cut, columns, threads, weights=weights if max_bins else None)
        bins |= zip(columns, found, strict=True)
    return [bins[column] for column in range(table.n_columns)]


def _sample_by_weight(table: AnyTable, weights: Weights, max_bins: int) -> Array | None:
    """Draw one row from each equal slice of the total weight, as if counted rows were repeated."""
    size, total = max(_SAMPLE_ROWS, _ROWS_PER_BIN * max_bins), weights.total
    if total <= size:
        return None
    # The jitter keeps periodic data from resonating with the stride. Bins do not follow the seed.
    places: Array = (np.arange(size) + np.random.default_rng(0).random(size)) * (total / size)
    if weights.values is not None:
        sums = table.partition_weights(weights).map(lambda some: on_grid(some, total).cumsum())
        places = _find_rows(sums.persist(), places)
    return np.minimum(places.astype(np.intp), table.n_rows - 1)


def _find_rows(running_sums: Partitions[Array], places: Array) -> Array:
    """Return the row at each of some `places` along the weights."""
    ends = np.cumsum([(0, 0), *running_sums.map(lambda sums: (len(sums), sums[-1])).gather()], 0)
    shares = np.split(places, np.searchsorted(places, ends[1:-1, 1]))

    def find(sums: Array, wanted: Array, before: Array) -> Array:
        return before[0] + np.searchsorted(before[1] + sums, wanted, side="right")

    return np.concatenate(running_sums.map(find, shares, list(ends[:-1])).gather())


def _list_fixed_bins(table: AnyTable) -> dict[int, ColumnBins]:
    """Return the bins of the columns whose values need not be read."""
    if isinstance(table, SparseTable):
        if table.absent_is_missing is not None:
            raise ValueError(
                "This imported model reads a sparse X by rules that training does not have. Pass "
                "an array or a frame, with NaN for what is missing."
            )
        empty = np.flatnonzero(np.diff(table.by_column.indptr) == 0)
        return dict.fromkeys(empty.tolist(), _CONSTANT)
    return {column: bin_levels(count) for column, count in table.level_counts.items()}


def bin_levels(n_levels: int) -> ColumnBins:
    """Return a bin for each level, and one for any unseen level."""
    return ColumnBins(np.arange(n_levels) + 0.5, True, unordered=True)


def _cut_column(
    column: Array, weights: Array | None, max_bins: int | None, sampled: bool
) -> ColumnBins:
    ordered, weights = sort_present(column, weights)
    firsts = (ordered[1:] != ordered[:-1]).nonzero()[0] + 1  # Where each next value begins.
    varies = len(firsts) > 0 or 0 < len(ordered) < len(column)
    if max_bins is not None and len(firsts) >= max_bins:
        ends = np.concatenate([firsts, [len(ordered)]])
        reached = ends if weights is None else np.cumsum(weights)[ends - 1]
        firsts = firsts[_even_cuts(reached, max_bins)]
    ends = ordered[[0, -1]] if len(ordered) else ordered
    huge = ordered.dtype.kind in "iu" and any(abs(int(e)) > _LARGEST_EXACT_INTEGER for e in ends)
    kind = ordered.dtype if huge else np.dtype(np.float64)
    thresholds = midpoints(ordered[firsts - 1].astype(kind), ordered[firsts].astype(kind))
    if max_bins is None:
        values = np.concatenate([ordered[:1], ordered[firsts]]).astype(kind)
        return ColumnBins(thresholds, varies, values)
    if sampled and varies and not huge and len(thresholds) + 3 <= max_bins:
        # Spare bins keep rare extremes that the sample missed apart from its own.
        outer = [ends[0], np.nextafter(float(ends[1]), np.inf)]
        thresholds = _distinct(np.sort(np.concatenate([thresholds, outer])))
    return ColumnBins(thresholds, varies)


def sort_present(column: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """Return the values that are not missing in ascending order, with any weights."""
    if np.ma.isMaskedArray(column):
        present = ~np.ma.getmaskarray(column)
        column, weights = np.asarray(column)[present], None if weights is None else weights[present]
    if column.dtype.itemsize > 8:
        column = column.astype(np.float64)
    if weights is None:
        ordered = np.sort(column)
    else:
        order = np.argsort(column)
        ordered, weights = column[order], weights[order]
    if ordered.dtype.kind == "f":
        ordered = ordered[: np.searchsorted(ordered, ordered.dtype.type(np.nan))]
    return ordered, weights


def _even_cuts(reached: Array, max_bins: int) -> Array:
    """Return the distinct values after which to cut, given the weight reached at each.

    A value heavier than one bin's share counts as just that share, so a column that is mostly
    zeros still spends all its other bins on the rest.
    """
    masses = reached.copy()
    masses[1:] -= reached[:-1]
    if masses.max() * max_bins > reached[-1]:
        ascending = np.sort(masses)
        # The share that is left for each bin once the heaviest 0, 1, 2... values have their own.
        shares = np.cumsum(ascending)[: -max_bins - 1 : -1] / np.arange(max_bins, 0, -1)
        share = shares[np.argmax(ascending[: -max_bins - 1 : -1] <= shares)]
        reached = np.cumsum(np.minimum(masses, share))
    targets = np.arange(1, max_bins) * (reached[-1] / max_bins * (1 - 1e-12))
    if reached.dtype.kind != "f":
        targets = np.ceil(targets).astype(reached.dtype)
    return _distinct(np.minimum(reached.searchsorted(targets), len(reached) - 2))


def _distinct(ascending: Array) -> Array:
    """Do as `np.unique` does, without its cost of ordering them again."""
    return np.concatenate([ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]]])
