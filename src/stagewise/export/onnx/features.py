"""Turns the graph's inputs into *features*: the schema's inputs, as columns of doubles."""

import functools

import numpy as np

from stagewise.data.derived import PAIR_STRIDE, Derived, Lookup, Ratio, Sum
from stagewise.export.onnx.calendar import count_hours, find_part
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
            parts.append(graph.cast(chosen, np.float64))
        others = sorted({*features} - {*plain})
        parts += map(self._compute, others)
        return graph.apply("Concat", *parts, axis=1) if others else parts[0], plain + others

    def _is_counted(self, feature: int) -> bool:
        return len(self._thresholds[feature]) > 0 and self._thresholds[feature].dtype.kind != "f"

    def _is_plain(self, feature: int) -> bool:
        is_number = feature < self.schema.n_columns and feature not in self.schema.special
        return is_number and not self._is_counted(feature)

    def _compute(self, feature: int) -> Tensor:
        graph, (origin, part) = self._graph, self._origins[feature]
        if isinstance(origin, Derived):
            return self._derive(origin, part)
        column = self.schema.column(origin)
        if column.tables is not None:
            return graph.apply("Gather", column.tables[part], self._positions(origin))
        if column.is_direct:
            return graph.cast(self._positions(origin), np.float64)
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
        columns = [self._numbers(position) for position in derived.columns.tolist()]
        if isinstance(derived, Ratio):
            # Adding zero would clear a zero's sign too, but runtimes optimise that away.
            is_zero = graph.apply("Equal", columns[1], 0.0)
            return graph.apply("Div", columns[0], graph.apply("Where", is_zero, 0.0, columns[1]))
        assert isinstance(derived, Sum)
        terms = (
            graph.apply("Mul", graph.apply("Where", graph.apply("IsNaN", own), fill, own), weight)
            for own, weight, fill in zip(columns, derived.weights, derived.fills, strict=True)
        )
        # A matrix product would add them in an order of its own, and round differently.
        return functools.reduce(functools.partial(graph.apply, "Add"), terms)

    def _find_keys(self, lookup: Lookup) -> Tensor:
        graph, (first, *second), size = self._graph, lookup.columns.tolist(), len(lookup.keys)
        if not second:
            return look_up(graph, self._numbers(first), lookup.keys, np.arange(size), size)
        high = graph.apply("Mul", self._positions(first), int(PAIR_STRIDE))
        keys = graph.apply("Add", high, self._positions(second[0]))
        return look_up(graph, keys, lookup.keys.astype(np.int64), np.arange(size), size)

    def _match_levels(self, position: int) -> Tensor:
        name, levels = self.schema.labels[position], self.schema.column(position).levels
        given = self.inputs.column(position)
        return match_levels(self._graph, name, given, levels, self.inputs.missing_text)

    def _count_hours(self, position: int) -> Tensor:
        # As in `predict`, far dates are rounded to doubles before their parts are taken.
        graph, numbers = self._graph, self._numbers(position)
        present = graph.apply("Where", graph.apply("IsNaN", numbers), 0.0, numbers)
        return count_hours(graph, graph.cast(present, np.int64), self.schema.column(position).zone)

    def _read_numbers(self, position: int) -> Tensor:
        return self._as_doubles(position, self.inputs.column(position).values)

    def _as_doubles(self, position: int, values: Tensor) -> Tensor:
        """Convert values that come from a column, with NaN where it marks a missing one."""
        graph, given = self._graph, self.inputs.column(position)
        doubles = graph.cast(values, np.float64)
        if given.missing is None:
            return doubles
        marker = np.array(given.missing, given.kind).astype(np.int64)
        is_missing = graph.apply("Equal", graph.cast(given.values, np.int64), marker)
        return graph.apply("Where", is_missing, np.nan, doubles)
