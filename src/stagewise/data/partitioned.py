"""Tables that are too large to hold, as parts that are read one at a time."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from stagewise.data.joining import join_numbers, join_values, take_values
from stagewise.data.source import Source, open_source
from stagewise.data.table import DenseTable, Table
from stagewise.data.values import Values
from stagewise.jit import Array
from stagewise.partitions import LocalPartitions, Partitions, in_memory

Part = TypeVar("Part")
Result = TypeVar("Result")


class Chosen(NamedTuple):
    """The rows of one part that take part in a fit."""

    source: Source
    rows: Array | None
    """Their places in the source, where they are not all of it."""
    units: Array | None = None
    """`Dataset.units` of these rows."""

    @property
    def n_rows(self) -> int:
        return self.source.n_rows if self.rows is None else len(self.rows)

    def narrow(self, values: Array) -> Array:
        """Return the values of these rows, given those of all the source's."""
        return values if self.rows is None else values[self.rows]

    def read(self, position: int, categorical: bool) -> Values:
        """Return these rows of one column."""
        return take_values(self.source.read(position, categorical), self.rows)


@dataclass(frozen=True, kw_only=True)
class PartitionedSource(Source):
    """A source whose rows come in parts. Its `part` brings some of them into memory."""

    parts: Partitions[Source]
    starts: Array
    """Each part's first row, and then the number of rows."""
    array_types: frozenset[str | None]
    """Those of its parts, if they are matrices."""

    @property
    def is_matrix(self) -> bool:
        return bool(self.array_types)

    @property
    def array_type(self) -> str | None:
        types: Any = self.array_types
        return np.result_type(*types).name if types and None not in types else None


@dataclass(frozen=True)
class PartitionedTable:
    """The inputs of a source in parts, which are worked out anew each time they are needed."""

    parts: Partitions[Table]
    starts: Array
    weights: Partitions[Array | None]
    """Each part's, as they are trained with."""
    n_columns: int
    level_counts: Mapping[int, int]

    @property
    def n_rows(self) -> int:
        return int(self.starts[-1])

    def gather(self, rows: Array) -> DenseTable:
        """Bring some rows, in ascending order, into memory."""

        def read(part: Table, own: Any) -> list[Array]:
            return [part.column(column, own) for column in range(part.n_columns)]

        columns = zip(*pick(self.parts, self.starts, rows, read), strict=True)
        return DenseTable.of_columns(list(map(join_numbers, columns)), self.level_counts)


AnyTable = Table | PartitionedTable


def open_parts(
    parts: Partitions[Source],
    sizes: Sequence[int],
    first: Source,
    array_types: Iterable[str | None] = (),
) -> PartitionedSource:
    """Return parts of these sizes, none empty, as one source with the columns of the `first`."""
    starts = np.cumsum([0, *sizes])

    def collect(rows: slice | Array) -> Source:
        wanted = np.arange(*rows.indices(starts[-1])) if isinstance(rows, slice) else rows
        distinct, places = np.unique(wanted, return_inverse=True)
        joined = join_sources(pick(parts, starts, distinct, lambda part, own: part.part(own)))
        return joined if np.array_equal(distinct, wanted) else joined.part(places)

    columns, types = (first.n_columns, first.names), frozenset(array_types)
    return PartitionedSource(
        int(starts[-1]), *columns, _refuse, collect, parts=parts, starts=starts, array_types=types
    )


def map_parts(source: PartitionedSource, step: Callable[[Source], Source]) -> PartitionedSource:
    """Return what a `step` that keeps the rows and columns makes of each part of `source`."""
    return open_parts(
        source.parts.map(step), np.diff(source.starts).tolist(), source, source.array_types
    )


def outline(n_rows: int, n_columns: int, names: tuple[Hashable, ...] | None) -> Source:
    """Return a source that has a shape and names, but no values."""
    return Source(n_rows, n_columns, names, _refuse, _refuse)


def outline_of(source: Source, n_rows: int | None = None) -> Source:
    """Return an outline with a source's columns, and its rows unless told otherwise."""
    return outline(n_rows or source.n_rows, source.n_columns, source.names)


def in_one_part(source: Source) -> Source:
    """Return a source with all its rows in memory."""
    return source.part(slice(None)) if isinstance(source, PartitionedSource) else source


def list_parts(table: AnyTable) -> Partitions[Table]:
    """Return a table's parts, of which one in memory has one."""
    return table.parts if isinstance(table, PartitionedTable) else in_memory(table)


def each_part(table: AnyTable) -> Iterator[tuple[slice, Table]]:
    """Go through the parts of a table that is on this machine, each with its rows."""
    if not isinstance(table, PartitionedTable):
        return iter([(slice(0, table.n_rows), table)])
    return with_rows(table.parts, table.starts)


def with_rows(parts: Partitions[Part], starts: Array) -> Iterator[tuple[slice, Part]]:
    """Go through parts that are on this machine, each with its rows."""
    assert isinstance(parts, LocalPartitions)
    return zip(list_rows(starts), parts, strict=True)


def list_rows(starts: Array) -> list[slice]:
    """Return each part's rows."""
    return list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def share_rows(starts: Array, rows: Array) -> list[Array]:
    """Return for each part the places within it of those of some ascending rows that it has."""
    shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
    return [own - start for own, start in zip(shares, starts, strict=False)]


def pick(
    parts: Partitions[Part], starts: Array, rows: Array, read: Callable[[Part, Array], Result]
) -> list[Result]:
    """Return what `read` makes of each part that has some of these ascending rows."""
    shares = share_rows(starts, rows)
    numbers = [number for number, own in enumerate(shares) if len(own)]
    return parts.only(numbers).map(read, [shares[number] for number in numbers]).gather()


def join_sources(sources: Sequence[Source]) -> Source:
    """Return sources in memory as one."""
    first = sources[0]
    if len(sources) == 1:
        return first
    if first.matrix is not None:
        return open_source(join_numbers([own.matrix for own in sources]))

    def read(column: int, categorical: bool) -> Values:
        parts = [own.read(column, categorical) for own in sources]
        return join_values(first.name(column), parts, categorical)

    return _of_columns(outline_of(first, sum(own.n_rows for own in sources)), read).read_once()


def _of_columns(shape: Source, read: Callable[[int, bool], Values]) -> Source:
    def part(rows: slice | Array) -> Source:
        narrowed = outline_of(shape, len(np.arange(shape.n_rows)[rows]))
        return _of_columns(narrowed, lambda *column: take_values(read(*column), rows))

    return replace(shape, read=read, part=part)


def _refuse(*asked: object) -> NoReturn:
    raise AssertionError("These rows are not in memory.")
