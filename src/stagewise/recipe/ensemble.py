"""The recipe from start to finish: scout, derive inputs, race the styles, and add up the trees."""

import math
import sys
from collections.abc import Iterator, Sequence, Set
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.clock import Deadline
from stagewise.data.schema import Schema
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.merging import add_forests
from stagewise.params.settings import Settings
from stagewise.recipe.blending import Judge
from stagewise.recipe.candidates import Choice
from stagewise.recipe.effort import Effort, count_room, is_cramped, plan_effort
from stagewise.recipe.fold_data import EncodedFold, FoldBuilder, FoldData, Judging
from stagewise.recipe.race import Race, Runner, boost_until
from stagewise.recipe.scouting import Findings, Scout
from stagewise.recipe.styles import Style, is_tiny
from stagewise.recipe.union import unite
from stagewise.threads import Threads
from stagewise.training.boosting import Booster, TreeStyle
from stagewise.training.examples import Examples, HeldOut
from stagewise.training.folds import Fold
from stagewise.training.goal import Goal
from stagewise.training.parted import AnyExamples, is_in_memory

_MOST_ROWS_SIDE_BY_SIDE = 100_000
_SCOUTING_SHARE, _RACING_SHARE = 0.2, 0.8
_DISTANCE_IN_NOISE = 0.4
"""The learning rate times the rounds of a blend that held-out rows cannot tell from a constant."""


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
    derives_inputs: bool
    deadline: Deadline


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
        self, examples: AnyExamples, schema: Schema, loss: BaseLoss, brief: Brief, threads: Threads
    ) -> None:
        self._brief, self.loss, self._threads = brief, loss, threads
        n_rows, settings, judges = len(examples), brief.settings, brief.judges
        self._side_by_side = is_in_memory(examples) and n_rows <= _MOST_ROWS_SIDE_BY_SIDE
        self._folds = FoldBuilder(
            examples, schema, judges, loss, settings.random_state, settings.max_bins
        )
        sizes = [len(judge.train) if isinstance(judge, Fold) else n_rows for judge in judges]
        leader = sizes.index(max(sizes))
        deadline = brief.deadline.share(_SCOUTING_SHARE)
        scout = Scout(loss, settings, brief.given, threads, deadline)
        first = self._folds.encode(leader, threads)
        findings, effort = self._plan(scout, first, sizes[leader])
        styles = effort.styles
        settled = [
            style.settle(settings, brief.given, n_rows, effort.rate, findings.noise)
            for style in styles
        ]
        self._has_folds = not isinstance(judges[0], Examples)

        def enter_fold(number: int, team: Threads) -> _Members:
            fold, choice = first, self._choice
            if number != leader:
                fold = self._folds.encode(number, team)
                # Inputs chosen on one fold would flatter the folds that hold its rows out.
                if self._has_folds and self._derives:
                    another = replace(scout, threads=team, deadline=self._deadline)
                    repeated = another.repeat(fold.sample, findings)
                    choice = another.choose(fold.sample, self._folds.sample, repeated, self._room)
            data = self._folds.derive(fold, choice, team)
            assert data.held_out is not None
            boosters = [self._enter(*entry, data) for entry in zip(styles, settled, strict=True)]
            return _Members(data.data.schema, data.held_out, boosters)

        self._members = threads.map(
            lambda number, _: enter_fold(number, self._team()),
            range(len(judges)),
            self._side_by_side,
        )
        by_style = zip(*(members.boosters for members in self._members), strict=True)
        runners = [
            Runner(style, values, list(boosters), brief.patience)
            for style, values, boosters in zip(styles, settled, by_style, strict=True)
        ]
        self.race = Race(runners, self._pool_judges(), effort.rounds)

    def run(self) -> Iterator[int]:
        """Boost, and yield the round that each turn reaches."""
        return self.race.run(self._threads, self._side_by_side, self._deadline)

    @property
    def sample(self) -> Examples:
        """Some rows from all the folds, in memory."""
        return self._folds.sample

    @property
    def is_cut_short(self) -> bool:
        """Whether a time limit has cost the model anything."""
        return self._is_rushed or self.race.ran_out_of_time

    def blend(self, refits: bool) -> Blend:
        """Weigh the styles at their best rounds so far, and add up their members."""
        chosen, is_chosen = self._choose_styles()
        by_fold = []
        for number, (schema, held_out, boosters) in enumerate(self._members):
            parts = [
                (one.boosters[number].forest(rounds), weight) for one, weight, rounds in chosen
            ]
            by_fold.append(FoldModel(schema, add_forests(boosters[0].intercept, parts), held_out))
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
        n_judged = sum(len(members.held_out.examples) for members in self._members)
        is_judged_by_all = n_judged >= len(self._folds.examples) and self._has_folds
        if is_judged_by_all and not self.race.finds_signal(weights):
            distances = (_DISTANCE_IN_NOISE / one.settings.learning_rate for one in runners)
            return [
                _Chosen(runner, 1 / len(runners), min(math.ceil(rounds), runner.n_rounds))
                for runner, rounds in zip(runners, distances, strict=True)
            ], False
        weighed = map(_Chosen, runners, weights.tolist(), [one.best_round for one in runners])
        ranked = sorted(weighed, key=lambda entry: -entry.weight)
        return [entry for entry in ranked if entry.weight] or ranked[:1], True

    def _plan(self, scout: Scout, fold: EncodedFold, n_trained: int) -> tuple[Findings, Effort]:
        """Scout one fold, choose its derived inputs, and plan the race."""
        brief, examples = self._brief, self._folds.examples
        assert fold.test is not None
        findings = scout.explore(fold.sample, fold.test, n_trained)
        shape, is_late = (len(examples), fold.rows.schema.n_inputs), scout.deadline.has_passed
        is_lean = not is_in_memory(examples) and is_cramped(shape)
        self._derives = brief.derives_inputs and not is_late and not is_tiny(shape[0])
        self._choice, self._room = Choice(), count_room(shape[1]) if is_lean else sys.maxsize
        if self._derives:
            self._choice = scout.choose(fold.sample, self._folds.sample, findings, self._room)
        self._deadline = brief.deadline.share(_RACING_SHARE / (1 + 0.5 * brief.refits))
        effort = plan_effort(
            shape,
            self.loss,
            len(brief.judges),
            findings.distance,
            brief.settings.learning_rate if "learning_rate" in brief.given else None,
            max(1.0, self._deadline.seconds_left / findings.seconds_per_tree),
        )
        self._is_rushed = is_late or effort.is_rushed
        # Each style bins the rows for itself.
        return findings, replace(effort, styles=effort.styles[:1]) if is_lean else effort

    def _team(self) -> Threads:
        return self._threads.team(1) if self._side_by_side else self._threads

    def _enter(self, style: Style, settings: Settings, fold: FoldData) -> Booster:
        bins = fold.bins_for(style, settings.max_bins)
        trees = TreeStyle(style.random_cuts, shares_trees=self.loss.shares_trees)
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
        tests = [members.held_out.examples for members in self._members]
        intercepts = [members.boosters[0].intercept for members in self._members]
        starts = [test.starting_scores(one) for test, one in zip(tests, intercepts, strict=True)]
        return Judge(self.loss, tests, np.hstack(starts))
