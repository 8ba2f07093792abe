"""Cross-validation of one model, as R's gbm and `lightgbm.cv` do it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.dataset import Dataset
from stagewise.folds import Fold
from stagewise.jit import Array
from stagewise.model.fitted import OutOfFold
from stagewise.model.forest import Forest
from stagewise.preprocessing.preparation import find_schema, prepare
from stagewise.scoring.rounds import ScoredRows, average_folds
from stagewise.threads import Threads
from stagewise.validation.history import History

_MOST_ROWS_IN_PARALLEL = 100_000


class _FoldModel:
    """Fits to a `fold`'s training rows just what `fit` would, and measures its held-out rows."""

    def __init__(
        self, context: FitContext, fold: Fold, rows: ScoredRows | None, threads: Threads
    ) -> None:
        dataset, loss, settings = context.dataset, context.target.loss, context.settings
        training_set, schema = find_schema(fold.training_set(dataset), context.roles, loss)
        data = prepare(training_set, schema, loss, settings.random_state, threads)
        test, self.schema = dataset.take(fold.test), data.schema
        self.weight, self._rows, self.history = test.total_weight, rows, History()
        self._fitted: Booster | Forest
        self._fitted = Booster(data, loss, settings, threads, held_out=test.hold_out(data.schema))

    def train(self, rule: StoppingRule, after_round: Callable[[float], None]) -> None:
        """Add rounds until a `rule` is met. `after_round` gets each held-out loss."""
        booster, losses = self._fitted, self.history.losses
        assert isinstance(booster, Booster)
        train(
            [booster],
            rule,
            lambda: self.history.record(booster, self._rows),
            lambda *_: after_round(losses[-1]),
        )

    def finish(self) -> None:
        """Keep only the trees."""
        if isinstance(booster := self._fitted, Booster):
            self._fitted = booster.forest()
            booster.release_rows()

    def forest(self) -> Forest:
        return self._fitted.forest() if isinstance(self._fitted, Booster) else self._fitted


class CrossValidation:
    """A model for each of a `context`'s folds. `history` has their mean after each round.

    Either `run` trains them, or `start` and then `advance`, which keep all their rows in memory.
    `after_round` gets each held-out loss.
    """

    def __init__(
        self, context: FitContext, threads: Threads, after_round: Callable[[float], None]
    ) -> None:
        self._context, self._threads, self._after_round = context, threads, after_round
        self._folds: list[_FoldModel] = []
        self._scored = context.score_folds(context.folds)
        dataset = context.dataset
        self._in_parallel = dataset.is_in_memory and len(dataset) <= _MOST_ROWS_IN_PARALLEL
        self.history = History()

    def run(self) -> None:
        """Train each fold to its end, a few at a time."""
        context, threads = self._context, self._threads
        seconds = context.deadline.seconds_left if context.earlier is None else math.inf
        # The folds go in waves, and the model on all the rows needs as long as one more.
        seconds /= math.ceil(len(context.folds) / threads.size) + 1

        def fit(number: int, threads: Threads) -> _FoldModel:
            deadline, n_rounds = Deadline.after(seconds), context.settings.n_estimators
            model = self._prepare(number, threads)
            rule = StoppingRule(n_rounds, deadline, is_fixed=seconds == math.inf)
            model.train(rule, self._after_round)
            model.finish()
            return model

        self._folds = threads.map_nested(fit, range(len(context.folds)))
        self._average()

    def start(self) -> None:
        """Prepare every fold."""
        threads, in_parallel = self._threads, self._in_parallel

        def prepare_fold(number: int, worker: int) -> _FoldModel:
            return self._prepare(number, threads.child(1) if in_parallel else threads)

        self._folds = threads.map(prepare_fold, range(len(self._context.folds)), in_parallel)

    def advance(self, n_rounds: int) -> None:
        """Train all the folds in step, until they have `n_rounds`."""
        if n_rounds <= len(self.history.losses):
            return
        rule, after_round = StoppingRule(n_rounds), self._after_round
        self._threads.map(
            lambda fold, _: fold.train(rule, after_round), self._folds, self._in_parallel
        )
        self._average()

    def finish(self) -> None:
        """Free the folds' rows."""
        for fold in self._folds:
            fold.finish()

    def predict(self, n_rounds: int, n_threads: int) -> OutOfFold:
        """Score each fold's held-out rows after `n_rounds`."""
        dataset, tests = self._context.dataset, [fold.test for fold in self._context.folds]
        scores = []
        for fold, test in zip(self._folds, tests, strict=True):
            held_out = dataset.take(test).hold_out(fold.schema)
            scores.append(held_out.score_forest(fold.forest(), n_rounds, n_threads))
        return pool_scores(dataset, tests, scores)

    def _prepare(self, number: int, threads: Threads) -> _FoldModel:
        rows = self._scored[number] if self._scored else None
        return _FoldModel(self._context, self._context.folds[number], rows, threads)

    def _average(self) -> None:
        """Add to the `history` the rounds that all the folds have reached."""
        histories = [fold.history for fold in self._folds]
        new = slice(len(self.history.losses), min(len(one.losses) for one in histories))
        by_round = list(zip(*(one.losses[new] for one in histories), strict=True))
        self.history.losses += np.average(by_round, 1, [one.weight for one in self._folds]).tolist()
        if self._scored:
            scores = [one.scores[new] for one in histories]
            self.history.scores += average_folds(scores, self._scored).tolist()


def pool_scores(dataset: Dataset, tests: Sequence[Array], scores: Sequence[Array]) -> OutOfFold:
    """Gather the `scores` of some `tests` by row. A row that was held out twice gets their mean."""
    held, places, counts = np.unique(np.concatenate(tests), return_inverse=True, return_counts=True)
    means = [np.bincount(places, output) / counts for output in np.hstack(scores)]
    return OutOfFold(dataset.source.n_rows, dataset.locate(held), np.array(means))
