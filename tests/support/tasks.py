"""Every loss in every form of target, for the laws that they all obey."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy import special

import stagewise
from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
)


class LogCosh(stagewise.Loss):
    def value(self, y, raw):
        return np.logaddexp(raw - y, y - raw) - np.log(2)

    def gradient(self, y, raw):
        return np.tanh(raw - y)


class Counts(stagewise.Loss):
    link = "log"

    def value(self, y, raw):
        return np.exp(raw) - y * raw

    def gradient(self, y, raw):
        return np.exp(raw) - y

    def hessian(self, y, raw):
        return np.exp(raw)


class Logistic(stagewise.Loss):
    def value(self, y, raw):
        return np.logaddexp(0, raw) - y * raw

    def gradient(self, y, raw):
        return special.expit(raw) - y

    def hessian(self, y, raw):
        return special.expit(raw) * special.expit(-raw)


class Softmax(stagewise.Loss):
    def value(self, y, raw):
        return special.logsumexp(raw, axis=1) - raw[np.arange(len(y)), y.astype(int)]

    def gradient(self, y, raw):
        return special.softmax(raw, axis=1) - (y[:, None] == np.arange(raw.shape[1]))

    def hessian(self, y, raw):
        shares = special.softmax(raw, axis=1)
        return shares * (1 - shares)


def numbers(signal):
    return signal


def amounts(signal):
    return np.exp(signal / 2)


def counts(signal):
    return np.floor(amounts(signal))


def pairs(signal):
    return np.column_stack([signal, np.exp(signal / 2)])


def count_pairs(signal):
    return np.column_stack([counts(signal), counts(signal + 1)])


def two(signal):
    return (signal > 0).astype(int)


def three(signal):
    return np.digitize(signal, [-0.4, 0.4])


def labels(signal):
    return np.column_stack([two(signal), two(signal - 0.5), two(signal + 0.5)])


def lifetimes(signal):
    """Times that are censored in a quarter of the rows, by digits that say nothing of them."""
    return np.column_stack([np.exp(signal / 2), np.floor(1e4 * signal) % 4 > 0])


def periods(signal):
    return np.ceil(lifetimes(signal) * [3, 1])


@dataclass(frozen=True, eq=False)
class Task:
    """An estimator, and how to make its `y` from numbers that it should rise with."""

    kind: type
    loss: object
    make_y: Callable
    params: dict = field(default_factory=dict)

    def __repr__(self):
        return "-".join(map(str, [self.loss, self.make_y.__name__, *self.params.values()]))

    @property
    def methods(self):
        known = self.kind._losses.get(self.loss) if isinstance(self.loss, str) else None
        return known.methods if known else ("newton", "friedman", "line_search")

    def make(self, **params):
        return self.kind(**{"loss": self.loss, "n_estimators": 8, **self.params, **params})

    def fit(self, X, signal, arguments=None, **params):
        arguments = self.queries(len(signal)) | (arguments or {})
        return self.make(**params).fit(X, self.make_y(np.asarray(signal)), **arguments)

    def queries(self, n_rows, name="groups"):
        """Return the argument that gives a ranker queries of ten rows, and others nothing."""
        return {name: np.arange(n_rows) // 10} if self.kind is GradientBoostingRanker else {}

    def as_weights(self, values):
        """Return `values`, but for a ranker that of each query's first row."""
        queries = self.queries(len(values))
        return values[10 * queries["groups"]] if queries else values


def _regression(loss, make_y, **params):
    return Task(GradientBoostingRegressor, loss, make_y, params)


TASKS = [
    *(_regression(loss, numbers) for loss in ("squared_error", "absolute_error", LogCosh())),
    _regression("huber", numbers, huber_delta=0.4),
    _regression("quantile", numbers, quantile=0.8),
    _regression("quantile", numbers, quantile=[0.6, 0.4, 0.5]),
    _regression("gamma", amounts),
    _regression("tweedie", counts, tweedie_power=1.3),
    *(_regression(loss, counts) for loss in ("poisson", Counts())),
    _regression("squared_error", pairs),
    _regression("absolute_error", pairs),
    _regression("poisson", count_pairs),
    Task(GradientBoostingClassifier, Logistic(), two),
    Task(GradientBoostingClassifier, Softmax(), three),
]
# A loss that is not listed above comes under the laws all the same.
TASKS += [
    Task(estimator, name, make_y)
    for estimator, forms in (
        (GradientBoostingRegressor, [amounts]),
        (GradientBoostingClassifier, [two, three, labels]),
    )
    for name, kind in estimator._losses.items()
    if name == kind.names[0] and (estimator, name) not in [(one.kind, one.loss) for one in TASKS]
    for make_y in forms
]
every_task = pytest.mark.parametrize("task", TASKS, ids=str)
"""The tasks in which each row has its loss by itself."""

TASKS_OF_EVERY_LOSS = [
    *TASKS,
    Task(GradientBoostingRanker, "ndcg", three),
    Task(GradientBoostingSurvival, "cox", lifetimes, {"cox_ties": "breslow"}),
    *(
        Task(GradientBoostingSurvival, "cox", periods, {"cox_ties": rule})
        for rule in ("breslow", "grouped")
    ),
    *(
        Task(GradientBoostingSurvival, "aft", lifetimes, {"aft_distribution": noise})
        for noise in ("normal", "logistic", "extreme")
    ),
]
every_loss = pytest.mark.parametrize("task", TASKS_OF_EVERY_LOSS, ids=str)


def fits_by_method(two_classes=False, tasks=TASKS):
    """List each task with each of its methods, and a quick run of the recipe."""
    recipe = {"n_estimators": "auto", "learning_rate": 0.5, "cv": 2}
    return [
        (task, params)
        for task in tasks
        if not (two_classes and task.make_y is three)
        for params in [*({"method": method} for method in task.methods), recipe]
        if params is not recipe or "newton" in task.methods
    ]


def outputs(model, X, **options):
    """Return the model's finest numbers: probabilities, curves, scores or predictions."""
    if hasattr(model, "predict_survival"):
        return model.predict_survival(X, **options)
    if hasattr(model, "predict_proba"):
        shares = model.predict_proba(X, **options)
        return shares[:, 1] if shares.shape[1] == 2 else shares
    return getattr(model, "decision_function", model.predict)(X, **options)
