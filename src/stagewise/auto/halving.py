"""Successive halving (Jamieson and Talwalkar, 2016) over the presets, with early stopping.

Every candidate is trained on every fold, a few rounds at a step. It stops when its pooled held-out
loss stalls, or at a rung where too many others have more weight in the blend.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stagewise.auto.blender import Blender
from stagewise.auto.presets import Preset
from stagewise.boosting.booster import Booster
from stagewise.boosting.train import EarlyStopping, StoppingRule, require_few_nodes, train
from stagewise.clock import Deadline
from stagewise.jit import Array
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_LONGEST_STEP = 32
_PATIENCE_TIMES_RATE, _PATIENCE_SHARE = 1.5, 0.3
_LEAST_IMPROVEMENT = 0.015
"""As a share of the loss, over the root of the held-out rows. Less does not reset patience."""
_MOST_TIMES_GAINED = 10
"""Beyond this many times its fall so far, a loss is outliers or a constant, and does not count."""


@dataclass(eq=False)
class Candidate:
    """One preset's boosters, one for each fold, and the best that they have done together."""

    preset: Preset
    settings: Settings
    boosters: list[Booster]
    patience: int | str | None
    """The user's `n_iter_no_change`."""
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    best_scores: Array | None = None
    reported_loss: float = math.inf
    """The best loss, without the blender's smoothing."""
    is_running: bool = True

    @property
    def n_rounds(self) -> int:
        return min(booster.n_rounds for booster in self.boosters)

    def evaluate(self, blender: Blender) -> None:
        """Note the pooled held-out loss after a step, and stop if it has stalled."""
        stopping, n_rounds = self.early_stopping, self.n_rounds
        if all(booster.n_rounds == n_rounds for booster in self.boosters):  # Unless time ran out.
            scores = np.hstack([booster.held_out_scores() for booster in self.boosters])
            plain_loss, loss = blender.measure(scores)
            scale = min(abs(loss), _MOST_TIMES_GAINED * abs(blender.initial_loss - loss))
            tolerance = scale * _LEAST_IMPROVEMENT / math.sqrt(blender.n_rows)
            if stopping.update(n_rounds, loss, tolerance):
                self.best_scores, self.reported_loss = scores, plain_loss
        if isinstance(self.patience, str):
            least = _PATIENCE_TIMES_RATE / self.settings.learning_rate
            stopping.patience = max(least, _PATIENCE_SHARE * stopping.improved_round)
        else:
            stopping.patience = self.patience or math.inf
        if stopping.has_stalled(n_rounds):
            self.stop()

    def stop(self) -> None:
        """Train no further, and free the rows."""
        if self.is_running:
            self.is_running = False
            for booster in self.boosters:
                booster.release_rows()


@dataclass(eq=False)
class SuccessiveHalving:
    """`candidates` that share a `budget` of rounds."""

    candidates: list[Candidate]
    blender: Blender
    budget: int
    rungs: Sequence[tuple[float, int]]
    """A share of the budget, and how many candidates go on once that is spent."""
    ran_out_of_time: bool = False

    @property
    def spent(self) -> int:
        return sum(candidate.n_rounds for candidate in self.candidates)

    @property
    def best_scores(self) -> list[Array]:
        """Each candidate's held-out scores at its best round, of shape `(n_outputs, n_rows)`."""
        return [one.best_scores for one in self.candidates if one.best_scores is not None]

    @property
    def leader(self) -> Candidate:
        """The best candidate so far."""
        return min(self.candidates, key=lambda one: one.early_stopping.best_loss)

    def leading_losses(self) -> tuple[float, float]:
        """Return the training loss of the best candidate so far, and its best held-out loss."""
        best = self.leader
        return float(np.mean([one.train_losses[-1] for one in best.boosters])), best.reported_loss

    def run(self, threads: Threads, in_parallel: bool, deadline: Deadline) -> Iterator[int]:
        """Train in steps, and yield the round that each reaches."""
        n_rounds, rungs = 0, list(self.rungs)

        def advance(booster: Booster, worker: int) -> None:
            train([booster], StoppingRule(n_rounds, deadline))

        while running := [one for one in self.candidates if one.is_running]:
            n_rounds += min(max(1, min(n_rounds, 4), n_rounds // 5), _LONGEST_STEP)
            # By fold, so that each thread's run of boosters costs about the same.
            by_fold = zip(*(one.boosters for one in running), strict=True)
            threads.map(advance, [booster for fold in by_fold for booster in fold], in_parallel)
            n_nodes = sum(booster.n_nodes for one in self.candidates for booster in one.boosters)
            require_few_nodes(n_nodes, n_rounds)
            for candidate in running:
                candidate.evaluate(self.blender)
            self.ran_out_of_time = deadline.has_passed
            yield n_rounds
            if self.spent >= self.budget or self.ran_out_of_time:
                return
            if rungs and self.spent >= rungs[0][0] * self.budget:
                self._keep_heaviest(rungs.pop(0)[1])

    def _keep_heaviest(self, n_kept: int) -> None:
        running = [one for one in self.candidates if one.is_running]
        if len(running) > 1:
            weights = dict(zip(self.candidates, self.blender.weigh(self.best_scores), strict=True))
            running.sort(key=lambda one: (-weights[one], one.early_stopping.best_loss))
            for rank, candidate in enumerate(running):
                if rank >= n_kept or (rank and not weights[candidate]):
                    candidate.stop()
