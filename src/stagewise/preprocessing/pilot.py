"""A quick model of a sample, whose residuals show the levels that stronger columns would hide."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.data.binning import ColumnBins, choose_bins
from stagewise.data.table import DenseTable, Table
from stagewise.dataset import TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_ROUNDS, _RATE, _BINS, _MOST_ROWS = 16, 0.4, 255, 10_000
_ROWS_PER_LEAF, _FEWEST_LEAVES, _MOST_LEAVES, _LEAST_LEAF_ROWS = 100, 4, 16, 5


@dataclass(frozen=True)
class Pilot:
    """Trees that read a table's inputs, and then a known effect of some categories' levels."""

    effects: Sequence[tuple[int, Array]]
    """For each further input, the number of its category and a value for each level."""
    forest: Forest
    bins: list[ColumnBins]

    @cached_property
    def gains(self) -> Array:
        return self.forest.gains(self.forest.n_rounds)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.forest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictor"}

    def reads(self, category: int) -> bool:
        """Say whether any tree splits on a category's effects."""
        gains = self.gains[len(self.gains) - len(self.effects) :]
        return any(
            gain and at == category for gain, (at, _) in zip(gains, self.effects, strict=True)
        )

    def scores(self, inputs: Table, offsets: Array | None, without: int | None) -> Array:
        """Score some `inputs` from `append_effects`, as if one category had no effect."""
        if without is not None:
            assert isinstance(inputs, DenseTable)  # A sparse table has no category.
            first, zeros = inputs.n_columns - len(self.effects), np.zeros(len(inputs.matrices[0]))
            places = [first + n for n, (at, _) in enumerate(self.effects) if at == without]
            inputs = inputs.with_columns(dict.fromkeys(places, zeros))
        return self._predictor.scores(inputs, offsets, self.forest.n_rounds, 1)


def append_effects(
    table: Table, effects: Sequence[tuple[int, Array]], codes: Sequence[Array]
) -> Table:
    """Return a pilot's inputs, given each category's `codes` for the rows of `table`."""
    return table.appended([values[codes[category]] for category, values in effects])


def fit_pilot(
    data: TrainingData, effects: Sequence[tuple[int, Array]], loss: BaseLoss, threads: Threads
) -> Pilot:
    """Fit a few small trees at a high rate. `data.table` comes from `append_effects`."""
    data = data.take(data.dataset.sample(loss, _MOST_ROWS))
    n_rows, method = len(data.dataset), loss.methods[0]
    least_rows = max(_LEAST_LEAF_ROWS, loss.default_params().get("min_samples_leaf", 1))
    settings = Settings(
        method=method,
        n_estimators=_ROUNDS,
        learning_rate=_RATE,
        max_depth=None,
        max_leaf_nodes=min(max(n_rows // _ROWS_PER_LEAF, _FEWEST_LEAVES), _MOST_LEAVES),
        min_samples_leaf=min(least_rows, 1 + n_rows // _MOST_LEAVES),
        min_samples_split=2,
        min_impurity_decrease=0.0,
        l2_regularization=2.0,
        subsample=1.0,
        max_features=None,
        max_bins=_BINS,
        random_state=0,
    )
    bins = choose_bins(data.table, data.dataset.weights, _BINS, threads)
    vector_leaves = loss.supports_vector_leaves and method == "newton"
    booster = Booster(data, loss, settings, threads, bins=bins, vector_leaves=vector_leaves)
    train([booster], StoppingRule(_ROUNDS))
    booster.release_rows()
    return Pilot(effects, booster.forest(), bins)
