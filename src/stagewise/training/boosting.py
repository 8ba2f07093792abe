"""The boosting loop."""

import math
from dataclasses import dataclass

from stagewise.backends.cpu.backend import LocalBackend
from stagewise.backends.records import Scales
from stagewise.data.binned import arrange_features, bin_rows
from stagewise.data.table import Table
from stagewise.data.thresholds import choose_bins
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import Loss, Sample
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.model.prediction import starting_scores
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training.finishing import FinishedTree, assemble_forest, finish_tree
from stagewise.training.grower import Grower, most_leaves
from stagewise.training.methods import METHODS
from stagewise.training.splits import SplitRules

_LEAST_CURVATURE = 1e-3
"""A Newton step over less curvature than this is not to be trusted, so no leaf is made for one."""


@dataclass(frozen=True)
class TrainingData:
    """The rows of a fit, checked and without those of weight zero."""

    table: Table
    targets: Array
    weights: Weights
    offsets: Array | None
    """Of shape `(outputs, rows)`."""
    intercept: Array


class Booster:
    """One model in training, which may continue an `earlier` one."""

    def __init__(
        self,
        data: TrainingData,
        loss: Loss,
        settings: Settings,
        threads: Threads,
        earlier: FittedModel | None = None,
    ) -> None:
        self._settings, self._method = settings, METHODS[settings.method]
        self._weights, self._intercept = data.weights, data.intercept
        self._least_squares = self._method.least_squares_splits or loss.has_constant_hessian
        self._l2 = settings.l2_regularization / data.weights.unit
        self._bins = choose_bins(data.table, data.weights, settings.max_bins, threads)
        self._features = arrange_features(self._bins)
        binned = bin_rows(data.table, self._bins, self._features, threads)
        self._earlier = None if earlier is None else earlier.forest
        self._round = 0 if earlier is None else earlier.forest.n_rounds
        if earlier is None:
            scores = starting_scores(data.intercept, binned.n_rows, data.offsets)
        else:
            scores = earlier.predictor.scores(data.table, data.offsets, self._round, threads.size)
        rows = Sample(data.targets, scores, data.weights.values)
        most_nodes = 2 * most_leaves(settings, binned.n_rows) - 1
        self._backend = LocalBackend(
            binned, rows, data.weights, loss, threads, most_nodes, settings.subsample
        )
        self._grower = Grower(self._features, binned, settings, threads, self._backend.spares)
        self._trees: list[FinishedTree] = []
        self.losses: list[float] = []
        self._backend.differentiate()

    def add_round(self) -> None:
        """Fit one tree for each output to the present derivatives, and add it to the model."""
        for output in range(len(self._intercept)):
            tree = self._fit_tree(output)
            step = self._backend.search_step(output, tree.values) if self._method.line_search else 1
            tree.values[:] *= step * self._settings.learning_rate
            self._backend.add_tree(output, tree.values)
            self._trees.append(tree)
        self.losses.append(self._backend.differentiate())
        self._round += 1
        if not math.isfinite(self.losses[-1]):
            raise ValueError(
                f"The training loss overflowed in round {self._round}: boosting diverges at "
                f"learning_rate={self._settings.learning_rate}. Lower it."
            )

    def forest(self) -> Forest:
        """Return the model so far."""
        parts = self._trees, self._intercept, self._bins, self._features, self._weights.unit
        forest = assemble_forest(*parts)
        return forest if self._earlier is None else self._earlier.followed_by(forest)

    def release_rows(self) -> None:
        """Free the memory of training, after which no round can be added."""
        del self._backend, self._grower

    def _fit_tree(self, output: int) -> FinishedTree:
        settings, grower, seed = self._settings, self._grower, self._settings.random_state
        # Deriving a key costs a small table a noticeable share of each round.
        row_key = derive_key(seed, "rows", self._round) if settings.subsample < 1 else 0
        column_key = (
            derive_key(seed, "columns", self._round, output) if settings.max_features else 0
        )
        rows, count = self._backend.plant_root(output, self._least_squares, row_key)
        scales = rows.derivatives.scales
        gain_unit = scales.hessian / scales.gradient / scales.gradient
        rules = self._split_rules(scales)
        size = grower.grow(rows, count, rules, column_key)
        sums = self._backend.sum_leaves(output, grower.tree, size, self._method.line_search)
        return finish_tree(grower.tree, sums, self._l2, gain_unit, settings.subsample < 1)

    def _split_rules(self, scales: Scales) -> SplitRules:
        settings = self._settings
        least_gain = settings.min_impurity_decrease * self._weights.total * settings.subsample
        return SplitRules(
            l2=min(self._l2 * scales.hessian, 1e100),
            rows_to_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
            least_rows=float(settings.min_samples_leaf),
            least_hessian=max(
                1.0, 0 if scales.least_squares else _LEAST_CURVATURE * scales.hessian
            ),
            least_gain=least_gain * scales.gradient / scales.hessian * scales.gradient,
            splits_without_gain=self._method.line_search,
        )
