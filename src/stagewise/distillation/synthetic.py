"""Makes up rows like the user's, as MUNGE does: each takes some of its cells from another row.

Whole cells are exchanged before the schema reads them, so a row's inputs agree with each other.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.columns import DateColumn, LevelColumn, TemporalColumn
from stagewise.data.joining import take_values, to_levels
from stagewise.data.source import Source, empty_source, open_source
from stagewise.data.text.column import HASH_PREFIX
from stagewise.data.values import Levels, Numbers, Times, Values
from stagewise.jit import Array
from stagewise.model.calibration import Future
from stagewise.model.fitted import FittedModel

_MOST_EXCHANGED = 0.4
_PRIOR_ROWS, _LEAST_PRIOR_SHARE = 50, 0.005
"""What the model knows of a column counts as this many rows, and always as this share."""
_LATER_SHARE, _LEAST_HORIZON = 0.4, 0.25
_DAY, _FEWEST_STEPS = 86_400e6, 8


def make_rows(teacher: FittedModel, source: Source, n_rows: int, seed: int) -> Source:
    """Return `n_rows` rows like those of a `source` in memory, in random order."""
    random = np.random.default_rng(seed)
    bases = random.permutation(np.resize(random.permutation(source.n_rows), n_rows))
    donors = random.integers(source.n_rows, size=n_rows)
    shares = random.uniform(0, _MOST_EXCHANGED, n_rows)
    if sparse.issparse(source.matrix):
        matrix = _mix_sparse(source.matrix[bases], source.matrix[donors], shares, random)
        return _move_later(teacher, open_source(matrix), random)
    prior_share = max(_PRIOR_ROWS / (_PRIOR_ROWS + source.n_rows), _LEAST_PRIOR_SHARE)

    def mix(position: int, categorical: bool) -> Values:
        draws = np.random.default_rng([seed, position, 1])  # Every reading gives the same cells.
        rows = np.where(draws.random(n_rows) < shares, donors, bases)
        values = take_values(source.read(position, categorical), rows)
        return _draw_known(teacher, position, values, draws.random(n_rows) < prior_share, draws)

    mixed = empty_source(n_rows, source.n_columns, source.names).with_reader(mix)
    return _move_later(teacher, mixed, random)


def _mix_sparse(
    bases: sparse.csr_array, donors: sparse.csr_array, shares: Array, random: np.random.Generator
) -> sparse.csr_array:
    """Take about `shares` of each row's cells from `donors`, without visiting the empty ones."""
    by_row, by_column = (random.uniform(1, 2**10, size) for size in bases.shape)

    def keep(matrix: sparse.csr_array, is_donor: bool) -> sparse.csr_array:
        cells = matrix.tocoo()
        draws = by_row[cells.row] * by_column[cells.col] % 1  # The same in both matrices.
        kept = (draws < shares[cells.row]) == is_donor
        return sparse.csr_array((cells.data[kept], (cells.row[kept], cells.col[kept])), bases.shape)

    return keep(bases, False) + keep(donors, True)


def _draw_known(
    teacher: FittedModel, position: int, values: Values, where: Array, random: np.random.Generator
) -> Values:
    """Replace some `values` by the column's levels, or by numbers among its thresholds.

    The student then learns what lies beyond the user's rows too, which matters if those are few.
    """
    column, cuts = teacher.schema.column(position), teacher.forest.thresholds[position]
    if isinstance(column, LevelColumn):
        found = to_levels(values)
        known = [None, *(one for one in column.levels if not str(one).startswith(HASH_PREFIX))]
        drawn = len(found.levels) + random.integers(len(known), size=len(where))
        return Levels(np.where(where, drawn, found.codes), [*found.levels, *known])
    if not len(cuts):
        return values
    # A value at a threshold goes right, so one more lies below them all.
    is_float = cuts.dtype.kind == "f"
    others = [math.nextafter(cuts[0], -math.inf), math.nan] if is_float else cuts[:1] - 1
    drawn = random.choice(np.append(cuts, others), len(where))
    if isinstance(column, TemporalColumn):
        times = np.where(where, drawn, column.as_floats(teacher.schema.name(position), values))
        return Times(column.kind, times, column.zone)
    [numbers] = column.inputs(teacher.schema.name(position), values)
    choose: Any = np.ma.where if np.ma.isMaskedArray(numbers) else np.where
    return Numbers(choose(where, drawn, numbers))


def _move_later(teacher: FittedModel, source: Source, random: np.random.Generator) -> Source:
    """Move some rows past any training period. All of a row's dates move together."""
    schema, future = teacher.schema, teacher.future
    if future is None:
        return source
    shifts, dates = _draw_shifts(teacher, future, source, random), schema.columns_of(DateColumn)
    if sparse.issparse(matrix := source.matrix):
        cells = np.arange(source.n_rows), np.full(source.n_rows, future.column)
        return open_source(matrix + sparse.csr_array((shifts, cells), matrix.shape))
    moved = dates.keys() if future.column in dates else {future.column}

    def read(position: int, categorical: bool) -> Values:
        values = source.read(position, categorical)
        if position not in moved or isinstance(values, Levels):
            return values
        if isinstance(values, Times):
            return replace(values, microseconds=values.microseconds + shifts)
        return Numbers(values.values + shifts.astype(np.result_type(values.values, np.int32)))

    return source.with_reader(read)


def _draw_shifts(
    teacher: FittedModel, future: Future, source: Source, random: np.random.Generator
) -> Array:
    """Return how far to move each row: mostly to the near future, but as far as any trend goes."""
    period, times = future.end - future.start, teacher.schema.reader(source)(future.column)
    last = float(teacher.forest.thresholds[future.column].max(initial=0))
    reach = max(last - future.end, _LEAST_HORIZON * period)
    shifts = future.end + reach * random.random(source.n_rows) ** 3 - times
    if isinstance(teacher.schema.column(future.column), DateColumn):
        # By whole weeks or days, so that a row keeps its weekday and hour.
        step = next((one for one in (7 * _DAY, _DAY) if _FEWEST_STEPS * one <= period), 1.0)
        shifts = np.ceil(shifts / step) * step
    elif (np.nan_to_num(times) % 1 == 0).mean() > 0.5:  # Such as the number of a week.
        shifts = np.ceil(shifts)
    is_later = (random.random(source.n_rows) < _LATER_SHARE) & np.isfinite(shifts)
    return np.where(is_later, shifts, 0.0)
