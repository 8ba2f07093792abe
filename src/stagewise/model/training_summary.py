"""What a model remembers of the distribution of its training rows, for `drift` and the report."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stagewise.data.values import Level
from stagewise.jit import Array

MOST_EDGES = 20
"""The most edges of a number's bands, and the most levels of a category that are counted apart."""
MISSING, OUTSIDE = MOST_EDGES + 1, MOST_EDGES + 2
"""The places in a row of counts, after those of the bands, of missing values and of those that
are unseen or out of range. The latter are also counted in a band."""
N_COUNTS = OUTSIDE + 1


@dataclass(frozen=True, eq=False)
class Histograms:
    """The bands of several variables, and the rows in each."""

    edges: Array
    """Of shape (n, MOST_EDGES), ascending and then NaN. A band includes its lower edge. An edge
    that is repeated gives that one value a band of its own."""
    limits: Array
    """Of shape (n, 2): the ends of the range, or infinities where there is none."""
    counts: Array
    """Of shape (n, N_COUNTS)."""

    def take(self, places: Array | slice) -> "Histograms":
        """Return those of some of the variables."""
        return Histograms(self.edges[places], self.limits[places], self.counts[places])


@dataclass(frozen=True, eq=False)
class TrainingSummary:
    """Histograms of a sample of the training rows. It holds no row."""

    n_rows: int
    """All the rows that the model has learnt from, in its fit and any updates."""
    positions: Array
    """The columns that have `histograms`, ascending."""
    levels: dict[int, tuple[Level, ...]]
    """For each category among them, the levels of its first bands. The next has all others."""
    histograms: Histograms
    n_rounds: int
    """The rounds that gave the `scores`."""
    scores: Histograms
    """Of each output's raw score, less any offset."""
    held_out_counts: Array | None
    """`scores.counts` for out-of-fold scores, which are less extreme, as new rows' are."""
    version: str
    """The release of stagewise that fitted the model, or last updated it."""

    def keeping(self, positions: Array) -> Self:
        """Return it without any columns but those at some `positions`."""
        places = np.flatnonzero(np.isin(self.positions, positions))
        kept = set(self.positions[places].tolist())
        return replace(
            self,
            positions=self.positions[places],
            levels={at: levels for at, levels in self.levels.items() if at in kept},
            histograms=self.histograms.take(places),
        )
