"""What the losses of times to an event share. A row's target is its time, then 1 for an event."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions
from stagewise.losses.base import BaseLoss, ScoredTargets
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.links import SurvivalLink

Learnt = Mapping[str, Array]
"""The vectors that, beside a score, decide a survival curve."""

BLOCK_ROWS, PARALLEL_FROM_ROWS = 2**15, 50_000
"""Blocks are fixed, so that a loss is added up in the same order on any number of threads."""


class SurvivalLoss(BaseLoss):
    """A loss of times that may be censored on the right."""

    tasks = ("survival",)
    link = SurvivalLink()
    risk_sign: float
    """What turns a score into a number that is higher where the event comes earlier."""

    @property
    @abstractmethod
    def meaning(self) -> str:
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
    def learn(self, sample: ScoredTargets) -> Learnt:
        """Return what the curves need, from the scores that a finished model gives some rows."""

    @abstractmethod
    def can_use(self, learnt: Learnt) -> bool:
        """Say whether `learn` could have returned some finite vectors, none of which is empty."""

    @abstractmethod
    def survival(self, scores: Array, times: Array, learnt: Learnt) -> Array:
        """Return, for each of a vector of scores, the chance of outlasting each time."""

    @abstractmethod
    def forecast(self, scores: Array, learnt: Learnt) -> Array:
        """Turn a vector of scores into what `predict` returns."""

    @abstractmethod
    def measure(
        self, sample: ScoredTargets, offsets: Array | None, learnt: Learnt
    ) -> tuple[float, float]:
        """Return a finished model's mean loss on some rows, and that of their best constant.

        The constant is added to any `offsets`, of shape (1, n_rows).
        """


def split_targets(targets: Array) -> tuple[Array, Array]:
    """Return the times and the events, as the one type of array that kernels meet."""
    times, events = np.array(targets.T, np.float64, order="C")
    return times, events


def draw_panel(events: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Return up to so many events and so many censored rows, and weights that stand for all.

    Each comes from its own equal stretch of weight, so whole weights draw as copies would.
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
