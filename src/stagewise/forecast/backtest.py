"""Backtests a recipe: a pilot trains on earlier rows, and is scored on later ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stagewise.auto.presets import PILOT
from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.context import FitContext
from stagewise.data.binning import ColumnBins, choose_bins
from stagewise.data.columns import DateColumn
from stagewise.data.derived import Lookup
from stagewise.data.schema import Schema
from stagewise.data.table import Table
from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset, TrainingData
from stagewise.forecast.series import find_series
from stagewise.forecast.smoothing import KNOTS
from stagewise.forecast.trend import Proportion, Trend, TrendInputs, find_trend_terms, fit_line
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.elementary import portable_exp
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.preprocessing.preparation import encode_columns
from stagewise.preprocessing.statistics import SIGNIFICANT
from stagewise.preprocessing.target_encoder import TargetEncoder
from stagewise.threads import Threads
from stagewise.tree.constraints import Constraints

_ROUNDS, _RATE, _BINS, _MOST_ROWS = 24, 0.35, 128, 10_000
_ROWS_PER_LEAF, _FEWEST_LEAVES, _MOST_LEAVES, _LEAST_LEAF_ROWS = 150, 4, 32, 5
_PROPORTION_ROUNDS, _LEAST_LOG_WEIGHT = 12, -8.0
_LEAST_SHOWN, _MOST_SHOWN = 0.1, 3.0
"""How much of a multiplicative trend's difference from an additive one the residuals must show."""


class Recipe(NamedTuple):
    """One way to learn for later rows. The defaults are those of the usual model."""

    hidden: frozenset[tuple[int, int]] = frozenset()
    """The inputs that trees may not split, each as a column and its part."""
    half_life: float = np.inf
    """The share of the training period over which a row's weight halves."""
    has_trend: bool = False
    is_multiplicative: bool = False
    series: Lookup | None = None

    def restrict(self, schema: Schema) -> Schema:
        """Return a `schema` with the inputs hidden. A hidden category has all its own hidden."""
        visible: dict[int, set[int]] = {at: set() for at, _ in self.hidden}
        for at, column in schema.columns_of(DateColumn).items():
            visible[at] = {part for part in range(column.n_inputs) if (at, part) not in self.hidden}
        return replace(schema, visible=visible)

    def apply(self, dataset: Dataset, times: Array, trend: Array | None) -> Dataset:
        """Return a `dataset` weighted by its `times` up to 0, with a `trend` among its offsets."""
        weights, offsets = dataset.given_weights, dataset.offsets
        if self.half_life < np.inf:
            logs = np.clip(np.log(2) * times / self.half_life, _LEAST_LOG_WEIGHT, 0.0)
            weights = portable_exp(logs) * (1.0 if weights is None else weights)
        if trend is not None:
            offsets = trend if offsets is None else offsets + trend
        return replace(dataset, given_weights=weights, offsets=offsets, whole_scale=None)


class Trial(NamedTuple):
    """What a backtest made of a recipe."""

    forest: Forest
    scores: Array
    """The trees' part of the training rows' scores."""
    trend: Trend | None
    inputs: TrendInputs
    """Those of the training rows."""
    test_scores: Array
    loss: float


@dataclass(frozen=True)
class Backtest:
    """Rows in memory: some to train on, and some to score. Times run to 0 over the first."""

    context: FitContext
    loss: BaseLoss
    data: TrainingData
    times: Array
    test: Dataset
    test_times: Array

    @classmethod
    def prepare(
        cls,
        context: FitContext,
        loss: BaseLoss,
        sample: Dataset,
        times: Array,
        fold: tuple[Array, Array],
    ) -> "Backtest":
        """Encode the training rows of a `fold` of the `sample`."""
        train, test = fold
        encoder = TargetEncoder(loss, context.settings.random_state, Threads(1))
        data = encode_columns(sample.take(train), context.schema, encoder).finish()
        times = (times - times[train].max()) / (np.ptp(times[train]) or 1.0)
        return cls(context, loss, data, times[train], sample.take(test), times[test])

    @cached_property
    def predicts_amounts(self) -> bool:
        """Whether the one score is itself the prediction of a target that is never negative."""
        target, dataset = self.context.target, self.data.dataset
        is_plain = target.is_numeric and self.loss.n_outputs == 1 and not self.loss.link.is_log_mean
        return is_plain and not dataset.has_offsets and bool(dataset.targets.min() >= 0)

    def run(self, recipe: Recipe, earlier: Trial | None = None, is_final: bool = False) -> Trial:
        """Fit a pilot by a `recipe`. Its trend goes on from an `earlier` one's: backfitting.

        Series take long, so they are fitted again only if the trial `is_final`.
        """
        trend, inputs = self._start_trend(recipe, earlier)
        known = None if trend is None else self.to_offsets(trend, inputs)
        forest = self._fit_trees(recipe, known)
        predictor = Predictor(forest)
        scores = predictor.scores(self.data.table.loaded(), None, forest.n_rounds, 1)
        test_scores = predictor.scores(self._test_table, self.test.offsets, forest.n_rounds, 1)
        if trend is not None:
            trend = self._refit_trend(trend, inputs, scores, is_final)
            test_scores += self.to_offsets(trend, self.read_test(trend))
        loss = self.loss.bind(self.test.targets, self.test.weights.values).evaluate(test_scores)[0]
        return Trial(forest, scores, trend, inputs, test_scores, loss)

    def is_multiplicative(self, trial: Trial) -> bool:
        """Say whether larger rows move further with a `trial`'s additive trend, in proportion."""
        if trial.trend is None or not self.predicts_amounts:
            return False
        [(numerators, denominators)] = self.residuals(trial.scores, trial.trend, trial.inputs)
        [levels], sizes = trial.trend.scores(trial.inputs), trial.scores[0] / _unit(trial.scores)
        products = (levels - levels.mean()) * (sizes - 1)
        evidence = (numerators * products).sum()
        is_clear = evidence > SIGNIFICANT * np.sqrt(((numerators * products) ** 2).sum())
        return bool(
            is_clear and _LEAST_SHOWN < evidence / (denominators * products**2).sum() < _MOST_SHOWN
        )

    def find_series(self, trial: Trial, excluded: Iterable[tuple[int, int]]) -> Lookup | None:
        """Return the key of any series that move on their own, beyond what a `trial` explains."""
        terms, schema = self.residuals(trial.scores, trial.trend, trial.inputs), self.data.schema
        if len(terms) > 1:
            return None
        gains = schema.credit_columns(trial.forest.gains(trial.forest.n_rounds))
        columns = {column for column, _ in excluded}
        ranked = [at for at in np.argsort(-gains, kind="stable").tolist() if at not in columns]
        admits = Constraints(schema, self.context.settings).admits
        return find_series(schema, self.data.dataset, self.times, terms[0], ranked, admits)

    def read_test(self, trend: Trend) -> TrendInputs:
        """Return what a `trend` reads of the held-out rows."""
        return trend.read(self.data.schema, self.test, self.test_times)

    def to_offsets(self, trend: Trend, inputs: TrendInputs) -> Array:
        """Return a `trend`'s scores, of shape `(n_outputs, n_rows)`."""
        return trend.scores(inputs) + np.zeros((self.loss.n_outputs, 1))

    def residuals(self, scores: Array, trend: Trend | None, inputs: TrendInputs) -> list[Terms]:
        """Return the terms that some trees' `scores` and a `trend` leave in the training rows."""
        dataset = self.data.dataset
        scores = scores if trend is None else scores + trend.scores(inputs)
        scores = scores if dataset.offsets is None else scores + dataset.offsets
        return find_trend_terms(self.loss, dataset, scores)

    def _start_trend(
        self, recipe: Recipe, earlier: Trial | None
    ) -> tuple[Trend | None, TrendInputs]:
        inputs = TrendInputs(self.times)
        if not recipe.has_trend:
            return None, inputs
        if earlier is None or earlier.trend is None:
            start = np.repeat(self.data.intercept[:, np.newaxis], len(self.times), axis=1)
            return fit_line(self.times, self.residuals(start, None, inputs)), inputs
        trend, inputs = earlier.trend, earlier.inputs
        if recipe.is_multiplicative and trend.proportion is None:
            trend = replace(trend, proportion=self._find_proportion(earlier))
        if recipe.series is not None and trend.series is None:
            curves = np.zeros((len(recipe.series.keys) + 1, len(KNOTS)))
            trend = replace(trend, series=recipe.series, by_series=curves)
        if trend is not earlier.trend:
            inputs = trend.read(self.data.schema, self.data.dataset, self.times)
            trend = self._refit_trend(trend, inputs, earlier.scores, True)
        return trend.anchored(), inputs

    def _refit_trend(
        self, trend: Trend, inputs: TrendInputs, scores: Array, refits_series: bool
    ) -> Trend:
        trend = trend.with_overall(inputs, self.residuals(scores, trend, inputs))
        if self.predicts_amounts:  # Their mean cannot fall below zero.
            floor = np.where(KNOTS > 0, -max(scores.mean(), 0.0), -np.inf)
            trend = replace(trend, overall=np.maximum(trend.overall, floor))
        if trend.series is None or not refits_series:
            return trend
        return trend.with_series(inputs, self.residuals(scores, trend, inputs)[0])

    def _find_proportion(self, trial: Trial) -> Proportion:
        forest, unit = trial.forest.rounds(slice(_PROPORTION_ROUNDS)), _unit(trial.scores)
        forest = replace(forest, intercept=forest.intercept / unit, value=forest.value / unit)
        return Proportion(self.data.schema, forest)

    def _fit_trees(self, recipe: Recipe, trend: Array | None) -> Forest:
        loss, given, positions = self.loss, self.context.given, self._positions
        data = replace(self._sample, schema=recipe.restrict(self.data.schema))
        trend = None if trend is None else trend[:, positions]
        dataset = recipe.apply(data.dataset, self.times[positions], trend)
        data = replace(data, dataset=dataset, intercept=loss.intercept(dataset.labels))
        n_rows = len(dataset)
        quick = {
            "max_leaf_nodes": min(max(n_rows // _ROWS_PER_LEAF, _FEWEST_LEAVES), _MOST_LEAVES),
            "min_samples_leaf": min(_LEAST_LEAF_ROWS, 1 + n_rows // _MOST_LEAVES),
            "l2_regularization": 2.0,
        }
        settings = PILOT.resolve(self.context.settings, given, n_rows, _RATE).replace(
            **{name: quick[name] for name in quick.keys() - given},
            learning_rate=_RATE, subsample=1.0, max_features=None, max_bins=_BINS,
            max_features_per_tree=None,
        )  # fmt: skip
        vector_leaves = loss.supports_vector_leaves
        booster = Booster(
            data, loss, settings, Threads(1), bins=self._bins, vector_leaves=vector_leaves
        )
        train([booster], StoppingRule(_ROUNDS))
        booster.release_rows()
        return booster.forest()

    @cached_property
    def _positions(self) -> Array:
        return self.data.dataset.sample(self.loss, _MOST_ROWS)

    @cached_property
    def _sample(self) -> TrainingData:
        data = self.data.take(self._positions)
        return replace(data, table=data.table.loaded().compacted())

    @cached_property
    def _bins(self) -> list[ColumnBins]:
        return choose_bins(self._sample.table, self._sample.dataset.weights, _BINS, Threads(1))

    @cached_property
    def _test_table(self) -> Table:
        return self.test.read(self.data.schema).compacted()


def _unit(scores: Array) -> float:
    return float(scores.mean()) or 1.0
