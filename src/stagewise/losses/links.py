"""Link functions, as in a generalised linear model: how a raw score relates to a prediction."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.elementary import exp, portable_exp

Value = TypeVar("Value")


class Functions(NamedTuple, Generic[Value]):
    """What inverse links are written in: for NumPy arrays, ONNX tensors or SQL expressions."""

    exp: Callable[[Value], Value]
    logistic: Callable[[Value], Value]


NUMPY: Functions[Array] = Functions(portable_exp, lambda odds: 1 / (1 + portable_exp(-odds)))


class Link:
    """The identity link, under which a raw score is the prediction, and the base of the others."""

    name = "identity"
    """What `stagewise.Loss.link` and a model file call it."""
    scale = 1.0
    """What raw scores are multiplied by before `inverse` is applied."""
    is_log_mean = False
    """Whether a raw score is the log of the target's mean, so that an exposure can multiply it."""
    has_probabilities = False
    is_multinomial = False
    """Whether several classes' probabilities are the softmax of their scores. Otherwise each class
    has its `inverse`, and those are divided by their sum."""

    def inverse(self, scores: Value, functions: Functions[Value]) -> Value:
        """Apply the inverse link to each of the `scores`, which are already times `scale`."""
        return scores

    def probabilities(self, scores: Array) -> Array:
        """Turn `scores` of shape (n_outputs, n_rows) into probabilities, (n_rows, n_classes)."""
        raise TypeError(f"The {self.name} link gives no probabilities.")


class LogLink(Link):
    """A raw score is the log of the mean."""

    name = "log"
    is_log_mean = True

    def inverse(self, scores: Value, functions: Functions[Value]) -> Value:
        return functions.exp(scores)


class SurvivalLink(LogLink):
    """A raw score is the log of a relative hazard or of a median time, up to a fitted constant."""

    name = "log_survival"
    is_log_mean = False


class LogitLink(Link):
    """A raw score is the log-odds. With more than two classes, the scores go through a softmax."""

    name = "logit"
    has_probabilities = is_multinomial = True

    def inverse(self, scores: Value, functions: Functions[Value]) -> Value:
        return functions.logistic(scores)

    def probabilities(self, scores: Array) -> Array:
        n_outputs, n_rows = scores.shape
        fill, n_classes = (_fill_logistic, 2) if n_outputs == 1 else (_fill_softmax, n_outputs)
        probabilities = np.empty((n_rows, n_classes))
        fill(np.ascontiguousarray(scores), probabilities)
        return probabilities


class HalfLogitLink(LogitLink):
    """A raw score is half of the log-odds of one class against the rest, as in AdaBoost."""

    name = "half_logit"
    scale = 2.0
    is_multinomial = False

    def probabilities(self, scores: Array) -> Array:
        return super().probabilities(self.scale * scores)


@kernel
def _fill_logistic(scores: Array, probabilities: Array) -> None:
    flat = probabilities.flat
    for row in range(len(probabilities)):
        flat[2 * row] = 1.0 / (1.0 + exp(scores[0, row]))
        flat[2 * row + 1] = 1.0 / (1.0 + exp(-scores[0, row]))


@kernel
def _fill_softmax(scores: Array, probabilities: Array) -> None:
    n_classes, flat = len(scores), probabilities.flat
    for row in range(len(probabilities)):
        highest = -np.inf
        for output in range(n_classes):
            highest = max(highest, scores[output, row])
        for output in range(n_classes):
            probabilities[row, output] = scores[output, row] - highest
    for place in range(probabilities.size):
        flat[place] = exp(flat[place])
    for row in range(len(probabilities)):
        total = 0.0
        for output in range(n_classes):
            total += probabilities[row, output]
        for output in range(n_classes):
            probabilities[row, output] /= total
