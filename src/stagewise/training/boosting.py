"""The boosting loop."""

import math
from typing import NamedTuple

from stagewise.backends.cpu.backend import LocalBackend
from stagewise.backends.records import Scales
from stagewise.data.binned import arrange_features, bin_rows
from stagewise.data.table import Table
from stagewise.data.thresholds import add_bins, choose_bins
from stagewise.jit.hashing import derive_key
from stagewise.losses import Loss, Sample
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.model.prediction import starting_scores
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training.examples import Examples, TrainingData
from stagewise.training.finishing import FinishedTree, assemble_forest, finish_tree
from stagewise.training.grower import Grower, most_leaves
from stagewise.training.methods import METHODS
from stagewise.training.splits import SplitRules

_LEAST_CURVATURE = 1e-3
"""A Newton step over less curvature than this is not to be trusted, so no leaf is made for one."""


class HeldOut(NamedTuple):
    """Examples that are scored after each round, but not trained on."""

    examples: Examples
    table: Table


class Booster:
    """One model in training, which may continue an `earlier` one."""

    def __init__(
        self,
        data: TrainingData,
        loss: Loss,
        settings: Settings,
        threads: Threads,
        held_out: HeldOut | None = None,
        earlier: FittedModel | None = None,
    ) -> None:
        self._settings, self._method = settings, METHODS[settings.method]
        self._weights, self._intercept = data.examples.weights, data.intercept
        self._least_squares = self._method.least_squares_splits or loss.has_constant_hessian
        self._l2 = settings.l2_regularization / self._weights.unit
        self._earlier = None if earlier is None else earlier.forest
        self._trees: list[FinishedTree] = []
        self.losses: list[float] = [] if earlier is None else earlier.train_loss.tolist()
        self.held_out_losses: list[float] = []
        self.best_round = self.n_rounds
        bins = choose_bins(data.table, self._weights, settings.max_bins, threads)
        self._bins = bins if held_out is None else add_bins(bins, held_out.table)
        self._features = arrange_features(self._bins)
        most_nodes = 2 * most_leaves(settings, len(data.examples)) - 1

        def hold(examples: Examples, table: Table, subsample: float) -> LocalBackend:
            binned = bin_rows(table, self._bins, self._features, threads)
            if earlier is None:
                scores = starting_scores(data.intercept, len(examples), examples.offsets)
            else:
                start = table, examples.offsets, self.n_rounds, threads.size
                scores = earlier.predictor.scores(*start)
            rows = Sample(examples.targets, scores, examples.weights.values)
            return LocalBackend(
                binned, rows, examples.weights, loss, threads, most_nodes, subsample
            )

        self._backend = backend = hold(data.examples, data.table, settings.subsample)
        self._held_out = None if held_out is None else hold(*held_out, 1.0)
        self._grower = Grower(self._features, backend.binned, settings, threads, backend.spares)
        self.first_loss = backend.differentiate()
        if earlier is not None and held_out is not None:
            examples, table = held_out
            for scores in earlier.predictor.staged_scores(table, examples.offsets, self.n_rounds):
                self._note_held_out(examples.mean_loss(loss, scores))

    @property
    def n_rounds(self) -> int:
        return len(self.losses)

    def has_stalled(self, patience: int | None) -> bool:
        """Say whether so many rounds have passed since the lowest held-out loss."""
        return patience is not None and self.n_rounds - self.best_round >= patience

    def add_round(self) -> None:
        """Fit one tree for each output to the present derivatives, and add it to the model."""
        for output in range(len(self._intercept)):
            tree = self._fit_tree(output)
            step = self._backend.search_step(output, tree.values) if self._method.line_search else 1
            tree.values[:] *= step * self._settings.learning_rate
            self._backend.add_tree(output, tree.values)
            if self._held_out is not None:
                self._held_out.find_leaves(self._grower.tree, len(tree.values))
                self._held_out.add_tree(output, tree.values)
            self._trees.append(tree)
        self.losses.append(self._backend.differentiate())
        if not math.isfinite(self.losses[-1]):
            raise ValueError(
                f"The training loss overflowed in round {self.n_rounds}: boosting diverges at "
                f"learning_rate={self._settings.learning_rate}. Lower it."
            )
        if self._held_out is None:
            self.best_round = self.n_rounds
        else:
            self._note_held_out(self._held_out.differentiate())

    def forest(self) -> Forest:
        """Return the model so far."""
        if self._earlier is not None and not self._trees:
            return self._earlier
        parts = self._trees, self._intercept, self._bins, self._features, self._weights.unit
        forest = assemble_forest(*parts)
        return forest if self._earlier is None else self._earlier.followed_by(forest)

    def release_rows(self) -> None:
        """Free the memory of training, after which no round can be added."""
        del self._backend, self._held_out, self._grower

    def _note_held_out(self, loss: float) -> None:
        losses = self.held_out_losses
        losses.append(loss)
        if len(losses) == 1 or loss < losses[self.best_round - 1]:
            self.best_round = len(losses)

    def _fit_tree(self, output: int) -> FinishedTree:
        settings, grower, seed = self._settings, self._grower, self._settings.random_state
        # Deriving a key costs a small table a noticeable share of each round.
        row_key = derive_key(seed, "rows", self.n_rounds) if settings.subsample < 1 else 0
        column_key = (
            derive_key(seed, "columns", self.n_rounds, output) if settings.max_features else 0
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
