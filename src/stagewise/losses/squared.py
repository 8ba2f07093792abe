"""Squared error, and the base of the losses that treat classes as one-vs-rest targets of ±1."""

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import Loss, Sample


class MeanStartLoss(Loss):
    """A loss that fits each output to numeric targets of its own, starting from their mean."""

    has_constant_hessian = True

    def output_targets(self, targets: Array, output: int) -> Array:
        """Return the targets themselves, or +1 for an output's class and -1 for the others."""
        if not self.n_classes:
            return np.asarray(targets, np.float64)
        return (targets == (output if self.n_outputs > 1 else 1)) * 2.0 - 1.0

    def plain_intercept(self, targets: Array, weights: Array | None) -> Array:
        outputs = (self.output_targets(targets, output) for output in range(self.n_outputs))
        return np.array([np.average(values, weights=weights) for values in outputs])

    def intercept(self, targets: Array, weights: Array | None, offsets: Array | None) -> Array:
        start = self.plain_intercept(targets, weights)
        return start if offsets is None else start - np.average(offsets, 1, weights)


class SquaredError(MeanStartLoss):
    """`(y - score)**2`. The derivatives are those of half of it, so a gradient is a residual."""

    gradient_scale = 2.0

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        losses = np.zeros(len(targets))
        for output in range(self.n_outputs):
            values = self.output_targets(targets, output)
            _differentiate(values, scores[output, start:], derivatives[output, start:, 0], losses)
        return losses

    def best_step(self, sample: Sample, output: int, direction: Array) -> float:
        residuals = self.output_targets(sample.targets, output) - sample.scores[output]
        weighted = direction if sample.weights is None else direction * sample.weights
        curvature = float((weighted * direction).sum())
        return max(0.0, float((weighted * residuals).sum()) / curvature) if curvature else 0.0


@kernel
def _differentiate(targets: Array, scores: Array, gradients: Array, losses: Array) -> None:
    for row in range(len(targets)):
        gradients[row] = gradient = scores[row] - targets[row]
        losses[row] += gradient * gradient
