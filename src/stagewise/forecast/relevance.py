"""Checks whether time matters, and which inputs only tell the time."""

from typing import NamedTuple

import numpy as np

from stagewise.context import FitContext
from stagewise.data.calendar import ALL_PARTS, DAY, PARTS
from stagewise.data.columns import DateColumn, IgnoredColumn
from stagewise.data.level_effects import LevelSample
from stagewise.data.schema import Schema
from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset
from stagewise.forecast.backtest import Backtest, Recipe, Trial
from stagewise.forecast.time_column import YEAR
from stagewise.jit import Array
from stagewise.jit.hashing import hash_integers
from stagewise.losses import BaseLoss
from stagewise.preprocessing.statistics import SIGNIFICANT

Inputs = frozenset[tuple[int, int]]
_ROWS_COMPARED, _N_RANKS, _TIED_SHARE, _CLEAR_DRIFT = 4_000, 32, 0.9, 4.5
_N_PERIODS, _HELD_ONE_IN, _N_CHUNKS = (8, 64, 512), 4, 24
_MOST_ROWS, _MOST_RESIDUALS = 16_000, 8
_FEWEST_WEEKS, _BEYOND_CHANCE, _BUSIER = 8, 6.0, 1.5


class TimeInputs(NamedTuple):
    """The inputs that tell the time, each as a column and its part."""

    instant: Inputs
    """Those that never come round again: the time itself, and a year or a running number."""
    calendar: dict[tuple[int, int], str]
    """The name of each calendar part of those that are dates."""
    n_years: float
    """The length of the period, if the times are dates."""
    has_drift: bool
    """Whether the number of rows, or the values of any column but the dates, change with time."""

    def parts(self, *names: str) -> Inputs:
        """Return the calendar parts that have some `names`."""
        return frozenset(key for key, name in self.calendar.items() if name in names)

    @property
    def extra_parts(self) -> Inputs:
        """The calendar parts that only a time column has."""
        return self.parts(*ALL_PARTS) - self.parts(*PARTS)


def find_time_inputs(schema: Schema, column: int, sample: Dataset, times: Array) -> TimeInputs:
    """List the inputs of the time `column`, and of any others that all but determine it."""
    positions = sample.sample(None, _ROWS_COMPARED)
    rows, times = sample.source_rows[positions], times[positions]
    read = schema.reader(sample.source.take(rows))
    is_date = isinstance(schema.column(column), DateColumn)
    tied, has_drift = [column], is_date and _follows_the_week(read(column))
    for at in range(schema.n_columns):
        if at != column and not isinstance(kind := schema.column(at), IgnoredColumn):
            share, z_score = _explain_times(read(at), kind.is_categorical, times)
            tied += [at] if share > _TIED_SHARE else []
            has_drift |= z_score > _CLEAR_DRIFT and not isinstance(kind, DateColumn)
    dates = {at: one for at in tied if isinstance(one := schema.column(at), DateColumn)}
    parts = {(at, n): name for at, one in dates.items() for n, name in enumerate(one.parts) if n}
    return TimeInputs(
        frozenset((at, 0) for at in tied), parts, is_date * np.ptp(read(column)) / YEAR, has_drift
    )


def _follows_the_week(microseconds: Array) -> bool:
    """Say whether some of the weekdays that have rows have far more, as with sales or visits."""
    counts = np.bincount((microseconds // DAY % 7).astype(np.intp))
    counts = counts[counts > 0]
    is_uneven = counts.var() > _BEYOND_CHANCE * counts.mean()
    spans_weeks = np.ptp(microseconds) > _FEWEST_WEEKS * 7 * DAY
    return bool(spans_weeks and is_uneven and counts.max() > _BUSIER * counts.min())


def _explain_times(values: Array, are_levels: bool, times: Array) -> tuple[float, float]:
    """Return the share of the variance of `times` that some `values` explain, and its z-score."""
    codes = np.unique(values, return_inverse=True)[1]
    if not are_levels and codes.max() >= _N_RANKS:
        codes = codes * _N_RANKS // (codes.max() + 1)
    counts, sums = np.bincount(codes), np.bincount(codes, times)
    within = ((times - sums[codes] / counts[codes]) ** 2).sum()
    n_between, n_within = (n_levels := np.count_nonzero(counts)) - 1, len(times) - n_levels
    if not n_between or n_within < _N_RANKS or not (variance := times.var(ddof=1)):
        return 0.0, 0.0
    # Wilson and Hilferty: the cube root of a mean square is nearly normal.
    between = np.cbrt(max(variance * (len(times) - 1) - within, 0.0) / n_between / variance)
    return 1 - within / n_within / variance, (between - 1) * np.sqrt(4.5 * n_between)


def time_matters(
    context: FitContext, loss: BaseLoss, sample: Dataset, times: Array, inputs: TimeInputs
) -> bool:
    """Say whether the other columns drift, or a pilot that cannot tell the time misses anything.

    It does if its residuals agree within periods, overall or by series, or if a pilot that can tell
    the time does better.
    """
    if inputs.has_drift:
        return True
    positions = sample.sample(loss, _MOST_ROWS)
    sample, times = sample.take(positions), times[positions]
    is_held = hash_integers(0, sample.unit_keys) % _HELD_ONE_IN == 0
    if is_held.all() or not is_held.any():
        return False
    fold = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    shuffled = Backtest.prepare(context, loss, sample, times, fold)
    blind = shuffled.run(Recipe(inputs.instant.union(inputs.calendar)))
    return (
        _agree_within_periods(shuffled, blind)
        or shuffled.find_series(blind, inputs.instant) is not None
        or _is_worse(loss, shuffled.test, blind.test_scores, shuffled.run(Recipe()).test_scores)
    )


def _agree_within_periods(backtest: Backtest, trial: Trial) -> bool:
    terms, ranks = backtest.residuals(trial.scores, None, trial.inputs), _rank(backtest.times)
    terms, ones = terms[:_MOST_RESIDUALS], np.ones(len(ranks))
    # Ranks show a shift that a few large residuals would hide.
    terms += [Terms(_rank(one.numerators) - len(ranks) / 2, ones) for one in terms]
    units = backtest.data.dataset.units
    periods = (LevelSample(ranks * count // len(ranks), count, units) for count in _N_PERIODS)
    return any(levels.measure(one).z_score > SIGNIFICANT for levels in periods for one in terms)


def _rank(values: Array) -> Array:
    """Return each value's rank from 0. Ties share their middle one."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - 1) // 2


def _is_worse(loss: BaseLoss, test: Dataset, scores: Array, others: Array) -> bool:
    """Say whether `scores` lose to the `others` by a paired test, over chunks of the rows."""
    gaps = []
    for chunk in np.array_split(np.arange(len(test)), min(_N_CHUNKS, len(test))):
        rows = test.take(chunk)
        evaluate = loss.bind(rows.targets, rows.weights.values).evaluate
        gaps.append(evaluate(scores[:, chunk])[0] - evaluate(others[:, chunk])[0])
    is_clear = np.mean(gaps) * np.sqrt(len(gaps) - 1) > SIGNIFICANT * np.std(gaps)
    return len(gaps) > 2 and bool(is_clear)
