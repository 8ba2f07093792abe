"""What the losses of times to an event share. A row's target is its time, then 1 for an event."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions
from stagewise.losses.base import BaseLoss, Objective, ScoredTargets, Visit
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.links import SurvivalLink
from stagewise.threads import Threads

Curve = Mapping[str, Array]
"""The fitted vectors that, with a row's score, give its survival curve."""


class SurvivalLoss(BaseLoss):
    """A loss of times that may be censored on the right."""

    tasks = ("survival",)
    link = SurvivalLink()
    risk_sign: float
    """What turns a score into a number that is higher where the event comes earlier."""

    @property
    @abstractmethod
    def description(self) -> str:
        """What the loss is, in a sentence of a report."""

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        if not rows.whole.targets[:, 1].any():
            raise ValueError(
                f"y has no events: all {rows.count:,} rows that have weight are censored. Its "
                "second column must be 1 or True where the event was seen."
            )
        return self

    def strata(self, targets: Array) -> Array:
        return targets[:, 1].astype(np.intp)

    @abstractmethod
    def fit_curve(self, sample: ScoredTargets) -> Curve:
        """Fit the baseline hazard or the scale to the scores of a finished model."""

    @abstractmethod
    def is_valid_curve(self, curve: Curve) -> bool:
        """Say whether `fit_curve` could have given `curve`, if its vectors are finite."""

    @abstractmethod
    def survival(self, scores: Array, times: Array, curve: Curve) -> Array:
        """Return the chance of outlasting each of `times`, of shape (len(scores), len(times))."""

    @abstractmethod
    def predict_outcome(self, scores: Array, curve: Curve) -> Array:
        """Turn `scores`, of shape (n_rows,), into what the estimator's `predict` returns."""

    @abstractmethod
    def model_and_null_loss(
        self, sample: ScoredTargets, offsets: Array | None, curve: Curve
    ) -> tuple[float, float]:
        """Return a finished model's mean loss on some rows, and that of their best constant.

        The constant is added to any `offsets`, of shape (1, n_rows).
        """


class HazardObjective(Objective):
    """Proportional hazards. `mean_loss` finds the baseline hazard, which the derivatives need."""

    @abstractmethod
    def mean_loss(self, scores: Array, threads: Threads) -> float: ...

    @abstractmethod
    def fill_block(self, scores: Array, rows: slice, pairs: Array) -> None:
        """Write the gradient and hessian of each of `rows` to the flat array `pairs`."""

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        def fill(rows: slice, worker: int) -> None:
            self.fill_block(scores[0], rows, derivatives[0, rows].ravel())
            if visit is not None:
                visit(rows, worker)

        loss = self.mean_loss(scores, threads)
        threads.map(fill, self._blocks, self._is_parallel)
        return loss


def split_targets(targets: Array) -> tuple[Array, Array]:
    """Return the times and the events, as the one type of array that kernels meet."""
    times, events = np.array(targets.T, np.float64, order="C")
    return times, events


def subsample_by_event(events: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Return up to `size` events and `size` censored rows, with weights that stand for all rows.

    It is stratified sampling along the cumulative weight, so whole weights act as repeated rows.
    """

    def draw(rows: Array) -> tuple[Array, Array]:
        ends = weights[rows].cumsum()
        if not len(rows) or max(len(rows), ends[-1]) <= size:
            return rows, weights[rows]
        stretch = ends[-1] / size
        marks = (np.arange(size) + random_fractions(0, size)) * stretch
        return rows[np.searchsorted(ends[:-1], marks)], np.full(size, stretch)

    parts = draw(np.flatnonzero(events == 0)), draw(np.flatnonzero(events))
    rows, shares = map(np.concatenate, zip(*parts, strict=True))
    return rows, shares
