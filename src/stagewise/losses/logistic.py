"""Log loss: logistic for two classes, softmax for more."""

import numpy as np
from scipy import special

from stagewise.jit import Array, kernel
from stagewise.losses.base import Loss
from stagewise.losses.elementary import exp_of_negative, log_of_positive


class LogLoss(Loss):
    """Minus the log of the probability given to the true class."""

    has_probabilities = True

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        losses = np.empty(len(targets))
        if self.n_outputs == 1:
            _logistic(targets, scores[0, start:], derivatives[0, start:], losses)
        else:
            _softmax(targets, scores, start, derivatives, losses, np.empty((2, len(targets))))
        return losses

    def plain_intercept(self, targets: Array, weights: Array | None) -> Array:
        totals = np.bincount(targets, weights, self.n_classes)
        # A fold may lack a rare class, which then counts as half a row.
        logs = np.log(np.where(totals > 0, totals, totals.sum() / len(targets) / 2))
        return np.diff(logs) if self.n_outputs == 1 else logs - logs.mean()

    def probabilities(self, scores: Array) -> Array:
        if self.n_outputs == 1:
            return np.column_stack([special.expit(-scores[0]), special.expit(scores[0])])
        return np.ascontiguousarray(special.softmax(scores, axis=0).T)


@kernel
def _logistic(targets: Array, scores: Array, derivatives: Array, losses: Array) -> None:
    pairs = derivatives.flat
    for row in range(len(targets)):
        losses[row] = exp_of_negative(-abs(scores[row]))
    for row in range(len(targets)):  # Two short loops overlap their rows better than a long one.
        sign = 2.0 * targets[row] - 1.0
        margin, odds = sign * scores[row], losses[row]  # The less likely class's, so none cancel.
        likelier = 1.0 / (1.0 + odds)
        pairs[2 * row] = -sign * (likelier if margin < 0.0 else odds * likelier)
        pairs[2 * row + 1] = odds * likelier * likelier
        losses[row] = log_of_positive(1.0 + odds) - (margin if margin < 0.0 else 0.0)


@kernel
def _softmax(
    targets: Array, scores: Array, start: int, derivatives: Array, losses: Array, scratch: Array
) -> None:
    n_classes, n_rows, highest, total = len(scores), len(targets), scratch[0], scratch[1]
    for row in range(n_rows):
        highest[row], total[row] = -np.inf, 0.0
    for output in range(n_classes):
        own = scores[output, start:]
        for row in range(n_rows):
            highest[row] = own[row] if own[row] > highest[row] else highest[row]
    for output in range(n_classes):
        own, pairs = scores[output, start:], derivatives[output, start:].flat
        for row in range(n_rows):
            odds = exp_of_negative(own[row] - highest[row])
            pairs[2 * row] = pairs[2 * row + 1] = odds
            total[row] += odds
    for row in range(n_rows):
        losses[row], total[row] = log_of_positive(total[row]), 1.0 / total[row]
    for row in range(n_rows):
        losses[row] += highest[row] - scores[int(targets[row]), start + row]
    # Friedman's factor: K scores have only K - 1 degrees of freedom, so each takes a shorter step.
    stiffness = n_classes / (n_classes - 1)
    for output in range(n_classes):
        pairs = derivatives[output, start:].flat
        for row in range(n_rows):
            probability = pairs[2 * row] * total[row]
            pairs[2 * row] = probability - (1.0 if targets[row] == output else 0.0)
            pairs[2 * row + 1] = stiffness * probability * (1.0 - probability)
