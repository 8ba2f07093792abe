"""Trains the default model in two stages: for any row, and then for the training period alone.

The first stage follows the recipe that forward validation chose. The second goes on from it with
every input and equal weights, and so may learn each day by heart. It acts only up to the last
training time, as do any rounds of the first that later rows would not gain from.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from stagewise.auto.ensemble import Blend, Ensemble, FoldModel, build_ensemble
from stagewise.auto.fit import Trainer
from stagewise.auto.fold_data import FoldBuilder, FoldData
from stagewise.auto.halving import SuccessiveHalving
from stagewise.auto.planning import EnsemblePlan, plan_ensemble
from stagewise.auto.union import unite
from stagewise.context import FitContext
from stagewise.data.table import Table
from stagewise.dataset import Dataset, HeldOut
from stagewise.forecast.planning import ForecastPlan
from stagewise.forecast.trend_trees import add_trend, make_overall_trees
from stagewise.model.forest import Forest, add_to_first_round, chain_forests
from stagewise.model.predict.predictor import Predictor
from stagewise.model.tree_building import restrict_forest
from stagewise.threads import Threads

_FIRST_EFFORT, _SECOND_EFFORT, _TIME_SHARE = 0.7, 0.4, 0.7
"""The first's share of the usual rounds, the second's of those, and each one's of the time left."""
_LEAST_SECOND_RATE = 0.1
_DISTANCE_FACTOR, _LEAST_DISTANCE = 3, 4.0
"""Forward folds have fewer rows and noisier losses than the whole, and so stop too soon."""


class TrendTrainer(Trainer):
    """Trains one stage, which follows the past by itself. Any trend goes on from where it ends."""

    def __init__(
        self, context: FitContext, folds: FoldBuilder, threads: Threads, plan: ForecastPlan
    ) -> None:
        schema = plan.recipe.restrict(folds.schema)
        super().__init__(context, replace(folds, schema=schema), threads)
        self._plan = plan

    def blend(self, refits: bool) -> Blend:
        blend, trend, timeline = super().blend(refits), self._plan.trend, self._plan.timeline
        schema, forest = replace(blend.schema, visible={}), blend.forest
        if trend is not None:
            schema, forest = add_trend(schema, forest, trend.from_now(), timeline)
        return replace(blend, schema=schema, forest=forest)


class TwoStageTrainer(Trainer):
    """Trains the first stage by a `plan`'s recipe, and the second on what it leaves."""

    def __init__(
        self, context: FitContext, folds: FoldBuilder, threads: Threads, plan: ForecastPlan
    ) -> None:
        super().__init__(context, folds, threads)
        assert plan.trend is not None
        self._plan, self._trend = plan, plan.trend
        self._first: Blend | None = None
        self._second: Ensemble | None = None
        # A series' own curve has seen its held-out rows, so the second stage learns that anew.
        self._period = plan.with_overall_trend(folds)

    def run(self) -> Iterator[tuple[int, SuccessiveHalving]]:
        context, threads, kept = self.context, self.threads, dict[int, FoldData]()
        rushed = replace(context, deadline=context.deadline.share(_TIME_SHARE))
        plan = plan_ensemble(rushed, self._plan.apply(self.folds), False, threads, _FIRST_EFFORT)

        def prepare(number: int, threads: Threads) -> FoldData:
            return kept.setdefault(number, plan.prepare_fold(number, threads))

        self.ensemble = build_ensemble(plan, context.patience, threads, prepare)
        self.is_cut_short = plan.is_rushed
        yield from self._run_stage(self.ensemble, plan.deadline)
        self._first = first = self.ensemble.blend(False)
        if self._validates_later_rows():
            return

        def resume(number: int, threads: Threads) -> FoldData:
            return self._resume_fold(number, kept.pop(number), first.by_fold[number].forest)

        second = build_ensemble(self._plan_second(plan), context.patience, threads, resume)
        deadline = context.deadline.share(_TIME_SHARE)
        for step in self._run_stage(second, deadline, first.forest.n_rounds):
            self._second = second
            yield step

    def blend(self, refits: bool) -> Blend:
        first, timeline = self._first or self.ensemble.blend(False), self._plan.timeline
        second = self._second and self._second.blend(False)
        stages = [first, second] if second and second.is_chosen else [first]
        schema, forests = unite([(stage.schema, stage.forest) for stage in stages])
        forest, n_lasting, notes = chain_forests(forests), self._count_lasting_rounds(first), {}
        if n_lasting < forest.n_rounds:
            rest = replace(forest.rounds(slice(n_lasting, None)), intercept=0 * forest.intercept)
            rest = restrict_forest(rest, timeline.column, timeline.unscale(0.0), is_above=False)
            forest = chain_forests([forest.rounds(slice(n_lasting)), rest])
            notes = {"rounds_for_later_rows": n_lasting}
        schema, forest = add_trend(replace(schema, visible={}), forest, self._trend, timeline)
        folds = list(map(self._join_fold, self._period.tests, *(one.by_fold for one in stages)))
        return replace(first, schema=schema, forest=forest, by_fold=folds, notes=notes)

    def _validates_later_rows(self) -> bool:
        if (rows := self.folds.validation) is None:
            return False
        return bool(np.mean(self._plan.timeline.read(self.folds.schema, rows) > 0) > 0.5)

    def _plan_second(self, first: EnsemblePlan) -> EnsemblePlan:
        (preset, settings), n_rounds = first.presets[0], math.ceil(_SECOND_EFFORT * first.n_rounds)
        if "learning_rate" not in self.context.given:
            rate = max(settings.learning_rate, _LEAST_SECOND_RATE)
            settings = settings.replace(learning_rate=rate)
        return replace(first, presets=[(preset, settings)], folds=self._period, n_rounds=n_rounds)

    def _resume_fold(self, number: int, fold: FoldData, forest: Forest) -> FoldData:
        """Return a `fold` with equal weights and every input, which starts from a `forest`."""
        assert fold.held_out is not None
        add_scores, table = partial(_add_scores, forest), fold.held_out.table
        dataset = self._period.training_set(number)
        dataset = dataset.relabel(add_scores, fold.data.table.partitions())
        schema, zeros = replace(fold.data.schema, visible={}), np.zeros(forest.n_outputs)
        data = replace(fold.data, dataset=dataset, schema=schema, intercept=zeros)
        held_out = HeldOut(add_scores(table.loaded(), self._period.tests[number]), table)
        return fold._replace(data=data, held_out=held_out, seed=fold.seed + 1)

    def _join_fold(self, test: Dataset, first: FoldModel, *second: FoldModel) -> FoldModel:
        """Put a fold's stages together. Its trend is trees too, so that influence credits it."""
        forest, table = (
            chain_forests([one.forest for one in (first, *second)]),
            first.held_out.table,
        )
        steps = make_overall_trees(forest, self._trend, self._plan.timeline)
        test = _add_scores(replace(steps, value=-steps.value), table.loaded(), test)
        schema = replace(first.schema, visible={})
        return FoldModel(schema, add_to_first_round(forest, steps), HeldOut(test, table))

    def _count_lasting_rounds(self, first: Blend) -> int:
        """Return how many of the `first` stage's rounds act on later rows too."""
        leader = self.ensemble.halving.candidates[0]
        distance = leader.early_stopping.best_round * leader.settings.learning_rate
        allowed = max(_DISTANCE_FACTOR * self._plan.distance, _LEAST_DISTANCE)
        return math.ceil(first.forest.n_rounds * min(allowed / distance, 1.0))


def _add_scores(forest: Forest, table: Table, dataset: Dataset) -> Dataset:
    scores = Predictor(forest).scores(table, dataset.offsets, forest.n_rounds, 1)
    return replace(dataset, offsets=scores)
