"""AdaBoost's loss, on targets of ±1."""

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import Formula, ScalarLoss
from stagewise.losses.elementary import exp
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.links import HalfLogitLink
from stagewise.losses.logistic import class_logs


class Exponential(ScalarLoss):
    """`exp(-y * score)`, which is least where the score is half of the log-odds."""

    names, tasks = ("exponential",), ("classification",)
    link = HalfLogitLink()

    def formula(self) -> Formula:
        return Formula(_fill)

    def intercept(self, rows: PartitionedLabels) -> Array:
        def by_side(labels: Labels) -> list[Array]:
            exponents = -labels.targets * labels.scores(np.zeros(1))[0]
            return [np.where(labels.targets == sign, exponents, -np.inf) for sign in (-1, 1)]

        if rows.has_offsets and np.isfinite(rows.largest(by_side)).all():
            return np.diff(rows.log_mean_exps(by_side)) / 2
        classes = rows.map(lambda labels: labels._replace(targets=labels.targets > 0))
        return np.diff(class_logs(classes, 2)) / 2 - rows.mean_offsets()


@kernel
def _fill(signs: Array, scores: Array, pairs: Array, losses: Array, _: Array) -> None:
    for row in range(len(signs)):
        losses[row] = loss = exp(-signs[row] * scores[row])
        pairs[2 * row], pairs[2 * row + 1] = -signs[row] * loss, loss
