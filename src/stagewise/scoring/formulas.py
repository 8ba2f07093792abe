"""The common scorers, by scikit-learn's names and definitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagewise.jit import Array
from stagewise.losses.elementary import portable_log


class Counts(NamedTuple):
    """The weight in each cell of two classes' confusion matrix, at one threshold or at each."""

    true_positive: Any
    false_positive: Any
    false_negative: Any
    true_negative: Any

    def flipped(self) -> "Counts":
        """Return them with the other class as the positive one."""
        return Counts(*self[::-1])


def _ratio(above: Any, below: Any) -> Array:
    return np.divide(above, below, out=np.zeros(np.shape(above)), where=below > 0)


def _precision(counts: Counts) -> Array:
    return _ratio(counts.true_positive, counts.true_positive + counts.false_positive)


def _recall(counts: Counts) -> Array:
    return _ratio(counts.true_positive, counts.true_positive + counts.false_negative)


def _jaccard(counts: Counts) -> Array:
    return _ratio(counts.true_positive, sum(counts[:3]))


def _f1(counts: Counts) -> Array:
    return _ratio(2 * counts.true_positive, counts.true_positive + sum(counts[:3]))


def _matthews(counts: Counts) -> Array:
    hits, alarms, misses, passes = (cell / sum(counts) for cell in counts)
    margins = (hits + alarms) * (hits + misses) * (passes + alarms) * (passes + misses)
    return _ratio(hits * passes - alarms * misses, np.sqrt(margins))


OF_COUNTS: dict[str, Callable[[Counts], Array]] = {
    "accuracy": lambda counts: _ratio(counts.true_positive + counts.true_negative, sum(counts)),
    "balanced_accuracy": lambda counts: (_recall(counts) + _recall(counts.flipped())) / 2,
    "precision": _precision,
    "recall": _recall,
    "f1": _f1,
    "f1_macro": lambda counts: (_f1(counts) + _f1(counts.flipped())) / 2,
    "jaccard": _jaccard,
    "matthews_corrcoef": _matthews,
}
"""Of two classes."""

Mean = Callable[[Array], float]


def _r2(targets: Array, predictions: Array, mean: Mean) -> float:
    variance = mean(np.square(targets - mean(targets)))
    return 1 - mean(np.square(targets - predictions)) / (variance or np.nan)


OF_NUMBERS: dict[str, Callable[[Array, Array, Mean], float]] = {
    "neg_mean_squared_error": lambda y, said, mean: -mean(np.square(y - said)),
    "neg_root_mean_squared_error": lambda y, said, mean: -np.sqrt(mean(np.square(y - said))),
    "neg_mean_absolute_error": lambda y, said, mean: -mean(np.abs(y - said)),
    "r2": _r2,
}
"""Of one target, its predictions, and the function that takes a weighted mean."""


def _neg_log_loss(targets: Array, probabilities: Array, mean: Mean) -> float:
    given = probabilities[np.arange(len(targets)), targets]
    return mean(portable_log(np.maximum(given, np.finfo(np.float64).eps)))


def _neg_brier_score(targets: Array, probabilities: Array, mean: Mean) -> float:
    errors = probabilities - (targets[:, np.newaxis] == np.arange(probabilities.shape[1]))
    return -mean(np.square(errors[:, 1]) if errors.shape[1] == 2 else np.square(errors).sum(axis=1))


OF_PROBABILITIES: dict[str, Callable[[Array, Array, Mean], float]] = {
    "neg_log_loss": _neg_log_loss,
    "neg_brier_score": _neg_brier_score,
}
"""The same of classes, and probabilities of shape (n_rows, n_classes)."""
