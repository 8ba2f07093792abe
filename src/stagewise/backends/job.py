"""What a back end is asked to train, and on which rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stagewise.data.binning import ColumnBins
from stagewise.data.partitioned import AnyTable, list_parts
from stagewise.data.table import Table
from stagewise.dataset import Dataset
from stagewise.dataset_partitions import AnyData, AnyExamples, AnyHeldOut, PartedExamples, in_parts
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.model.fitted import FittedModel
from stagewise.model.predict.blocks import first_scores
from stagewise.partitions import Partitions
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig


class Piece(NamedTuple):
    """One part of the rows, ready to be binned."""

    first: int
    """The position of its first row among all the examples."""
    table: Table
    sample: ScoredTargets


@dataclass(frozen=True)
class TrainingJob:
    """The model that an engine is to train, and its rows."""

    config: TreeConfig
    data: AnyData
    held_out: AnyHeldOut | None
    bins: list[ColumnBins]
    earlier: FittedModel | None

    @cached_property
    def training_loss(self) -> BaseLoss:
        """The loss in the unit that suits the training rows. Held-out rows keep `loss`."""
        return self.config.loss.rescaled(self.data.dataset.known)

    @property
    def is_distributed(self) -> bool:
        """Whether the rows are on a cluster, and can be had only as `pieces`."""
        return isinstance(self.data.dataset, PartedExamples)

    @property
    def rows(self) -> tuple[Dataset, AnyTable]:
        """The training rows, if they are on this machine."""
        return _here(self.data.dataset, self.data.table)

    @property
    def held_out_rows(self) -> tuple[Dataset, AnyTable] | None:
        return self.held_out and _here(*self.held_out)

    def first_scores(self, dataset: Dataset, table: AnyTable, threads: Threads) -> Array:
        """Return some rows' scores before this fit's first tree."""
        intercept = self.data.intercept
        return first_scores(intercept, self.earlier, table, dataset.offsets, threads.size)

    def pieces(self) -> Partitions[Piece]:
        """Return the training rows in the parts that they come in."""
        return self._cut(self.data.dataset, self.data.table)

    def held_out_pieces(self) -> Partitions[Piece] | None:
        """Return any held-out rows likewise. They may be here though the others are not."""
        return None if self.held_out is None else self._cut(*self.held_out)

    def _cut(self, dataset: AnyExamples, table: AnyTable) -> Partitions[Piece]:
        start = self.data.intercept, self.earlier

        def begin(part: Table, own: Dataset) -> Piece:
            scores = first_scores(*start, part, own.offsets, 1)
            return Piece(own.first, part, ScoredTargets(own.targets, scores, own.weights.values))

        return list_parts(table).map(begin, in_parts(dataset).parts)


def _here(dataset: AnyExamples, table: AnyTable) -> tuple[Dataset, AnyTable]:
    assert isinstance(dataset, Dataset)
    return dataset, table
