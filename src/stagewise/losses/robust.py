"""Losses that grow only linearly with a large error: absolute, quantile and Huber's.

They have too little curvature for a Newton step. Trees fit their gradients by least squares, and
each leaf then takes the value that minimises its rows' loss.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import Formula, LeafAssignment, ScalarLoss, ScoredTargets
from stagewise.losses.groups import AnyGroups, Groups, fit_each_leaf, join_parts, one_group
from stagewise.losses.huber_centres import huber_centres
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.selection import quantiles
from stagewise.params.declaration import AUTO, Kind, between, declares_parameters, number, param
from stagewise.params.limits import MAX_TARGETS

_MIN_SAMPLES_LEAF, _ROWS_BEYOND_A_LEAF = 16, 5
_LEVEL = between(0, 1)


def _are_levels(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray) and np.ndim(value) == 1
    are_levels = is_list and all(map(_LEVEL.accepts, value))
    return are_levels and 0 < len(set(value)) == len(value) <= MAX_TARGETS


class RobustLoss(ScalarLoss):
    """A loss whose leaves take a centre of their residuals."""

    has_constant_hessian = refits_leaves = refit_needs_rows = True
    is_distributable = True

    @abstractmethod
    def centres(self, groups: AnyGroups) -> Array:
        """Return the value that minimises each group's loss."""

    def default_params(self) -> dict[str, Any]:
        # Trees isolate outliers, whose gradients never change, so a small leaf would follow them.
        return {"l2_regularization": 0.0, "min_samples_leaf": _MIN_SAMPLES_LEAF}

    def intercept(self, rows: PartitionedLabels) -> Array:
        return self.centres(join_parts(rows.parts.map(_group_residuals)))

    def fit_leaves(self, sample: ScoredTargets, output: int, leaves: LeafAssignment) -> Array:
        return fit_each_leaf(sample, leaves, self.centres) * leaves.shrinkage

    def largest_move(self, sample: ScoredTargets, output: int) -> float:
        return 1e3 * float(np.abs(sample.targets - sample.scores[0]).max())


class _Pinball(RobustLoss):
    @property
    @abstractmethod
    def level(self) -> float:
        """The share of the targets that should lie below."""

    def default_params(self) -> dict[str, Any]:
        # The quantile of a leaf with hardly a row beyond it falls short.
        needed = math.ceil(_ROWS_BEYOND_A_LEAF / min(self.level, 1 - self.level))
        return super().default_params() | {"min_samples_leaf": max(_MIN_SAMPLES_LEAF, needed)}

    def formula(self) -> Formula:
        return Formula(_pinball, self.level, self.gradient_scale)

    def centres(self, groups: AnyGroups) -> Array:
        return quantiles(groups, self.level)

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        """Take a weighted quantile of the steps at which each row's residual changes sign."""
        moving = np.flatnonzero(direction)
        if not len(moving):
            return 0.0
        speeds = direction[moving]
        weights = np.abs(speeds) * (1.0 if sample.weights is None else sample.weights[moving])
        level = np.average(np.where(speeds > 0, self.level, 1 - self.level), weights=weights)
        kinks = (sample.targets - sample.scores[0])[moving] / speeds
        return max(0.0, float(quantiles(one_group(kinks, weights), level)[0]))


class AbsoluteError(_Pinball):
    """`abs(y - score)`, which is least at the median. It is twice that quantile's loss."""

    names = ("absolute_error",)
    level = 0.5
    gradient_scale = 2.0


@declares_parameters
class Quantile(_Pinball):
    """The pinball loss, which is least where a share `quantile` of the targets is below."""

    quantile: Any = param(
        0.5,
        'The level that loss="quantile" predicts. A list gives columns that never cross.',
        _LEVEL,
        Kind(f"a list of up to {MAX_TARGETS:,} different ones", _are_levels),
    )

    names, title = ("quantile",), "Pinball loss"

    @property
    def level(self) -> float:
        return float(self.quantile)


@declares_parameters
class Huber(RobustLoss):
    """Half of the squared error up to `huber_delta`, and a straight line from there."""

    huber_delta: Any = param(
        "auto",
        'The error beyond which loss="huber" grows linearly. "auto" is the median distance of y '
        "from its median.",
        number(allow_zero=False),
        AUTO,
    )

    names, title = ("huber",), "Huber loss"

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        if self.huber_delta != "auto":
            return replace(self, huber_delta=float(self.huber_delta))
        median = quantiles(join_parts(rows.parts.map(_group_residuals)), 0.5)
        group = join_parts(rows.parts.map(partial(_group_deviations, median)))
        return replace(self, huber_delta=float(quantiles(group, 0.5)[0]) or 1.0)

    def formula(self) -> Formula:
        return Formula(_huber, float(self.huber_delta))

    def centres(self, groups: AnyGroups) -> Array:
        return huber_centres(groups, self.huber_delta)


def _group_residuals(labels: Labels) -> Groups:
    targets, weights, offsets = labels
    return one_group(targets if offsets is None else targets - offsets[0], weights)


def _group_deviations(median: Array, labels: Labels) -> Groups:
    deviations, weights = np.abs(_group_residuals(labels).values - median), labels.weights
    # Rows at the median say nothing of the scale, and may be most of them.
    apart = np.flatnonzero(deviations)
    return one_group(deviations[apart], None if weights is None else weights[apart])


@kernel
def _pinball(
    targets: Array, scores: Array, gradients: Array, losses: Array, constants: Array
) -> None:
    level, scale = constants[0], constants[1]
    for row in range(len(targets)):
        excess = scores[row] - targets[row]
        gradients[row] = (1.0 - level) * (excess > 0.0) - level * (excess < 0.0)
        losses[row] = scale * gradients[row] * excess


@kernel
def _huber(
    targets: Array, scores: Array, gradients: Array, losses: Array, constants: Array
) -> None:
    delta = constants[0]
    for row in range(len(targets)):
        excess = scores[row] - targets[row]
        capped = excess if excess < delta else delta
        gradients[row] = capped = capped if capped > -delta else -delta
        losses[row] = capped * (excess - capped / 2)
