"""Boosts every style on every fold, side by side, until each stalls or falls behind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stagewise.auto.blender import Judge
from stagewise.auto.presets import Style
from stagewise.boosting.booster import Booster
from stagewise.boosting.train import Goal, require_few_nodes
from stagewise.clock import Deadline
from stagewise.jit import Array
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_LONGEST_TURN = 32
_PATIENCE_TIMES_RATE, _PATIENCE_SHARE = 1.5, 0.3
_LEAST_IMPROVEMENT = 0.015
"""As a share of the loss, over the root of the held-out rows. Less does not reset patience."""
_MOST_TIMES_GAINED = 10
"""Beyond this many times its fall so far, a loss is outliers or a constant, and does not count."""
_HEATS = (0.25, 3), (0.45, 2), (0.7, 1)
"""Once such a share of the budget is spent, only so many styles go on: those with most weight."""


@dataclass(eq=False)
class Runner:
    """One style's members, a booster a fold, and the best that they have done together."""

    style: Style
    settings: Settings
    boosters: list[Booster]
    patience: int | str | None
    best_round: int = 0
    best_loss: float = math.inf
    reported_loss: float = math.inf
    """`best_loss` without the judge's smoothing."""
    best_scores: Array | None = None
    improved_round: int = 0
    improved_loss: float = math.inf
    is_running: bool = True

    @property
    def n_rounds(self) -> int:
        return min(booster.n_rounds for booster in self.boosters)

    def review(self, judge: Judge) -> None:
        """Take note of a turn, and stop if the held-out loss has stalled."""
        # Time may have run out in mid-turn.
        if all(booster.n_rounds == self.n_rounds for booster in self.boosters):
            scores = np.hstack([booster.held_out_scores for booster in self.boosters])
            plain_loss, loss = judge.measure(scores)
            scale = min(abs(loss), _MOST_TIMES_GAINED * abs(judge.first_loss - loss))
            if loss + scale * _LEAST_IMPROVEMENT / math.sqrt(judge.n_rows) < self.improved_loss:
                self.improved_round, self.improved_loss = self.n_rounds, loss
            if loss < self.best_loss or not self.best_round:
                self.best_round, self.best_loss, self.best_scores = self.n_rounds, loss, scores
                self.reported_loss = plain_loss
        patience: Any = self.patience or math.inf
        if isinstance(patience, str):
            patience = _PATIENCE_TIMES_RATE / self.settings.learning_rate
            patience = max(patience, _PATIENCE_SHARE * self.improved_round)
        if self.n_rounds - self.improved_round >= patience:
            self.stop()

    def stop(self) -> None:
        """Grow no further."""
        if self.is_running:
            self.is_running = False
            for booster in self.boosters:
                booster.release_rows()


class Race:
    """Runners that share a budget of rounds."""

    def __init__(self, runners: list[Runner], judge: Judge, budget: int) -> None:
        self.runners, self.judge, self.budget = runners, judge, budget
        self.ran_out_of_time = False

    @property
    def spent(self) -> int:
        return sum(runner.n_rounds for runner in self.runners)

    def leading_losses(self) -> tuple[float, float]:
        """Return the training loss of the best runner so far, and its best held-out loss."""
        leader = min(self.runners, key=lambda runner: runner.best_loss)
        training = float(np.mean([booster.losses[-1] for booster in leader.boosters]))
        return training, leader.reported_loss

    def weigh(self) -> Array:
        """Return each runner's weight, at its best round."""
        return self.judge.weigh(self._best_scores)

    def finds_signal(self, weights: Array) -> bool:
        """Say whether the held-out rows show that the blend with these `weights` has any skill."""
        return self.judge.finds_signal(self._best_scores, weights)

    @property
    def _best_scores(self) -> list[Array]:
        return [runner.best_scores for runner in self.runners if runner.best_scores is not None]

    def run(self, threads: Threads, side_by_side: bool, deadline: Deadline) -> Iterator[int]:
        """Take turns, and yield the round that each reaches."""
        target, heats = 0, list(_HEATS)
        while running := [runner for runner in self.runners if runner.is_running]:
            target += min(max(1, min(target, 4), target // 5), _LONGEST_TURN)
            # By fold, so that each thread's own run of them costs about the same.
            members = [
                own for fold in zip(*(one.boosters for one in running), strict=True) for own in fold
            ]
            threads.map(partial(boost_until, Goal(target, deadline)), members, side_by_side)
            held = (own.n_nodes for runner in self.runners for own in runner.boosters)
            require_few_nodes(sum(held), target)
            for runner in running:
                runner.review(self.judge)
            self.ran_out_of_time = deadline.has_passed
            yield target
            if self.spent >= self.budget or self.ran_out_of_time:
                return
            if heats and self.spent >= heats[0][0] * self.budget:
                self._keep_heaviest(heats.pop(0)[1])

    def _keep_heaviest(self, places: int) -> None:
        running = [runner for runner in self.runners if runner.is_running]
        if len(running) > 1:
            weights = dict(zip(self.runners, self.weigh(), strict=True))
            running.sort(key=lambda runner: (-weights[runner], runner.best_loss))
            for place, runner in enumerate(running):
                if place >= places or (place and not weights[runner]):
                    runner.stop()


def boost_until(goal: Goal, booster: Booster, worker: int = 0) -> None:
    """Add rounds without judging each, as the race looks at held-out rows only after a turn."""
    while not goal.is_met(booster):
        booster.add_trees()
