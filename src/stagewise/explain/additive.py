"""Splits an additive model into its terms: one step function of a column, or of a date's parts.

Each term's trees score one made-up row for each band or level, so its points are what prediction
gives. They are centred on the training rows, which makes them the column's SHAP values.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stagewise.data.columns import DateColumn, LevelColumn
from stagewise.data.derived import Derived, Lookup
from stagewise.data.source import listed
from stagewise.data.table import DenseTable
from stagewise.data.text.column import TextColumn
from stagewise.explain.baseline import tree_means
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.predict.predictor import Predictor

_MOST_CELLS = 2**21


class NotAdditiveError(ValueError):
    """The model cannot be written as a table of points."""


class Term(NamedTuple):
    """What one column, or some calendar parts of one date, add to the raw score."""

    position: int
    parts: tuple[int, ...]
    """Which of the column's inputs have bands. A category has levels instead."""
    edges: list[Array]
    """For each of the `parts`, the ascending values at which a band begins, after the first."""
    points: Array
    """An axis for each part's bands, or for the levels and unseen ones, and for the outputs."""
    missing: Array
    """The points of a missing value, of shape (n_outputs,)."""


def split_into_terms(model: FittedModel, n_rounds: int) -> list[Term]:
    """Return the terms of the first rounds in column order. They add to the expected value."""
    splitter = _Splitter(model, model.schema.input_origins())
    groups = splitter.group_trees(n_rounds)
    return [splitter.make_term(*key, np.array(trees)) for key, trees in sorted(groups.items())]


@dataclass(frozen=True)
class _Splitter:
    model: FittedModel
    origins: list[tuple[int | Derived, int]]

    def group_trees(self, n_rounds: int) -> dict[tuple[int, tuple[int, ...]], list[int]]:
        """Return the trees of each term, by its column and the inputs that they split."""
        forest, schema = self.model.forest, self.model.schema
        trees: dict[tuple[int, object], list[int]] = defaultdict(list)
        split: dict[tuple[int, object], set[int]] = defaultdict(set)
        starts = forest.tree_starts[: forest.count_trees(n_rounds) + 1].tolist()
        for tree, nodes in enumerate(map(slice, starts, starts[1:])):
            if inputs := frozenset(forest.column[nodes].tolist()) - {-1}:
                position = self._find_column(inputs)
                # A date has a term for each set of its parts that some tree splits.
                key = position, isinstance(schema.column(position), DateColumn) and inputs
                trees[key].append(tree)
                split[key] |= inputs
        return {(key[0], tuple(sorted(split[key]))): some for key, some in trees.items()}

    def _find_column(self, inputs: frozenset[int]) -> int:
        schema, positions = self.model.schema, set()
        for origin, _ in map(self.origins.__getitem__, inputs):
            positions |= {origin} if isinstance(origin, int) else set(origin.columns.tolist())
        names = [schema.labels[position] for position in sorted(positions)]
        if len(names) > 1:
            raise NotAdditiveError(
                f"The model is not additive: the columns {listed(names)} interact in one of its "
                "trees. Fit it with max_depth=1 or interaction_cst='no_interactions'."
            )
        if isinstance(schema.column(position := positions.pop()), TextColumn):
            raise NotAdditiveError(
                f"The model reads the words in {names[0]!r}, which have no bands or levels. Fit it "
                "with text_features=None, or without that column."
            )
        return position

    def make_term(self, position: int, inputs: tuple[int, ...], trees: Array) -> Term:
        """Score a row for each of the bands or levels that some `trees` tell apart."""
        column = self.model.schema.column(position)
        if isinstance(column, DateColumn):
            return self._make_date_term(position, inputs, trees)
        if isinstance(column, LevelColumn):
            values, own, edges = np.arange(len(column.levels) + 2.0), column.entry_inputs, []
        else:
            edges = [self._find_edges(inputs, trees)]
            values = _represent(edges[0])
            own = values[np.newaxis]
        floats = np.ma.filled(values.astype(np.float64), np.nan)
        columns = {}
        for at in inputs:
            origin, part = self.origins[at]
            columns[at] = (own if isinstance(origin, int) else origin.inputs(lambda _: floats))[
                part
            ]
        points = self._score(trees, columns)
        return Term(position, (0,) * len(edges), edges, points[:-1], points[-1])

    def _make_date_term(self, position: int, inputs: tuple[int, ...], trees: Array) -> Term:
        edges = [np.unique(np.ceil(self._list_thresholds(at, trees))) for at in inputs]
        shape = [len(one) + 1 for one in edges]
        if math.prod(shape) * self.model.forest.n_outputs > _MOST_CELLS:
            raise NotAdditiveError(
                f"The calendar parts of {self.model.schema.labels[position]!r} interact, in "
                f"{math.prod(shape):,} combinations. Fit the model with max_depth=1."
            )
        grid = np.meshgrid(*(np.append(-np.inf, one) for one in edges), indexing="ij")
        columns = {at: np.append(one, np.nan) for at, one in zip(inputs, grid, strict=True)}
        points, parts = self._score(trees, columns), tuple(self.origins[at][1] for at in inputs)
        return Term(position, parts, edges, points[:-1].reshape(*shape, -1), points[-1])

    def _find_edges(self, inputs: tuple[int, ...], trees: Array) -> Array:
        """Return where a number's points may change: at thresholds, and around looked-up values."""
        found = []
        for at in inputs:
            origin = self.origins[at][0]
            if isinstance(origin, Lookup):
                found += _bracket_keys(origin)
            else:
                found.append(self._list_thresholds(at, trees))
        return np.unique(np.concatenate(found))

    def _list_thresholds(self, number: int, trees: Array) -> Array:
        forest = _take_trees(self.model.forest, trees)
        return forest.thresholds[number][
            forest.cut[(forest.column == number) & (forest.cut > 0)] - 1
        ]

    def _score(self, trees: Array, columns: Mapping[int, Array]) -> Array:
        """Return the centred sum of some `trees`, of shape (n_rows, n_outputs)."""
        forest, places = self.model.forest, [(0, 0)] * len(self.origins)
        for place, at in enumerate(columns):
            places[at] = place, 0
        table = DenseTable([values[:, np.newaxis] for values in columns.values()], places)
        points, means = np.zeros((table.n_rows, forest.n_outputs)), tree_means(self.model)
        for outputs, some in _split_by_output(forest, trees):
            part = replace(_take_trees(forest, some), intercept=-means[some].sum(axis=0))
            points[:, outputs] = Predictor(part).scores(table, None, 1, 1).T
        return points


def _split_by_output(forest: Forest, trees: Array) -> Iterator[tuple[slice, Array]]:
    if forest.shares_trees:
        yield slice(None), trees
        return
    outputs = trees % forest.n_outputs
    for output in np.unique(outputs).tolist():
        yield slice(output, output + 1), trees[outputs == output]


def _take_trees(forest: Forest, trees: Array) -> Forest:
    """Return some `trees` as one round."""
    sizes = forest.tree_starts[trees + 1] - forest.tree_starts[trees]
    starts = np.append(0, np.cumsum(sizes))
    places = np.arange(starts[-1]) + np.repeat(forest.tree_starts[trees] - starts[:-1], sizes)
    nodes = {name: vars(forest)[name][places] for name in NODE_FIELDS}
    return replace(forest, round_starts=np.array([0, len(trees)]), tree_starts=starts, **nodes)


def _represent(edges: Array) -> Array:
    """Return a value in each band, and then a missing one. Large integers keep their type."""
    lowest = -np.inf if edges.dtype.kind == "f" else np.iinfo(edges.dtype).min
    end = np.array([lowest], edges.dtype)
    return np.ma.array(
        np.concatenate([end, edges, end]), mask=np.arange(len(edges) + 2) > len(edges)
    )


def _bracket_keys(lookup: Lookup) -> list[Array]:
    """Return the lowest number that finds each key, and the lowest beyond those."""
    keys = lookup.list_matches()[0]
    is_rounded = np.abs(keys) < lookup.rounds_below
    exact, short = keys[~is_rounded], keys[is_rounded].astype(np.float32)
    edges = [exact, np.nextafter(exact, np.inf)]
    for sign in -1, 1:
        middles = (short.astype(np.float64) + np.nextafter(short, np.float32(sign * np.inf))) / 2
        is_upper = middles.astype(np.float32) > middles  # A tie goes to the even neighbour.
        edges.append(np.where(is_upper, middles, np.nextafter(middles, np.inf)))
    return edges
