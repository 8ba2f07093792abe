"""Estimates how much a column's levels differ, in a one-way random-effects model.

A row's numerator is taken to be its denominator times its level's effect, plus noise. Products of
different units of one level then measure the variance of the effects, and are zero by chance. The
variance of the noise over that of the effects is the prior that shrinks best (empirical Bayes).
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.target_encoding import Terms
from stagewise.jit import Array, kernel

_LEAST_PRIOR, _MOST_PRIOR = 1e-3, 100.0
"""In typical units' denominators."""


class LevelEffects(NamedTuple):
    """What some rows say about the effects of their levels."""

    z_score: float
    """How alike the units of a level are, in standard deviations above chance."""
    prior: float
    effects: Array
    """Each level's shrunken effect."""
    is_reliable: Array
    """Whether each level's effect is more signal than noise."""
    explained: float
    """The share of the numerators' variance that is due to the levels."""


class LevelSample:
    """The levels of some rows in memory. `units` is `Dataset.units`."""

    def __init__(self, codes: Array, n_levels: int, units: Array | None) -> None:
        self.codes, self.n_levels = codes, n_levels
        self._places, self._unit_codes = None, codes
        if units is not None:
            numbers = np.unique(units, return_inverse=True)[1]
            pairs, self._places = np.unique(numbers * n_levels + codes, return_inverse=True)
            self._unit_codes = pairs % n_levels

    def measure(self, terms: Terms) -> LevelEffects:
        """Estimate the levels' effects from these rows' `terms`."""
        if self._places is not None:
            terms = Terms(*(np.bincount(self._places, part) for part in terms))
        size = max(float(np.abs(terms.numerators).max()), 1e-300)
        weight = max(float(terms.denominators.mean()), 1e-300)
        sums = np.zeros((self.n_levels, 7))
        _sum_powers(self._unit_codes, terms, 1 / size, 1 / weight, sums)
        counts, first, second, fourth, masses, squared_masses, cross = sums.T
        has_pairs, safe_masses = counts > 1, np.maximum(masses, 1e-100)
        products, pair_masses = first * first - second, masses * masses - squared_masses
        variances = 2 * np.maximum(second * second - fourth, 0)
        # All levels count alike in the first sum, and large levels count more in the second.
        evenly = has_pairs / np.maximum(masses, 1.0)
        z_score = max(
            (emphasis * products).sum() / np.sqrt((emphasis**2 * variances).sum() or np.inf)
            for emphasis in (evenly, has_pairs)
        )
        means = first / safe_masses
        within = (second - 2 * means * cross + means * means * squared_masses)[has_pairs].sum()
        noise = max(within, 0.0) / ((pair_masses / safe_masses)[has_pairs].sum() or np.inf)
        signal = max((evenly * products).sum(), 0.0) / ((evenly * pair_masses).sum() or np.inf)
        prior = min(max(noise / signal, _LEAST_PRIOR), _MOST_PRIOR) if signal else _MOST_PRIOR
        return LevelEffects(
            z_score=float(z_score),
            prior=prior * weight,
            effects=first / (masses + prior) * (size / weight),
            is_reliable=has_pairs & (masses >= 2 * prior),
            explained=signal / (signal + noise) if signal else 0.0,
        )

    def remove_effects(self, terms: Terms) -> Terms:
        """Return what the levels' shrunken effects leave of some `terms`."""
        return terms.beyond(self.measure(terms).effects[self.codes])


@kernel
def _sum_powers(codes: Array, terms: Terms, scale: float, weight_scale: float, sums: Array) -> None:
    for row in range(len(codes)):
        value, mass = terms.numerators[row] * scale, terms.denominators[row] * weight_scale
        level = sums[codes[row]]
        level[0] += 1.0
        level[1] += value
        level[2] += value * value
        level[3] += (value * value) * (value * value)
        level[4] += mass
        level[5] += mass * mass
        level[6] += value * mass
