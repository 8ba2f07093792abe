"""One model in training: its trees so far, and the back end that holds its rows."""

import math

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.cpu.backend import CpuBackend
from stagewise.backends.job import TrainingJob
from stagewise.data.binning import ColumnBins, add_bins, choose_bins
from stagewise.dataset import HeldOut, TrainingData
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.losses import BaseLoss
from stagewise.losses.stacks import Stack
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest, chain_forests
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig
from stagewise.tree.constraints import Constraints
from stagewise.tree.leaf_values import FinishedTree, assemble_forest
from stagewise.tree.nodes import TreeSpec


class Booster:
    """One model in training. `train` adds its rounds.

    Parameters
    ----------
    held_out : HeldOut, optional
        Rows whose scores follow each tree, for `evaluate`.
    earlier : FittedModel, optional
        The model that this one continues.
    bins : list of ColumnBins, optional
        Those of each input, if they have been chosen already.
    random_cuts : bool
        Whether each node tries one random threshold a feature, as in extremely randomised trees.
    vector_leaves : bool
        Whether one tree a round serves all the outputs, with a value for each in every leaf.
    symmetric : bool
        Whether all the nodes of a level share one split, as in CatBoost.
    """

    def __init__(
        self,
        data: TrainingData,
        loss: BaseLoss,
        settings: Settings,
        threads: Threads,
        *,
        held_out: HeldOut | None = None,
        earlier: FittedModel | None = None,
        bins: list[ColumnBins] | None = None,
        random_cuts: bool = False,
        vector_leaves: bool = False,
        symmetric: bool = False,
    ) -> None:
        weights, self.intercept = data.dataset.weights, data.intercept
        bins = bins or choose_bins(
            data.table, weights, settings.max_bins, threads, data.screened_out
        )
        self._bins = bins if held_out is None else add_bins(bins, held_out.table, threads)
        self._config = config = TreeConfig(
            n_rows=len(data.dataset),
            weights=weights,
            loss=loss,
            settings=settings,
            features=Constraints(data.schema, settings).arrange(self._bins),
            random_cuts=random_cuts,
            vector_leaves=vector_leaves,
            symmetric=symmetric,
            derivative_units=_find_units(loss, data, settings),
        )
        job = TrainingJob(config, data, held_out, self._bins, earlier)
        self._backend = _start_backend(job, threads)
        n_features = len(config.features.columns)
        self._samples_columns = random_cuts or settings.features_per_node(n_features) < n_features
        self._earlier = None if earlier is None else earlier.forest
        self._has_held_out, self._trees = held_out is not None, list[FinishedTree]()
        self.train_losses: list[float] = [] if earlier is None else earlier.train_loss.tolist()
        self.n_rounds = len(self.train_losses)
        self.n_nodes = 0 if earlier is None else len(earlier.forest.left)
        self.initial_loss = self._backend.compute_gradients(self._draw_sketch())

    def fit_trees(self) -> None:
        """Fit a tree for each output to the present gradients, and add them to the model."""
        settings, vector_leaves = self._config.settings, self._config.vector_leaves
        n_outputs, seed, number = len(self.intercept), settings.random_state, self.n_rounds
        # Deriving a key costs a small table a noticeable share of each round.
        row_key = derive_key(seed, "rows", number) if settings.subsample < 1 else 0
        specs = []
        for output in range(1 if vector_leaves else n_outputs):
            column_key = derive_key(seed, "columns", number, output) if self._samples_columns else 0
            gradient_index = n_outputs if vector_leaves else output
            specs.append(TreeSpec(gradient_index, output, row_key, column_key))
        for tree in self._backend.fit_trees(specs):
            self._trees.append(tree)
            self.n_nodes += tree.values.shape[1]
        self.n_rounds += 1

    def compute_gradients(self) -> None:
        """Compute the gradients and hessians at the present scores, and record the loss there."""
        self.train_losses.append(loss := self._backend.compute_gradients(self._draw_sketch()))
        if not math.isfinite(loss):
            raise ValueError(
                f"The training loss overflowed in round {self.n_rounds}: boosting diverges at "
                f"learning_rate={self._config.settings.learning_rate}. Lower it."
            )

    def evaluate(self) -> float:
        """Return the held-out loss. With no row held out, return the training loss."""
        return self._backend.held_out_loss() if self._has_held_out else self.train_losses[-1]

    def held_out_scores(self) -> Array:
        """Return the held-out rows' scores, of shape `(n_outputs, n_rows)`."""
        return self._backend.held_out_scores()

    def forest(self, n_rounds: int | None = None) -> Forest:
        """Return the model so far, or the first `n_rounds` of one that continues no other."""
        if self._earlier is not None and not self._trees:
            return self._earlier
        trees = self._trees[: n_rounds and n_rounds * len(self._trees) // self.n_rounds]
        features, unit = self._config.features, self._config.weights.unit
        forest = assemble_forest(trees, self.intercept, self._bins, features, unit)
        return forest if self._earlier is None else chain_forests([self._earlier, forest])

    def release_rows(self) -> None:
        """Free the memory of training, after which no round can be added."""
        self._backend.close()
        del self._backend

    def _draw_sketch(self) -> Array | None:
        """Return each output's weight in the gradient sketch, by which vector leaves are split."""
        if not self._config.vector_leaves:
            return None
        key = derive_key(self._config.settings.random_state, "mixture", self.n_rounds)
        return self._config.loss.draw_sketch(random_fractions(key, len(self.intercept)))


def _find_units(loss: BaseLoss, data: TrainingData, settings: Settings) -> Array | float:
    if not (settings.l1_regularization or settings.min_hessian_leaf):
        return 1.0  # Nothing would read them, and finding them takes a pass over the targets.
    rescaled = loss.rescaled(data.dataset.labels)
    parts = rescaled.parts if isinstance(rescaled, Stack) else [rescaled]
    return np.array([part.derivative_unit for part in parts])


def _start_backend(job: TrainingJob, threads: Threads) -> Backend:
    if job.data.table.partitions().is_remote:
        from stagewise.backends.dask.backend import DaskBackend  # It needs Dask.

        return DaskBackend(job, threads)
    return CpuBackend(job, threads)
