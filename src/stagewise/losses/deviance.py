"""The deviances of positive quantities: Poisson, gamma, and Tweedie's between them.

The score is the log of the mean `m`. With a variance of `m**p`, the gradient is
`m**(1 - p) * (m - y)`, and the hessian is taken at its expectation, `m**(2 - p)`. A leaf's loss is
then least at exactly `log(1 - G / H)`, to which the Newton step `-G / H` is only a first guess.
"""

import copy
from typing import Self

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import Formula, ScalarLoss
from stagewise.losses.elementary import (
    SMALLEST,
    exp,
    log,
    portable_exp,
    portable_log,
    portable_log1p,
)
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.links import LogLink
from stagewise.params.declaration import between, declares_parameters, param

_CAUTION_OF_ZEROS = 9.0
_LOWEST_LEAF = -19.0
"""What rows that are all zero get, as in gbm, since their loss falls forever."""


class _Deviance(ScalarLoss):
    link = LogLink()
    refits_leaves = True
    gradient_scale = 2.0

    def check(self, targets: Array) -> None:
        name, takes_zero = self.names[0], self.variance_power < 2
        if outside := np.count_nonzero(targets < 0 if takes_zero else targets <= 0):
            raise ValueError(
                f"loss={name!r} needs y {'>=' if takes_zero else '>'} 0, but y has {outside:,} "
                f"values that are not, such as {targets.min():g}."
            )

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        if _are_all_zero(rows):
            raise ValueError(f"All {rows.count:,} values of y are zero, so its log has no mean.")
        return self

    def rescaled(self, rows: PartitionedLabels) -> Self:
        """Count curvature in typical positive targets, so the penalty is the same in any unit.

        Where most targets are zero a leaf rests on a few events, so it takes up to ten of them.
        """
        positive, mean = rows.means(lambda labels: [labels.targets > 0, labels.targets]).tolist()
        typical = mean / (positive or 1)
        scaled = copy.copy(self)
        caution = 1 + _CAUTION_OF_ZEROS * (1 - positive)
        scaled.derivative_unit = float(typical or 1) ** (self.variance_power - 2) / caution
        return scaled

    def intercept(self, rows: PartitionedLabels) -> Array:
        if _are_all_zero(rows):  # A fold may lack the few positive rows.
            return np.array([_LOWEST_LEAF])
        if not rows.has_offsets:
            return portable_log([rows.mean_target()])

        def expected_and_observed(labels: Labels) -> list[Array]:
            offsets = labels.scores(np.zeros(1))[0]
            logs = portable_log(labels.targets)
            return [(2 - self.variance_power) * offsets, (1 - self.variance_power) * offsets + logs]

        return np.diff(rows.log_mean_exps(expected_and_observed))

    def leaf_values(self, steps: Array) -> Array:
        return portable_log1p(np.maximum(steps, portable_exp(_LOWEST_LEAF) - 1))


def _are_all_zero(rows: PartitionedLabels) -> bool:
    return not rows.largest(lambda labels: [labels.targets]).any()


class Poisson(_Deviance):
    """For counts."""

    names, title = ("poisson",), "Poisson deviance"
    variance_power = 1.0

    def formula(self) -> Formula:
        return Formula(_poisson, self.derivative_unit)


class Gamma(_Deviance):
    """For positive amounts whose spread grows in step with their mean."""

    names, title = ("gamma",), "Gamma deviance"
    variance_power = 2.0
    has_constant_hessian = True

    def formula(self) -> Formula:
        return Formula(_gamma)


@declares_parameters
class Tweedie(_Deviance):
    """For amounts that are often zero."""

    tweedie_power: float = param(
        1.5,
        'The power of the mean that the variance follows under loss="tweedie". Near 1 it is like '
        '"poisson", and near 2 like "gamma".',
        between(1, 2),
    )

    names, title = ("tweedie",), "Tweedie deviance"

    def __post_init__(self) -> None:
        self.variance_power = float(self.tweedie_power)

    def formula(self) -> Formula:
        return Formula(_tweedie, self.variance_power, self.derivative_unit)


@kernel
def _poisson(targets: Array, scores: Array, pairs: Array, losses: Array, constants: Array) -> None:
    scale = constants[0]
    for row in range(len(targets)):
        losses[row] = targets[row] * (log(targets[row] + SMALLEST) - scores[row])
    for row in range(len(targets)):
        mean = exp(scores[row])
        pairs[2 * row], pairs[2 * row + 1] = scale * (mean - targets[row]), scale * mean
        losses[row] = 2.0 * (losses[row] + (mean - targets[row]))


@kernel
def _gamma(targets: Array, scores: Array, gradients: Array, losses: Array, _: Array) -> None:
    for row in range(len(targets)):
        losses[row] = scores[row] - log(targets[row] + SMALLEST)
    for row in range(len(targets)):
        gradients[row] = 1.0 - targets[row] * exp(-scores[row])
        losses[row] = 2.0 * (losses[row] - gradients[row])


@kernel
def _tweedie(targets: Array, scores: Array, pairs: Array, losses: Array, constants: Array) -> None:
    power, scale = constants[0], constants[1]
    low, high = 1.0 - power, 2.0 - power
    over_low, over_high = 2.0 / low, 2.0 / high
    for row in range(len(targets)):
        losses[row] = log(targets[row] + SMALLEST)
    for row in range(len(targets)):
        losses[row] = exp(high * losses[row]) * (over_low / high if targets[row] else 0.0)
    for row in range(len(targets)):
        observed, expected = targets[row] * exp(low * scores[row]), exp(high * scores[row])
        pairs[2 * row], pairs[2 * row + 1] = scale * (expected - observed), scale * expected
        losses[row] += expected * over_high - observed * over_low
