"""Searches a sample for the columns that a category of many levels interacts with."""

from collections.abc import Sequence

import numpy as np

from stagewise.data.level_effects import LevelSample
from stagewise.data.level_interactions import MOST_BINS, find_contrasts
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.jit.hashing import hash_integers
from stagewise.training.pilot import Pilot
from stagewise.training.statistics import (
    SIGNIFICANT,
    Baseline,
    Category,
    Context,
    Mean,
    Slope,
    Statistic,
)

_FEWEST_CONTEXTS, _MOST_CONTEXTS, _CELLS_SEARCHED = 24, 256, 2**22
_CONTEXT_BINS, _MOST_RESIDUALS_SEARCHED, _MOST_SLOPES = 8, 6, 8
_LEAST_EXPLAINED = 0.02
"""The share of the residuals' variance that a slope must explain, to repay one more input."""
_LEAST_COVERED = 0.2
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
        found = [
            (-1, Context(at, pilot.bins[at].coarsened(_CONTEXT_BINS).thresholds))
            for at in ranked[:most]
        ]
        for at, category in enumerate(categories[:most]):
            commonest = np.argsort(-category.counts, kind="stable")[: MOST_BINS - 1]
            if category.counts[commonest].sum() > _LEAST_COVERED * category.counts.sum():
                level_bins = np.zeros(len(category.counts), np.uint8)
                level_bins[commonest] = np.arange(1, len(commonest) + 1)
                found.append((at, Context(at, np.empty(0), level_bins)))
        self._contexts, self._halves = found, (hash_integers(0, units) % 2).astype(np.uint8)
        self._bins = np.array([context.read(inputs, codes) for _, context in found], np.uint8)

    def find(
        self, category: int, levels: LevelSample, baseline: Baseline, means: list[Mean]
    ) -> list[Statistic]:
        """Return the slopes of one category that the sample supports most."""
        others = [at for at, (owner, _) in enumerate(self._contexts) if owner != category]
        if not others:
            return []
        bins, codes, found = np.ascontiguousarray(self._bins[others].T), levels.codes, []
        for residual, mean in enumerate(means[:_MOST_RESIDUALS_SEARCHED]):
            beyond = baseline.terms(residual).beyond(mean.levels.effects[codes])
            found += [(one, residual) for one in find_contrasts(codes, self._halves, beyond, bins)]
        found.sort(key=lambda entry: -entry[0].strength)
        slopes = []
        for (_, column, values), residual in found[:_MOST_SLOPES]:
            statistic, effects = means[residual].statistic, means[residual].levels.effects
            slope = Slope(self._contexts[others[column]][1], values, effects)
            measured = levels.measure(slope.apply(baseline.terms(residual), codes, bins[:, column]))
            if measured.z_score > SIGNIFICANT and measured.explained > _LEAST_EXPLAINED:
                slopes.append(statistic._replace(prior=measured.prior, slope=slope))
        return slopes
