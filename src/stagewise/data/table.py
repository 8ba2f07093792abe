"""The numbers that trees are fitted to and applied to, each left in its own type and place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np
from scipy import sparse

from stagewise.jit import Array


@dataclass(frozen=True)
class DenseTable:
    """Columns that are spread over matrices: one for an array, and one a column for a frame."""

    matrices: Sequence[Array]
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
class SparseTable:
    """A SciPy matrix in canonical CSR form. An absent entry is zero."""

    by_row: Any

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
        joined = sparse.hstack(
            [self.by_row, sparse.csr_array(np.array([*columns.values()]).T)], "csr"
        )
        places = dict(enumerate(range(self.n_columns)))
        places |= {column: at for at, column in enumerate(columns, self.n_columns)}
        chosen = joined[:, [places[at] for at in range(len(places))]]
        return replace(self, by_row=chosen.sorted_indices())

    def appended(self, columns: Sequence[Array]) -> Self:
        """Append columns."""
        return self.with_columns(dict(enumerate(columns, self.n_columns)))

    def compacted(self) -> Self:
        """Return itself, since it holds only the rows in use."""
        return self

    def entries(self, column: int) -> tuple[Array, Array]:
        """Return the rows and values that one column stores."""
        matrix = self.by_column
        own = slice(matrix.indptr[column], matrix.indptr[column + 1])
        return matrix.indices[own], matrix.data[own]

    def column(self, column: int, rows: slice) -> Array:
        """Return part of one column, with its zeros."""
        return np.ravel(self.by_row[rows][:, [column]].toarray())


Table = DenseTable | SparseTable
