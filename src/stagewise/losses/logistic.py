"""Log loss: logistic for two classes, softmax for more."""

import numpy as np
import scipy  # It loads `optimize`, which is slow, on first use.

from stagewise.jit import Array, kernel
from stagewise.losses.base import Formula, RowLoss
from stagewise.losses.elementary import exp, log, portable_log
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.links import LogitLink


class LogLoss(RowLoss):
    """Minus the log of the probability given to the true class."""

    names, tasks = ("log_loss",), ("classification",)
    link = LogitLink()

    def __init__(self, n_classes: int) -> None:
        self.n_classes, self.supports_vector_leaves = n_classes, n_classes > 2
        self.n_outputs = n_classes if n_classes > 2 else 1

    def formula(self) -> Formula:
        return Formula(_logistic if self.n_outputs == 1 else _softmax)

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        losses, pairs = np.empty(len(targets)), derivatives.reshape(len(derivatives), -1)
        if self.n_outputs == 1:
            _logistic(targets, scores[0, start:], pairs[0, 2 * start :], losses, np.empty(0))
        else:
            _softmax(targets, scores, pairs, start, losses, np.empty(2 * len(targets)))
        return losses

    def intercept(self, rows: PartitionedLabels) -> Array:
        logs = class_logs(rows, self.n_classes)
        start = np.diff(logs) if self.n_outputs == 1 else logs - logs.mean()
        return minimise_intercept(self, rows, start) if rows.has_offsets else start

    def strata(self, targets: Array) -> Array:
        return targets


def class_logs(rows: PartitionedLabels, n_classes: int) -> Array:
    """Return the log of each class's weight. A fold may lack one, which counts as half a row."""
    totals = rows.class_weights(n_classes)
    return portable_log(np.where(totals > 0, totals, rows.total_weight / rows.count / 2))


def minimise_intercept(loss: RowLoss, rows: PartitionedLabels, guess: Array) -> Array:
    """Search for the classes' best constant scores, from a `guess` that ignores any offsets."""

    def objective(constants: Array) -> tuple[float, Array]:
        def row_values(labels: Labels) -> list[Array]:
            losses, gradients = loss.evaluate(labels.targets, labels.scores(constants))
            return [losses, *gradients]

        means = rows.means(row_values)
        return means[0], means[1:]

    start, options = guess - rows.mean_offsets(), {"ftol": 0.0, "gtol": 1e-12}
    found = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(found.x)


@kernel
def _logistic(targets: Array, scores: Array, pairs: Array, losses: Array, _: Array) -> None:
    for row in range(len(targets)):
        losses[row] = exp(-abs(scores[row]))
    for row in range(len(targets)):  # Two short loops overlap their rows better than a long one.
        sign = 2.0 * targets[row] - 1.0
        margin, odds = sign * scores[row], losses[row]  # The less likely class's, so none cancel.
        likelier = 1.0 / (1.0 + odds)
        pairs[2 * row] = -sign * (likelier if margin < 0.0 else odds * likelier)
        pairs[2 * row + 1] = odds * likelier * likelier
        losses[row] = log(1.0 + odds) - (margin if margin < 0.0 else 0.0)


@kernel
def _softmax(
    targets: Array, scores: Array, derivatives: Array, start: int, losses: Array, buffer: Array
) -> None:
    n_classes, n_rows = len(scores), len(targets)
    highest, total = buffer[:n_rows], buffer[n_rows:]
    for row in range(n_rows):
        highest[row], total[row] = -np.inf, 0.0
    for output in range(n_classes):
        class_scores = scores[output, start:]
        for row in range(n_rows):
            highest[row] = class_scores[row] if class_scores[row] > highest[row] else highest[row]
    for output in range(n_classes):  # Each class's odds wait in the place of its derivatives.
        class_scores, odds = scores[output, start:], derivatives[output, 2 * start :]
        for row in range(n_rows):
            odds[row] = class_scores[row] - highest[row]
        for row in range(n_rows):
            odds[row] = exp(odds[row])
        for row in range(n_rows):
            total[row] += odds[row]
    for row in range(n_rows):
        losses[row], total[row] = log(total[row]), 1.0 / total[row]
    for row in range(n_rows):
        losses[row] += highest[row] - scores[int(targets[row]), start + row]
    # Friedman's factor: K scores have only K - 1 degrees of freedom, so each takes a shorter step.
    factor = n_classes / (n_classes - 1)
    for output in range(n_classes):
        pairs, probabilities = derivatives[output, 2 * start :], highest
        for row in range(n_rows):
            probabilities[row] = pairs[row] * total[row]
        for row in range(n_rows):
            probability = probabilities[row]
            pairs[2 * row] = probability - (1.0 if targets[row] == output else 0.0)
            pairs[2 * row + 1] = factor * probability * (1.0 - probability)
