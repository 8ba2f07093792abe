"""Sources and tables whose rows are in partitions: batches of a file, or blocks on a cluster.

Each answers what its counterpart in memory does, so code above this file need not tell them apart.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from stagewise.data.joining import join_numbers, join_values
from stagewise.data.source import Source, open_source
from stagewise.data.table import ColumnStep, DenseTable, Table
from stagewise.data.values import Values
from stagewise.data.weights import Weights, on_grid
from stagewise.jit import Array
from stagewise.partitions import LocalPartitions, Partitions
from stagewise.threads import Threads

Partition = TypeVar("Partition")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class PartitionedSource(Source):
    """A source that is not in memory. Its `take` brings some rows there."""

    sources: Partitions[Source]
    starts: Array
    """Each partition's first row, and then the number of rows."""
    array_types: frozenset[str | None]
    """Those of its partitions, if they are matrices."""
    is_in_memory: ClassVar[bool] = False

    @property
    def is_matrix(self) -> bool:
        return bool(self.array_types)

    @property
    def array_type(self) -> str | None:
        types: Any = self.array_types
        return np.result_type(*types).name if types and None not in types else None

    def partitions(self) -> Partitions[Source]:
        return self.sources

    def map_partitions(self, step: Callable[[Source], Source]) -> Source:
        sizes = np.diff(self.starts).tolist()
        return open_partitions(self.sources.map(step), sizes, self, self.array_types)

    def iter_partitions(self) -> Iterator[tuple[slice, Source]]:
        return _with_rows(self.sources, self.starts)

    def read_once(self, categorical: Set[int] | None = None) -> Source:
        return self  # Its columns would not fit in memory.

    def loaded(self) -> Source:
        return self.take(slice(None))


class _ValueCounts(NamedTuple):
    """A column's distinct values and their weights, which are binned just as its rows would be."""

    values: Array
    weights: Array


@dataclass(frozen=True)
class PartitionedTable:
    """The inputs of a partitioned source, which are worked out anew each time they are needed."""

    tables: Partitions[Table]
    starts: Array
    """Each partition's first row, and then the number of rows."""
    weights: Partitions[Array | None]
    """Each partition's, as they are trained with."""
    n_columns: int
    level_counts: Mapping[int, int]

    @property
    def n_rows(self) -> int:
        return int(self.starts[-1])

    def partitions(self) -> Partitions[Table]:
        """Return its rows as tables in memory."""
        return self.tables

    def iter_partitions(self) -> Iterator[tuple[slice, Table]]:
        """Yield each partition's rows and table, if they are on this machine."""
        return _with_rows(self.tables, self.starts)

    def partition_weights(self, weights: Weights) -> Partitions[Any]:
        """Return each partition's share of the rows' `weights`."""
        return self.weights

    def loaded(self, rows: Array | None = None) -> Table:
        """Bring some ascending `rows`, or else all, into memory."""

        def read(table: Table, positions: Any) -> list[Array]:
            return [table.column(column, positions) for column in range(table.n_columns)]

        wanted = np.arange(self.n_rows) if rows is None else rows
        columns = zip(*gather_rows(self.tables, self.starts, wanted, read), strict=True)
        return DenseTable.of_columns(list(map(join_numbers, columns)), self.level_counts)

    def map_columns(
        self,
        step: ColumnStep[Result],
        columns: Sequence[int],
        threads: Threads,
        rows: Array | None = None,
        weights: Weights | None = None,
    ) -> list[Result]:
        """Do as `DenseTable.map_columns` does. Of all the rows, `step` sees distinct values."""
        if rows is not None:
            return self.loaded(rows).map_columns(step, columns, threads)
        total = self.n_rows if weights is None else weights.total

        def count(table: Table, given: Array | None) -> list[_ValueCounts]:
            masses = np.ones(table.n_rows, np.int64) if given is None else on_grid(given, total)
            return [_count_values(table.column(column, slice(None)), masses) for column in columns]

        def merge(first: list[_ValueCounts], second: list[_ValueCounts]) -> list[_ValueCounts]:
            pairs = zip(first, second, strict=True)
            return [_count_values(*map(join_numbers, zip(*pair, strict=True))) for pair in pairs]

        merged = self.tables.map(count, self.weights).combine(merge)
        return merged.map(lambda counts: list(itertools.starmap(step, counts))).gather()[0]


AnyTable = Table | PartitionedTable


def open_partitions(
    sources: Partitions[Source],
    sizes: Sequence[int],
    first: Source,
    array_types: Iterable[str | None] = (),
) -> PartitionedSource:
    """Return `sources` of these `sizes`, none empty, as one with the columns of the `first`."""
    starts = np.cumsum([0, *sizes])

    def load(rows: slice | Array) -> Source:
        wanted = np.arange(*rows.indices(starts[-1])) if isinstance(rows, slice) else rows
        distinct, places = np.unique(wanted, return_inverse=True)
        joined = join_sources(gather_rows(sources, starts, distinct, lambda one, at: one.take(at)))
        return joined if np.array_equal(distinct, wanted) else joined.take(places)

    return PartitionedSource(
        n_rows=int(starts[-1]),
        n_columns=first.n_columns,
        names=first.names,
        read=first.without_values().read,
        take=load,
        sources=sources,
        starts=starts,
        array_types=frozenset(array_types),
    )


def list_slices(starts: Array) -> list[slice]:
    """Return the rows of each of the partitions that have these `starts`."""
    return list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def split_rows(starts: Array, rows: Array) -> list[Array]:
    """Return, for each partition, the positions within it of its share of some ascending `rows`."""
    shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
    return [share - start for share, start in zip(shares, starts, strict=False)]


def gather_rows(
    partitions: Partitions[Partition],
    starts: Array,
    rows: Array,
    read: Callable[[Partition, Array], Result],
) -> list[Result]:
    """Return `read(partition, positions)` for each partition with any of the ascending `rows`."""
    shares = split_rows(starts, rows)
    numbers = [number for number, share in enumerate(shares) if len(share)]
    return partitions.only(numbers).map(read, [shares[number] for number in numbers]).gather()


def join_sources(sources: Sequence[Source]) -> Source:
    """Return `sources` in memory as one."""
    first = sources[0]
    if len(sources) == 1:
        return first
    if first.matrix is not None:
        return open_source(join_numbers([source.matrix for source in sources]))

    def read(column: int, categorical: bool) -> Values:
        parts = [source.read(column, categorical) for source in sources]
        return join_values(first.name(column), parts, categorical)

    return first.without_values(sum(one.n_rows for one in sources)).with_reader(read).read_once()


def _with_rows(
    partitions: Partitions[Partition], starts: Array
) -> Iterator[tuple[slice, Partition]]:
    assert isinstance(partitions, LocalPartitions)
    return zip(list_slices(starts), partitions, strict=True)


def _count_values(values: Array, weights: Array) -> _ValueCounts:
    missing = np.ma.getmaskarray(values)
    distinct, codes = np.unique(np.asarray(values)[~missing], return_inverse=True)
    masses = np.bincount(codes, weights[~missing], len(distinct)).astype(weights.dtype)
    if not missing.any():
        return _ValueCounts(distinct, masses)
    gap = np.ma.array(np.zeros(1, values.dtype), mask=True)
    return _ValueCounts(join_numbers([distinct, gap]), np.append(masses, 0))
