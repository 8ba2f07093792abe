"""Quick, rough fits that show which inputs matter and how many rounds a table needs."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stagewise.clock import Deadline, now
from stagewise.data.derived import Derived
from stagewise.data.statistics import Evidence
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.prediction import Predictor
from stagewise.params.settings import Settings
from stagewise.recipe.styles import PLAIN
from stagewise.recipe.trials import Inputs, Trial
from stagewise.threads import Threads
from stagewise.training.boosting import Booster, TreeStyle
from stagewise.training.examples import HeldOut, TrainingData
from stagewise.training.goal import Goal

_RATE, _MOST_ROUNDS, _PATIENCE, _BINS = 0.3, 100, 12, 64
_EARLY_ROUND, _ROUNDS_TO_RANK = 10, 25
_MOST_ROWS = 40_000
_UNFINISHED = 2.5
"""How much further a scout that was still improving is taken to have to go."""


@dataclass(frozen=True)
class Findings:
    """What a scout found."""

    gains: Array
    """For each input."""
    distance: float
    """The learning rate times the rounds that a model on all the rows will need."""
    seconds_per_tree: float
    """On all the rows."""
    early_scores: Array
    """Of the training rows, once the plain effects of columns are roughly fitted."""
    evidence: Evidence
    """Of what its model left unexplained in the training rows."""


@dataclass(frozen=True)
class Scout:
    """Fits plain trees at a high rate, to a sample of a long table."""

    settings: Settings
    given: Set[str]
    threads: Threads
    deadline: Deadline

    def explore(self, inputs: Inputs, trial: Trial, n_rows: int) -> Findings:
        """Boost until the held-out loss stalls. The trial may be a sample of `n_rows`."""
        examples, start = trial.data.examples, now()
        held_out = trial.held_out and _sample_held_out(trial.held_out, inputs.loss)
        data = trial.data.take(examples.sample(inputs.loss, _MOST_ROWS))
        booster = self._boost(inputs.loss, data, held_out, _MOST_ROUNDS, 255)
        scale = max(1.0, n_rows / _MOST_ROWS)
        # The clock steps back when another thread has compiled a kernel.
        seconds = max(now() - start, 1e-6) / booster.n_rounds * scale
        forest, best = booster.forest(), booster.best_round
        predict = partial(Predictor(forest).scores, trial.data.table, examples.offsets)
        scores, early = (predict(n, self.threads.size) for n in (best, min(best, _EARLY_ROUND)))
        residuals = examples.residuals(inputs.loss, scores)
        rounds = best if booster.has_stalled(_PATIENCE) else _UNFINISHED * best
        return Findings(
            gains=forest.gains(min(max(best, _EARLY_ROUND), booster.n_rounds)),
            distance=_RATE * rounds * scale**0.25,
            seconds_per_tree=seconds,
            early_scores=early,
            evidence=Evidence(lambda: residuals, examples.weights.values, 0),
        )

    def rank(self, inputs: Inputs, trial: Trial, start: Array, candidates: list[Derived]) -> Array:
        """Return each candidate's gain in a few more trees, which go on from the scores `start`."""
        examples = replace(trial.data.examples, offsets=start)
        data = replace(trial.data, examples=examples, intercept=np.zeros(len(start)))
        data = data.take(examples.sample(inputs.loss, _MOST_ROWS // 2))
        rows, read = data.examples.source_rows, inputs.schema.reader(examples.source)
        more = [one.inputs(lambda column: read(column)[rows])[0] for one in candidates]
        table = data.table.compacted().with_columns(dict(enumerate(more, data.table.n_columns)))
        schema = replace(data.schema, derived=tuple(candidates))
        data = replace(data, schema=schema, table=table)
        booster = self._boost(inputs.loss, data, None, _ROUNDS_TO_RANK, _BINS)
        return booster.forest().gains(booster.n_rounds)[-len(candidates) :]

    def _boost(
        self,
        loss: BaseLoss,
        data: TrainingData,
        held_out: HeldOut | None,
        n_rounds: int,
        max_bins: int,
    ) -> Booster:
        settings = PLAIN.settle(self.settings, self.given, len(data.examples), _RATE)
        settings = settings.replace(learning_rate=_RATE, max_bins=max_bins)
        if "l2_regularization" not in self.given:  # Long steps overshoot in nearly pure leaves.
            settings = settings.replace(l2_regularization=2.0)
        style = TreeStyle(shares_trees=loss.shares_trees)
        booster = Booster(data, loss, settings, self.threads, held_out, style=style)
        goal = Goal(n_rounds, self.deadline, _PATIENCE)
        while not goal.is_met(booster):
            booster.add_round()
        return booster


def _sample_held_out(held_out: HeldOut, loss: BaseLoss) -> HeldOut:
    rows = held_out.examples.sample(loss, _MOST_ROWS // 4)
    return HeldOut(held_out.examples.take(rows), held_out.table.select(rows))
