"""Turns the graph's inputs into *features*: the schema's inputs, as columns of doubles."""

import functools

import numpy as np

from stagewise.data.columns import CategoryColumn, DateColumn, LevelColumn
from stagewise.data.derived import PAIR_STRIDE, Derived, Lookup, Ratio, Sum
from stagewise.data.derived_kernel import VELTKAMP_FACTOR
from stagewise.export.onnx.calendar import count_hours, find_part
from stagewise.export.onnx.codes import replace_codes
from stagewise.export.onnx.graph import Graph, Tensor
from stagewise.export.onnx.inputs import Inputs
from stagewise.export.onnx.levels import match_levels
from stagewise.export.onnx.searching import count_reached, look_up
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel


class Features:
    """Adds to a graph just the operators that the wanted features need, each once.

    A category of few levels becomes what `match_levels` returns. Integers that doubles cannot tell
    apart become the count of thresholds that they reach.
    """

    def __init__(self, graph: Graph, model: FittedModel, inputs: Inputs) -> None:
        self._graph, self.inputs, self.schema = graph, inputs, model.schema
        self._thresholds = model.forest.thresholds
        self._origins = self.schema.input_origins()
        self._numbers = functools.cache(self._read_numbers)
        self._positions = functools.cache(self._match_levels)
        self._hours = functools.cache(self._count_hours)
        self._clipped = functools.cache(self._clip)
        self._filled = functools.cache(self._fill)
        self._places = functools.cache(self._find_keys)

    def thresholds(self, feature: int) -> Array:
        """Return the values at which a feature's column is split."""
        own = self._thresholds[feature]
        return np.arange(len(own)) + 0.5 if self._is_counted(feature) else own

    def stack(self, features: list[int]) -> tuple[Tensor, list[int]]:
        """Return a matrix of some features, and their order in it."""
        graph, matrix, parts = self._graph, self.inputs.matrix, []
        plain = [one for one in features if matrix and self._is_plain(one)]
        if matrix and plain:  # One operator serves them all, however wide the matrix is.
            is_whole = len(plain) == self.schema.n_columns
            chosen = matrix if is_whole else graph.apply("Gather", matrix, plain, axis=1)
            codes = self.schema.format.missing_values(None, "number")
            kind, doubles = self.inputs.matrix_type, graph.cast(chosen, np.float64)
            parts.append(replace_codes(graph, chosen, kind, codes, np.nan, doubles))
        others = sorted({*features} - {*plain})
        parts += map(self._compute, others)
        return graph.apply("Concat", *parts, axis=1) if others else parts[0], plain + others

    def _is_counted(self, feature: int) -> bool:
        return len(self._thresholds[feature]) > 0 and self._thresholds[feature].dtype.kind != "f"

    def _is_plain(self, feature: int) -> bool:
        is_number = feature < self.schema.n_columns and feature not in self.schema.special
        # A column that came as text may spell the missing codes in another way than the rest.
        is_number = is_number and feature not in self.schema.format.columns
        return is_number and not self._is_counted(feature)

    def _compute(self, feature: int) -> Tensor:
        graph, (origin, part) = self._graph, self._origins[feature]
        if isinstance(origin, Derived):
            return self._derive(origin, part)
        column = self.schema.column(origin)
        if isinstance(column, CategoryColumn):
            return graph.cast(self._positions(origin), np.float64)
        if isinstance(column, LevelColumn):
            return graph.apply("Gather", column.entry_inputs[part], self._positions(origin))
        if part:
            return self._as_doubles(
                origin, find_part(graph, self._hours(origin), column.parts[part])
            )
        if self._is_counted(feature):
            values = self.inputs.column(origin).values
            return self._as_doubles(origin, count_reached(graph, values, self._thresholds[feature]))
        return self._numbers(origin)

    def _derive(self, derived: Derived, part: int) -> Tensor:
        graph = self._graph
        if isinstance(derived, Lookup):
            return graph.apply("Gather", derived.tables[part], self._places(derived))
        terms = list(zip(derived.columns.tolist(), *derived.limits.T.tolist(), strict=True))
        if isinstance(derived, Ratio):
            above, below = (self._clipped(*term) for term in terms)
            # Adding zero would clear a zero's sign too, but runtimes optimise that away.
            is_zero = graph.apply("Equal", below, 0.0)
            return graph.apply("Div", above, graph.apply("Where", is_zero, 0.0, below))
        assert isinstance(derived, Sum)
        products = (
            graph.apply("Mul", self._filled(*term, fill), weight)
            for term, weight, fill in zip(terms, derived.weights, derived.fills, strict=True)
        )
        # A matrix product would add them in an order of its own, and round differently.
        return functools.reduce(functools.partial(graph.apply, "Add"), products)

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
            high = graph.apply("Mul", self._positions(first), int(PAIR_STRIDE))
            keys = graph.apply("Add", high, self._positions(second[0]))
            return look_up(graph, keys, known.astype(np.int64), entries, len(lookup.keys))
        keys = self._clipped(first, *lookup.limits[0].tolist())
        if lookup.rounds_below:
            scaled = graph.apply("Mul", keys, VELTKAMP_FACTOR)
            rounded = graph.apply("Sub", scaled, graph.apply("Sub", scaled, keys))
            is_small = graph.apply("Less", graph.apply("Abs", keys), lookup.rounds_below)
            keys = graph.apply("Where", is_small, rounded, keys)
        return look_up(graph, keys, known, entries, len(lookup.keys))

    def _match_levels(self, position: int) -> Tensor:
        return match_levels(self._graph, self.schema, self.inputs, position)

    def _count_hours(self, position: int) -> Tensor:
        # As in `predict`, far dates are rounded to doubles before their parts are taken.
        graph, numbers = self._graph, self._numbers(position)
        present = graph.apply("Where", graph.apply("IsNaN", numbers), 0.0, numbers)
        zone = self.schema.columns_of(DateColumn)[position].zone
        return count_hours(graph, graph.cast(present, np.int64), zone)

    def _read_numbers(self, position: int) -> Tensor:
        return self._as_doubles(position, self.inputs.column(position).values)

    def _as_doubles(self, position: int, values: Tensor) -> Tensor:
        """Convert values that come from a column, with NaN where it marks a missing one."""
        graph, given = self._graph, self.inputs.column(position)
        name, kind = self.schema.name(position), self.schema.column(position).kind
        codes = self.schema.format.missing_values(name, kind)
        codes += [] if given.missing is None else [given.missing]
        doubles = graph.cast(values, np.float64)
        return replace_codes(graph, given.values, given.kind, codes, np.nan, doubles)
