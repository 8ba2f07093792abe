"""The boosting loop."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.cpu.backend import CpuBackend
from stagewise.backends.job import TrainingJob
from stagewise.boosting.curves import loss_curve
from stagewise.data.binning import ColumnBins, add_bins, choose_bins
from stagewise.dataset import HeldOut, TrainingData
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.model.merging import chain_forests
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig
from stagewise.tree.constraints import Constraints
from stagewise.tree.leaf_values import FinishedTree, assemble_forest
from stagewise.tree.nodes import TreeSpec


class TreeStyle(NamedTuple):
    """Ways of growing trees that only the automatic recipe uses."""

    random_cuts: bool = False
    shares_trees: bool = False
    """Whether one tree a round serves all the outputs, with a value for each in every leaf."""


PLAIN_TREES = TreeStyle()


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
        self._settings, self._style = settings, style
        self._weights, self.intercept = data.dataset.weights, data.intercept
        self._earlier = None if earlier is None else earlier.forest
        self._trees: list[FinishedTree] = []
        self.n_nodes = 0 if earlier is None else len(earlier.forest.left)
        self.losses: list[float] = [] if earlier is None else earlier.train_loss.tolist()
        self.held_out_losses: list[float] = []
        self.best_round = self.n_rounds
        bins = bins or choose_bins(data.table, self._weights, settings.max_bins, threads)
        self._bins = bins if held_out is None else add_bins(bins, held_out.table, threads)
        self._features = Constraints(data.schema, settings).arrange(self._bins)
        config = TreeConfig(
            len(data.dataset), self._weights, loss, settings, self._features, *style
        )
        job = TrainingJob(config, data, held_out, self._bins, earlier)
        self._engine = _start_engine(job, threads)
        n_features = len(self._features.columns)
        self._draws_columns = (
            style.random_cuts or settings.features_per_node(n_features) < n_features
        )
        self._is_judged = held_out is not None
        self.first_loss = self._differentiate()
        if earlier is not None and held_out is not None:
            curve = loss_curve(earlier.predictor, held_out, loss, threads)
            for earlier_loss in curve.tolist():
                self._note_held_out(earlier_loss)

    @property
    def n_rounds(self) -> int:
        return len(self.losses)

    @property
    def held_out_scores(self) -> Array:
        return self._engine.held_out_scores()

    def has_stalled(self, patience: int | None) -> bool:
        """Say whether so many rounds have passed since the best."""
        return patience is not None and self.n_rounds - self.best_round >= patience

    def add_round(self) -> None:
        """Add a round's trees, and find whether it is the best so far."""
        self.add_trees()
        if self._is_judged:
            self._note_held_out(self._engine.held_out_loss())
        elif not self.best_round or self.losses[-1] < self.losses[self.best_round - 1]:
            self.best_round = self.n_rounds

    def add_trees(self) -> None:
        """Fit one tree for each output to the present derivatives, and add it to the model."""
        n_outputs, seed, number = len(self.intercept), self._settings.random_state, self.n_rounds
        # Deriving a key costs a small table a noticeable share of each round.
        row_key = derive_key(seed, "rows", number) if self._settings.subsample < 1 else 0
        orders = []
        for output in range(1 if self._style.shares_trees else n_outputs):
            column_key = derive_key(seed, "columns", number, output) if self._draws_columns else 0
            source = n_outputs if self._style.shares_trees else output
            orders.append(TreeSpec(source, output, row_key, column_key))
        for tree in self._engine.fit_trees(orders):
            self._trees.append(tree)
            self.n_nodes += tree.values.shape[1]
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
        parts = trees, self.intercept, self._bins, self._features, self._weights.unit
        forest = assemble_forest(*parts)
        return forest if self._earlier is None else chain_forests([self._earlier, forest])

    def release_rows(self) -> None:
        """Free the memory of training, after which no round can be added."""
        self._engine.close()
        del self._engine

    def _note_held_out(self, loss: float) -> None:
        losses = self.held_out_losses
        losses.append(loss)
        if len(losses) == 1 or loss < losses[self.best_round - 1]:
            self.best_round = len(losses)

    def _differentiate(self) -> float:
        if not self._style.shares_trees:
            return self._engine.compute_gradients(None)
        key = derive_key(self._settings.random_state, "mixture", self.n_rounds)
        # Half of the outputs against the rest, so that in time trees tell any two apart.
        draws = random_fractions(key, len(self.intercept))
        return self._engine.compute_gradients(
            np.where(draws.argsort() < len(draws) // 2, 1.0, -1.0)
        )


def _start_engine(job: TrainingJob, threads: Threads) -> Backend:
    if job.data.dataset.is_distributed:
        from stagewise.backends.dask.backend import DaskBackend  # It needs Dask.

        return DaskBackend(job)
    return CpuBackend(job, threads)
