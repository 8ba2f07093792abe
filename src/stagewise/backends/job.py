"""What a back end is asked to train, and on which rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stagewise.data.binning import ColumnBins
from stagewise.data.partitioned import AnyTable
from stagewise.data.table import Table
from stagewise.dataset import Dataset, HeldOut, TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.model.fitted import FittedModel
from stagewise.partitions import Partitions
from stagewise.tree.config import TreeConfig


class Piece(NamedTuple):
    """One partition of the rows, ready to be binned."""

    first: int
    """The position of its first row in the whole dataset."""
    table: Table
    sample: ScoredTargets


@dataclass(frozen=True)
class TrainingJob:
    """The model that a back end is to train, and its rows."""

    config: TreeConfig
    data: TrainingData
    held_out: HeldOut | None
    bins: list[ColumnBins]
    earlier: FittedModel | None

    @cached_property
    def training_loss(self) -> BaseLoss:
        """The loss in the unit that suits the training rows. Held-out rows keep `loss`."""
        return self.config.loss.rescaled(self.data.dataset.labels)

    def initial_scores(self, dataset: Dataset, table: AnyTable, n_threads: int) -> Array:
        """Return some rows' scores before this fit's first tree, of shape `(n_outputs, n_rows)`."""
        return _find_scores(self.data.intercept, self.earlier, dataset, table, n_threads)

    def pieces(self) -> Partitions[Piece]:
        """Return the training rows in the partitions that they come in."""
        return self._cut(self.data.dataset, self.data.table)

    def held_out_pieces(self) -> Partitions[Piece] | None:
        """Return any held-out rows likewise. They may be here though the others are not."""
        return self.held_out and self._cut(self.held_out.dataset, self.held_out.table)

    def _cut(self, dataset: Dataset, table: AnyTable) -> Partitions[Piece]:
        intercept, earlier = self.data.intercept, self.earlier  # The job itself must not travel.

        def begin(inputs: Table, labels: Dataset) -> Piece:
            scores = _find_scores(intercept, earlier, labels, inputs, 1)
            sample = ScoredTargets(labels.targets, scores, labels.weights.values)
            return Piece(labels.first, inputs, sample)

        return table.partitions().map(begin, dataset.partitioned().datasets)


def _find_scores(
    intercept: Array, earlier: FittedModel | None, dataset: Dataset, table: AnyTable, n_threads: int
) -> Array:
    if earlier is None:
        return dataset.starting_scores(intercept)
    return HeldOut(dataset, table).score(earlier.predictor, earlier.forest.n_rounds, n_threads)
