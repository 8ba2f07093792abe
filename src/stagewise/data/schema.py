"""A model's memory of the table it was fitted on.

Trees see *inputs*. The first inputs stand for the user's columns, one each and in order. Calendar
parts and target statistics follow them, and last come any derived inputs.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.columns import IGNORED, MOST_DIRECT_LEVELS, NUMBER, Column
from stagewise.data.derived import Derived, Read
from stagewise.data.source import Source, label_columns
from stagewise.data.statistics import Evidence, choose_outputs, fit_statistics
from stagewise.data.table import DenseTable, SparseTable, Table
from stagewise.data.values import Levels, Numbers, Times, Values, is_all_missing, numbers_as_levels
from stagewise.jit import Array

ARRAY_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)
_COLUMNS_KEPT = 12
_FEWEST_IDS = 10
"""Beyond this many rows, a column with a new level on every row is an id."""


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

    @functools.cached_property
    def labels(self) -> tuple[Hashable, ...]:
        """The columns' names, or `x0`, `x1` and so on for an array."""
        return label_columns(self.names, self.n_columns)

    def column(self, position: int) -> Column:
        """Return what is known about one column."""
        return self.special.get(position, NUMBER)

    def input_columns(self) -> Array:
        """Return the position of the column behind each input, short of the derived ones."""
        extra = [at for at, column in self.special.items() for _ in range(1, column.n_inputs)]
        return np.concatenate([np.arange(self.n_columns), np.array(extra, np.intp)])

    def input_names(self) -> list[str]:
        """Return what to call each input, such as `visit (hour)`."""
        names = [str(name) for name in self.labels]
        for position, column in self.special.items():
            first, *others = (self._name_part(position, part) for part in column.parts)
            names[position] = first
            names += others
        repeats: Counter[str] = Counter()
        for derived in self.derived:
            for name in derived.names([str(self.labels[position]) for position in derived.columns]):
                repeats[name] += 1  # Each class has a linear score of the same columns.
                names.append(name if repeats[name] == 1 else f"{name} ({repeats[name]})")
        return names

    def credit_columns(self, amounts: Array) -> Array:
        """Pass an amount for each input on to the columns that it comes from."""
        first = len(owners := self.input_columns())
        totals = np.bincount(owners, amounts[:first])
        for derived in self.derived:
            totals[derived.columns] += (
                derived.shares * amounts[first : first + derived.n_inputs].sum()
            )
            first += derived.n_inputs
        return totals

    def reader(self, source: Source) -> Read:
        """Return a function that reads a table's columns as derived inputs see them."""

        @functools.lru_cache(_COLUMNS_KEPT)
        def read(position: int) -> Array:
            column = self.column(position)
            if sparse.issparse(source.matrix):
                return source.matrix[:, [position]].toarray().ravel().astype(np.float64)
            values = source.read(position, column.kind == "category")
            return column.as_floats(self.names[position] if self.names else position, values)

        return lambda position: read(int(position))

    def _name_part(self, position: int, part: str) -> str:
        return f"{self.labels[position]} ({part})" if part else str(self.labels[position])

    def read(self, source: Source, seen: Mapping[int, list[Array]] | None = None) -> Table:
        """Return a table's inputs, taking those of some columns from `seen`."""

        def inputs(position: int) -> list[Array]:
            column = self.column(position)
            if seen and seen.get(position):
                return seen[position]
            if column.kind == "ignored":
                return [np.broadcast_to(np.float32(np.nan), source.n_rows)]
            values = source.read(position, column.kind == "category")
            return column.inputs(self.names[position] if self.names else position, values)

        if not self.derived:
            return self._assemble(source, inputs)
        source = source.read_once()
        table, read = self._assemble(source, inputs), self.reader(source)
        more = [values for derived in self.derived for values in derived.inputs(read)]
        return table.with_columns(dict(enumerate(more, table.n_columns)))

    def resume(self, source: Source, rows: Array | None, evidence: Evidence) -> Table:
        """Return the inputs with which training on these rows can go on."""
        seen = {}
        for position, column in self.special.items():
            if column.tables is None:
                continue
            name = source.name(position)
            again, seen[position] = _fit_tables(
                column, name, source.read(position, True), rows, evidence
            )
            # Other rows might leak their targets through the old statistics.
            if not again.has_tables_of(column):
                raise ValueError(
                    f"warm_start needs the same rows, targets and weights as before, because the "
                    f"model holds target statistics for column {name!r}. Fit a new model instead."
                )
        return self.read(source, seen).select(rows)

    def _assemble(self, source: Source, inputs: Callable[[int], list[Array]]) -> Table:
        if sparse.issparse(source.matrix):
            for position in self.special:
                inputs(position)  # Refuses any column that is not ignored.
            return SparseTable(source.matrix)
        whole = source.matrix is not None
        matrices = [source.matrix] if whole else []
        places, extra = [(0, position) for position in range(self.n_columns)], []
        for position in self.special if whole else range(self.n_columns):
            own = inputs(position)
            places[position] = len(matrices), 0
            extra += [(len(matrices) + part, 0) for part in range(1, len(own))]
            matrices += [values[:, np.newaxis] for values in own]
        direct = {at: len(column.levels) for at, column in self.special.items() if column.is_direct}
        return DenseTable(matrices, places + extra, direct)


def fit_schema(
    source: Source, categorical: Set[int], rows: Array | None, evidence: Evidence
) -> tuple[Schema, Table]:
    """Learn a table's schema from the given rows, and return their inputs for training."""
    special, seen, kept = {}, {}, slice(None) if rows is None else rows
    for position in range(source.n_columns) if source.matrix is None else sorted(categorical):
        name, marked = source.name(position), position in categorical
        values = source.read(position, marked)
        column = _describe(name, values, marked, kept)
        if column.kind == "category" and len(column.levels) > MOST_DIRECT_LEVELS:
            column, seen[position] = _fit_tables(column, name, values, rows, evidence)
        elif column.kind != "ignored":
            seen[position] = column.inputs(name, values)
        if column is not NUMBER:
            special[position] = column
    schema = Schema(source.n_columns, source.names, special, array_type=_name_type(source.matrix))
    return schema, schema.read(source, seen).select(rows)


def _name_type(matrix: Any) -> str | None:
    if matrix is None or (np.ma.is_masked(matrix) and matrix.dtype.kind != "f"):
        return None  # Integers alone could not say what is missing.
    return matrix.dtype.name if matrix.dtype.name in ARRAY_TYPES else "float64"


def _describe(name: Hashable, values: Values, categorical: bool, rows: Array | slice) -> Column:
    if is_all_missing(values):
        return IGNORED
    if isinstance(values, Times):
        if categorical:
            raise ValueError(
                f"Column {name!r} holds {values.kind}s. Make it text to use as levels."
            )
        return Column(values.kind, zone=values.zone)
    if isinstance(values, Numbers) and not categorical:
        return NUMBER
    found = values if isinstance(values, Levels) else numbers_as_levels(values.values)
    used = np.flatnonzero(np.bincount(found.codes[rows] + 1))
    levels = {found.levels[code - 1] if code else None for code in used.tolist()}
    if len(levels) < 2 or (len(levels) == len(found.codes[rows]) > _FEWEST_IDS):
        return IGNORED
    present: set[Any] = levels - {None}
    texts = {level for level in levels if isinstance(level, str)}
    return Column("category", (*sorted(present - texts), *sorted(texts)))


def _fit_tables(
    column: Column, name: Hashable, values: Values, rows: Array | None, evidence: Evidence
) -> tuple[Column, list[Array]]:
    """Return a column with its statistics, and what each row may see of them."""
    codes, size = column.match_levels(name, values), len(column.levels) + 2
    kept = codes if rows is None else codes[rows]
    if not (outputs := choose_outputs(kept, size, evidence)):
        return IGNORED, []
    tables, seen = fit_statistics(kept, size, outputs, evidence)
    if rows is not None:  # Rows of weight zero keep their places, which are never read.
        seen, own = np.zeros((len(tables), len(codes))), seen
        seen[:, rows] = own
    return Column("category", column.levels, tables=tables), list(seen)
