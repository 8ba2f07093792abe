"""Squared error."""

from stagewise.jit import Array, kernel
from stagewise.losses.base import Formula, ScalarLoss, ScoredTargets
from stagewise.losses.labels import PartitionedLabels


class SquaredError(ScalarLoss):
    """`(y - score)**2`. The derivatives are those of half of it, so a gradient is a residual."""

    names, tasks = ("squared_error", "squared_loss", "ls"), ("regression", "classification")
    has_constant_hessian = True
    gradient_scale = 2.0

    def formula(self) -> Formula:
        return Formula(_fill)

    def intercept(self, rows: PartitionedLabels) -> Array:
        return rows.mean_residual()

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        residuals = sample.targets - sample.scores[0]
        weighted = direction if sample.weights is None else direction * sample.weights
        curvature = float((weighted * direction).sum())
        return max(0.0, float((weighted * residuals).sum()) / curvature) if curvature else 0.0


@kernel
def _fill(targets: Array, scores: Array, gradients: Array, losses: Array, _: Array) -> None:
    for row in range(len(targets)):
        gradients[row] = gradient = scores[row] - targets[row]
        losses[row] = gradient * gradient
