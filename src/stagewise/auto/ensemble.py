"""The recipe from start to finish: scout, derive inputs, race the styles, and add up the trees."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from stagewise.auto.blender import Judge
from stagewise.auto.fold_data import FoldBuilder, FoldData
from stagewise.auto.halving import Race, Runner, boost_until
from stagewise.auto.planning import Brief, plan_race
from stagewise.auto.presets import Style
from stagewise.auto.union import unite
from stagewise.boosting.booster import Booster, TreeStyle
from stagewise.boosting.train import Goal
from stagewise.data.schema import Schema
from stagewise.dataset import Dataset, HeldOut
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.merging import add_forests
from stagewise.model.predict.predictor import Predictor
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_MOST_ROWS_SIDE_BY_SIDE = 100_000
_LEAST_SCALE = 0.02
_DISTANCE_IN_NOISE = 0.4
"""The learning rate times the rounds of a blend that held-out rows cannot tell from a constant."""


class FoldModel(NamedTuple):
    """The blend of one fold's members, and the rows that judged them."""

    schema: Schema
    forest: Forest
    held_out: HeldOut


@dataclass(frozen=True)
class Blend:
    """The trees of the styles that earned a weight."""

    schema: Schema
    forest: Forest
    by_fold: list[FoldModel]
    styles: list[dict[str, Any]]
    """Each style's settings, heaviest first."""
    is_chosen: bool
    """Whether held-out rows chose the rounds and weights, as they do unless they show no signal."""


class _Chosen(NamedTuple):
    runner: Runner
    weight: float
    n_rounds: int


class _Members(NamedTuple):
    schema: Schema
    held_out: HeldOut
    boosters: list[Booster]
    """One for each style."""


class Ensemble:
    """The members of one automatic fit."""

    def __init__(
        self, dataset: Dataset, schema: Schema, loss: BaseLoss, brief: Brief, threads: Threads
    ) -> None:
        self._brief, self.loss, self._threads = brief, loss, threads
        n_rows, settings, judges = len(dataset), brief.settings, brief.judges
        self._side_by_side = dataset.is_in_memory and n_rows <= _MOST_ROWS_SIDE_BY_SIDE
        self._folds = FoldBuilder(
            dataset, schema, judges, loss, settings.random_state, settings.max_bins
        )
        plan = plan_race(self._folds, brief, threads)
        self._choice, self._deadline, self._is_rushed = plan.choice, plan.deadline, plan.is_rushed

        def enter_fold(number: int, worker: int) -> _Members:
            fold = plan.prepare_fold(number, self._team())
            assert fold.held_out is not None
            boosters = [self._enter(*style, fold) for style in plan.styles]
            return _Members(fold.data.schema, fold.held_out, boosters)

        self._members = threads.map(enter_fold, range(len(judges)), self._side_by_side)
        by_style = zip(*(members.boosters for members in self._members), strict=True)
        runners = [
            Runner(*style, list(boosters), brief.patience)
            for style, boosters in zip(plan.styles, by_style, strict=True)
        ]
        self.race = Race(runners, self._pool_judges(), plan.n_rounds)

    def run(self) -> Iterator[int]:
        """Boost, and yield the round that each turn reaches."""
        return self.race.run(self._threads, self._side_by_side, self._deadline)

    @property
    def sample(self) -> Dataset:
        """Some rows from all the folds, in memory."""
        return self._folds.sample

    @property
    def is_cut_short(self) -> bool:
        """Whether a time limit has cost the model anything."""
        return self._is_rushed or self.race.ran_out_of_time

    def blend(self, refits: bool) -> Blend:
        """Weigh the styles at their best rounds so far, and add up their members."""
        chosen, is_chosen = self._choose_styles()
        by_fold = self._blend_folds(chosen)
        schema, forests = unite([self._refit(chosen)] if refits else [one[:2] for one in by_fold])
        intercept = np.mean([forest.intercept for forest in forests], axis=0)
        forest = add_forests(intercept, [(forest, 1 / len(forests)) for forest in forests])
        styles = [
            {"style": runner.style.name, "weight": weight}
            | asdict(runner.settings.replace(n_estimators=rounds))
            for runner, weight, rounds in chosen
        ]
        return Blend(schema, forest, by_fold, styles, is_chosen)

    def _choose_styles(self) -> tuple[list[_Chosen], bool]:
        """Return the styles to blend, heaviest first, and whether held-out rows chose them.

        In noise, the best of many blends would flatter the rows that chose it. A small one that is
        fixed in advance then does as well, and its held-out figures are honest.
        """
        runners, weights = self.race.runners, self.race.weigh()
        n_judged = sum(len(members.held_out.dataset) for members in self._members)
        is_judged_by_all = n_judged >= len(self._folds.dataset) and self._brief.has_folds
        if is_judged_by_all and not self.race.finds_signal(weights):
            distances = (_DISTANCE_IN_NOISE / one.settings.learning_rate for one in runners)
            fixed = [
                _Chosen(runner, 1 / len(runners), min(math.ceil(rounds), runner.n_rounds))
                for runner, rounds in zip(runners, distances, strict=True)
            ]
            # One common scale changes no ranking, and keeps it from fitting outliers.
            scores = [
                held_out.score(Predictor(forest), forest.n_rounds, 1)
                for _, forest, held_out in self._blend_folds(fixed)
            ]
            [scale] = self.race.judge.weigh([np.hstack(scores)]).clip(_LEAST_SCALE, 1).tolist()
            return [one._replace(weight=scale * one.weight) for one in fixed], False
        weighed = map(_Chosen, runners, weights.tolist(), [one.best_round for one in runners])
        ranked = sorted(weighed, key=lambda entry: -entry.weight)
        return [entry for entry in ranked if entry.weight] or ranked[:1], True

    def _blend_folds(self, chosen: list[_Chosen]) -> list[FoldModel]:
        by_fold = []
        for number, (schema, held_out, boosters) in enumerate(self._members):
            parts = [
                (one.boosters[number].forest(rounds), weight) for one, weight, rounds in chosen
            ]
            by_fold.append(FoldModel(schema, add_forests(boosters[0].intercept, parts), held_out))
        return by_fold

    def _team(self) -> Threads:
        return self._threads.child(1) if self._side_by_side else self._threads

    def _enter(self, style: Style, settings: Settings, fold: FoldData) -> Booster:
        bins = fold.bins_for(style, settings.max_bins)
        trees = TreeStyle(style.random_cuts, shares_trees=self.loss.supports_vector_leaves)
        seeded = settings.replace(random_state=derive_key(fold.seed, style.name))
        return Booster(
            fold.data, self.loss, seeded, self._team(), fold.held_out, style=trees, bins=bins
        )

    def _refit(self, chosen: list[_Chosen]) -> tuple[Schema, Forest]:
        """Fit each chosen style to all the rows, and blend them."""
        threads = self._threads
        whole = self._folds.derive(self._folds.encode(None, threads), self._choice, threads)

        def refit(entry: _Chosen, worker: int) -> tuple[Forest, float]:
            runner, weight, rounds = entry
            booster = self._enter(runner.style, runner.settings, whole)
            boost_until(Goal(rounds), booster)
            return booster.forest(), weight

        parts = threads.map(refit, chosen, self._side_by_side)
        return whole.data.schema, add_forests(whole.data.intercept, parts)

    def _pool_judges(self) -> Judge:
        tests = [members.held_out.dataset for members in self._members]
        intercepts = [members.boosters[0].intercept for members in self._members]
        starts = [test.starting_scores(one) for test, one in zip(tests, intercepts, strict=True)]
        return Judge(self.loss, tests, np.hstack(starts))
