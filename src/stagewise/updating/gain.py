"""Tests whether an update lowers the loss of held-out rows by more than chance would."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads `special` on first use.

from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.validation.influence import split_loss

_CONFIDENCE = 0.995
"""High, as the same rows chose the rounds, and trees of a few rows can harm a model of many."""
_MOST_BATCHES, _FEWEST_BATCHES, _BATCH_ROWS = 30, 5, 30


class Gain(NamedTuple):
    """The mean loss of some held-out rows, without an update and with it."""

    before: float
    after: float
    is_clear: bool


def measure_gain(
    loss: BaseLoss, deciding: BaseLoss, rows: Dataset, before: Array, after: Array
) -> Gain:
    """Compare two sets of scores of some `rows`, by a paired t-test of the `deciding` loss."""
    n_batches = min(max(len(rows) // _BATCH_ROWS, _FEWEST_BATCHES), _MOST_BATCHES)
    find_terms = split_loss(rows, deciding, before, n_batches)
    gains = find_terms(before) - find_terms(after)
    if deciding.is_rowwise:  # The rows of one group, or copies of one row, are one observation.
        gains = np.bincount(np.unique(rows.unit_keys, return_inverse=True)[1], gains)
    gains = gains / (np.abs(gains).max() or 1.0)
    chance = scipy.special.stdtrit(len(gains) - 1, _CONFIDENCE) * gains.std()
    is_clear = len(gains) > 1 and gains.mean() * np.sqrt(len(gains) - 1) > chance
    evaluate = loss.bind(rows.targets, rows.weights.values).evaluate
    return Gain(float(evaluate(before)[0]), float(evaluate(after)[0]), bool(is_clear))
