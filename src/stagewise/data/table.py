"""The numbers that trees are fitted to and applied to, each left in its own type and place."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self, TypeVar

import numpy as np
from scipy import sparse

from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.partitions import Partitions, in_memory
from stagewise.threads import Threads, blocks

Result = TypeVar("Result")
ColumnStep = Callable[[Array, Array | None], Result]
"""Takes a column's values and any weights, both of shape `(n_values,)`."""

_PARALLEL_FROM_ROWS, _COLUMNS_A_READ = 8_000, 16


class _TableInMemory(ABC):
    """What a table in memory answers to the questions that a `PartitionedTable` is asked."""

    @property
    @abstractmethod
    def n_rows(self) -> int: ...

    def partitions(self) -> Partitions[Self]:
        """Return its one partition."""
        return in_memory(self)

    def iter_partitions(self) -> Iterator[tuple[slice, Self]]:
        """Yield its rows, and itself."""
        yield slice(0, self.n_rows), self

    def partition_weights(self, weights: Weights) -> Partitions[Any]:
        """Return each partition's share of the rows' `weights`."""
        return in_memory(weights.values)

    def loaded(self) -> Self:
        """Return it with all its rows in memory."""
        return self


@dataclass(frozen=True, eq=False)
class LookupMatrix:
    """Stands for the matrix `values[:, entries].T`, which may be too wide to be worth making."""

    values: Array
    """Of shape (n_columns, n_entries)."""
    entries: Array
    strides = 0, 1
    """As for a matrix that is stored column by column."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.entries), len(self.values)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: tuple[slice | Array, slice | int]) -> Array:
        rows, columns = index
        return self.values[columns].take(self.entries[rows], axis=-1).T


@dataclass(frozen=True)
class DenseTable(_TableInMemory):
    """Columns that are spread over matrices: one for an array, and one a column for a frame."""

    matrices: Sequence[Array | LookupMatrix]
    places: Sequence[tuple[int, int]]
    """Each column's matrix, and its position there."""
    level_counts: Mapping[int, int] = field(default_factory=dict)
    """The columns that number unordered levels, and how many levels each has."""
    selection: Array | None = None
    """The rows in use, where that is not all of them."""

    @classmethod
    def of_columns(cls, columns: Sequence[Array], level_counts: Mapping[int, int]) -> Self:
        """Return a table with a matrix for each column."""
        matrices = [values[:, np.newaxis] for values in columns]
        return cls(matrices, [(at, 0) for at in range(len(matrices))], level_counts)

    @property
    def n_rows(self) -> int:
        return len(self.matrices[0] if self.selection is None else self.selection)

    @property
    def n_columns(self) -> int:
        return len(self.places)

    def select(self, rows: Array | None) -> Self:
        """Narrow the table to some rows without copying any."""
        if rows is None:
            return self
        return replace(self, selection=rows if self.selection is None else self.selection[rows])

    def with_columns(self, columns: Mapping[int, Array]) -> Self:
        """Replace or append columns, each with a value for every row before any selection."""
        matrices, places = list(self.matrices), dict(enumerate(self.places))
        for column, values in columns.items():
            places[column] = len(matrices), 0
            matrices.append(values[:, np.newaxis])
        return replace(self, matrices=matrices, places=[places[at] for at in range(len(places))])

    def appended(self, columns: Sequence[Array]) -> Self:
        """Append columns, each with a value for every row in use."""

        def spread(values: Array) -> Array:
            if self.selection is None:
                return values
            padded = np.zeros(len(self.matrices[0]), values.dtype)
            padded[self.selection] = values
            return padded

        return self.with_columns(dict(enumerate(map(spread, columns), self.n_columns)))

    def compacted(self) -> Self:
        """Return a copy of only the rows in use."""
        matrices = [self.read(matrix, slice(None)) for matrix in range(len(self.matrices))]
        return replace(self, matrices=matrices, selection=None)

    def read(self, matrix: int, rows: slice | Array, columns: slice | int = slice(None)) -> Array:
        """Return part of one matrix."""
        chosen = rows if self.selection is None else self.selection[rows]
        return self.matrices[matrix][chosen, columns]

    def column(self, column: int, rows: slice | Array = slice(None)) -> Array:
        """Return part of one column."""
        matrix, position = self.places[column]
        return self.read(matrix, rows, position)

    def map_columns(
        self,
        step: ColumnStep[Result],
        columns: Sequence[int],
        threads: Threads,
        rows: Array | None = None,
        weights: Weights | None = None,
    ) -> list[Result]:
        """Apply a `step` to some `columns`: to their `rows`, or else to all, with any `weights`."""
        masses = None if weights is None else weights.on_grid()

        def apply(run: slice, worker: int) -> list[Result]:
            some = columns[run]
            found = map(self.column, some) if rows is None else self.columns(some, rows)
            return [step(values, masses) for values in found]

        runs = blocks(len(columns), min(_COLUMNS_A_READ, -(-len(columns) // threads.size)))
        return list(chain(*threads.map(apply, runs, self.n_rows >= _PARALLEL_FROM_ROWS)))

    def columns(self, columns: Sequence[int], rows: Array) -> list[Array]:
        """Return some rows of several columns. Neighbours in a row are fetched together."""
        found: list[Array] = []
        for matrix, group in groupby((self.places[one] for one in columns), itemgetter(0)):
            positions, steps = [place[1] for place in group], self.matrices[matrix].strides
            low, high = min(positions), max(positions) + 1
            if abs(steps[1]) < abs(steps[0]) and high - low <= 2 * len(positions):
                block = self.read(matrix, rows, slice(low, high))
                found += (block[:, position - low] for position in positions)
            else:
                found += (self.read(matrix, rows, position) for position in positions)
        return found


@dataclass(frozen=True)
class SparseTable(_TableInMemory):
    """A SciPy matrix in canonical CSR form. An absent entry is zero."""

    by_row: Any
    absent_is_missing: Array | None = None
    """Under an imported model's rules: for each column, whether an absent entry is NaN instead."""

    @property
    def n_rows(self) -> int:
        return self.by_row.shape[0]

    @property
    def n_columns(self) -> int:
        return self.by_row.shape[1]

    @cached_property
    def by_column(self) -> Any:
        return self.by_row.tocsc()

    def select(self, rows: Array | None) -> Self:
        """Narrow the table to some rows."""
        return self if rows is None else replace(self, by_row=self.by_row[rows])

    def with_columns(self, columns: Mapping[int, Array]) -> Self:
        """Replace or append columns."""
        if not columns:
            return self
        added = sparse.csr_array(np.array([*columns.values()]).T)
        joined = sparse.hstack([self.by_row, added], "csr")
        places = dict(enumerate(range(self.n_columns)))
        places |= {column: at for at, column in enumerate(columns, self.n_columns)}
        chosen = joined[:, [places[at] for at in range(len(places))]]
        if (marks := self.absent_is_missing) is not None:
            marks = np.pad(marks, (0, len(places) - len(marks)))
            marks[list(columns)] = False
        return replace(self, by_row=chosen.sorted_indices(), absent_is_missing=marks)

    def appended(self, columns: Sequence[Array]) -> Self:
        """Append columns."""
        return self.with_columns(dict(enumerate(columns, self.n_columns)))

    def compacted(self) -> Self:
        """Return itself, since it holds only the rows in use."""
        return self

    def entries(self, column: int) -> tuple[Array, Array]:
        """Return the rows and values that one column stores."""
        matrix = self.by_column
        stored = slice(matrix.indptr[column], matrix.indptr[column + 1])
        return matrix.indices[stored], matrix.data[stored]

    def map_columns(
        self,
        step: ColumnStep[Result],
        columns: Sequence[int],
        threads: Threads,
        rows: Array | None = None,
        weights: Weights | None = None,
    ) -> list[Result]:
        """Do as `DenseTable.map_columns` does. One zero stands for all absent entries."""
        counted = np.arange(self.n_rows) if rows is None else rows
        masses = np.bincount(counted, None if weights is None else weights.on_grid(), self.n_rows)
        n_counted, total = np.count_nonzero(masses), masses.sum()

        def apply(column: int) -> Result:
            entry_rows, values = self.entries(column)
            entry_masses: Array = masses[entry_rows]
            values, entry_masses = values[entry_masses > 0], entry_masses[entry_masses > 0]
            if len(values) < n_counted:
                values = np.concatenate([values, np.zeros(1, values.dtype)])
                entry_masses = np.concatenate([entry_masses, [total - entry_masses.sum()]])
            return step(values, entry_masses)

        return list(map(apply, columns))

    def column(self, column: int, rows: slice) -> Array:
        """Return part of one column, with its absent entries."""
        stored = self.by_row[rows][:, [column]]
        values = np.ravel(stored.toarray())
        if self.absent_is_missing is None or not self.absent_is_missing[column]:
            return values
        return np.where(np.diff(stored.indptr) > 0, values, np.nan)


Table = DenseTable | SparseTable
