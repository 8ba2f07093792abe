"""The period of an update's rows, where they are later than the model's: its folds and trend."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset
from stagewise.folds import Fold, split_by_time
from stagewise.forecast.backtest import Recipe
from stagewise.forecast.errors import ForwardErrors
from stagewise.forecast.relevance import find_time_inputs
from stagewise.forecast.smoothing import KNOTS
from stagewise.forecast.time_column import FEWEST_TIMES, Timeline, measure_timeline, read_times
from stagewise.forecast.trend import Trend, TrendInputs, find_trend_terms
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Future
from stagewise.params.settings import Settings

_WINDOWS = (0.5, 0.75), (0.75, 1.0)
"""What each forward fold holds out, as shares of the rows in time order."""
_FEWEST_ROWS, _STANDARD_ERRORS = 40, 2.0


@dataclass(frozen=True)
class Period:
    """The times of an update's rows, most of which are after the model's training period."""

    timeline: Timeline
    """Of these rows alone. It may be one instant."""
    times: Array
    """Each row's, or NaN if it is missing or wild."""
    folds: list[Fold]
    """Forward folds, unless there are too few rows or times."""
    earlier: Future

    @classmethod
    def find(cls, future: Future | None, schema: Schema, dataset: Dataset) -> Self | None:
        """Return the period of a `dataset`, if it is later than that of a model's `future`."""
        if future is None:
            return None
        timeline = measure_timeline(schema, future.column, dataset)
        times = read_times(schema, future.column, dataset)
        times = np.where((times >= timeline.start) & (times <= timeline.end), times, np.nan)
        if np.mean(times > future.end) < 0.5:
            return None
        dated = times[~np.isnan(times)]
        can_split = len(dated) >= _FEWEST_ROWS and len(np.unique(dated)) >= FEWEST_TIMES
        folds = split_by_time(times, dataset.units, _WINDOWS) if can_split else []
        return cls(timeline, times, folds, future)

    @property
    def whole(self) -> Timeline:
        """The model's period and this one together."""
        start = min(self.earlier.start, self.timeline.start)
        return self.timeline._replace(start=start)

    @property
    def threshold(self) -> float:
        """The earliest time to which the update applies."""
        return min(float(np.nextafter(self.earlier.end, np.inf)), self.timeline.start)

    def is_free(self, settings: Settings) -> bool:
        """Say whether scores may both rise and fall with time."""
        return not (settings.monotonic_cst and settings.monotonic_cst[self.timeline.column])

    def errors_of(self, scores: Array) -> ForwardErrors:
        """Return the model's own `scores` of the later rows, which stand in for forward folds."""
        later, times = np.flatnonzero(self.times > self.earlier.end), self.whole.scale(self.times)
        horizons = times[later] - self.whole.scale(np.array(self.earlier.end))
        return ForwardErrors(later, scores[:, later], times[later], horizons, np.zeros_like(later))

    def scale(self, training: Array | slice) -> Array:
        """Return each row's time, as running from -1 to 0 over the `training` rows' period."""
        start, end = (
            self.timeline.start,
            np.nanmax(self.times[training], initial=self.timeline.start),
        )
        return np.nan_to_num((self.times - end) / (end - start or 1.0), nan=-1.0)


def hide_time(schema: Schema, column: int, dataset: Dataset) -> Schema:
    """Return a `schema` whose trees cannot learn the days of a `dataset` by heart."""
    times = read_times(schema, column, dataset)
    dated = np.flatnonzero(np.isfinite(times))
    hidden = frozenset((column, part) for part in range(schema.column(column).n_inputs))
    if len(dated):
        inputs = find_time_inputs(schema, column, dataset.take(dated), times[dated])
        hidden = inputs.instant | inputs.parts("day of month", "day of year")
        if inputs.n_years < 1:  # The month then only tells the time.
            hidden |= inputs.parts("month")
    return Recipe(hidden).restrict(schema)


def fit_trend(loss: BaseLoss, dataset: Dataset, times: Array, intercept: Array) -> Trend:
    """Smooth and forecast what a `dataset`'s offsets and an `intercept` leave, over its `times`."""
    start, inputs = dataset.starting_scores(intercept), TrendInputs(times)
    terms = find_trend_terms(loss, dataset, start)
    trend = Trend(np.zeros((len(terms), len(KNOTS)))).with_overall(inputs, terms)
    # Under a link, one Newton step is not enough.
    trend = trend.with_overall(
        inputs, find_trend_terms(loss, dataset, start + trend.scores(inputs))
    )
    shares = list(map(_shrink, trend.scores(inputs), terms))
    return Trend(trend.overall * np.reshape(shares, (-1, 1)))


def _shrink(levels: Array, terms: Terms) -> float:
    """Return how much to keep of a curve with these `levels` in the rows: the non-negative garrote.

    The model has a trend of its own, which the noise of a short period must not bend.
    """
    centred = levels - (levels * terms.denominators).sum() / (terms.denominators.sum() or np.inf)
    products = centred * terms.numerators
    evidence, chance = products.sum(), _STANDARD_ERRORS * np.hypot.reduce(products)
    return float(1 - (chance / evidence) ** 2) if evidence > chance else 0.0


def add_trend(dataset: Dataset, trend: Trend, times: Array) -> Dataset:
    """Return a `dataset` with a `trend` at its `times` among its offsets."""
    return replace(dataset, offsets=dataset.offsets + trend.scores(TrendInputs(times)))
