"""Targets, weights and offsets, with exact sums that do not depend on how rows are partitioned."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total
from stagewise.losses.elementary import portable_exp, portable_log
from stagewise.partitions import Partitions, in_memory


class Labels(NamedTuple):
    """The targets, weights and offsets of one partition's rows."""

    targets: Array
    weights: Array | None
    offsets: Array | None
    """Of shape (n_outputs, n_rows)."""

    def scores(self, constants: Array) -> Array:
        """Return the offsets plus `constants`, which has one for each output."""
        offsets = np.zeros((1, len(self.targets))) if self.offsets is None else self.offsets
        return offsets + constants[:, np.newaxis]


RowValues = Callable[[Labels], Iterable[Array]]
"""Computes some vectors, each of shape (n_rows,), from the labels of a partition."""


@dataclass(frozen=True)
class PartitionedLabels:
    """The labels of all the rows, which may lie on several machines."""

    parts: Partitions[Labels]
    count: int
    total_weight: float
    is_weighted: bool
    has_offsets: bool

    @classmethod
    def of(cls, targets: Array, weights: Array | None, offsets: Array | None) -> Self:
        """Return rows that are in memory."""
        weight = len(targets) if weights is None else total(accumulate(weights))
        parts = in_memory(Labels(targets, weights, offsets))
        return cls(parts, len(targets), weight, weights is not None, offsets is not None)

    @property
    def whole(self) -> Labels:
        """The rows themselves, for a loss that is not distributable."""
        [labels] = self.parts.gather()
        return labels

    def map(self, function: Callable[[Labels], Labels]) -> Self:
        """Return the same rows with the targets or offsets that `function` gives each partition."""
        return replace(self, parts=self.parts.map(function))

    def means(self, row_values: RowValues) -> Array:
        """Return the weighted mean of each vector of `row_values`."""

        def add_up(labels: Labels) -> Array:
            return np.array([accumulate(values, labels.weights) for values in row_values(labels)])

        return self._totals(add_up) / self.total_weight

    def largest(self, row_values: RowValues) -> Array:
        """Return the largest value of each vector of `row_values`."""
        found = self.parts.map(lambda labels: np.array([one.max() for one in row_values(labels)]))
        return found.reduce(np.maximum)

    def mean_target(self) -> float:
        """Return the weighted mean of a vector of targets."""
        return float(self.means(lambda labels: [labels.targets])[0])

    def mean_offsets(self) -> Array | float:
        """Return each output's weighted mean offset."""
        return self.means(_offsets) if self.has_offsets else 0.0

    def mean_residual(self) -> Array:
        """Return the mean of what the offsets leave of the targets, as one output's intercept."""
        return np.array([self.mean_target()]) - self.mean_offsets()

    def log_mean_exps(self, row_values: RowValues) -> Array:
        """Return `log(mean(exp(vector)))` for each vector of `row_values`, without overflow."""
        peaks = self.largest(row_values)

        def shifted(labels: Labels) -> Iterable[Array]:
            return map(portable_exp, map(np.subtract, row_values(labels), peaks))

        return peaks + portable_log(self.means(shifted))

    def class_weights(self, n_classes: int) -> Array:
        """Return each class's total weight, where the targets are class codes."""
        if not self.is_weighted:
            counts = self.parts.map(lambda labels: np.bincount(labels.targets, None, n_classes))
            return counts.reduce(np.add)

        def add_up(labels: Labels) -> Array:
            assert labels.weights is not None
            ends = np.bincount(labels.targets, None, n_classes).cumsum()
            ordered = labels.weights[np.argsort(labels.targets, kind="stable")]
            return np.array([accumulate(one) for one in np.split(ordered, ends[:-1])])

        return self._totals(add_up)

    def _totals(self, add_up: Callable[[Labels], Array]) -> Array:
        accumulators = self.parts.map(add_up).reduce(np.add)
        return np.array([total(accumulator) for accumulator in accumulators])


def _offsets(labels: Labels) -> Array:
    assert labels.offsets is not None
    return labels.offsets
