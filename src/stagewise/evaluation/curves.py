"""How well a score separates one class from the rest: ROC, precision-recall and gains curves."""

import math

import numpy as np

from stagewise.evaluation.sampling import Estimate
from stagewise.jit import Array


class Curve:
    """The weight of a class's `members`, and of the other rows, from the highest score down.

    The curves turn only at the members' scores, so rows are counted in cells: one for each such
    score, and one for each gap. Only the members are sorted. scikit-learn sorts every row again for
    each class and metric, which is too slow for thousands of classes, and gives no sampling error.
    """

    def __init__(self, members: Array, scores: Array, weights: Array | None) -> None:
        self._members, levels = members, np.append(np.unique(-scores[members]), np.nan)
        above = levels[:-1].searchsorted(-scores)
        # Each cell has two places: for its other rows, and for its members.
        self._places = 4 * above + 2 * (levels[above] == -scores) + members
        shares = None if weights is None else weights / weights.max()
        counts = np.bincount(self._places, shares, 4 * len(levels)).reshape(-1, 2)
        self._misses, self._hits = counts.T / counts.sum()
        self.false_positives, self.true_positives = self._misses.cumsum(), self._hits.cumsum()
        self.prevalence, self._rest = self.true_positives[-1], self.false_positives[-1]
        self.is_defined = bool(self.prevalence and self._rest)

    @property
    def recall(self) -> Array:
        """The share of the members that are in each cell or above it."""
        return self.true_positives / self.prevalence

    @property
    def false_positive_rate(self) -> Array:
        return self.false_positives / self._rest

    @property
    def flagged(self) -> Array:
        """The share of all rows that are in each cell or above it."""
        return self.true_positives + self.false_positives

    @property
    def precision(self) -> Array:
        return self.true_positives / np.where(self.flagged > 0, self.flagged, 1)

    def auc(self) -> Estimate:
        """Return the chance that a member outranks another row, with ties as half."""
        if not self.is_defined:
            return Estimate(math.nan)
        beaten = 1 - self.false_positive_rate + self._misses / (2 * self._rest)
        beating = self.recall - self._hits / (2 * self.prevalence)
        area = min(float(self._hits @ beaten / self.prevalence), 1.0)
        return self._estimate(area, (beating - area) / self._rest, beaten - area)

    def average_precision(self) -> Estimate:
        """Return the members' mean precision, each at a threshold of its own score."""
        if not self.is_defined:
            return Estimate(math.nan)
        precision = self.precision
        mean = min(float(self._hits @ precision / self.prevalence), 1.0)
        # A row counts in the precision of each member that it ties with or outranks.
        slopes = self._hits / np.where(self.flagged > 0, self.flagged, 1)
        lost, gained = ((slopes * part)[::-1].cumsum()[::-1] for part in (precision, 1 - precision))
        return self._estimate(mean, -lost / self.prevalence, precision + gained - mean)

    def ks(self) -> Estimate:
        """Return the Kolmogorov-Smirnov distance between the members' scores and the others'."""
        if not self.is_defined:
            return Estimate(math.nan)
        recall, rate = self.recall, self.false_positive_rate
        at = int(np.abs(recall - rate).argmax())
        is_above, gap = np.arange(len(rate)) <= at, abs(float(recall[at] - rate[at]))
        return self._estimate(gap, (rate[at] - is_above) / self._rest, is_above - recall[at])

    def _estimate(self, value: float, of_others: Array, of_members: Array) -> Estimate:
        """Give each row its cell's influence. `of_members` is yet to be divided by their share."""
        by_place = np.column_stack([of_others, of_members / self.prevalence]).ravel()
        return Estimate(value, by_place[self._places], self._members)
