"""Counts rows in the bands of a training summary. Counts of partitions add up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.columns import CategoryColumn, LevelColumn
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.text.cells import LENGTH, TextCells
from stagewise.data.text.column import TextColumn
from stagewise.data.values import Level
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.training_summary import MISSING, MOST_EDGES, N_COUNTS, OUTSIDE, Histograms
from stagewise.threads import blocks

_BLOCK_CELLS = 2**22
_FLOAT32_ERROR, _MOST_TOLERANCE = 2e-7, 1e-4


class Counts(NamedTuple):
    """The counts of each summarised column and of each output, both of shape (n, N_COUNTS)."""

    columns: Array
    scores: Array

    def plus(self, other: "Counts") -> "Counts":
        """Return the counts of both sets of rows."""
        return Counts(self.columns + other.columns, self.scores + other.scores)


def count_source(model: FittedModel, source: Source, n_jobs: int | None) -> Counts:
    """Count all the rows of a `source` on this machine, a block at a time."""
    summary = model.training
    assert summary is not None
    size = max(1, _BLOCK_CELLS // (len(summary.positions) + model.forest.n_outputs))
    total = Counts(np.zeros_like(summary.histograms.counts), np.zeros_like(summary.scores.counts))
    for _, partition in source.iter_partitions():
        for rows in blocks(partition.n_rows, size):
            block = (partition if partition.n_rows <= size else partition.take(rows)).read_once()
            scores = np.sort(model.score(block, None, summary.n_rounds, n_jobs))
            numbers = sort_columns(model.schema, block, summary.positions)
            columns = count_numbers(numbers, summary.histograms)
            count_levels(model.schema, block, summary.positions, summary.levels, columns)
            total = total.plus(Counts(columns, count_numbers(scores, summary.scores)))
    return total


def has_levels(schema: Schema, position: int) -> bool:
    """Say whether a column is counted by level. Text, of which most cells differ, is by length."""
    column = schema.column(position)
    return isinstance(column, LevelColumn) and not isinstance(column, TextColumn)


def sort_columns(schema: Schema, source: Source, positions: Array) -> Array:
    """Return some columns as ascending numbers and then NaN, of shape (n_positions, n_rows)."""
    matrix, read = source.matrix, schema.reader(source)
    if matrix is None:
        numbers = np.empty((len(positions), source.n_rows))
    else:
        some = matrix if len(positions) == source.n_columns else matrix[:, positions]
        some = some.T.toarray() if sparse.issparse(some) else some.T
        numbers = np.ma.filled(some.astype(np.float64, order="C"), np.nan)
    for place, position in enumerate(positions.tolist()):
        if matrix is not None and position not in schema.special:
            continue
        if isinstance(schema.column(position), TextColumn):
            numbers[place] = TextCells.of(source.read(position, True)).measure(LENGTH)
        else:
            numbers[place] = np.nan if has_levels(schema, position) else read(position)
    numbers.sort()
    return numbers


def count_numbers(ordered: Array, bands: Histograms) -> Array:
    """Count each row of an `ordered` matrix, from `sort_columns`, in its `bands`."""
    edges, limits = bands.edges, bands.limits
    closes_band = np.pad(edges[:, 1:] == edges[:, :-1], ((0, 0), (1, 0)))
    bounds = np.hstack([edges, limits])
    signs = np.hstack([np.where(closes_band, 1, -1), np.tile([-1, 1], (len(edges), 1))])
    with np.errstate(invalid="ignore", over="ignore"):
        # A value must stay in its band whether it comes as float32 or as float64.
        spread = np.diff(limits)
        most = _MOST_TOLERANCE * np.where(spread > 0, spread, np.inf)
        tolerance = np.minimum(_FLOAT32_ERROR * np.abs(bounds), most)
        moved = np.nextafter(bounds + signs * tolerance, signs * np.inf)
    # Nothing is below an infinite lower limit, and NaN sorts after all that is present.
    bounds = np.where(np.isfinite(moved), moved, np.where(bounds < 0, -np.inf, np.nan))
    bounds = np.hstack([bounds, np.full((len(edges), 1), np.nan)])
    below = np.array([*map(np.searchsorted, ordered, bounds)], np.int64).reshape(bounds.shape)
    n_low, n_not_high, n_present = below[:, MOST_EDGES:].T
    ends = np.maximum.accumulate(np.column_stack([below[:, :MOST_EDGES], n_present]), axis=1)
    n_missing, n_outside = ordered.shape[1] - n_present, n_low + n_present - n_not_high
    return np.column_stack([np.diff(ends, prepend=0), n_missing, n_outside])


def count_levels(
    schema: Schema,
    source: Source,
    positions: Array,
    levels: Mapping[int, Sequence[Level]],
    counts: Array,
) -> None:
    """Write into `counts`, which has a row for each of `positions`, those of the categories."""
    for position, common in levels.items():
        column, name = schema.column(position), schema.name(position)
        assert isinstance(column, LevelColumn)
        values = source.read(position, True)
        # They are matched by value, since an update or a compact model renumbers the levels.
        bands = CategoryColumn(tuple(common), is_mixed=True).match_levels(name, values)
        found = np.bincount(np.where(bands > len(common), MISSING, bands), minlength=N_COUNTS)
        found[OUTSIDE] = np.count_nonzero(column.match_levels(name, values) == len(column.levels))
        counts[np.searchsorted(positions, position)] = found
