"""Split conformal prediction (Papadopoulos, Vovk and others), and its prediction sets.

Each held-out row gets a nonconformity score, which is higher where the model was more wrong. A new
row's score then passes the conformal quantile of those with probability `alpha` at most. A
prediction set holds each class whose score would not pass it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stagewise.data.weights import cap_weights
from stagewise.dataset import Dataset, sample_rows
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.calibration import LEAST_WEIGHT, Scores
from stagewise.model.fitted import FittedModel
from stagewise.uncertainty.coarsening import coarsen_classes

MOST_ROWS = 2**15
"""Enough to put a 90% coverage within a fifth of a point."""
_MOST_WEIGHT_SHARE = 0.01
"""A heavier row would put the bounds wherever its own error happened to fall."""
_ROUNDING = 1e-9
"""So that 1 - 0.9, which is a little less than a tenth, still affords one row in ten."""


@dataclass(frozen=True)
class HeldOutRows:
    """The calibration set, with raw scores from trees that did not train on it."""

    dataset: Dataset
    scores: Array
    """Of shape (n_outputs, n_rows)."""
    widths: Array | float = 1.0
    """How large each row's error is expected to be, from its horizon alone."""
    are_out_of_fold: bool = False
    """Whether the model may keep these `scores`, by row number."""

    @classmethod
    def from_scores(cls, dataset: Dataset, scores: Array) -> Self:
        """Sample enough rows of a `dataset` whose `scores` are known."""
        kept = _sample(len(dataset))
        return cls(dataset.take(kept), scores[:, kept])

    @classmethod
    def from_fit(
        cls, model: FittedModel, dataset: Dataset, validation: Dataset | None, n_threads: int
    ) -> Self:
        """Sample the rows that folds held out, or else those of the `validation` set."""
        if model.out_of_fold is not None:
            _, rows, scores = model.out_of_fold
            places = dataset.find(rows[kept := _sample(len(rows))])
            return cls(dataset.take(places), scores[:, kept], are_out_of_fold=True)
        assert validation is not None
        sampled = validation.take(_sample(len(validation)))
        table = sampled.read(model.schema)
        scores = model.predictor.scores(table, sampled.offsets, model.best_round, n_threads)
        return cls(sampled, scores)

    @property
    def weights(self) -> Array | None:
        """The rows' weights as shares of the largest, unless all are equal."""
        given = self.dataset.given_weights
        if given is None or given.min() == given.max():
            return None
        capped = cap_weights(given, _MOST_WEIGHT_SHARE)
        return np.maximum(capped / capped.max(), LEAST_WEIGHT)


def _sample(n_rows: int) -> Array:
    return sample_rows(n_rows, MOST_ROWS, derive_key("calibration"))


def sort_scores(values: Array, weights: Array | None, classes: Array | None = None) -> Scores:
    """Sort nonconformity scores, which also forgets whose they were."""
    if weights is None and classes is None:
        return Scores(np.sort(values), None)
    order = np.lexsort([key for key in (classes, weights, values) if key is not None])
    return Scores(
        values[order],
        None if weights is None else weights[order],
        None if classes is None else classes[order].astype(np.int32),
    )


def pool(parts: Sequence[Scores]) -> Scores:
    """Return several lists of scores as one."""
    weights = [part.weights for part in parts if part.weights is not None]
    values = np.concatenate([part.values for part in parts])
    return sort_scores(values, np.concatenate(weights) if weights else None)


def mirror(scores: Scores) -> Scores:
    """Negate scores, so that their lower tail becomes the upper one."""
    return Scores(-scores.values[::-1], None if scores.weights is None else scores.weights[::-1])


def effective_size(weights: Array | None, n_rows: int) -> float:
    """Return Kish's effective sample size: how many rows of equal weight would say as much."""
    return n_rows if weights is None else float(weights.sum() ** 2 / np.square(weights).sum())


def conformal_quantile(scores: Scores, alpha: float) -> float | None:
    """Return what a new score exceeds with probability `alpha` at most, if the rows can tell.

    The new row counts as one more, above all the others. Since rows are met in proportion to
    their weights, its weight is taken to be their weighted mean.
    """
    n_rows, weights = len(scores.values), scores.weights
    n_effective = effective_size(weights, n_rows)
    n_spare = alpha * (n_effective + 1) - 1 + _ROUNDING
    if n_spare < 0 or not n_rows:
        return None
    if weights is None:
        n_above = math.floor(n_spare)
    else:
        from_top = np.cumsum(weights[::-1])
        n_above = int(np.searchsorted(from_top, n_spare / n_effective * from_top[-1], "right"))
    return float(scores.values[max(n_rows - 1 - n_above, 0)])


def calibrate_sets(rows: HeldOutRows, loss: BaseLoss) -> Scores:
    """Sort the nonconformity of each row's class, or in the least plausible of its labels."""
    targets = rows.dataset.targets
    nonconformity = measure_nonconformity(rows.scores, rows.widths, loss, targets.ndim == 2)
    if rows.are_out_of_fold:
        nonconformity = coarsen_classes(nonconformity)
    if targets.ndim == 2:
        scores = nonconformity.max(axis=1, where=targets > 0, initial=-np.inf)
        return sort_scores(scores, rows.weights)
    scores = nonconformity[np.arange(len(targets)), targets.astype(np.intp)]
    return sort_scores(scores, rows.weights, targets)


def choose_sets(
    calibration: Scores,
    scores: Array,
    widths: Array | float,
    loss: BaseLoss,
    has_labels: bool,
    coverage: float,
    per_class: bool,
) -> Array:
    """Return whether each class or label is in each row's set, in the shape (n_rows, n_classes).

    With `per_class`, each class has a limit from its own rows (Vovk, 2012).
    """
    nonconformity = measure_nonconformity(scores, widths, loss, has_labels)
    positions = range(nonconformity.shape[1])
    parts = map(calibration.of_class, positions) if per_class else [calibration]
    limits = (conformal_quantile(part, 1 - coverage) for part in parts)
    return nonconformity <= np.array([np.inf if limit is None else limit for limit in limits])


def measure_nonconformity(
    scores: Array, widths: Array | float, loss: BaseLoss, has_labels: bool
) -> Array:
    """Return scores of shape (n_rows, n_classes): the higher, the less plausible."""
    by_class = (scores if has_labels or len(scores) > 1 else np.vstack([-scores, scores])).T
    if loss.has_probabilities:
        nonconformity = -loss.probabilities(scores) * np.reshape(widths, (-1, 1))
    else:
        nonconformity = (0.0 if has_labels else by_class.max(axis=1, keepdims=True)) - by_class
    # The best class is in every set. Calibrating with that rule keeps it from adding coverage.
    nonconformity[np.arange(len(nonconformity)), by_class.argmax(axis=1)] = -np.inf
    return nonconformity
