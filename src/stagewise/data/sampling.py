"""What bins are chosen from: a sample of the rows, or where that will not do, all the values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stagewise.data.joining import join_numbers
from stagewise.data.partitioned import AnyTable, PartitionedTable
from stagewise.data.table import Table
from stagewise.data.weights import Weights, on_grid
from stagewise.jit import Array
from stagewise.partitions import Partitions, in_memory

_SAMPLE_ROWS = 2**15
_ROWS_PER_BIN = 64


class Tally(NamedTuple):
    """A column's distinct values and their weights, which are cut just as its rows would be."""

    values: Array
    weights: Array


def sample_by_weight(table: AnyTable, weights: Weights, max_bins: int) -> Array | None:
    """Draw one row from each equal slice of the total weight, as if counted rows were repeated."""
    size, total = max(_SAMPLE_ROWS, _ROWS_PER_BIN * max_bins), weights.total
    if total <= size:
        return None
    # The jitter keeps periodic data from resonating with the stride. Bins do not follow the seed.
    places: Array = (np.arange(size) + np.random.default_rng(0).random(size)) * (total / size)
    if weights.values is not None:
        parts = table.weights if isinstance(table, PartitionedTable) else in_memory(weights.values)
        places = _find_rows(parts.map(lambda own: on_grid(own, total).cumsum()).persist(), places)
    return np.minimum(places.astype(np.intp), table.n_rows - 1)


def _find_rows(reached: Partitions[Array], places: Array) -> Array:
    """Return the row at each place along the weights, given their running sums in each part."""
    ends = np.cumsum([(0, 0), *reached.map(lambda own: (len(own), own[-1])).gather()], axis=0)
    shares = np.split(places, np.searchsorted(places, ends[1:-1, 1]))

    def find(own: Array, wanted: Array, before: Array) -> Array:
        return before[0] + np.searchsorted(before[1] + own, wanted, side="right")

    return np.concatenate(reached.map(find, shares, list(ends[:-1])).gather())


def tally_columns(
    table: PartitionedTable, columns: Sequence[int], total: float
) -> Partitions[list[Tally]]:
    """Return some columns' tallies as one part, given the total weight."""

    def tally(part: Table, weights: Array | None) -> list[Tally]:
        masses = np.ones(part.n_rows, np.int64) if weights is None else on_grid(weights, total)
        return [_condense(part.column(column, slice(None)), masses) for column in columns]

    def merge(first: list[Tally], second: list[Tally]) -> list[Tally]:
        pairs = zip(first, second, strict=True)
        return [_condense(*map(join_numbers, zip(*pair, strict=True))) for pair in pairs]

    return table.parts.map(tally, table.weights).combine(merge)


def _condense(values: Array, weights: Array) -> Tally:
    missing = np.ma.getmaskarray(values)
    distinct, codes = np.unique(np.asarray(values)[~missing], return_inverse=True)
    masses = np.bincount(codes, weights[~missing], len(distinct)).astype(weights.dtype)
    if not missing.any():
        return Tally(distinct, masses)
    gap = np.ma.array(np.zeros(1, values.dtype), mask=True)
    return Tally(join_numbers([distinct, gap]), np.append(masses, 0))
