"""Cross-validation of one model, as R's gbm does it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.data.schema import Schema
from stagewise.dataset import Dataset
from stagewise.folds import Fold
from stagewise.jit import Array
from stagewise.model.fitted import OutOfFold
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.preprocessing.preparation import find_schema, prepare
from stagewise.threads import Threads


class _FittedFold(NamedTuple):
    test: Array
    schema: Schema
    forest: Forest
    losses: list[float]
    weight: float


@dataclass(frozen=True)
class CrossValidation:
    """A model for each fold of a `dataset`, and their mean held-out loss after each round."""

    dataset: Dataset
    folds: list[_FittedFold]
    losses: Array

    def predict(self, n_rounds: int, n_threads: int) -> OutOfFold:
        """Score each fold's held-out rows after `n_rounds`."""
        scores = []
        for fold in self.folds:
            held_out = self.dataset.take(fold.test).hold_out(fold.schema)
            scores.append(held_out.score(Predictor(fold.forest), n_rounds, n_threads))
        return pool_scores(self.dataset, [fold.test for fold in self.folds], scores)


def cross_validate(
    context: FitContext, threads: Threads, after_round: Callable[[float], None]
) -> CrossValidation:
    """Fit to each fold just what `fit` would to its rows. `after_round` gets each held-out loss."""
    dataset, loss, settings = context.dataset, context.target.loss, context.settings
    seconds = context.deadline.seconds_left if context.earlier is None else math.inf
    # The folds go in waves, and the model on all the rows needs as long as one more.
    seconds /= math.ceil(len(context.folds) / threads.size) + 1

    def fit(fold: Fold, threads: Threads) -> _FittedFold:
        deadline = Deadline.after(seconds)
        rule = StoppingRule(settings.n_estimators, deadline, is_fixed=seconds == math.inf)
        training_set, schema = find_schema(fold.training_set(dataset), context.roles, loss)
        data = prepare(training_set, schema, loss, settings.random_state, threads)
        test = dataset.take(fold.test)
        booster = Booster(data, loss, settings, threads, held_out=test.hold_out(data.schema))
        losses = booster.held_out_losses
        train([booster], rule, booster.evaluate, lambda *_: after_round(losses[-1]))
        return _FittedFold(fold.test, data.schema, booster.forest(), losses, test.total_weight)

    folds = threads.map_nested(fit, context.folds)
    by_round = list(zip(*(fold.losses for fold in folds), strict=False))
    return CrossValidation(dataset, folds, np.average(by_round, 1, [fold.weight for fold in folds]))


def pool_scores(dataset: Dataset, tests: Sequence[Array], scores: Sequence[Array]) -> OutOfFold:
    """Gather the `scores` of some `tests` by row. A row that was held out twice gets their mean."""
    held, places, counts = np.unique(np.concatenate(tests), return_inverse=True, return_counts=True)
    means = [np.bincount(places, output) / counts for output in np.hstack(scores)]
    return OutOfFold(dataset.source.n_rows, dataset.locate(held), np.array(means))
