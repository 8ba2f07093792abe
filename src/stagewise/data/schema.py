"""The schema: the names and kinds of the columns that a model was fitted on.

Trees see *inputs*. The first inputs stand for the user's columns, one each and in order. Calendar
parts and target encodings follow them, and last come any derived inputs.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from stagewise.data.cell_formats import TableFormat
from stagewise.data.columns import (
    NUMBER,
    CategoryColumn,
    Column,
    IgnoredColumn,
    LevelColumn,
    TargetEncodedColumn,
)
from stagewise.data.derived import Derived, DerivedBatch, Read
from stagewise.data.imported_columns import GroupedColumn
from stagewise.data.imported_rows import read_sparse, reopen_matrix
from stagewise.data.source import Source, label_columns
from stagewise.data.table import DenseTable, LookupMatrix, SparseTable, Table
from stagewise.jit import Array

_COLUMNS_KEPT = 12
_C = TypeVar("_C", bound=Column)


@dataclass(frozen=True, eq=False)
class Schema:
    """The names and kinds of the user's columns."""

    n_columns: int
    names: tuple[Hashable, ...] | None
    special: Mapping[int, Column]
    """The columns that are not plain numbers, in order, by position."""
    derived: tuple[Derived, ...] = ()
    array_type: str | None = None
    """One of `ARRAY_TYPES`, if the table was an array or sparse matrix of plain numbers."""
    format: TableFormat = field(default_factory=TableFormat)
    visible: Mapping[int, Set[int]] = field(default_factory=dict)
    """For some columns, the only ones of their inputs that training may split. It is not saved."""
    library: str | None = None
    """The library that an imported model came from, whose rules for matrices then hold."""

    @functools.cached_property
    def labels(self) -> tuple[Hashable, ...]:
        """The columns' names, or `x0`, `x1` and so on for an array."""
        return label_columns(self.names, self.n_columns)

    @functools.cached_property
    def level_counts(self) -> dict[int, int]:
        """The inputs whose values trees split into sets, and how many levels each has."""
        counts = {at: one.n_direct_levels for at, one in self.columns_of(CategoryColumn).items()}
        if grouped := self.columns_of(GroupedColumn):
            for at, (origin, part) in enumerate(self.input_origins()):
                if isinstance(origin, int) and origin in grouped:
                    counts[at] = grouped[origin].group_counts[part]
        return counts

    @property
    def target_encoded(self) -> dict[int, TargetEncodedColumn]:
        """The target-encoded columns, by position."""
        return self.columns_of(TargetEncodedColumn)

    @functools.cached_property
    def derived_batch(self) -> DerivedBatch:
        """All the derived inputs, prepared for reading."""
        return DerivedBatch(self.derived)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "derived_batch"}

    @property
    def n_inputs(self) -> int:
        return len(self.input_columns()) + sum(derived.n_inputs for derived in self.derived)

    def column(self, position: int) -> Column:
        """Return what is known about one column."""
        return self.special.get(position, NUMBER)

    def columns_of(self, column_type: type[_C]) -> dict[int, _C]:
        """Return the columns in `special` that are of `column_type`, by position."""
        return {at: one for at, one in self.special.items() if isinstance(one, column_type)}

    def name(self, position: int) -> Hashable:
        """Return what to call a column in a message."""
        return self.names[position] if self.names else position

    def input_columns(self) -> Array:
        """Return the position of the column behind each input, short of the derived ones."""
        extra = [at for at, column in self.special.items() for _ in range(1, column.n_inputs)]
        return np.concatenate([np.arange(self.n_columns), np.array(extra, np.intp)])

    def input_origins(self) -> list[tuple[int | Derived, int]]:
        """Return what each input comes from, and which of that one's inputs it is."""
        return [
            *((at, 0) for at in range(self.n_columns)),
            *((at, part) for at, one in self.special.items() for part in range(1, one.n_inputs)),
            *((one, part) for one in self.derived for part in range(one.n_inputs)),
        ]

    def hidden_inputs(self) -> set[int]:
        """Return the positions of the inputs that are not `visible`."""
        return {
            at
            for at, (origin, part) in enumerate(self.input_origins())
            if isinstance(origin, int) and part not in self.visible.get(origin, (part,))
        }

    def input_names(self) -> list[str]:
        """Return what to call each input, such as `visit (hour)`."""
        names = [str(name) for name in self.labels]
        for position, column in self.special.items():
            name = names[position]
            names[position], *others = (f"{name} ({one})" if one else name for one in column.parts)
            names += others
        repeats: Counter[str] = Counter()
        for derived in self.derived:
            for name in derived.names([str(self.labels[position]) for position in derived.columns]):
                repeats[name] += 1  # Each class has a linear score of the same columns.
                names.append(name if repeats[name] == 1 else f"{name} ({repeats[name]})")
        return names

    def credit_columns(self, amounts: Array) -> Array:
        """Turn `amounts`, of shape (n_inputs,), into totals for the columns behind the inputs."""
        first = len(owners := self.input_columns())
        totals = np.bincount(owners, amounts[:first])
        for derived in self.derived:
            amount = amounts[first : first + derived.n_inputs].sum()
            totals[derived.columns] += derived.shares * amount
            first += derived.n_inputs
        return totals

    def reader(self, source: Source) -> Read:
        """Return a function that reads a table's columns as derived inputs see them."""
        source = self.reopen(source)

        @functools.lru_cache(_COLUMNS_KEPT)
        def read(position: int) -> Array:
            column = self.column(position)
            if sparse.issparse(source.matrix) and self.library is None:
                return source.matrix[:, [position]].toarray().ravel().astype(np.float64)
            values = source.read(position, column.is_categorical)
            return column.as_floats(self.name(position), values)

        return lambda position: read(int(position))

    def reopen(self, source: Source) -> Source:
        """Return a `source` in memory as the library of an imported model would read it."""
        if self.library is None or source.matrix is None:
            return source
        return reopen_matrix(source, self.library, self.special)

    def read(self, source: Source) -> Table:
        """Return the inputs of `source`."""
        source = self.reopen(source.loaded())
        source = source.read_once() if self.derived else source
        floats = self._read_for_derived(source)

        def inputs(position: int) -> list[Any]:
            column = self.column(position)
            if isinstance(column, IgnoredColumn):
                return [np.broadcast_to(np.float32(np.nan), (source.n_rows, 1))]
            name, values = self.name(position), source.read(position, column.is_categorical)
            if not isinstance(column, LevelColumn):
                return [part[:, np.newaxis] for part in column.inputs(name, values)]
            entries = floats[position] if position in floats else column.match_levels(name, values)
            if isinstance(column, GroupedColumn):
                return [LookupMatrix(column.entry_inputs, entries)]
            return [column.inputs_at(entries.astype(np.intp, copy=False), values).T]

        derived = [self.derived_batch.inputs(floats.__getitem__).T] if self.derived else []
        if sparse.issparse(source.matrix):
            table = self._read_sparse(source.matrix, inputs)
            more = (values for matrix in derived for values in matrix.T)
            return table.with_columns(dict(enumerate(more, self.n_columns)))
        return self._assemble(source, inputs, derived)

    def _read_sparse(self, matrix: Any, inputs: Callable[[int], list[Array]]) -> SparseTable:
        matrix = _without_entries(matrix, list(self.columns_of(IgnoredColumn)))
        if self.library is not None:
            return read_sparse(matrix, self.library, self.special, inputs)
        for position in self.special:
            inputs(position)  # Refuses any column that is not ignored.
        return SparseTable(matrix)

    def _read_for_derived(self, source: Source) -> dict[int, Array]:
        """Return the columns that derived inputs need, by position."""
        positions = self.derived_batch.columns if self.derived else []
        if positions and sparse.issparse(source.matrix):  # One pass over its entries serves all.
            return dict(zip(positions, source.matrix[:, positions].toarray().T, strict=True))
        return dict(zip(positions, map(self.reader(source), positions), strict=True))

    def _assemble(
        self, source: Source, inputs: Callable[[int], list[Array]], derived: list[Array]
    ) -> DenseTable:
        """Lay out each column's `inputs` and the `derived` ones, all of shape (n_rows, n)."""
        whole = source.matrix is not None
        matrices = [source.matrix] if whole else []

        def place(more: list[Array]) -> list[tuple[int, int]]:
            numbered = list(enumerate(more, len(matrices)))
            matrices.extend(more)
            return [(number, at) for number, matrix in numbered for at in range(matrix.shape[1])]

        places, extra = [(0, position) for position in range(self.n_columns)], []
        for position in self.special if whole else range(self.n_columns):
            places[position], *others = place(inputs(position))
            extra += others
        return DenseTable(matrices, places + extra + place(derived), self.level_counts)


def _without_entries(matrix: Any, columns: list[int]) -> Any:
    """Return a CSR `matrix` that stores nothing in some `columns`, so that no tree splits them."""
    if not columns:
        return matrix
    emptied = matrix.copy()
    emptied.data[np.isin(emptied.indices, columns)] = 0
    emptied.eliminate_zeros()
    return emptied
