"""Examples in parts: on a cluster, in a file that is read by the batch, or in memory as one."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple, Self, TypeGuard

import numpy as np

from stagewise.data.partitioned import (
    Chosen,
    PartitionedSource,
    PartitionedTable,
    join_sources,
    list_rows,
    outline_of,
    pick,
    share_rows,
)
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.data.weights import Scale, Weights
from stagewise.dataset import Dataset, HeldOut, TrainingData, join_datasets, sample_rows
from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total
from stagewise.losses import BaseLoss
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.partitions import Partitions, in_memory


@dataclass(frozen=True)
class PartedExamples:
    """The parts that have any examples. A part's own source may be a mere outline."""

    source: Source
    """The whole table."""
    sources: Partitions[Source]
    origins: Array
    """Each part's first row in the whole table."""
    parts: Partitions[Dataset]
    starts: Array
    """Each part's first position among the examples, and then their number."""
    scale: Scale
    has_offsets: bool
    has_units: bool

    @classmethod
    def pool(
        cls,
        source: PartitionedSource,
        parts: Partitions[Dataset],
        numbers: Sequence[int] | None = None,
    ) -> Self:
        """Put together the examples of a source's parts, or of those with these numbers."""
        found = parts.map(
            lambda part: (Scale.of(part.given_weights, len(part)), part.has_offsets, part.has_units)
        )
        scales, has_offsets, has_units = zip(*found.gather(), strict=True)
        filled = [at for at, own in enumerate(scales) if own.count]
        starts, scale = (
            np.cumsum([0, *(scales[at].count for at in filled)]),
            reduce(operator.add, scales),
        )
        placed = parts.only(filled).map(
            lambda own, first: replace(own, first=first, whole_scale=scale), starts[:-1].tolist()
        )
        kept = filled if numbers is None else [numbers[at] for at in filled]
        sources, origins = source.parts.only(kept), source.starts[kept]
        return cls(source, sources, origins, placed, starts, scale, has_offsets[0], has_units[0])

    def __len__(self) -> int:
        return self.scale.count

    @cached_property
    def weights(self) -> Weights:
        return self.scale.apply(None if self.scale.accumulator is None else np.empty(0))

    @property
    def total_weight(self) -> float:
        return self.scale.given_total

    @cached_property
    def scaled_total(self) -> float:
        """The sum of the weights that the rows train with."""
        if self.weights.are_counts:
            return float(self.weights.total)
        return total(self._weights.map(accumulate).reduce(np.add))

    @property
    def known(self) -> PartitionedLabels:
        parts = self.parts.map(lambda own: Labels(own.targets, own.weights.values, own.offsets))
        is_weighted = self.weights.values is not None
        return PartitionedLabels(parts, len(self), self.scaled_total, is_weighted, self.has_offsets)

    @property
    def chosen(self) -> Partitions[Chosen]:
        return self.sources.map(lambda source, own: Chosen(source, own.rows, own.units), self.parts)

    def as_table(self, schema: Schema, inputs: Partitions[Table]) -> PartitionedTable:
        """Return each part's inputs as one table."""
        return PartitionedTable(
            inputs, self.starts, self._weights, schema.n_inputs, schema.level_counts
        )

    def changed(self, step: Callable[..., Dataset], *others: Sequence[object]) -> Self:
        """Return the examples that a step makes of each part."""
        assert isinstance(self.source, PartitionedSource)
        numbers = np.searchsorted(self.source.starts, self.origins).tolist()
        return self.pool(self.source, self.parts.map(step, *others), numbers)

    def without(self, positions: Array) -> Self:
        """Return all but some of these examples."""

        def drop(own: Dataset, dropped: Array) -> Dataset:
            return own.take(np.delete(np.arange(len(own)), dropped))

        return self.changed(drop, share_rows(self.starts, positions))

    def take(self, positions: Array) -> Dataset:
        """Bring some examples, in ascending order, into memory with a source of their own."""

        def read(both: tuple[Source, Dataset], places: Array) -> tuple[Source, Dataset]:
            own = both[1].take(places)
            return both[0].part(own.source_rows), own

        paired = self.sources.map(lambda *both: both, self.parts)
        sources, parts = zip(*pick(paired, self.starts, positions, read), strict=True)
        return join_datasets(parts, join_sources(sources))

    def sample(self, loss: BaseLoss, most: int) -> Array:
        """Return the positions of about so many examples."""
        return sample_rows(len(self), most, 0)

    def locate(self, positions: Array) -> Array:
        """Return the rows of the source that some ascending examples are."""
        shares = share_rows(self.starts, positions)
        found = self.parts.map(Dataset.locate, shares).gather()
        return np.concatenate(list(map(np.add, found, self.origins)))

    def find(self, rows: Array) -> Array:
        """Return the positions of the examples that some ascending rows of the source are."""
        shares = share_rows(np.append(self.origins, self.source.n_rows), rows)
        found = self.parts.map(Dataset.find, shares).gather()
        return np.concatenate(list(map(np.add, found, self.starts)))

    @property
    def _weights(self) -> Partitions[Array | None]:
        return self.parts.map(lambda own: own.weights.values)


AnyExamples = Dataset | PartedExamples
"""On this machine, or on a cluster."""


@dataclass(frozen=True)
class PartedData:
    """What `TrainingData` is, for a table that is not in memory."""

    dataset: AnyExamples
    schema: Schema
    table: PartitionedTable
    intercept: Array


class PartedHeldOut(NamedTuple):
    """What `HeldOut` is, for a table that is not in memory."""

    dataset: AnyExamples
    table: PartitionedTable


AnyData = TrainingData | PartedData
AnyHeldOut = HeldOut | PartedHeldOut


def with_source(
    dataset: AnyExamples, source: Source, step: Callable[[Source], Source]
) -> AnyExamples:
    """Return the same examples of another `source`, which `step` makes of each part of theirs."""
    if isinstance(dataset, Dataset):
        return replace(dataset, source=source)
    return replace(dataset, source=source, sources=dataset.sources.map(step))


def is_in_memory(dataset: AnyExamples) -> TypeGuard[Dataset]:
    """Say whether the table is in memory, and not only the targets."""
    return not isinstance(dataset.source, PartitionedSource)


def in_memory_sample(dataset: AnyExamples, loss: BaseLoss, most: int) -> Dataset:
    """Return all of some examples, or about `most` of them, with their rows in memory."""
    positions = dataset.sample(loss, most)
    if not is_in_memory(dataset):
        return in_parts(dataset).take(positions)
    return dataset if len(positions) == len(dataset) else dataset.take(positions)


def bring_into_memory(dataset: AnyExamples, loss: BaseLoss, most: int) -> Dataset:
    """Return examples whose rows are in memory as they are, and of others about `most`."""
    return dataset if is_in_memory(dataset) else in_memory_sample(dataset, loss, most)


def in_parts(dataset: AnyExamples) -> PartedExamples:
    """Return examples in the parts that their source has, which needs its rows to be ascending."""
    if isinstance(dataset, PartedExamples):
        return dataset
    source = dataset.source
    if not isinstance(source, PartitionedSource):
        sources, starts = in_memory(source), np.array([0, len(dataset)])
        rest = in_memory(dataset), starts, dataset.scale, dataset.has_offsets, dataset.has_units
        return PartedExamples(source, sources, starts[:1], *rest)
    starts = source.starts if dataset.rows is None else np.searchsorted(dataset.rows, source.starts)
    parts = in_memory(*list_rows(starts)).map(partial(_cut, dataset), list_rows(source.starts))
    return PartedExamples.pool(source, parts)


def _cut(dataset: Dataset, positions: slice, rows: slice) -> Dataset:
    own, source = dataset.take(positions), outline_of(dataset.source, rows.stop - rows.start)
    is_whole = len(own) == source.n_rows
    return replace(own, source=source, rows=None if is_whole else own.source_rows - rows.start)


def count_units(dataset: AnyExamples) -> int:
    """Return how many rows, groups or sets of copies there are to deal."""
    if isinstance(dataset, Dataset) and dataset.units is not None:
        return len(np.unique(dataset.units))
    return len(dataset)


def has_few_units(dataset: AnyExamples) -> bool:
    """Say whether there are groups, but too few for target statistics to treat each as one row."""
    return dataset.has_units and count_units(dataset) < 10
