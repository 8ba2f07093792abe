"""The labelled rows of a fit, wherever they are.

| Placement | Inputs | Labels |
|---|---|---|
| In memory | One partition | Here |
| A long file or `LazyFrame` | Read again, a partition at a time | Here |
| A Dask cluster | On the workers | On the workers |
| A Dask cluster, with groups or folds | On the workers | Here, with copies on the workers |

Only `Dataset` tells these apart. Whatever is learnt from all the rows is learnt through
`partitioned()`, and anything else from a sample in memory.
"""

import operator
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from stagewise.data.partitioned import (
    AnyTable,
    PartitionedSource,
    PartitionedTable,
    gather_rows,
    join_sources,
    list_slices,
    split_rows,
)
from stagewise.data.schema import Schema
from stagewise.data.source import Source, SourceRows
from stagewise.data.table import Table
from stagewise.data.units import join_groups
from stagewise.data.weights import Scale, Weights
from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions
from stagewise.jit.sums import accumulate, total
from stagewise.losses import BaseLoss
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest, starting_scores
from stagewise.model.predict.predictor import Predictor
from stagewise.partitions import Partitions, in_memory
from stagewise.threads import Threads, blocks

Partition = TypeVar("Partition")

_DRAWS_AT_ONCE, _FEWEST_UNITS = 2**20, 10
_FEW_ROWS = 0.08
"""Below this share of a table, rows are copied out rather than read with all the others."""


class Partitioning(NamedTuple):
    """The partitions that have any of a dataset's rows."""

    sources: Partitions[Source]
    datasets: Partitions["Dataset"]
    """Each one's labels. Their `source` may have no values."""
    origins: Array
    """Each one's first row in the whole source, of shape `(n_partitions,)`."""
    starts: Array
    """Each one's first position in the dataset, and then its length."""

    def source_rows(self) -> Partitions[SourceRows]:
        """Return each partition's source, with the rows of it that take part."""
        return self.sources.map(
            lambda source, dataset: SourceRows(source, dataset.rows, dataset.units), self.datasets
        )


@dataclass(frozen=True)
class Dataset:
    """Some of a source's rows, each with a checked target and a positive weight.

    A *position* counts these rows, and a *row* counts the source's.
    """

    source: Source
    rows: Array | None
    """Each position's row, where they are not all of the source."""
    targets: Array
    """Of shape `(n_rows,)` or `(n_rows, n_targets)`."""
    given_weights: Array | None
    offsets: Array | None
    """Of shape `(n_outputs, n_rows)`."""
    units: Array | None = None
    """An int64 for each row. Rows share one if they are in one group, or copies of each other."""
    first: int = 0
    whole_scale: Scale | None = None
    """For one partition of a dataset: its first position, and the scale of all the weights."""
    on_cluster: Partitioning | None = None
    """The labels, if workers hold them. The arrays above then have no rows."""

    @classmethod
    def from_partitions(cls, source: PartitionedSource, datasets: Partitions["Dataset"]) -> Self:
        """Return the `datasets` of each of a `source`'s partitions as one, and leave them there."""
        return cls._join(source, source.sources, source.starts[:-1], datasets)

    @classmethod
    def _join(
        cls,
        source: Source,
        sources: Partitions[Source],
        origins: Array,
        datasets: Partitions["Dataset"],
    ) -> Self:
        def describe(one: Dataset) -> tuple[Scale, bool, bool]:
            return Scale.of(one.given_weights, len(one)), one.has_offsets, one.has_units

        scales, has_offsets, has_units = zip(*datasets.map(describe).gather(), strict=True)
        filled = [number for number, scale in enumerate(scales) if scale.count]
        starts = np.cumsum([0, *(scales[at].count for at in filled)])
        scale = reduce(operator.add, scales)
        placed = datasets.only(filled).map(
            lambda one, first: replace(one, first=first, whole_scale=scale), starts[:-1].tolist()
        )
        return cls(
            source=source,
            rows=None,
            targets=np.empty(0),
            given_weights=None if scale.accumulator is None else np.empty(0),
            offsets=np.empty((0, 0)) if has_offsets[0] else None,
            units=np.empty(0, np.int64) if has_units[0] else None,
            whole_scale=scale,
            on_cluster=Partitioning(sources.only(filled), placed, origins[filled], starts),
        )

    def __len__(self) -> int:
        return len(self.targets) if self.on_cluster is None else int(self.on_cluster.starts[-1])

    @property
    def is_in_memory(self) -> bool:
        return self.source.is_in_memory

    @property
    def is_distributed(self) -> bool:
        return self.source.is_distributed

    @property
    def has_labels_here(self) -> bool:
        return self.on_cluster is None

    @property
    def has_offsets(self) -> bool:
        return self.offsets is not None

    @property
    def has_units(self) -> bool:
        return self.units is not None

    @property
    def n_units(self) -> int:
        """How many rows, groups or sets of copies there are. If unknown here, the rows."""
        return len(self) if self.units is None or self.on_cluster else len(np.unique(self.units))

    @property
    def has_few_units(self) -> bool:
        """Whether there are groups, but too few for target encoding to treat each as one row."""
        return self.has_units and self.n_units < _FEWEST_UNITS

    @property
    def source_rows(self) -> Array:
        return np.arange(len(self)) if self.rows is None else self.rows

    @property
    def unit_keys(self) -> Array:
        """`units`, or else each row's position in the whole dataset."""
        return np.arange(self.first, self.first + len(self)) if self.units is None else self.units

    @cached_property
    def scale(self) -> Scale:
        return self.whole_scale or Scale.of(self.given_weights, len(self))

    @cached_property
    def weights(self) -> Weights:
        return self.scale.apply(self.given_weights)

    @property
    def total_weight(self) -> float:
        return self.scale.given_total

    @property
    def scaled_total(self) -> float:
        """The sum of the weights that the rows train with."""
        return self.labels.total_weight

    @cached_property
    def labels(self) -> PartitionedLabels:
        """The labels, as a loss reads them before the first tree."""
        if self.on_cluster is None:
            return PartitionedLabels.of(self.targets, self.weights.values, self.offsets)
        labels = self.on_cluster.datasets.map(
            lambda one: Labels(one.targets, one.weights.values, one.offsets)
        )
        weight = float(self.weights.total)
        if not self.weights.are_counts:
            weight = total(labels.map(lambda one: accumulate(one.weights)).reduce(np.add))
        is_weighted = self.weights.values is not None
        return PartitionedLabels(labels, len(self), weight, is_weighted, self.has_offsets)

    def starting_scores(self, intercept: Array) -> Array:
        """Return the scores before any tree, of shape `(n_outputs, n_rows)`."""
        return starting_scores(intercept, len(self), self.offsets)

    def partitioned(self) -> Partitioning:
        """Return the rows in the partitions of their source, in which they must be ascending."""
        source = self.source
        if self.on_cluster is not None:
            return self.on_cluster
        if not isinstance(source, PartitionedSource):
            starts = np.array([0, len(self)])
            return Partitioning(in_memory(source), in_memory(self), starts[:1], starts)
        return self._partitioning

    @cached_property
    def _partitioning(self) -> Partitioning:
        source = self.source
        assert isinstance(source, PartitionedSource)
        starts = source.starts if self.rows is None else np.searchsorted(self.rows, source.starts)
        cuts = in_memory(*list_slices(starts)).map(self._cut, list_slices(source.starts))
        found = Dataset.from_partitions(source, cuts).partitioned()
        return found._replace(datasets=found.sources.beside(found.datasets))

    def gather_labels(self) -> "Dataset":
        """Return it with its targets and weights on this machine, wherever its inputs are."""
        if self.on_cluster is None:
            return self
        return join_datasets(self.on_cluster.datasets.gather(), self.source)

    def _cut(self, positions: slice, rows: slice) -> "Dataset":
        some, source = self.take(positions), self.source.without_values(rows.stop - rows.start)
        is_whole = len(some) == source.n_rows
        within = None if is_whole else some.source_rows - rows.start
        return replace(some, source=source, rows=within)

    def map_labels(self, step: Callable[..., "Dataset"], *others: Sequence[Any]) -> "Dataset":
        """Return what a `step` that treats rows alike makes of the labels, wherever they are."""
        if (found := self.on_cluster) is None:
            return step(self)
        datasets = found.datasets.map(step, *others)
        return self._join(self.source, found.sources, found.origins, datasets)

    def relabel(
        self, step: Callable[[Partition, "Dataset"], "Dataset"], partitions: Partitions[Partition]
    ) -> "Dataset":
        """Return it with the weights and offsets that a `step` finds from each of `partitions`."""
        found = self.partitioned()
        datasets = partitions.map(step, found.datasets).persist()
        if self.on_cluster is not None:
            return self._join(self.source, found.sources, found.origins, datasets)
        joined = join_datasets(datasets.gather(), self.source)
        return replace(self, given_weights=joined.given_weights, offsets=joined.offsets)

    def with_source(self, source: Source, step: Callable[[Source], Source]) -> Self:
        """Return the same rows of a `source` that a `step` made from each partition of theirs."""
        found = self.on_cluster
        found = found and found._replace(sources=found.sources.map(step))
        return replace(self, source=source, on_cluster=found)

    def with_copies(self, copies: Partitions[Array]) -> Self:
        """Add to the `units` a key that `copies` of a row share, given for each partition."""
        if (found := self.on_cluster) is None:
            keys = np.concatenate(copies.gather())
            units = keys if self.units is None else join_groups(self.units, keys)
            return replace(self, units=units)
        marked = found.datasets.map(lambda one, keys: replace(one, units=keys), copies).persist()
        on_cluster = found._replace(datasets=marked)
        return replace(self, units=np.empty(0, np.int64), on_cluster=on_cluster)

    def take(self, positions: Array | slice) -> "Dataset":
        """Return some `positions`, as a view of the source. From a cluster they are loaded."""
        numbers = np.r_[positions] if isinstance(positions, slice) else positions
        if self.on_cluster is not None:
            return self.load(numbers)
        return replace(
            self,
            rows=self.locate(numbers),
            targets=self.targets[positions],
            given_weights=None if self.given_weights is None else self.given_weights[positions],
            offsets=None if self.offsets is None else self.offsets.take(numbers, axis=1),
            units=None if self.units is None else self.units[positions],
        )

    def without(self, positions: Array) -> "Dataset":
        """Return all but some ascending `positions`, and leave them where they are."""
        if self.on_cluster is not None:
            return self.map_labels(Dataset.without, split_rows(self.on_cluster.starts, positions))
        return self.take(np.delete(np.arange(len(self)), positions))

    def load(self, positions: Array) -> "Dataset":
        """Return some `positions` with their inputs in memory. Elsewhere, those must ascend."""
        if self.is_in_memory:
            return self.take(positions)

        def read(pair: tuple[Source, Dataset], places: Array) -> tuple[Source, Dataset]:
            some = pair[1].take(places)
            return pair[0].take(some.source_rows), some

        found = self.partitioned()
        pairs = found.sources.map(lambda *pair: pair, found.datasets)
        sources, datasets = zip(*gather_rows(pairs, found.starts, positions, read), strict=True)
        return join_datasets(datasets, join_sources(sources))

    def sample(self, loss: BaseLoss | None, size: int) -> Array:
        """Return about `size` ascending positions, which keep any groups of the `loss` whole."""
        units = None if loss is None or self.on_cluster else loss.groups(self.targets)
        if units is None:
            return sample_rows(len(self), size, 0)
        draws = random_fractions(0, units.max() + 1)[units]
        return np.flatnonzero((draws * len(self) < size) | (draws == draws.min()))

    def load_sample(self, loss: BaseLoss | None, size: int) -> "Dataset":
        """Return a `sample`, with its inputs in memory."""
        positions = self.sample(loss, size)
        return self if self.is_in_memory and len(positions) == len(self) else self.load(positions)

    def loaded(self, loss: BaseLoss, size: int) -> "Dataset":
        """Return it as it is if it is in memory, and otherwise a `load_sample`."""
        return self if self.is_in_memory else self.load_sample(loss, size)

    def order(self, positions: Array) -> Array:
        """Return `positions` in a form that suits training on them."""
        # A file is read from first row to last, and beside its bins a list of its rows counts.
        return positions if self.is_in_memory else np.sort(positions).astype(np.int32)

    def locate(self, positions: Array) -> Array:
        """Return the rows at some `positions`, which on a cluster must ascend."""
        if (found := self.on_cluster) is None:
            return positions if self.rows is None else self.rows[positions]
        rows = found.datasets.map(Dataset.locate, split_rows(found.starts, positions)).gather()
        return np.concatenate(list(map(np.add, rows, found.origins)))

    def find(self, rows: Array) -> Array:
        """Return the positions of some ascending `rows`."""
        if (found := self.on_cluster) is None:
            return rows if self.rows is None else np.searchsorted(self.rows, rows)
        shares = split_rows(np.append(found.origins, self.source.n_rows), rows)
        positions = found.datasets.map(Dataset.find, shares).gather()
        return np.concatenate(list(map(np.add, positions, found.starts)))

    def read(self, schema: Schema) -> Table:
        """Return in memory the inputs that a model with this `schema` predicts from."""
        if not self.is_in_memory or len(self) < _FEW_ROWS * self.source.n_rows:
            return schema.read(self.source.take(self.source_rows))
        return schema.read(self.source).select(self.rows)

    def read_lazily(self, schema: Schema) -> AnyTable:
        """Return the inputs of `read`, and leave them where the rows are."""
        if self.is_in_memory:
            return self.read(schema)
        rows = self.partitioned().source_rows()
        tables = rows.map(lambda one: schema.read(one.source).select(one.rows))
        return self.join_tables(schema, tables)

    def hold_out(self, schema: Schema) -> "HeldOut":
        """Return it with the inputs that a model with this `schema` predicts from."""
        return HeldOut(self, self.read_lazily(schema))

    def join_tables(self, schema: Schema, tables: Partitions[Table]) -> AnyTable:
        """Return the `tables` of its partitions, which have a `schema`'s inputs, as one."""
        if self.is_in_memory:
            return tables.gather()[0]
        found = self.partitioned()
        weights = found.datasets.map(lambda one: one.weights.values)
        return PartitionedTable(tables, found.starts, weights, schema.n_inputs, schema.level_counts)

    def cache(self, results: Partitions[Partition]) -> Partitions[Partition]:
        """Work out `results` for a table in memory at once, and for others whenever read."""
        return results.persist() if self.is_in_memory else results

    def threads_for_partitions(self, threads: Threads) -> Threads | None:
        """Return the `threads` that a step on a partition may use. On a worker there are none."""
        return None if self.is_distributed else threads


@dataclass(frozen=True)
class TrainingData:
    """A dataset, as the inputs of a model that is about to be fitted to it."""

    dataset: Dataset
    schema: Schema
    table: AnyTable
    intercept: Array
    screened_out: Set[int] = frozenset()
    """The inputs that trees are to leave alone, and that are not worth binning."""

    def take(self, positions: Array) -> Self:
        """Return some `positions` of data in memory, with what was learnt from them all."""
        table = self.table.loaded().select(positions)
        return replace(self, dataset=self.dataset.take(positions), table=table)


class HeldOut(NamedTuple):
    """A dataset that is scored but not trained on, and its inputs."""

    dataset: Dataset
    table: AnyTable

    def score(self, predictor: Predictor, n_rounds: int, n_jobs: int | None) -> Array:
        """Return the scores after `n_rounds`, of shape `(n_outputs, n_rows)`."""
        blocks, offsets = self.table.iter_partitions(), self.dataset.offsets
        return predictor.score_blocks(blocks, len(self.dataset), offsets, n_rounds, n_jobs)

    def gather_scores(self, model: FittedModel, threads: Threads) -> Array:
        """Return a `model`'s scores at its best round. Rows on a cluster are scored there."""
        if not self.dataset.is_distributed:
            return self.score(model.predictor, model.best_round, threads.size)
        return self.score_forest(model.forest, model.best_round, threads.size)

    def score_forest(self, forest: Forest, n_rounds: int, n_jobs: int | None) -> Array:
        """Do as `score` does with a `forest`, wherever the rows are."""
        if not self.dataset.is_distributed:
            return self.score(Predictor(forest), n_rounds, n_jobs)

        def score(table: Table, labels: Dataset) -> Array:
            return Predictor(forest).scores(table, labels.offsets, n_rounds, 1)

        datasets = self.dataset.partitioned().datasets
        return np.hstack(self.table.partitions().map(score, datasets).gather())


def join_datasets(datasets: Sequence[Dataset], source: Source) -> Dataset:
    """Return some `datasets` end to end, as all the rows of a `source`."""

    def join(name: str, axis: int = 0) -> Any:
        arrays = [getattr(dataset, name) for dataset in datasets]
        return None if arrays[0] is None else np.concatenate(arrays, axis)

    return Dataset(
        source, None, join("targets"), join("given_weights"), join("offsets", 1), join("units")
    )


def sample_rows(n_rows: int, size: int, key: int) -> Array:
    """Return all of `n_rows`, or about `size` of them at random, in order."""

    def draw(rows: slice) -> Array:
        fractions = random_fractions(key, rows.stop - rows.start, rows.start)
        return rows.start + np.flatnonzero(fractions * n_rows < size)

    return np.concatenate(list(map(draw, blocks(n_rows, _DRAWS_AT_ONCE))))
