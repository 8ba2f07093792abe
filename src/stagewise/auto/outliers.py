"""Clips a target that lies far beyond all the others, such as -9999 for "unknown".

No fold can both learn from such a row and test what it learnt, yet under a loss that is not robust
it would decide the intercept, the rounds and the blend. Two such rows are left alone: held-out rows
can show whether the inputs explain them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.elementary import portable_exp

_WILD_RANGES, _WILD_RANGES_OF_AMOUNTS = 5.0, 50.0
"""How many times the others' range a wild target is beyond them. Amounts have long tails."""
_FEWEST_UNITS = 30


class _Extremes(NamedTuple):
    """For each target: the highest value, a unit that holds it, and the highest of the rest."""

    highest: Array
    units: Array
    second: Array

    @classmethod
    def of(cls, targets: Array, units: Array) -> "_Extremes":
        """Find those of `targets`, of shape `(n_rows, n_targets)`."""
        highest, holders = targets.max(axis=0), units[targets.argmax(axis=0)]
        others = (units[:, np.newaxis] != holders) | (targets < highest)
        return cls(highest, holders, targets.max(0, where=others, initial=-np.inf))

    def join(self, other: "_Extremes") -> "_Extremes":
        are_copies = (self.units == other.units) & (self.highest == other.highest)
        lower = np.where(are_copies, -np.inf, np.minimum(self.highest, other.highest))
        return _Extremes(
            np.maximum(self.highest, other.highest),
            np.where(self.highest >= other.highest, self.units, other.units),
            np.maximum(lower, np.maximum(self.second, other.second)),
        )


def clip_wild_targets(
    dataset: Dataset, loss: BaseLoss
) -> tuple[Dataset, list[tuple[float, float]]]:
    """Return a regressor's `dataset` with any wild target clipped, and each old and new value.

    Those values are net of any offset.
    """
    if loss.refit_needs_rows or dataset.n_units < _FEWEST_UNITS:  # A robust loss is safe.
        return dataset, []
    n_ranges = _WILD_RANGES_OF_AMOUNTS if loss.variance_power > 1 else _WILD_RANGES

    usual = np.reshape(dataset.labels.mean_offsets(), -1)

    def explain(partition: Dataset) -> tuple[Array | float, Array | float]:
        """Return the shift and the factor that each row's offset gives its targets."""
        if partition.offsets is None:
            return 0.0, 1.0
        if not loss.link.is_log_mean:
            return partition.offsets.T, 1.0
        # A large exposure explains a large count, but a tiny one must not make a count of 1 wild.
        return 0.0, portable_exp(np.maximum(partition.offsets.T - usual, 0.0))

    def adjust(partition: Dataset) -> Array:
        shift, factor = explain(partition)
        return (partition.targets.reshape(len(partition), -1) - shift) / factor

    def find(partition: Dataset) -> list[_Extremes]:
        targets = adjust(partition)
        return [_Extremes.of(sign * targets, partition.unit_keys) for sign in (1, -1)]

    partitions = dataset.partitioned().datasets.map(find)
    above, below = partitions.reduce(lambda *both: list(map(_Extremes.join, *both)))
    with np.errstate(over="ignore", invalid="ignore"):
        # A wild value at one end must not count towards the range that tests the other.
        reach = n_ranges * (above.second + below.second)
        is_wild = [(reach > 0) & (end.highest - end.second > reach) for end in (above, below)]
    changes = [
        (sign * float(end.highest[target]), sign * float(end.second[target]))
        for sign, end, wild in zip((1, -1), (above, below), is_wild, strict=True)
        for target in np.flatnonzero(wild)
    ]
    high, low = np.where(is_wild, [above.second, below.second], np.inf)

    def clip(partition: Dataset) -> Dataset:
        (shift, factor), adjusted = explain(partition), adjust(partition)
        limited = adjusted.clip(-low, high)
        clipped = partition.targets.reshape(len(partition), -1)
        clipped = np.where(limited == adjusted, clipped, limited * factor + shift)
        return replace(partition, targets=clipped.reshape(partition.targets.shape))

    if not changes:
        return dataset, []
    return dataset.map_labels(clip), changes
