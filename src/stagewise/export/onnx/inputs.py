"""The graph's inputs, and its *features*: the schema's inputs, as columns of doubles.

`_choose_type` and `FeatureWriter._compute` dispatch on the class of a column or derived input.
"""

from collections.abc import Hashable
from functools import cache, partial, singledispatch, singledispatchmethod

import numpy as np

from stagewise.data.columns import (
    CategoryColumn,
    Column,
    IgnoredColumn,
    LevelColumn,
    NumberColumn,
    TemporalColumn,
)
from stagewise.data.derived import Derived, Difference, Lookup, Ratio, Sum
from stagewise.data.derived_kernel import PAIR_STRIDE, VELTKAMP_FACTOR
from stagewise.data.imported_columns import LARGEST_ZERO, GroupedColumn, ZeroMissingColumn
from stagewise.data.text.column import TextColumn
from stagewise.export.fields import Field, InputPlace, cannot_export, list_inputs
from stagewise.export.onnx.calendar import count_minutes, find_part
from stagewise.export.onnx.graph import (
    ROWS,
    TEXT,
    Graph,
    InputTensor,
    Operand,
    Tensor,
    count_reached,
    look_up,
    replace_codes,
    unused_name,
)
from stagewise.export.onnx.levels import match_codes, match_levels
from stagewise.export.text import require_encoding, require_plain_levels
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel

_DOUBLE = np.dtype(np.float64)
# The least int64 is also how NumPy stores NaT.
_MISSING_INTEGERS = {np.dtype(np.int64): -(2**63), np.dtype(np.uint64): 2**64 - 1}


class GraphInputs:
    """One matrix for a model that was fitted on an array, and otherwise an input a column."""

    def __init__(self, graph: Graph, model: FittedModel) -> None:
        self._graph, schema, thresholds = graph, model.schema, model.forest.thresholds
        known = sorted(set(range(schema.n_columns)) - schema.columns_of(IgnoredColumn).keys())
        known = known or [0]  # Even a model that ignores everything has to count the rows.
        # After a warm start on wider integers, the first array's type would no longer do.
        wide = {cuts.dtype.name for cuts in thresholds if len(cuts)} - {"float64"}
        self._array_type = schema.array_type if wide <= {schema.array_type} else None
        self._dtypes: dict[int, np.dtype] = {}
        for at in known:
            column, name = schema.column(at), schema.labels[at]
            kind = self._array_type or _choose_type(column, name, thresholds[at])
            self._dtypes[at] = np.dtype(kind)
        self._tensors: dict[int, Tensor] = {}
        self.matrix: Tensor | None = None
        self.matrix_type = self._dtypes[known[0]]
        if schema.names is None and len({*self._dtypes.values()}) == 1:
            self.matrix = graph.add_input("X", self.matrix_type, [ROWS, schema.n_columns])
        else:
            for at, name in _name_inputs({at: schema.labels[at] for at in self._dtypes}).items():
                self._tensors[at] = graph.add_input(name, self._dtypes[at], [ROWS, 1])
        self._offset = self._exposure = None
        if model.needs_offset:
            self._offset = graph.add_input("offset", _DOUBLE, [ROWS, model.forest.n_outputs])
        if model.needs_exposure:
            self._exposure = graph.add_input("exposure", _DOUBLE, [ROWS, 1])
        levels = {level for column in schema.special.values() for level in column.levels}
        texts = {level for level in levels if isinstance(level, str)}
        self.missing_text = unused_name("<NA>", texts) if "" in texts else ""
        """A spelling of a missing value that is no column's level."""

    def column(self, position: int) -> InputTensor:
        """Return a column as it was passed."""
        if self.matrix and position not in self._tensors:
            self._tensors[position] = self._graph.apply("Gather", self.matrix, [position], axis=1)
        kind = self._dtypes[position]
        # An array of integers has no missing values, so none of its numbers is set aside.
        missing = None if self._array_type else _MISSING_INTEGERS.get(kind)
        return InputTensor(self._tensors[position], kind, missing)

    def count_rows(self) -> Tensor:
        """Return the number of rows, as a vector of one entry."""
        return self._graph.apply("Shape", self.matrix or next(iter(self._tensors.values())), end=1)

    def add_offsets(self, intercept: Array) -> Operand:
        """Return the raw scores before any tree."""
        graph = self._graph
        scores: Operand = intercept
        if self._offset:
            scores = graph.apply("Add", scores, self._offset)
        if self._exposure:
            scores = graph.apply("Add", scores, graph.apply("Log", self._exposure))
        return scores


def _name_inputs(labels: dict[int, Hashable]) -> dict[int, str]:
    """Keep every name that ONNX can, and give the other columns names that those do not have."""
    kept = {at: label for at, label in labels.items() if isinstance(label, str) and label}
    taken = set(kept.values())
    return {
        at: kept.get(at) or unused_name(str(label) or f"x{at}", taken)
        for at, label in labels.items()
    }


@singledispatch
def _choose_type(column: Column, name: Hashable, thresholds: Array) -> np.dtype:
    """Return the type of a column's input to the graph, given the `thresholds` of its values."""
    return thresholds.dtype if len(thresholds) else _DOUBLE


@_choose_type.register
def _(column: TemporalColumn, name: Hashable, thresholds: Array) -> np.dtype:
    return np.dtype(np.int64)


@_choose_type.register
def _(column: LevelColumn, name: Hashable, thresholds: Array) -> np.dtype:
    if "text" in column.families:
        return TEXT
    numbers = [level for level in column.levels if not isinstance(level, str)]
    if all(isinstance(level, int) for level in numbers) and max(map(abs, numbers)) >= 2**53:
        for kind, missing in _MISSING_INTEGERS.items():
            limits = np.iinfo(kind)
            if all(limits.min <= level <= limits.max and level != missing for level in numbers):
                return kind
    if inexact := [level for level in numbers if float(level) != level]:
        raise ValueError(
            f"No ONNX type holds all the levels of column {name!r}, such as {inexact[0]}, and a "
            "missing value too. Make the column text, and fit again."
        )
    return _DOUBLE


class FeatureWriter:
    """Adds to a graph just the operators that the wanted features need, each once.

    A category of few levels becomes what `match_levels` returns, and a group of levels its bit in a
    set. Integers that doubles cannot tell apart become the count of thresholds that they reach.
    """

    def __init__(self, graph: Graph, model: FittedModel) -> None:
        self._graph, self.inputs, self.schema = graph, GraphInputs(graph, model), model.schema
        self._thresholds = model.forest.thresholds
        self._origins = list_inputs(self.schema)
        self._numbers = cache(self._read_numbers)
        self._entries = cache(self._match_levels)
        self._minutes = cache(self._count_minutes)
        self._clipped = cache(self._clip)
        self._filled = cache(self._fill)
        self._ids = cache(self._read_ids)
        self._key_entries = cache(self._find_keys)

    def thresholds(self, feature: int) -> Array:
        """Return the values at which a feature's column is split."""
        cuts = self._thresholds[feature]
        return np.arange(len(cuts)) + 0.5 if self._is_counted(feature) else cuts

    def bits(self, feature: int) -> Array:
        """Return the bit in a split's set of each value of a feature that is split into sets."""
        column = self._origins[feature][0]
        if isinstance(column, CategoryColumn):
            return column.entry_bits
        return np.arange(self.schema.level_counts[feature] + 2)

    def stack(self, features: list[int]) -> tuple[Tensor, list[int]]:
        """Return a matrix of some features, and their order in it."""
        graph, matrix, parts = self._graph, self.inputs.matrix, []
        plain = [one for one in features if matrix and self._is_plain(one)]
        if matrix and plain:  # One operator serves them all, however wide the matrix is.
            is_whole = len(plain) == self.schema.n_columns
            chosen = matrix if is_whole else graph.apply("Gather", matrix, plain, axis=1)
            codes = self.schema.format.missing_values(None, "number")
            given = InputTensor(chosen, self.inputs.matrix_type)
            parts.append(replace_codes(graph, given, codes, np.nan, graph.cast(chosen, np.float64)))
        others = sorted({*features} - {*plain})
        parts += [self._compute(*self._origins[feature]) for feature in others]
        return graph.apply("Concat", *parts, axis=1) if others else parts[0], plain + others

    def _is_counted(self, feature: int) -> bool:
        return len(self._thresholds[feature]) > 0 and self._thresholds[feature].dtype.kind != "f"

    def _is_plain(self, feature: int) -> bool:
        is_number = feature < self.schema.n_columns and feature not in self.schema.special
        # A column that came as text may spell the missing codes in another way than the rest.
        is_number = is_number and feature not in self.schema.format.columns
        return is_number and not self._is_counted(feature)

    @singledispatchmethod
    def _compute(self, origin: Column | Derived, place: InputPlace) -> Tensor:
        raise cannot_export("ONNX", self.schema, place)

    @_compute.register
    def _(self, column: NumberColumn, place: InputPlace) -> Tensor:
        if not self._is_counted(place.number):
            return self._numbers(place.position)
        values = self.inputs.column(place.position).values
        counts = count_reached(self._graph, values, self._thresholds[place.number])
        return self._as_doubles(place.position, counts)

    @_compute.register
    def _(self, column: ZeroMissingColumn, place: InputPlace) -> Tensor:
        graph, values = self._graph, self._numbers(place.position)
        is_zero = graph.apply("LessOrEqual", graph.apply("Abs", values), LARGEST_ZERO)
        return graph.apply("Where", is_zero, np.nan, values)

    @_compute.register
    def _(self, column: GroupedColumn, place: InputPlace) -> Tensor:
        bits = column.group_bits(place.part)
        return self._graph.apply("Gather", bits, self._entries(place.position))

    @_compute.register
    def _(self, column: CategoryColumn, place: InputPlace) -> Tensor:
        return self._graph.cast(self._entries(place.position), np.float64)

    @_compute.register
    def _(self, column: LevelColumn, place: InputPlace) -> Tensor:
        entries = self._entries(place.position)
        return self._graph.apply("Gather", column.entry_inputs[place.part], entries)

    @_compute.register
    def _(self, column: TextColumn, place: InputPlace) -> Tensor:
        require_encoding("ONNX", Field.of(self.schema, place.position), place.part)
        return self._graph.apply("Gather", column.tables[place.part], self._entries(place.position))

    @_compute.register
    def _(self, column: TemporalColumn, place: InputPlace) -> Tensor:
        if not place.part:
            return self._numbers(place.position)
        minutes, part = self._minutes(place.position, column.zone), column.parts[place.part]
        return self._as_doubles(place.position, find_part(self._graph, minutes, part))

    @_compute.register
    def _(self, derived: Sum, place: InputPlace) -> Tensor:
        terms = zip(_list_limits(derived), derived.fills, strict=True)
        values = (self._filled(*limits, fill) for limits, fill in terms)
        products = map(partial(self._graph.apply, "Mul"), values, derived.weights)
        # A matrix product would add them in another order, and round differently.
        return self._graph.reduce("Add", products)

    @_compute.register
    def _(self, derived: Ratio, place: InputPlace) -> Tensor:
        graph = self._graph
        above, below = (self._clipped(*limits) for limits in _list_limits(derived))
        # Adding zero would clear a zero's sign too, but runtimes optimise that away.
        is_zero = graph.apply("Equal", below, 0.0)
        return graph.apply("Div", above, graph.apply("Where", is_zero, 0.0, below))

    @_compute.register
    def _(self, derived: Difference, place: InputPlace) -> Tensor:
        return self._graph.apply("Sub", *map(self._numbers, derived.columns.tolist()))

    @_compute.register
    def _(self, derived: Lookup, place: InputPlace) -> Tensor:
        return self._graph.apply("Gather", derived.tables[place.part], self._key_entries(derived))

    def _clip(self, position: int, low: float, high: float) -> Tensor:
        # The operators Clip, Min and Max leave it to the runtime what becomes of NaN.
        graph, values = self._graph, self._numbers(position)
        for beyond, limit, unlimited in ("Less", low, -np.inf), ("Greater", high, np.inf):
            if limit != unlimited:
                values = graph.apply("Where", graph.apply(beyond, values, limit), limit, values)
        return values

    def _fill(self, position: int, low: float, high: float, fill: float) -> Tensor:
        graph, values = self._graph, self._clipped(position, low, high)
        return graph.apply("Where", graph.apply("IsNaN", values), fill, values)

    def _find_keys(self, lookup: Lookup) -> Tensor:
        graph, (first, *second) = self._graph, lookup.columns.tolist()
        known, entries = lookup.list_matches()
        if second:
            high = graph.apply("Mul", self._ids(first), PAIR_STRIDE)
            keys = graph.apply("Add", high, self._ids(second[0]))
        elif isinstance(self.schema.column(first), LevelColumn):
            keys = self._ids(first)
        else:
            keys = self._clipped(first, *lookup.limits[0].tolist())
        if lookup.rounds_below:
            scaled = graph.apply("Mul", keys, VELTKAMP_FACTOR)
            rounded = graph.apply("Sub", scaled, graph.apply("Sub", scaled, keys))
            is_small = graph.apply("Less", graph.apply("Abs", keys), lookup.rounds_below)
            keys = graph.apply("Where", is_small, rounded, keys)
        return look_up(graph, keys, known, entries, len(lookup.keys))

    def _read_ids(self, position: int) -> Tensor:
        """Return a level's entry or a number as a double, which is NaN if the number is no id."""
        graph = self._graph
        if isinstance(self.schema.column(position), LevelColumn):
            return graph.cast(self._entries(position), np.float64)
        values = self._numbers(position)
        tests = (
            graph.apply("GreaterOrEqual", values, 0.0),
            graph.apply("Less", values, PAIR_STRIDE),
            graph.apply("Equal", values, graph.apply("Floor", values)),
        )
        return graph.apply("Where", graph.reduce("And", tests), values, np.nan)

    def _match_levels(self, position: int) -> Tensor:
        field, given = Field.of(self.schema, position), self.inputs.column(position)
        if isinstance(field.column, GroupedColumn) and not field.column.has_names:
            return match_codes(self._graph, field.column, self._numbers(position))
        require_plain_levels("ONNX", field)
        return match_levels(self._graph, field, given, self.inputs.missing_text)

    def _count_minutes(self, position: int, zone: str | None) -> Tensor:
        # As in `predict`, far dates are rounded to doubles before their parts are taken.
        graph, numbers = self._graph, self._numbers(position)
        present = graph.apply("Where", graph.apply("IsNaN", numbers), 0.0, numbers)
        return count_minutes(graph, graph.cast(present, np.int64), zone)

    def _read_numbers(self, position: int) -> Tensor:
        return self._as_doubles(position, self.inputs.column(position).values)

    def _as_doubles(self, position: int, values: Tensor) -> Tensor:
        """Convert values that come from a column, with NaN where it marks a missing one."""
        graph, given = self._graph, self.inputs.column(position)
        field = Field.of(self.schema, position)
        codes = field.missing(field.column.kind)
        codes += [] if given.missing is None else [given.missing]
        return replace_codes(graph, given, codes, np.nan, graph.cast(values, np.float64))


def _list_limits(derived: Derived) -> list[tuple[int, float, float]]:
    """Return the position, the lowest value and the highest of each column of `derived`."""
    return list(zip(derived.columns.tolist(), *derived.limits.T.tolist(), strict=True))
