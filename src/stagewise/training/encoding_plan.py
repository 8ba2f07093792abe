"""Chooses, on a sample in memory, which target statistics stand for each category of many levels.

A statistic sums one of three things over a level's rows:

- the residuals before any tree, which is the usual target encoding;
- those of a pilot model of the other columns, where stronger columns would hide the levels;
- those times a function of another column, where the levels differ in their slope on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stagewise.data.coding import Coder
from stagewise.data.level_effects import LevelEffects, LevelSample
from stagewise.data.level_interactions import MOST_BINS, find_contrasts
from stagewise.data.table import Table
from stagewise.data.target_encoding import Terms
from stagewise.jit import Array
from stagewise.jit.hashing import hash_integers
from stagewise.losses import BaseLoss
from stagewise.model.prediction import starting_scores
from stagewise.threads import Threads
from stagewise.training.examples import Examples, TrainingData
from stagewise.training.pilot import Pilot, append_effects, fit_pilot
from stagewise.training.residuals import Residuals, Winsorizer

SIGNIFICANT, _SUGGESTIVE = 3.5, 2.0
"""In standard deviations above chance."""
_CLEARER = 1.2
"""How much more significant the pilot's residuals must make a category, to be used."""
_MOST_MEANS, _MOST_SLOPES, _MOST_PILOT_EFFECTS = 32, 8, 4
_MOST_PILOTS, _STRONG, _BASELINES_KEPT = 3, 0.3, 4
_MOST_CONTEXTS, _CONTEXT_BINS, _MOST_RESIDUALS_SEARCHED = 24, 8, 6
_LEAST_EXPLAINED = 0.02
"""The share of the residuals' variance that a slope must explain, to repay one more input."""
_LEAST_COVERED = 0.2
"""The share of the rows that a category's commonest levels must hold, to serve as bins."""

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


class Context(NamedTuple):
    """Another column in bins: one of the pilot's inputs, or the commonest levels of a category."""

    input: int
    thresholds: Array
    level_bins: Array | None = None
    """Where `input` is the number of a category, the bin of each of its levels."""

    def read(self, inputs: Table, codes: Sequence[Array]) -> Array:
        """Return each row's bin, given the pilot's `inputs` and each category's `codes`."""
        if self.level_bins is not None:
            return self.level_bins[codes[self.input]]
        coder, bins = Coder([self.input], [self.thresholds]), np.empty((1, inputs.n_rows), np.uint8)
        coder.encode(inputs, coder.plan(inputs), slice(0, inputs.n_rows), bins, 0)
        return bins[0]


class Slope(NamedTuple):
    """What turns the terms of a level's mean into those of its slope."""

    context: Context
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

    @property
    def bounds(self) -> tuple[float, float]:
        """The largest numerator and denominator of a row of weight one."""
        _, limit, hessian, centre = self.winsorizer
        factor, shift = 1.0, 0.0
        if self.slope is not None:
            factor, shift = np.abs(self.slope.values).max(), np.abs(self.slope.effects).max()
        return (limit + hessian * (abs(centre) + shift)) * factor, hessian * factor**2


class Plan(NamedTuple):
    """The statistics of each category, and the pilot that some of them need."""

    pilot: Pilot
    statistics: list[list[Statistic]]


def score_baseline(pilot: Pilot, baseline: int, inputs: Table, offsets: Array | None) -> Array:
    """Return a baseline's scores for some rows, given the pilot's `inputs`."""
    if baseline == BEFORE_TREES:
        return starting_scores(pilot.forest.intercept, inputs.n_rows, offsets)
    return pilot.scores(inputs, offsets, None if baseline == WHOLE_PILOT else baseline)


class _Mean(NamedTuple):
    """A candidate statistic of one residual, and what the sample says about it."""

    statistic: Statistic
    levels: LevelEffects

    @property
    def z_score(self) -> float:
        return self.levels.z_score


class _Baseline:
    """The sample's residuals from one baseline."""

    def __init__(self, number: int, scores: Array, examples: Examples, loss: BaseLoss) -> None:
        self._number, self._weights = number, examples.weights.values
        self._residuals = residuals = Residuals.of(loss, examples, scores)
        numbers = range(len(residuals.values))
        self._winsorizers = [Winsorizer.fit(loss, residuals, at, self._weights) for at in numbers]

    def terms(self, residual: int) -> Terms:
        return self._winsorizers[residual].terms(self._residuals, self._weights)

    def measure(self, levels: LevelSample, residuals: Sequence[int] | None) -> list[_Mean]:
        """Return a candidate for each of some residuals, or for all."""
        means = []
        for residual in range(len(self._winsorizers)) if residuals is None else residuals:
            found = levels.measure(self.terms(residual))
            means.append(
                _Mean(Statistic(self._number, self._winsorizers[residual], found.prior), found)
            )
        return means


def plan_statistics(
    sample: TrainingData,
    codes: Sequence[Array],
    categories: Sequence[Category],
    loss: BaseLoss,
    threads: Threads,
) -> Plan:
    """Choose the statistics of some `categories`, given their `codes` in the `sample`.

    Either all are columns, or all are derived keys, which are spared the search for slopes.
    """
    examples, are_columns = sample.examples, categories[0].residuals is None
    pairs = zip(codes, categories, strict=True)
    levels = [LevelSample(found, len(one.counts), examples.units) for found, one in pairs]
    start = examples.starting_scores(sample.intercept)
    before = _Baseline(BEFORE_TREES, start, examples, loss)
    known = plain = [before.measure(levels[at], one.residuals) for at, one in enumerate(categories)]
    for _ in range(_MOST_PILOTS):
        effects = _list_effects(known) if are_columns else []
        inputs = append_effects(sample.table, effects, codes)
        pilot = fit_pilot(replace(sample, table=inputs), effects, loss, threads)
        after = _read_pilot(pilot, inputs, examples, loss)
        adjusted = [
            after(at).measure(levels[at], one.residuals) for at, one in enumerate(categories)
        ]
        # A category that was hidden may in turn hide another.
        if not (are_columns and len(categories) > 1 and any(map(_has_emerged, known, adjusted))):
            break
        known = adjusted
    slopes: list[list[Statistic]] = [[] for _ in categories]
    if are_columns:
        search = _SlopeSearch(pilot, inputs, codes, categories, examples.unit_keys)
        slopes = [search.find(at, levels[at], after(at), adjusted[at]) for at in range(len(codes))]
    return Plan(pilot, list(map(_choose, categories, plain, adjusted, slopes)))


def _read_pilot(
    pilot: Pilot, inputs: Table, examples: Examples, loss: BaseLoss
) -> Callable[[int], _Baseline]:
    """Return a function that gives the pilot's baseline for a category."""

    @lru_cache(_BASELINES_KEPT)
    def read(baseline: int) -> _Baseline:
        scores = score_baseline(pilot, baseline, inputs, examples.offsets)
        return _Baseline(baseline, scores, examples, loss)

    return lambda category: read(category if pilot.reads(category) else WHOLE_PILOT)


def _strongest(means: list[_Mean], most: int) -> list[_Mean]:
    return sorted(means, key=lambda mean: -mean.z_score)[:most]


def _list_effects(candidates: list[list[_Mean]]) -> list[tuple[int, Array]]:
    """Return the effects that a pilot is given: those of the levels that are mostly signal."""
    return [
        (category, mean.levels.effects * mean.levels.is_reliable)
        for category, means in enumerate(candidates)
        for mean in _strongest(means, _MOST_PILOT_EFFECTS)
        if mean.z_score > SIGNIFICANT and mean.levels.is_reliable.any()
    ]


def _has_emerged(before: list[_Mean], after: list[_Mean]) -> bool:
    return any(
        new.z_score > SIGNIFICANT and new.levels.explained > max(_STRONG, 2 * old.levels.explained)
        for old, new in zip(before, after, strict=True)
    )


def _choose(
    category: Category, plain: list[_Mean], adjusted: list[_Mean], slopes: list[Statistic]
) -> list[Statistic]:
    """Return a category's statistics: the means that the sample supports, and its slopes."""
    pairs = list(zip(plain, adjusted, strict=True))
    clearer = [
        new if new.z_score > _CLEARER * max(old.z_score, _SUGGESTIVE) else old for old, new in pairs
    ]
    if category.residuals is not None:
        return [mean.statistic for mean in clearer]
    [best] = _strongest(clearer, 1)
    if category.may_be_id and best.z_score <= SIGNIFICANT and not slopes:
        return []
    means = [mean for mean in clearer if mean is best or mean.z_score > _SUGGESTIVE]
    means += [
        old
        for old, new in zip(plain, clearer, strict=True)
        if old is not new and old.z_score > SIGNIFICANT
    ]
    return [mean.statistic for mean in _strongest(means, _MOST_MEANS)] + slopes


class _SlopeSearch:
    """The sample in the bins of the columns that a category is likeliest to interact with."""

    def __init__(
        self,
        pilot: Pilot,
        inputs: Table,
        codes: Sequence[Array],
        categories: Sequence[Category],
        units: Array,
    ) -> None:
        # The known effects would not do as bins, since each row's own target went into them.
        gains = pilot.gains[: inputs.n_columns - len(pilot.effects)]
        ranked = [at for at in np.argsort(-gains, kind="stable").tolist() if pilot.bins[at].varies]
        found = [
            (-1, Context(at, pilot.bins[at].coarsened(_CONTEXT_BINS).thresholds))
            for at in ranked[:_MOST_CONTEXTS]
        ]
        for at, category in enumerate(categories[:_MOST_CONTEXTS]):
            commonest = np.argsort(-category.counts, kind="stable")[: MOST_BINS - 1]
            if category.counts[commonest].sum() > _LEAST_COVERED * category.counts.sum():
                level_bins = np.zeros(len(category.counts), np.uint8)
                level_bins[commonest] = np.arange(1, len(commonest) + 1)
                found.append((at, Context(at, np.empty(0), level_bins)))
        self._contexts, self._halves = found, (hash_integers(0, units) % 2).astype(np.uint8)
        self._bins = np.array([context.read(inputs, codes) for _, context in found], np.uint8)

    def find(
        self, category: int, levels: LevelSample, baseline: _Baseline, means: list[_Mean]
    ) -> list[Statistic]:
        """Return the slopes of one category that the sample supports most."""
        others = [at for at, (owner, _) in enumerate(self._contexts) if owner != category]
        if not others:
            return []
        bins, codes, found = np.ascontiguousarray(self._bins[others].T), levels.codes, []
        for residual, mean in enumerate(means[:_MOST_RESIDUALS_SEARCHED]):
            beyond = baseline.terms(residual).beyond(mean.levels.effects[codes])
            found += [(one, residual) for one in find_contrasts(codes, self._halves, beyond, bins)]
        slopes = []
        for contrast, residual in sorted(found, key=lambda entry: -entry[0].strength)[
            :_MOST_SLOPES
        ]:
            statistic, context = (
                means[residual].statistic,
                self._contexts[others[contrast.column]][1],
            )
            slope = Slope(context, contrast.values, means[residual].levels.effects)
            measured = levels.measure(
                slope.apply(baseline.terms(residual), codes, bins[:, contrast.column])
            )
            if measured.z_score > SIGNIFICANT and measured.explained > _LEAST_EXPLAINED:
                slopes.append(statistic._replace(prior=measured.prior, slope=slope))
        return slopes
