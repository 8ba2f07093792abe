"""The statistics of target encoding: a baseline's residuals, by level, as a mean or a slope."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.bin_mapper import BinMapper
from stagewise.data.level_effects import LevelEffects, LevelSample
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.data.target_encoding import Terms
from stagewise.data.text.cells import TextCells
from stagewise.data.text.column import TextCandidate
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.forest import starting_scores
from stagewise.preprocessing.pilot import Pilot
from stagewise.preprocessing.words import TextRows, WordModel
from stagewise.threads import Threads

_OUTLIERS, _OUTLIER_RATIO, _ROBUST_SHARE = 3, 3.0, 0.1


class Residuals(NamedTuple):
    """Negative gradients and hessians, both of shape `(n_residuals, n_rows)` and not yet weighted.

    There is one for each output. The gradient of a robust loss says little more than which side a
    row is on, so such a loss also has each target's plain error.
    """

    values: Array
    hessians: Array

    @classmethod
    def of(cls, loss: BaseLoss, dataset: Dataset, scores: Array) -> Self:
        """Differentiate the loss of a `dataset` at their `scores`."""
        derivatives = loss.new_derivatives(len(dataset))
        objective = loss.bind(dataset.targets, dataset.weights.values)
        objective.differentiate(np.ascontiguousarray(scores), derivatives, Threads(1))
        values = -derivatives[..., 0]
        if loss.refit_needs_rows:
            targets = dataset.targets.reshape(len(dataset), -1).T
            values = np.vstack([values, targets - scores[: len(targets)]])
        if loss.has_constant_hessian:
            return cls(values, np.broadcast_to(1.0, values.shape))
        return cls(values, np.maximum(derivatives[..., 1], 0.0))


class Winsorizer(NamedTuple):
    """Makes one residual into terms, so that no wild row decides its level's statistic."""

    number: int
    """Its place in `Residuals`."""
    limit: float
    hessian_limit: float
    centre: float
    """The Newton step of all the rows together, which is no level's own."""

    @classmethod
    def fit(cls, loss: BaseLoss, residuals: Residuals, number: int, weights: Array | None) -> Self:
        """Choose the limits and the centre on a sample."""
        n_rows = residuals.values.shape[1]
        rank = int(_ROBUST_SHARE * n_rows) if number >= loss.n_outputs else _OUTLIERS
        limit = _find_limit(np.abs(residuals.values[number]), rank)
        uncentred = cls(number, limit, _find_limit(residuals.hessians[number], _OUTLIERS), 0.0)
        numerators, denominators = uncentred.terms(residuals, weights)
        return uncentred._replace(centre=numerators.sum() / (denominators.sum() or np.inf))

    def terms(self, residuals: Residuals, weights: Array | None) -> Terms:
        """Return each row's weighted residual beyond the centre, and its weighted hessian."""
        hessians = np.minimum(residuals.hessians[self.number], self.hessian_limit)
        values = residuals.values[self.number].clip(-self.limit, self.limit)
        values -= self.centre * hessians
        if weights is None:
            return Terms(values, hessians)
        return Terms(values * weights, hessians * weights)


def find_terms(loss: BaseLoss, dataset: Dataset, scores: Array) -> list[Terms]:
    """Return the terms of each residual of a `dataset` in memory."""
    residuals, weights = Residuals.of(loss, dataset, scores), dataset.weights.values
    numbers = range(len(residuals.values))
    winsorizers = (Winsorizer.fit(loss, residuals, at, weights) for at in numbers)
    return [winsorizer.terms(residuals, weights) for winsorizer in winsorizers]


def _find_limit(sizes: Array, rank: int) -> float:
    """Return a multiple of the size that `rank` rows exceed, or else the largest size."""
    place = max(len(sizes) - 1 - rank, len(sizes) // 2)
    return _OUTLIER_RATIO * float(np.partition(sizes, place)[place]) or float(sizes.max())


SIGNIFICANT = 3.5
"""In standard deviations above chance."""
BEFORE_TREES, WHOLE_PILOT = -2, -1
"""The baselines of residuals. One from 0 up is the pilot without that category's effects."""


class Category(NamedTuple):
    """A column of many levels, or a key that is derived from columns."""

    counts: Array
    """The rows of each level."""
    may_be_id: bool = False
    """Whether it gets no statistic unless its levels are shown to matter."""
    residuals: Sequence[int] | None = None
    """For a derived key, the places in `Residuals` that get one statistic each."""
    text: tuple[int, TextCandidate] | None = None
    """For a column that looks like text, its position and the column."""

    def read_text(self, source: Source, dataset: Dataset, entries: Array) -> TextRows | None:
        """Return the text of a `dataset`'s rows, if it has any."""
        if self.text is None:
            return None
        position, column = self.text
        return TextRows.read(column, TextCells.of(source.read(position, True)), dataset, entries)


class BinnedInput(NamedTuple):
    """One of the pilot's inputs, in a few bins."""

    input: int
    thresholds: Array

    def read(self, inputs: Table, codes: Sequence[Array]) -> Array:
        """Return each row's bin, given the pilot's `inputs` and each category's `codes`."""
        mapper = BinMapper([self.input], [self.thresholds])
        bins = np.empty((1, inputs.n_rows), np.uint8)
        mapper.encode(inputs, mapper.plan(inputs), slice(0, inputs.n_rows), bins, 0)
        return bins[0]


class CrossedInputs(NamedTuple):
    """Whether exactly one of two inputs is beyond its first bin."""

    first: BinnedInput
    second: BinnedInput

    def read(self, inputs: Table, codes: Sequence[Array]) -> Array:
        return self.cross(self.first.read(inputs, codes), self.second.read(inputs, codes))

    @staticmethod
    def cross(first: Array, second: Array) -> Array:
        """Combine the two inputs' bins, in which 0 is for a missing value."""
        return ((first > 1) ^ (second > 1)).view(np.uint8)


class BinnedLevels(NamedTuple):
    """Another category, with a bin for each of its commonest levels."""

    category: int
    level_bins: Array

    def read(self, inputs: Table, codes: Sequence[Array]) -> Array:
        return self.level_bins[codes[self.category]]


SlopeInput = BinnedInput | CrossedInputs | BinnedLevels
"""What the levels of a category may have different slopes on."""


class Slope(NamedTuple):
    """What turns the terms of a level's mean into those of its slope."""

    context: SlopeInput
    values: Array
    """The function of the context, by bin."""
    effects: Array
    """The levels' means, which are taken away first."""

    def apply(self, terms: Terms, codes: Array, bins: Array) -> Terms:
        """Return the terms of rows with these level `codes` and context `bins`."""
        factors, (numerators, denominators) = self.values[bins], terms.beyond(self.effects[codes])
        return Terms(numerators * factors, denominators * factors * factors)


class Statistic(NamedTuple):
    """How to compute one target statistic."""

    baseline: int
    winsorizer: Winsorizer
    prior: float
    slope: Slope | None = None
    words: WordModel | None = None
    """What a level's mean is shrunk towards, if not zero."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The largest numerator and denominator of a row of weight one."""
        _, limit, hessian, centre = self.winsorizer
        factor, shift = 1.0, 0.0 if self.words is None else self.words.bound
        if self.slope is not None:
            factor, shift = np.abs(self.slope.values).max(), np.abs(self.slope.effects).max()
        return (limit + hessian * (abs(centre) + shift)) * factor, hessian * factor**2


class EncodingPlan(NamedTuple):
    """The statistics of each category, and the pilot that some of them need."""

    pilot: Pilot
    statistics: list[list[Statistic]]
    measures: list[tuple[str, ...]]
    """Those of each category's text that are inputs too."""


def score_baseline(pilot: Pilot, baseline: int, inputs: Table, offsets: Array | None) -> Array:
    """Return a baseline's scores for some rows, given the pilot's `inputs`."""
    if baseline == BEFORE_TREES:
        return starting_scores(pilot.forest.intercept, inputs.n_rows, offsets)
    return pilot.scores(inputs, offsets, None if baseline == WHOLE_PILOT else baseline)


class Mean(NamedTuple):
    """A candidate statistic of one residual, and what the sample says about it."""

    statistic: Statistic
    levels: LevelEffects

    @property
    def z_score(self) -> float:
        return self.levels.z_score


class Baseline:
    """The sample's residuals from one baseline."""

    def __init__(self, number: int, scores: Array, dataset: Dataset, loss: BaseLoss) -> None:
        self._number, self._weights = number, dataset.weights.values
        self._residuals = residuals = Residuals.of(loss, dataset, scores)
        numbers = range(len(residuals.values))
        self._winsorizers = [Winsorizer.fit(loss, residuals, at, self._weights) for at in numbers]

    def terms(self, residual: int) -> Terms:
        return self._winsorizers[residual].terms(self._residuals, self._weights)

    def measure(self, levels: LevelSample, residuals: Sequence[int] | None) -> list[Mean]:
        """Return a candidate for each of some residuals, or for all."""
        means = []
        for residual in range(len(self._winsorizers)) if residuals is None else residuals:
            found = levels.measure(self.terms(residual))
            statistic = Statistic(self._number, self._winsorizers[residual], found.prior)
            means.append(Mean(statistic, found))
        return means
