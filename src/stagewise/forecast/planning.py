"""Plans a dated fit by forward validation: its recipe, its trend, and the errors to expect."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stagewise.auto.ensemble import Ensemble, build_ensemble
from stagewise.auto.fold_data import FoldBuilder
from stagewise.auto.planning import plan_ensemble
from stagewise.context import FitContext
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.dataset import Dataset
from stagewise.folds import Fold
from stagewise.forecast.backtest import Backtest, Recipe, Trial
from stagewise.forecast.errors import ForwardErrors
from stagewise.forecast.relevance import TimeInputs
from stagewise.forecast.search import Choice, Freedom, RecipeSearch
from stagewise.forecast.time_column import Timeline
from stagewise.forecast.trend import Trend
from stagewise.forecast.trend_trees import round_to_steps
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.threads import Threads

_SEARCH_SHARE, _EFFORT, _UNDATED_WEIGHT, _LEAF_ROWS = 0.5, 0.09, 1e-3, 3


class DatedSample(NamedTuple):
    """Some rows in memory that have a time, and forward folds of them."""

    timeline: Timeline
    positions: Array
    """Theirs in the whole dataset."""
    dataset: Dataset
    times: Array
    """From -1 to 0 over the timeline."""
    inputs: TimeInputs
    folds: list[Fold]
    has_undated: bool


@dataclass(frozen=True)
class ForecastPlan:
    """How to train on all the rows."""

    schema: Schema
    timeline: Timeline
    recipe: Recipe
    trend: Trend | None
    n_outputs: int
    has_undated: bool
    """Whether the time of some rows is missing or wild. They say nothing of later rows."""
    distance: float
    """The learning rate times the rounds beyond which later rows gained nothing."""

    def apply(self, folds: FoldBuilder) -> FoldBuilder:
        """Return `folds` with the recipe's inputs and weights, and the trend among the offsets."""
        dataset, validation = folds.dataset, folds.validation
        # A training row can be later only if its time is wild.
        dataset = dataset.relabel(partial(self._apply, 0.0), dataset.partitioned().sources)
        if validation is not None:
            unweighted = partial(replace(self, recipe=Recipe(), has_undated=False)._apply, np.inf)
            validation = validation.relabel(unweighted, validation.partitioned().sources)
        schema = self.recipe.restrict(folds.schema)
        return replace(folds, dataset=dataset, validation=validation, schema=schema)

    def with_overall_trend(self, folds: FoldBuilder) -> FoldBuilder:
        """Return `folds` with the trend among their offsets, short of each series' own curve."""
        trend = self.trend and replace(self.trend, series=None, by_series=None)
        plain = replace(self, recipe=Recipe(), trend=trend, has_undated=False).apply(folds)
        return replace(plain, schema=folds.schema)

    def _apply(self, latest: float, source: Source, partition: Dataset) -> Dataset:
        rows, scores = replace(partition, source=source), None
        times = self.timeline.read(self.schema, rows)
        if self.has_undated:
            weights = np.where((times >= -1) & (times <= 0), 1.0, _UNDATED_WEIGHT)
            weights *= 1.0 if partition.given_weights is None else partition.given_weights
            partition = replace(partition, given_weights=weights, whole_scale=None)
        times = round_to_steps(np.minimum(times, latest))
        if self.trend is not None:
            inputs = self.trend.read(self.schema, rows, times)
            scores = self.trend.scores(inputs) + np.zeros((self.n_outputs, 1))
        return self.recipe.apply(partition, times, scores)


class Planned(NamedTuple):
    """A plan, and how forward folds fared by it."""

    plan: ForecastPlan
    errors: ForwardErrors
    is_cut_short: bool


def plan_forecast(
    context: FitContext, loss: BaseLoss, sample: DatedSample, freedom: Freedom, threads: Threads
) -> Planned:
    """Choose a recipe, fit its trend to the whole `sample`, and measure its forward errors."""
    prepare = partial(Backtest.prepare, context, loss, sample.dataset, sample.times)
    deadline = context.deadline.share(_SEARCH_SHARE)
    backtests = threads.map(lambda fold, worker: prepare(fold), sample.folds)
    search = RecipeSearch(context, backtests, sample.inputs, freedom, threads, deadline)
    choice, trend = search.run(), None
    is_late = deadline.has_passed
    if choice.recipe.has_trend:
        everything = np.arange(len(sample.times))
        # The sample may lack the very last row, so its times are not scaled again.
        whole = replace(prepare((everything, everything[-1:])), times=sample.times)
        trend = choice.fit_trend(whole)
    ensemble = _validate(context, sample, backtests, choice, threads)
    [candidate] = ensemble.halving.candidates
    best = candidate.early_stopping
    distance = best.best_round * candidate.settings.learning_rate
    distance = distance if best.has_stalled(candidate.n_rounds) else np.inf
    plan = ForecastPlan(
        context.schema,
        sample.timeline,
        choice.recipe,
        trend,
        loss.n_outputs,
        sample.has_undated,
        distance,
    )
    errors = ForwardErrors.of(sample.folds, sample.times, *ensemble.halving.best_scores)
    errors = errors._replace(positions=sample.positions[errors.positions])
    return Planned(plan, errors, is_late or ensemble.halving.ran_out_of_time)


def _validate(
    context: FitContext,
    sample: DatedSample,
    backtests: list[Backtest],
    choice: Choice,
    threads: Threads,
) -> Ensemble:
    """Train the leading preset on the forward folds, each of which has a trend of its own."""
    folds = FoldBuilder(
        dataset=sample.dataset,
        schema=choice.recipe.restrict(context.schema),
        folds=sample.folds,
        validation=None,
        n_folds=len(sample.folds),
        loss=backtests[0].loss,
        settings=context.settings,
        by_fold=list(map(partial(_relabel, choice.recipe), backtests, choice.trials)),
    )
    plan = plan_ensemble(context, folds, False, threads, _EFFORT)
    # One model alone cannot average out the noise of sampled columns and tiny leaves.
    (preset, settings), given = plan.presets[0], context.given
    steady = {"max_features": None, "min_samples_leaf": max(settings.min_samples_leaf, _LEAF_ROWS)}
    settings = settings.replace(**{name: steady[name] for name in steady.keys() - given})
    plan = replace(plan, presets=[(preset, settings)], chooses_apart=False, has_group_effects=False)
    ensemble = build_ensemble(plan, context.patience, threads)
    for _ in ensemble.run(plan.deadline):
        pass
    return ensemble


def _relabel(recipe: Recipe, backtest: Backtest, trial: Trial) -> tuple[Dataset, Dataset]:
    """Return a fold's training and held-out rows, with the weights and trend of a `recipe`."""
    past = future = None
    if trial.trend is not None:
        trend = trial.trend.anchored()
        past = backtest.to_offsets(trend, trial.inputs)
        future = backtest.to_offsets(trend, backtest.read_test(trend))
    return (
        recipe.apply(backtest.data.dataset, backtest.times, past),
        Recipe().apply(backtest.test, backtest.test_times, future),
    )
