"""Rows as a loss sees them before any tree, with sums that do not depend on how they are parted."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total
from stagewise.losses.elementary import portable_exp, portable_log
from stagewise.partitions import Partitions, in_memory


class Labels(NamedTuple):
    """What is known of one part's rows."""

    targets: Array
    weights: Array | None
    offsets: Array | None
    """Of shape `(outputs, rows)`."""

    def scores(self, constants: Array) -> Array:
        """Return the raw scores that a constant for each output comes to."""
        offsets = np.zeros((1, len(self.targets))) if self.offsets is None else self.offsets
        return offsets + constants[:, np.newaxis]


Measure = Callable[[Labels], Iterable[Array]]
"""Gives some vectors, each with a number for every row of a part."""


@dataclass(frozen=True)
class PartitionedLabels:
    """All the rows, which may lie on several machines."""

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
        """The rows themselves, for a loss that is never fitted on a cluster."""
        [known] = self.parts.gather()
        return known

    def seen_as(self, view: Callable[[Labels], Labels]) -> Self:
        """Return the same rows with other targets or offsets."""
        return replace(self, parts=self.parts.map(view))

    def means(self, measure: Measure) -> Array:
        """Return the weighted mean of each vector."""

        def add_up(known: Labels) -> Array:
            return np.array([accumulate(values, known.weights) for values in measure(known)])

        return self._totals(add_up) / self.total_weight

    def largest(self, measure: Measure) -> Array:
        """Return the largest value of each vector."""
        found = self.parts.map(lambda known: np.array([own.max() for own in measure(known)]))
        return found.reduce(np.maximum)

    def mean_target(self) -> float:
        """Return the weighted mean of a vector of targets."""
        return float(self.means(lambda known: [known.targets])[0])

    def mean_offsets(self) -> Array | float:
        """Return each output's weighted mean offset."""
        return self.means(_offsets) if self.has_offsets else 0.0

    def log_mean_exps(self, measure: Measure) -> Array:
        """Return the log of the mean of the exponential of each vector, without overflow."""
        peaks = self.largest(measure)

        def shifted(known: Labels) -> Iterable[Array]:
            return map(portable_exp, map(np.subtract, measure(known), peaks))

        return peaks + portable_log(self.means(shifted))

    def class_weights(self, n_classes: int) -> Array:
        """Return each class's total weight, where the targets are class codes."""
        if not self.is_weighted:
            counts = self.parts.map(lambda known: np.bincount(known.targets, None, n_classes))
            return counts.reduce(np.add)

        def add_up(known: Labels) -> Array:
            assert known.weights is not None
            ends = np.bincount(known.targets, None, n_classes).cumsum()
            ordered = known.weights[np.argsort(known.targets, kind="stable")]
            return np.array([accumulate(own) for own in np.split(ordered, ends[:-1])])

        return self._totals(add_up)

    def _totals(self, add_up: Callable[[Labels], Array]) -> Array:
        return np.array(
            [total(accumulator) for accumulator in self.parts.map(add_up).reduce(np.add)]
        )


def _offsets(known: Labels) -> Array:
    assert known.offsets is not None
    return known.offsets
