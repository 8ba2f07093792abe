"""The boosting loop."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.backend import ScoredRows, TrainingRows
from stagewise.data.binned import bin_rows
from stagewise.data.table import Table
from stagewise.data.thresholds import ColumnBins, add_bins, choose_bins
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.losses import BaseLoss, Sample
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.model.merging import chain_forests
from stagewise.model.prediction import starting_scores
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training.constraints import Constraints
from stagewise.training.curves import loss_curve
from stagewise.training.examples import Examples, TrainingData
from stagewise.training.finishing import FinishedTree, assemble_forest, new_finishing
from stagewise.training.grower import Grower, count_workers, most_leaves
from stagewise.training.methods import METHODS
from stagewise.training.splits import LEAST_CURVATURE, SplitRules
from stagewise.training.team import Order
from stagewise.training.valuing import Valuer


class TreeStyle(NamedTuple):
    """Ways of growing trees that only the automatic recipe uses."""

    random_cuts: bool = False
    shares_trees: bool = False
    """Whether one tree a round serves all the outputs, with a value for each in every leaf."""


PLAIN_TREES = TreeStyle()


class HeldOut(NamedTuple):
    """Examples that are scored after each round, but not trained on."""

    examples: Examples
    table: Table


class Booster:
    """One model in training, which may continue an `earlier` one."""

    def __init__(
        self,
        data: TrainingData,
        loss: BaseLoss,
        settings: Settings,
        threads: Threads,
        held_out: HeldOut | None = None,
        earlier: FittedModel | None = None,
        style: TreeStyle = PLAIN_TREES,
        bins: list[ColumnBins] | None = None,
    ) -> None:
        self._settings, self._method, self._style = settings, METHODS[settings.method], style
        self._weights, self._intercept = data.examples.weights, data.intercept
        self._earlier = None if earlier is None else earlier.forest
        self._trees: list[FinishedTree] = []
        self.losses: list[float] = [] if earlier is None else earlier.train_loss.tolist()
        self.held_out_losses: list[float] = []
        self.best_round = self.n_rounds
        bins = bins or choose_bins(data.table, self._weights, settings.max_bins, threads)
        self._bins = bins if held_out is None else add_bins(bins, held_out.table)
        self._features = features = Constraints(data.schema, settings).arrange(self._bins)
        most_nodes = 2 * most_leaves(settings, len(data.examples)) - 1

        def hold(examples: Examples, table: Table, loss: BaseLoss, n_segments: int) -> ScoredRows:
            if earlier is None:
                scores = starting_scores(data.intercept, len(examples), examples.offsets)
            else:
                start = table, examples.offsets, self.n_rounds, threads.size
                scores = earlier.predictor.scores(*start)
            binned = bin_rows(table, self._bins, features, threads)
            sample = Sample(examples.targets, scores, examples.weights.values)
            return ScoredRows(binned, sample, loss, threads, most_nodes, n_segments)

        line_search, shared = self._method.line_search, style.shares_trees
        least_squares = self._method.least_squares_splits or loss.has_constant_hessian
        rescaled = loss.rescaled(data.examples.targets, self._weights.values)
        rows = hold(data.examples, data.table, rescaled, 1 + (settings.subsample < 1))
        fitting = self._weights, settings.subsample, (least_squares, line_search), shared
        self._rows = TrainingRows(rows, *fitting)
        self._held_out = None if held_out is None else hold(*held_out, loss, 1)
        rules, self._valuer = self._split_rules(least_squares), None
        refits = loss.has_own_leaves and not line_search
        if line_search or refits or len(features.directions):
            valuing = settings.learning_rate, rules.l2, features.directions, refits, line_search
            self._valuer = Valuer(self._rows, *valuing)
        n_workers = count_workers(features, len(data.examples), threads)
        shape = n_workers, loss.n_outputs if shared else 1, most_nodes
        finishing = new_finishing(settings, self._weights, self._valuer is not None, shape)
        parts = features, self._rows, self._held_out, settings, rules, finishing, threads
        self._grower = Grower(*parts)
        self.first_loss = self._differentiate()
        if earlier is not None and held_out is not None:
            for earlier_loss in loss_curve(earlier.predictor, *held_out, loss, threads).tolist():
                self._note_held_out(earlier_loss)

    @property
    def n_rounds(self) -> int:
        return len(self.losses)

    @property
    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._held_out.shards.scores

    def has_stalled(self, patience: int | None) -> bool:
        """Say whether so many rounds have passed since the best."""
        return patience is not None and self.n_rounds - self.best_round >= patience

    def add_round(self) -> None:
        """Add a round's trees, and find whether it is the best so far."""
        self.add_trees()
        if self._held_out is not None:
            self._note_held_out(self._held_out.mean_loss())
        elif not self.best_round or self.losses[-1] < self.losses[self.best_round - 1]:
            self.best_round = self.n_rounds

    def add_trees(self) -> None:
        """Fit one tree for each output to the present derivatives, and add it to the model."""
        n_outputs, seed, number = len(self._intercept), self._settings.random_state, self.n_rounds
        # Deriving a key costs a small table a noticeable share of each round.
        row_key = derive_key(seed, "rows", number) if self._settings.subsample < 1 else 0
        draws = self._settings.max_features or self._style.random_cuts
        for output in range(1 if self._style.shares_trees else n_outputs):
            column_key = derive_key(seed, "columns", number, output) if draws else 0
            source = n_outputs if self._style.shares_trees else output
            order = Order(source, output, row_key, column_key)
            self._trees.append(self._grower.fit_tree(order, self._valuer))
        self.losses.append(math.nan)
        self.losses[-1] = self._differentiate()
        if not math.isfinite(self.losses[-1]):
            raise ValueError(
                f"The training loss overflowed in round {self.n_rounds}: boosting diverges at "
                f"learning_rate={self._settings.learning_rate}. Lower it."
            )

    def forest(self, n_rounds: int | None = None) -> Forest:
        """Return the model so far, or the first rounds of one that continues no other."""
        if self._earlier is not None and not self._trees:
            return self._earlier
        trees = self._trees[: n_rounds and n_rounds * len(self._trees) // self.n_rounds]
        parts = trees, self._intercept, self._bins, self._features, self._weights.unit
        forest = assemble_forest(*parts)
        return forest if self._earlier is None else chain_forests([self._earlier, forest])

    def release_rows(self) -> None:
        """Free the memory of training, after which no round can be added."""
        del self._rows, self._held_out, self._grower, self._valuer

    def _note_held_out(self, loss: float) -> None:
        losses = self.held_out_losses
        losses.append(loss)
        if len(losses) == 1 or loss < losses[self.best_round - 1]:
            self.best_round = len(losses)

    def _differentiate(self) -> float:
        if not self._style.shares_trees:
            return self._rows.differentiate(None)
        key = derive_key(self._settings.random_state, "mixture", self.n_rounds)
        # Half of the outputs against the rest, so that in time trees tell any two apart.
        draws = random_fractions(key, len(self._intercept))
        return self._rows.differentiate(np.where(draws.argsort() < len(draws) // 2, 1.0, -1.0))

    def _split_rules(self, least_squares: bool) -> SplitRules:
        settings = self._settings
        return SplitRules(
            l2=settings.l2_regularization / self._weights.unit,
            rows_to_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
            least_rows=float(settings.min_samples_leaf),
            least_hessian=0.0 if least_squares else LEAST_CURVATURE,
            least_gain=settings.min_impurity_decrease * self._weights.total * settings.subsample,
            splits_without_gain=self._method.line_search,
            random_cuts=self._style.random_cuts,
        )
