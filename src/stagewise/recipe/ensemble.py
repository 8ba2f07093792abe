"""The recipe from start to finish: scout, derive inputs, race the styles, and add up the trees."""

import sys
from collections.abc import Iterator, Sequence, Set
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from stagewise.clock import Deadline
from stagewise.data.thresholds import ColumnBins, choose_bins
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.merging import add_forests
from stagewise.model.prediction import starting_scores
from stagewise.params.settings import Settings
from stagewise.recipe.blending import Judge
from stagewise.recipe.deriving import Palette, derive_inputs
from stagewise.recipe.effort import Effort, count_room, is_cramped, plan_effort
from stagewise.recipe.parted import PartedInputs, PartedTrial
from stagewise.recipe.race import Race, Runner, boost_until
from stagewise.recipe.scouting import Scout
from stagewise.recipe.styles import PLAIN, Style, is_tiny
from stagewise.recipe.trials import Inputs, Judging, Trial, plain_inputs
from stagewise.threads import Threads
from stagewise.training.boosting import Booster, TreeStyle
from stagewise.training.examples import HeldOut
from stagewise.training.folds import Fold
from stagewise.training.goal import Goal
from stagewise.training.parted import AnyData, PartedData

_MOST_ROWS_SIDE_BY_SIDE = 100_000
_SCOUTING_SHARE, _RACING_SHARE = 0.2, 0.8


@dataclass(frozen=True)
class Brief:
    """What the user decided."""

    settings: Settings
    given: Set[str]
    """The parameters that were not left automatic."""
    patience: int | str | None
    judges: Sequence[Judging]
    """For each member of a style, its fold or the validation set."""
    refits: bool
    """Whether the folds only choose, and the model is then fitted afresh on all the rows."""
    deadline: Deadline


@dataclass(frozen=True)
class Blend:
    """The trees of the styles that earned a weight."""

    forest: Forest
    by_trial: list[Forest]
    """The same blend, from only the members of each trial."""
    styles: list[dict[str, Any]]
    """Each style's settings, heaviest first."""


class Ensemble:
    """The members of one automatic fit."""

    def __init__(self, data: AnyData, loss: BaseLoss, brief: Brief, threads: Threads) -> None:
        self._brief, self.loss, self._threads = brief, loss, threads
        n_rows, settings, seed = len(data.examples), brief.settings, brief.settings.random_state
        is_here = not isinstance(data, PartedData)
        self._side_by_side = is_here and n_rows <= _MOST_ROWS_SIDE_BY_SIDE
        inputs, effort = self._plan(data)
        self.schema, self._whole = inputs.schema, inputs.trial(None, seed, len(brief.judges))
        # The members share their bins, so that the whole model's thresholds still fit in a byte.
        table, weights = self._whole.data.table, data.examples.weights
        self._bins = choose_bins(table, weights, settings.max_bins, threads)
        numbers = range(len(brief.judges))
        trials = threads.map(
            lambda at, _: inputs.trial(brief.judges[at], seed, at), numbers, is_here
        )
        self.held_out = [trial.held_out for trial in trials if trial.held_out is not None]
        runners = [
            self._line_up(style, style.settle(settings, brief.given, n_rows, effort.rate), trials)
            for style in effort.styles
            if style is not PLAIN or self._palette.oblique
        ]
        self.race = Race(runners, _pool_judges(loss, trials, self.held_out), effort.rounds)

    def run(self) -> Iterator[int]:
        """Boost, and yield the round that each turn reaches."""
        return self.race.run(self._threads, self._side_by_side, self._deadline)

    @property
    def is_cut_short(self) -> bool:
        """Whether a time limit has cost the model anything."""
        return self._is_rushed or self.race.ran_out_of_time

    def blend(self, refits: bool) -> Blend:
        """Weigh the styles at their best rounds so far, and add up their members."""
        weighed = zip(self.race.weigh().tolist(), self.race.runners, strict=True)
        ranked = sorted(weighed, key=lambda entry: -entry[0])
        chosen = [entry for entry in ranked if entry[0]] or ranked[:1]
        members = [
            [(booster.forest(runner.best_round), weight) for booster in runner.boosters]
            for weight, runner in chosen
        ]
        by_trial = [add_forests(own[0][0].intercept, own) for own in zip(*members, strict=True)]
        if refits:
            parts = self._refit(chosen)
        else:
            parts = [(forest, 1 / len(by_trial)) for forest in by_trial]
        styles = [
            {"style": runner.style.name, "weight": weight}
            | asdict(runner.settings.replace(n_estimators=runner.best_round))
            for weight, runner in chosen
        ]
        return Blend(add_forests(self._whole.data.intercept, parts), by_trial, styles)

    def _plan(self, data: AnyData) -> tuple[Inputs | PartedInputs, Effort]:
        brief, settings = self._brief, self._brief.settings
        seed, shape = settings.random_state, (len(data.examples), data.table.n_columns)
        judge = max(brief.judges, key=lambda own: len(own.train) if isinstance(own, Fold) else 0)
        if isinstance(data, PartedData):
            parted = PartedInputs.plain(data, self.loss, seed)
            inputs, trial = parted.sample(parted.trial(judge, seed, 0))
        else:
            parted, inputs = None, plain_inputs(data, self.loss, seed)
            trial = inputs.trial(judge, seed, 0)
        scout = Scout(settings, brief.given, self._threads, brief.deadline.share(_SCOUTING_SHARE))
        n_trained = len(judge.train) if isinstance(judge, Fold) else shape[0]
        findings = scout.explore(inputs, trial, n_trained)
        is_late, is_lean = scout.deadline.has_passed, parted is not None and is_cramped(shape)
        self._palette = Palette(inputs)
        if not is_late and not is_tiny(shape[0]):
            room = count_room(shape[1]) if is_lean else sys.maxsize
            self._palette = derive_inputs(inputs, trial, scout, findings, room)
        inputs = self._palette.inputs
        whole = inputs if parted is None else parted.extended_like(inputs)
        self._deadline = brief.deadline.share(_RACING_SHARE / (1 + 0.5 * brief.refits))
        effort = plan_effort(
            shape,
            self.loss,
            len(brief.judges),
            findings.distance,
            settings.learning_rate if "learning_rate" in brief.given else None,
            max(1.0, self._deadline.seconds_left / findings.seconds_per_tree),
        )
        self._is_rushed = is_late or effort.is_rushed
        # Each style bins the rows for itself.
        return whole, replace(effort, styles=effort.styles[:1]) if is_lean else effort

    def _line_up(
        self, style: Style, settings: Settings, trials: Sequence[Trial | PartedTrial]
    ) -> Runner:
        boosters = self._threads.map(
            lambda trial, _: self._enter(style, settings, trial), trials, self._side_by_side
        )
        return Runner(style, settings, boosters, self._brief.patience)

    def _enter(self, style: Style, settings: Settings, trial: Trial | PartedTrial) -> Booster:
        barred = self._palette.barred(style)
        bins: list[ColumnBins] = [
            replace(own, varies=False) if place in barred else own.coarsened(settings.max_bins)
            for place, own in enumerate(self._bins)
        ]
        team = self._threads.team(1) if self._side_by_side else self._threads
        trees = TreeStyle(style.random_cuts, shares_trees=self.loss.shares_trees)
        own = settings.replace(random_state=derive_key(trial.seed, style.name))
        return Booster(trial.data, self.loss, own, team, trial.held_out, style=trees, bins=bins)

    def _refit(self, chosen: list[tuple[float, Runner]]) -> list[tuple[Forest, float]]:
        def refit(entry: tuple[float, Runner], worker: int) -> tuple[Forest, float]:
            weight, runner = entry
            booster = self._enter(runner.style, runner.settings, self._whole)
            boost_until(Goal(runner.best_round), booster)
            return booster.forest(), weight

        return self._threads.map(refit, chosen, self._side_by_side)


def _pool_judges(
    loss: BaseLoss, trials: Sequence[Trial | PartedTrial], held_out: list[HeldOut]
) -> Judge:
    tests = [own.examples for own in held_out]
    starts = [
        starting_scores(trial.data.intercept, len(test), test.offsets)
        for trial, test in zip(trials, tests, strict=True)
    ]
    return Judge(loss, tests, np.hstack(starts))
