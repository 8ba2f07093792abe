"""AdaBoost's loss, on targets of ±1."""

import numpy as np
from scipy import special

from stagewise.jit import Array, kernel
from stagewise.losses.elementary import exp
from stagewise.losses.logistic import class_logs, logistic_probabilities
from stagewise.losses.rowwise import Formula, ScalarLoss


class Exponential(ScalarLoss):
    """`exp(-y * score)`, which is least where the score is half of the log-odds."""

    link = "half_logit"
    has_probabilities = True

    @property
    def formula(self) -> Formula:
        return Formula(_fill)

    def intercept(self, targets: Array, weights: Array | None, offsets: Array | None) -> Array:
        sides = [targets < 0, targets > 0]
        if offsets is None or not all(side.any() for side in sides):
            start = np.diff(class_logs(sides[1], weights, 2)) / 2
            return start if offsets is None else start - np.average(offsets, 1, weights)
        logs = -targets * offsets[0] + (0.0 if weights is None else np.log(weights))
        return np.diff([special.logsumexp(logs[side]) for side in sides]) / 2

    def probabilities(self, scores: Array) -> Array:
        return logistic_probabilities(2 * scores)


@kernel
def _fill(signs: Array, scores: Array, pairs: Array, losses: Array) -> None:
    for row in range(len(signs)):
        losses[row] = loss = exp(-signs[row] * scores[row])
        pairs[2 * row], pairs[2 * row + 1] = -signs[row] * loss, loss
