"""The trend: how the level of the target moves with time, overall and in each series."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from stagewise.data.derived import Lookup
from stagewise.data.schema import Schema
from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset
from stagewise.forecast.smoothing import KNOTS, N_PERIODS, PRESENT, find_periods, fit_curves
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.preprocessing.statistics import find_terms

_PRIOR_ROWS = 10
"""How many rows of a series it takes for its own noise to count as much as that of all."""


@dataclass(frozen=True)
class Proportion:
    """A few trees that give each row's size, which a multiplicative trend is in proportion to."""

    schema: Schema
    forest: Forest
    """Its scores average about one."""

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.forest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}

    def read(self, dataset: Dataset) -> Array:
        """Return the sizes of rows in memory, of shape `(n_outputs, n_rows)`."""
        return self.predictor.scores(dataset.read(self.schema), None, self.forest.n_rounds, 1)


class TrendInputs(NamedTuple):
    """What a trend reads of some rows."""

    times: Array
    """From -1 to 0 over the rows that it was fitted to."""
    sizes: Array | float = 1.0
    """From a `Proportion`."""
    entries: Array | None = None
    """Each row's series."""


@dataclass(frozen=True)
class Trend:
    """Curves over `KNOTS`, whose sum is a known part of each row's score."""

    overall: Array
    """Of shape `(n_curves, n_knots)`: one for each output, or one for all."""
    proportion: Proportion | None = None
    series: Lookup | None = None
    by_series: Array | None = None
    """Of shape `(n_series + 1, n_knots)`. The last is zero, for any other series."""

    def read(self, schema: Schema, dataset: Dataset, times: Array) -> TrendInputs:
        """Return the inputs of the rows of a `dataset` in memory, given their `times`."""
        sizes, entries = 1.0 if self.proportion is None else self.proportion.read(dataset), None
        if self.series is not None:
            read, rows = schema.reader(dataset.source), dataset.source_rows
            entries = self.series.find_entries(lambda column: read(column)[rows])
        return TrendInputs(times, sizes, entries)

    def scores(self, inputs: TrendInputs) -> Array:
        """Return its part of the scores, of shape `(n_curves, n_rows)`."""
        scores = interpolate(self.overall, inputs.times) * inputs.sizes
        if self.by_series is not None:
            scores += interpolate(self.by_series, inputs.times, inputs.entries)
        return scores

    def with_overall(self, inputs: TrendInputs, terms: list[Terms]) -> Self:
        """Refit the overall curves, given the `terms` of what this trend and some trees leave."""
        periods, present = find_periods(inputs.times), interpolate(self.overall, inputs.times)
        sizes, cells = np.broadcast_to(inputs.sizes, present.shape), []
        for (numerators, denominators), size, level in zip(terms, sizes, present, strict=True):
            scaled = Terms(numerators * size, denominators * size**2)
            cells.append(_average(scaled, level, periods, np.zeros_like(periods), 1))
        means, precisions = map(np.vstack, zip(*cells, strict=True))
        return replace(self, overall=_fit_alike(means, precisions))

    def with_series(self, inputs: TrendInputs, terms: Terms) -> Self:
        """Refit each series' curve in the same way. Its mean is left to the trees."""
        assert self.by_series is not None
        assert inputs.entries is not None
        present = interpolate(self.by_series, inputs.times, inputs.entries)
        periods, n_series = find_periods(inputs.times), len(self.by_series)
        means, precisions = _average(terms, present, periods, inputs.entries, n_series)
        curves, precisions = _fit_alike(means[:-1], precisions[:-1]), precisions[:-1]
        shares = precisions / np.maximum(precisions.sum(axis=1, keepdims=True), 1e-300)
        curves -= (curves[:, 1:PRESENT] * shares).sum(axis=1, keepdims=True)
        return replace(self, by_series=np.vstack([curves, np.zeros(len(KNOTS))]))

    def from_now(self) -> Self:
        """Return only its changes from the end of the training period on."""

        def changes(curves: Array) -> Array:
            return (curves - curves[:, [PRESENT]]) * (KNOTS > 0)

        by_series = None if self.by_series is None else changes(self.by_series)
        return replace(self, overall=changes(self.overall), by_series=by_series)

    def straightened(self) -> Self:
        """Return it with the lines that best fit its overall curves."""
        past = KNOTS[1:PRESENT] + 0.5
        slopes = np.einsum("cp,p->c", self.overall[:, 1:PRESENT], past) / (past**2).sum()
        return replace(self, overall=np.outer(slopes, KNOTS))

    def anchored(self) -> Self:
        """Return it with its overall curves at zero now, so that trees learn the present level."""
        return replace(self, overall=self.overall - self.overall[:, [PRESENT]])


def interpolate(curves: Array, times: Array, entries: Array | None = None) -> Array:
    """Return all the `curves` at some `times`, or for each time the one in `entries`."""
    places = np.interp(times, KNOTS, np.arange(len(KNOTS)))
    below = np.minimum(places.astype(np.intp), len(KNOTS) - 2)
    chosen = slice(None) if entries is None else entries
    return curves[chosen, below] * (below + 1 - places) + curves[chosen, below + 1] * (
        places - below
    )


def find_trend_terms(loss: BaseLoss, dataset: Dataset, scores: Array) -> list[Terms]:
    """Return the terms of each curve. Several quantiles of one target share their middle one's."""
    terms = find_terms(loss, dataset, scores)
    return terms[loss.n_outputs :] if loss.refit_needs_rows else terms


def fit_line(times: Array, terms: list[Terms]) -> Trend:
    """Return straight lines, as a start that leaves any seasons to the trees."""
    slopes = []
    for numerators, denominators in terms:
        centred = times - (denominators * times).sum() / (denominators.sum() or np.inf)
        slopes.append((numerators * centred).sum() / ((denominators * centred**2).sum() or np.inf))
    return Trend(np.outer(slopes, KNOTS))


def _average(
    terms: Terms, present: Array, periods: Array, entries: Array, n_series: int
) -> tuple[Array, Array]:
    """Return each series' Newton step from zero in each period, and the precision of that."""
    cells, shape = entries * N_PERIODS + periods, (n_series, N_PERIODS)
    numerators, denominators = terms
    sums = np.bincount(cells, numerators + denominators * present, n_series * N_PERIODS)
    masses = np.bincount(cells, denominators, n_series * N_PERIODS)
    means = sums / np.where(masses > 0, masses, np.inf)
    # The noise is what varies within a cell. With a row a cell, it is what the curve leaves.
    steps = np.bincount(cells, numerators) / np.where(masses > 0, masses, np.inf)[: cells.max() + 1]
    counts = np.bincount(cells)[cells]
    left = np.where(counts > 1, numerators - denominators * steps[cells], numerators)
    squares = left**2 * counts / np.maximum(counts - 1, 1)
    noise, mass = (np.bincount(entries, one, n_series) for one in (squares, denominators))
    share = _PRIOR_ROWS / len(cells)
    dispersions = (noise + share * noise.sum()) / np.maximum(mass + share * mass.sum(), 1e-300)
    dispersions = np.maximum(dispersions, 1e-12 * np.abs(means).max() ** 2 + 1e-300)
    return means.reshape(shape), masses.reshape(shape) / dispersions[:, np.newaxis]


def _fit_alike(means: Array, precisions: Array) -> Array:
    """Fit curves in units of each one's own variation, so that large and small count alike."""
    totals = np.maximum(precisions.sum(axis=1, keepdims=True), 1e-300)
    shares = precisions / totals
    centred = means - (means * shares).sum(axis=1, keepdims=True)
    variances = (centred**2 * shares).sum(axis=1, keepdims=True) + N_PERIODS / totals
    units = np.sqrt(np.minimum(variances, 1e300))
    return fit_curves(means / units, precisions * units**2) * units
