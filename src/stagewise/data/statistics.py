"""Target statistics, which stand in for a column with too many levels to split on directly.

A level's statistic is the mean residual of its rows, shrunk towards zero. So that no training row
sees its own target, rows are dealt into buckets at random and each sees only earlier buckets.
Values are rounded to a grid on which their sums are exact, so parts can be added in any order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stagewise.data.buckets import Buckets, Cells, deal_buckets, look_back, merge_cells
from stagewise.data.weights import find_anchor, on_grid
from stagewise.jit import Array, kernel
from stagewise.jit.sums import enter, total
from stagewise.parts import Parts, in_memory
from stagewise.threads import blocks

_PRIOR_WEIGHT = 1.0
_MOST_STATISTICS, _MOST_SUMS_AT_ONCE = 32, 2**18
LEAST_EVIDENCE = 3.5
"""In standard deviations above chance."""
_TRUSTED_LEVELS, _TRUSTED_ROWS_PER_LEVEL = 255, 100


class Sizes(NamedTuple):
    """How large some rows' weighted residuals are, for each output."""

    largest: Array
    ledgers: Array
    """Of their absolute values."""
    n_rows: int

    def join(self, other: "Sizes") -> "Sizes":
        """Return the sizes of both sets of rows together."""
        largest = np.maximum(self.largest, other.largest)
        return Sizes(largest, self.ledgers + other.ledgers, self.n_rows + other.n_rows)


@dataclass(frozen=True)
class Evidence:
    """What the training rows, or one part of them, say about the target."""

    find_residuals: Callable[[], Array]
    """Returns the residuals before any tree, in the shape `(outputs, rows)`."""
    weights: Array | None
    key: int
    first: int = 0
    """The position of the first of these rows among them all."""

    @cached_property
    def weighted_residuals(self) -> Array:
        residuals = self.find_residuals()
        return np.ascontiguousarray(residuals if self.weights is None else residuals * self.weights)

    @cached_property
    def buckets(self) -> Buckets:
        return deal_buckets(self.key, self.first, self.weighted_residuals.shape[1])

    @cached_property
    def sizes(self) -> Sizes:
        sizes = np.abs(self.weighted_residuals)
        return Sizes(sizes.max(axis=1), np.array(list(map(enter, sizes))), sizes.shape[1])

    def pooled(self) -> "PooledEvidence":
        """Return it as the evidence of all the rows."""
        weights = self.weights
        return PooledEvidence(in_memory(self), 0.0 if weights is None else total(enter(weights)))


class Statistics(NamedTuple):
    """A row of counts, then rows of statistics: for each level, and for each training row."""

    tables: Array
    seen: Parts[Array]


@dataclass(frozen=True)
class PooledEvidence:
    """The evidence of all the parts. Its methods take the code of each row's level, by part."""

    parts: Parts[Evidence]
    total_weight: float

    def choose_outputs(self, codes: Parts[Array], size: int) -> list[int]:
        """Return the outputs that deserve a statistic. A column that gets none is a mere id.

        Levels with plenty of rows are always kept, since they may matter only beside other columns.
        """
        largest, _, n_rows = self._sizes
        trusted = size <= _TRUSTED_LEVELS and n_rows >= _TRUSTED_ROWS_PER_LEVEL * size
        if trusted and len(largest) <= _MOST_STATISTICS:
            return list(range(len(largest)))
        scores = self.measure_agreement(codes, size)
        strongest = np.argsort(-scores, kind="stable")[:_MOST_STATISTICS].tolist()
        return sorted(output for output in strongest if trusted or scores[output] > LEAST_EVIDENCE)

    def measure_agreement(self, codes: Parts[Array], size: int) -> Array:
        """Return for each output how alike residuals within levels are, in standard deviations."""
        scales, total_weight = 1 / np.maximum(self._sizes.largest, 1e-300), self.total_weight
        anchors = [find_anchor(own) for own in self._totals * scales]

        def count(own: Array, evidence: Evidence) -> Array:
            counts, weights = np.bincount(own, None, size), _round_weights(evidence, total_weight)
            return np.array(
                [counts, counts if weights is None else np.bincount(own, weights, size)]
            )

        def add_up(outputs: slice, own: Array, evidence: Evidence) -> Array:
            powers, own = (
                np.zeros((outputs.stop - outputs.start, size, 3)),
                np.asarray(own, np.intp),
            )
            for at, sums in enumerate(powers, outputs.start):
                _sum_powers(own, evidence.weighted_residuals[at], scales[at], anchors[at], sums)
            return powers

        masses, scores = codes.then(count, self.parts).merged(np.add).kept(), []
        for outputs in blocks(len(scales), max(1, _MOST_SUMS_AT_ONCE // size)):
            powers = codes.then(partial(add_up, outputs), self.parts).merged(np.add)
            scores += powers.then(_find_agreements, masses).gather()[0]
        return np.array(scores)

    def fit(
        self, codes: Parts[Array], size: int, outputs: list[int], window: int = 0
    ) -> Statistics:
        """Return each level's count and statistics, and what each training row may see of those.

        With a `window`, the buckets form a ring, and a row sees that many before its own. It then
        sees nearly as much as a new row will, but trees can fit the gap, so held-out rows must
        stop them.
        """
        totals, total_weight = self._totals, self.total_weight

        def enter_rows(own: Array, evidence: Evidence) -> Cells:
            own, weights = np.asarray(own, np.intp), _round_weights(evidence, total_weight)
            residuals = [on_grid(evidence.weighted_residuals[at], totals[at]) for at in outputs]
            return Cells(own, evidence.buckets, residuals, weights, np.bincount(own, None, size))

        def see(own: Array, evidence: Evidence, cells: Cells) -> Array:
            own, seen = np.asarray(own, np.intp), np.empty((1 + len(outputs), len(own)))
            # Rows, not weight: a row's weight often follows its class, and would give that away.
            seen[0] = cells.counts[own]
            look_back(cells, own, evidence.buckets, window, _PRIOR_WEIGHT, seen[1:])
            return seen

        cells = codes.then(enter_rows, self.parts).merged(merge_cells).kept()
        return Statistics(cells.then(_tabulate).gather()[0], codes.then(see, self.parts, cells))

    @cached_property
    def _sizes(self) -> Sizes:
        return self.parts.then(lambda evidence: evidence.sizes).reduce(Sizes.join)

    @cached_property
    def _totals(self) -> Array:
        return np.array([total(ledger) for ledger in self._sizes.ledgers])


def choose_outputs(codes: Array, size: int, evidence: Evidence) -> list[int]:
    """Do as `PooledEvidence.choose_outputs` does, for rows in memory."""
    return evidence.pooled().choose_outputs(in_memory(codes), size)


def fit_statistics(
    codes: Array, size: int, outputs: list[int], evidence: Evidence, window: int = 0
) -> tuple[Array, Array]:
    """Do as `PooledEvidence.fit` does, for rows in memory."""
    tables, seen = evidence.pooled().fit(in_memory(codes), size, outputs, window)
    return tables, seen.gather()[0]


def _round_weights(evidence: Evidence, total_weight: float) -> Array | None:
    return None if evidence.weights is None else on_grid(evidence.weights, total_weight)


def _tabulate(cells: Cells) -> Array:
    add_up = partial(np.bincount, cells.codes, minlength=len(cells.counts))
    weights = (cells.counts if cells.weights is None else add_up(cells.weights)) + _PRIOR_WEIGHT
    return np.array([cells.counts, *(add_up(own) / weights for own in cells.residuals)])


def _find_agreements(powers: Array, masses: Array) -> list[float]:
    """Add up the products of residuals of different rows of a level, which is zero by chance.

    The sum is taken twice: with all levels counting alike, and with large levels counting more.
    """
    has_pairs = masses[0] > 1
    emphases = has_pairs / np.maximum(masses[1], _PRIOR_WEIGHT), has_pairs

    def score(first: Array, second: Array, fourth: Array) -> float:
        products, variances = first * first - second, 2 * np.maximum(second * second - fourth, 0)
        return max(
            (emphasis * products).sum() / np.sqrt((emphasis * emphasis * variances).sum() or np.inf)
            for emphasis in emphases
        )

    return [score(*own.T) for own in powers]


@kernel
def _sum_powers(codes: Array, residuals: Array, scale: float, anchor: float, powers: Array) -> None:
    for row in range(len(codes)):
        value, own = residuals[row] * scale, powers[codes[row]]
        own[0] += (value + anchor) - anchor
        own[1] += (value * value + anchor) - anchor
        own[2] += ((value * value) * (value * value) + anchor) - anchor
