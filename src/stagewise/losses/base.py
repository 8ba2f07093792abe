"""What every loss provides."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import optimize

from stagewise.jit import Array

_LARGEST_MOVE = 40.0


class Sample(NamedTuple):
    """Rows as a loss sees them."""

    targets: Array
    """Numbers, or class codes from 0."""
    scores: Array
    """Raw scores, of shape `(outputs, rows)`."""
    weights: Array | None


class Loss(ABC):
    """A loss of raw scores. It owns its derivatives, starting value, line search and link."""

    methods: ClassVar[tuple[str, ...]] = ("newton", "friedman", "line_search")
    """The methods that can minimise it; the first is its default."""
    has_constant_hessian: ClassVar[bool] = False
    """Whether every hessian is one, in which case none is stored."""
    has_probabilities: ClassVar[bool] = False
    gradient_scale: ClassVar[float] = 1.0
    """What the gradients must be multiplied by to be the loss's own."""

    def __init__(self, n_classes: int = 0) -> None:
        self.n_classes = n_classes
        self.n_outputs = n_classes if n_classes > 2 else 1

    @abstractmethod
    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        """Return the losses of the rows from `start` on, one for each float64 target.

        Each row's unweighted gradient goes to `derivatives[output, row]`, followed by its hessian
        unless that is constant.
        """

    @abstractmethod
    def plain_intercept(self, targets: Array, weights: Array | None) -> Array:
        """Return each output's starting score for rows without offsets."""

    def intercept(self, targets: Array, weights: Array | None, offsets: Array | None) -> Array:
        """Return each output's starting score: the constant that minimises the loss."""
        start = self.plain_intercept(targets, weights)
        if offsets is None:
            return start

        def objective(constant: Array) -> tuple[float, Array]:
            losses, gradients = self.evaluate(targets, offsets + constant[:, np.newaxis])
            return np.average(losses, weights=weights), np.average(gradients, 1, weights)

        start = start - np.average(offsets, 1, weights)
        options = {"ftol": 0.0, "gtol": 1e-12}
        found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        return np.asarray(found.x)

    def best_step(self, sample: Sample, output: int, direction: Array) -> float:
        """Return the smallest step `>= 0` along `direction` that minimises the loss."""
        weighted = direction if sample.weights is None else direction * sample.weights
        scores = sample.scores.copy()

        def slope(step: float) -> float:
            scores[output] = sample.scores[output] + step * direction
            return float((self.evaluate(sample.targets, scores)[1][output] * weighted).sum())

        if slope(0.0) >= 0:
            return 0.0
        # A tree that separates the classes lowers the loss forever, ever less.
        limit = _LARGEST_MOVE / float(np.abs(direction).max())
        return limit if slope(limit) <= 0 else float(optimize.brentq(slope, 0.0, limit))

    def probabilities(self, scores: Array) -> Array:
        """Turn scores of shape `(outputs, rows)` into probabilities of shape `(rows, classes)`."""
        raise TypeError(f"{type(self).__name__} gives no probabilities.")

    def new_derivatives(self, n_rows: int) -> Array:
        """Return room for `differentiate` to write to."""
        return np.empty((self.n_outputs, n_rows, 1 if self.has_constant_hessian else 2))

    def evaluate(self, targets: Array, scores: Array) -> tuple[Array, Array]:
        """Return each row's loss, and the gradients in the shape of `scores`."""
        derivatives = self.new_derivatives(scores.shape[1])
        targets, scores = targets.astype(np.float64), np.ascontiguousarray(scores)
        return self.differentiate(targets, scores, 0, derivatives), derivatives[..., 0]
