"""From a classifier's raw scores to its classes."""

import numpy as np

from stagewise.jit import Array
from stagewise.losses.base import BaseLoss

DEFAULT_THRESHOLD = 0.5
_LARGEST_SCORE, _HALVINGS = 1e300, 1200


def choose_classes(loss: BaseLoss, scores: Array, threshold: float = DEFAULT_THRESHOLD) -> Array:
    """Return the position of each row's class. `scores` has shape (n_outputs, n_rows).

    Of two classes, the second is chosen from a probability of `threshold` on. At the default, a tie
    goes to the first, as it does among more.
    """
    if len(scores) > 1:
        return scores.argmax(axis=0)
    if threshold == DEFAULT_THRESHOLD:
        return (scores[0] > 0).astype(np.intp)
    return (loss.probabilities(scores)[:, 1] >= threshold).astype(np.intp)


def find_cut(loss: BaseLoss, threshold: float) -> float:
    """Return the raw score above which `choose_classes` gives the second of two classes.

    Bisection finds it to the last bit, which the inverse of a rounded probability would not.
    """
    if threshold == DEFAULT_THRESHOLD:
        return 0.0
    low, high = -_LARGEST_SCORE, _LARGEST_SCORE
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_second = choose_classes(loss, np.array([[middle]]), threshold)[0]
        low, high = (low, middle) if is_second else (middle, high)
    return low
