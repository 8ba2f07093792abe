"""Prediction sets: the classes that are at least as plausible as held-out rows' own were."""

import numpy as np

from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Scores
from stagewise.uncertainty.held_out import HeldOutRows
from stagewise.uncertainty.ranks import rank, upper_limit


def calibrate_sets(rows: HeldOutRows, loss: BaseLoss) -> Scores:
    """Rank the doubt in each row's class, or in the least plausible of its labels."""
    targets = rows.dataset.targets
    doubts = _doubt(rows.scores, loss, targets.ndim == 2)
    if targets.ndim == 2:
        return rank(doubts.max(axis=1, where=targets > 0, initial=-np.inf), rows.weights)
    return rank(doubts[np.arange(len(targets)), targets.astype(np.intp)], rows.weights)


def choose_sets(
    calibration: Scores, scores: Array, loss: BaseLoss, has_labels: bool, coverage: float
) -> Array:
    """Return whether each class, or label, is in each row's set."""
    limit = upper_limit(calibration, 1 - coverage)
    return _doubt(scores, loss, has_labels) <= (np.inf if limit is None else limit)


def _doubt(scores: Array, loss: BaseLoss, has_labels: bool) -> Array:
    """Return conformity scores of shape `(rows, classes)`: the higher, the less plausible."""
    by_class = (scores if has_labels or len(scores) > 1 else np.vstack([-scores, scores])).T
    if loss.has_probabilities:
        doubts = -loss.probabilities(scores)
    else:
        doubts = (0.0 if has_labels else by_class.max(axis=1, keepdims=True)) - by_class
    # The best class is in every set. Calibrating with that rule keeps it from adding coverage.
    doubts[np.arange(len(doubts)), by_class.argmax(axis=1)] = -np.inf
    return doubts
