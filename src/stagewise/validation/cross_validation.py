"""Cross-validation of one model, as R's gbm does it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import Goal
from stagewise.clock import Deadline
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import OutOfFold
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.params.settings import Settings
from stagewise.preprocessing.preparation import prepare, survey
from stagewise.preprocessing.target_encoder import TargetEncoder
from stagewise.threads import Threads
from stagewise.validation.folds import Fold


class _FittedFold(NamedTuple):
    schema: Schema
    forest: Forest
    losses: list[float]
    weight: float


class CrossValidation:
    """A model for each fold, which is just what a fit to that fold's training rows gives."""

    def __init__(
        self,
        dataset: Dataset,
        folds: list[Fold],
        loss: BaseLoss,
        roles: ColumnRoles,
        settings: Settings,
        threads: Threads,
        deadline: Deadline,
        after_round: Callable[[float], None],
    ) -> None:
        # The folds go in waves, and the model on all the rows needs as long as one more.
        allowance = deadline.seconds_left / (math.ceil(len(folds) / threads.size) + 1)

        def fit(fold: Fold, team: Threads) -> _FittedFold:
            goal = Goal(
                settings.n_estimators, Deadline.after(allowance), None, allowance == math.inf
            )
            encoder = TargetEncoder(loss, settings.random_state, team)
            data = prepare(*survey(dataset.take(fold.train), roles), encoder)
            test = dataset.take(fold.test)
            booster = Booster(data, loss, settings, team, test.hold_out(data.schema))
            while not goal.is_met(booster):
                booster.add_round()
                after_round(booster.held_out_losses[-1])
            losses = booster.held_out_losses
            return _FittedFold(data.schema, booster.forest(), losses, test.total_weight)

        self._dataset, self._folds, self._n_threads = dataset, folds, threads.size
        self._fitted = threads.map_nested(fit, folds)
        weights = [fitted.weight for fitted in self._fitted]
        curves = zip(*(fitted.losses for fitted in self._fitted), strict=False)
        self.losses: Array = np.average(list(curves), 1, weights)

    def predict(self, n_rounds: int) -> OutOfFold:
        """Score each fold's held-out rows after some rounds."""
        scores = []
        for fold, fitted in zip(self._folds, self._fitted, strict=True):
            test = self._dataset.take(fold.test)
            scores.append(
                test.hold_out(fitted.schema).score(
                    Predictor(fitted.forest), n_rounds, self._n_threads
                )
            )
        return pool_scores(self._dataset, [fold.test for fold in self._folds], scores)


def pool_scores(dataset: Dataset, tests: list[Array], scores: list[Array]) -> OutOfFold:
    """Gather the folds' held-out scores by row. A row that was held out twice gets their mean."""
    held, places, counts = np.unique(np.concatenate(tests), return_inverse=True, return_counts=True)
    means = [np.bincount(places, own) / counts for own in np.hstack(scores)]
    return OutOfFold(dataset.source.n_rows, dataset.locate(held), np.array(means))
