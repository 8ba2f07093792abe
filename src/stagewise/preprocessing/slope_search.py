"""Searches a sample for the columns that a category of many levels interacts with."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from stagewise.data.level_effects import LevelSample
from stagewise.data.level_interactions import MOST_BINS, find_contrasts
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.jit.hashing import hash_integers
from stagewise.preprocessing.pilot import Pilot
from stagewise.preprocessing.statistics import (
    SIGNIFICANT,
    Baseline,
    BinnedInput,
    BinnedLevels,
    Category,
    CrossedInputs,
    Mean,
    Slope,
    SlopeInput,
    Statistic,
)

_FEWEST_CONTEXTS, _MOST_CONTEXTS, _CELLS_SEARCHED = 24, 256, 2**22
_CONTEXT_BINS, _MOST_RESIDUALS_SEARCHED, _MOST_SLOPES = 8, 6, 8
_LEAST_EXPLAINED = 0.02
"""The share of the residuals' variance that a slope must explain, to repay one more input."""
_LEAST_COVERED = 0.4
"""The share of the rows that a category's commonest levels must hold, to serve as bins."""


class SlopeSearch:
    """The sample in the bins of the columns that a category is likeliest to interact with."""

    def __init__(
        self,
        pilot: Pilot,
        inputs: Table,
        codes: Sequence[Array],
        categories: Sequence[Category],
        units: Array,
    ) -> None:
        most = _CELLS_SEARCHED // (len(units) * len(categories))
        most = min(max(most, _FEWEST_CONTEXTS), _MOST_CONTEXTS)
        # The known effects would not do as bins, since each row's own target went into them.
        gains = pilot.gains[: inputs.n_columns - len(pilot.effects)]
        ranked = [at for at in np.argsort(-gains, kind="stable").tolist() if pilot.bins[at].varies]
        contexts: list[SlopeInput] = [_bin_input(pilot, at, _CONTEXT_BINS) for at in ranked[:most]]
        for at, category in enumerate(categories[:most]):
            commonest = np.argsort(-category.counts, kind="stable")[: MOST_BINS - 1]
            if category.counts[commonest].sum() > _LEAST_COVERED * category.counts.sum():
                level_bins = np.zeros(len(category.counts), np.uint8)
                level_bins[commonest] = np.arange(1, len(commonest) + 1)
                contexts.append(BinnedLevels(at, level_bins))
        bins = [context.read(inputs, codes) for context in contexts]
        halved = [_bin_input(pilot, at, 2) for at in ranked[: math.isqrt(2 * most)]]
        sides = [context.read(inputs, codes) for context in halved]
        contexts += itertools.starmap(CrossedInputs, itertools.combinations(halved, 2))
        bins += itertools.starmap(CrossedInputs.cross, itertools.combinations(sides, 2))
        self._contexts, self._bins = contexts, np.array(bins, np.uint8)
        self._halves = (hash_integers(0, units) % 2).astype(np.uint8)

    def find(
        self, category: int, levels: LevelSample, baseline: Baseline, means: list[Mean]
    ) -> list[Statistic]:
        """Return the slopes of one category that the sample supports most."""
        others = [
            at
            for at, context in enumerate(self._contexts)
            if not (isinstance(context, BinnedLevels) and context.category == category)
        ]
        if not others:
            return []
        bins, codes, found = np.ascontiguousarray(self._bins[others].T), levels.codes, []
        for residual, mean in enumerate(means[:_MOST_RESIDUALS_SEARCHED]):
            beyond = baseline.terms(residual).beyond(mean.levels.effects[codes])
            contrasts = find_contrasts(codes, self._halves, beyond, bins, _LEAST_EXPLAINED / 2)
            found += [(contrast, residual) for contrast in contrasts]
        found.sort(key=lambda entry: -entry[0].strength)
        slopes = []
        for (_, column, values), residual in found[:_MOST_SLOPES]:
            statistic, effects = means[residual].statistic, means[residual].levels.effects
            slope = Slope(self._contexts[others[column]], values, effects)
            measured = levels.measure(slope.apply(baseline.terms(residual), codes, bins[:, column]))
            if measured.z_score > SIGNIFICANT and measured.explained > _LEAST_EXPLAINED:
                slopes.append(statistic._replace(prior=measured.prior, slope=slope))
        return slopes


def _bin_input(pilot: Pilot, number: int, n_bins: int) -> BinnedInput:
    return BinnedInput(number, pilot.bins[number].coarsened(n_bins).thresholds)
