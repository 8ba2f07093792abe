"""The common scorers, by scikit-learn's names and definitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagewise.jit import Array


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
