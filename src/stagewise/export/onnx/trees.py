"""Adds up a forest's trees with the TreeEnsemble operator.

Two things do not suit it. ONNX Runtime may copy a subtree for each member of a set, so that tests
of membership grow exponentially with depth: each set of levels gets a feature of zeros and ones
instead. And a leaf serves one output, so trees that serve them all only report their leaf, whose
values are then gathered. Both need memory for each row, so rows go in blocks and trees in groups.
"""

import itertools

import numpy as np

from stagewise.export.onnx.graph import Graph, Tensor
from stagewise.export.onnx.inputs import FeatureWriter
from stagewise.jit import Array
from stagewise.model.forest import Forest

_BLOCK_ROWS, _GROUP_COLUMNS, _GROUP_NODES = 256, 2**11, 2**22
_BRANCH_LT = 1
_SPARE_LEAVES = 2
"""ONNX Runtime takes a root for a leaf if its children have the same number, even where one counts
leaves and the other splits. With two unused leaves first, that never happens."""


def sum_trees(graph: Graph, forest: Forest, n_rounds: int, features: FeatureWriter) -> Tensor:
    """Return what the first rounds add to the raw scores, in the shape `(rows, outputs)`."""
    starts = forest.tree_starts[: forest.count_trees(n_rounds) + 1]
    used = np.flatnonzero(np.bincount(forest.column[: starts[-1]] + 1)[1:]).tolist()
    n_rows = features.inputs.count_rows()
    if not used:
        leaves = forest.value[: starts[-1]].reshape(-1, forest.n_outputs)
        shape = graph.apply("Concat", n_rows, [forest.n_outputs], axis=0)
        return graph.apply("Expand", leaves.sum(axis=0), shape)
    matrix, order = features.stack(used)
    widths = np.add.reduceat(forest.left_levels[: starts[-1]] != 0, starts[:-1], dtype=np.int64)
    widths += forest.n_outputs * forest.shares_trees
    groups = np.cumsum(widths) // _GROUP_COLUMNS + starts[1:] // _GROUP_NODES
    cuts = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]
    writer = _TreeWriter(forest, features, order)

    def add_up(graph: Graph, matrix: Tensor) -> Tensor:
        sums = (writer.write(graph, matrix, *pair) for pair in itertools.pairwise(cuts))
        return graph.reduce("Add", sums)

    if not widths.any():
        return add_up(graph, matrix)
    body = Graph(graph)
    block = body.add_input("block", np.float64, [None, len(order)])
    body.add_output("sums", add_up(body, block), np.float64, [None, forest.n_outputs])
    sums = graph.scan(body, _cut_into_blocks(graph, matrix, n_rows, len(order)))
    return graph.apply("Slice", graph.apply("Reshape", sums, [-1, forest.n_outputs]), [0], n_rows)


def _cut_into_blocks(graph: Graph, matrix: Tensor, n_rows: Tensor, width: int) -> Tensor:
    """Pad the rows as little as will fill equal blocks. Even no rows make a block of one."""
    last = graph.apply("Sub", graph.apply("Max", n_rows, 1), 1)
    n_blocks = graph.apply("Add", graph.apply("Div", last, _BLOCK_ROWS), 1)
    size = graph.apply("Add", graph.apply("Div", last, n_blocks), 1)
    lacking = graph.apply("Sub", graph.apply("Mul", n_blocks, size), n_rows)
    zeros = graph.apply("Expand", 0.0, graph.apply("Concat", lacking, [width], axis=0))
    shape = graph.apply("Concat", n_blocks, size, [width], axis=0)
    return graph.apply("Reshape", graph.apply("Concat", matrix, zeros, axis=0), shape)


class _TreeWriter:
    """Writes groups of trees that read a matrix of features in a given order."""

    def __init__(self, forest: Forest, features: FeatureWriter, order: list[int]) -> None:
        self._forest, self._features, self._order = forest, features, order
        self._places = np.zeros(len(forest.thresholds) + 1, np.int64)  # The last is for leaves.
        self._places[order] = np.arange(len(order))
        # Nothing is below minus infinity, so a cut of 0 sends only missing values left.
        lists = [np.append(-np.inf, features.thresholds(feature)) for feature in order]
        self._thresholds, self._firsts = np.concatenate(lists), np.cumsum([0, *map(len, lists)])

    def write(self, graph: Graph, matrix: Tensor, first: int, stop: int) -> Tensor:
        """Return the sum of the trees from `first` to before `stop`."""
        forest, starts = self._forest, self._forest.tree_starts[first : stop + 1]
        nodes, roots = slice(starts[0], starts[-1]), starts[:-1] - starts[0]
        trees = np.repeat(np.arange(len(roots)), np.diff(starts))
        is_leaf = forest.left[nodes] == 0
        # A tree of one leaf is a test between two copies of it. Some runtimes misread a single one.
        is_test = ~is_leaf
        is_test[roots] = True
        copies = is_leaf * (1 + is_test)
        leaves = np.repeat(np.arange(len(copies)), copies)
        leaves = np.append(np.repeat(leaves[0], _SPARE_LEAVES), leaves)
        tests, test_numbers = np.flatnonzero(is_test), np.cumsum(is_test) - 1
        numbers = np.where(is_leaf, _SPARE_LEAVES + np.cumsum(copies) - copies, test_numbers)
        left = roots[trees[tests]] + forest.left[nodes][tests]
        right = left + ~is_leaf[tests]
        values, shares = forest.value[nodes][leaves], forest.shares_trees
        matrix, places, thresholds = self._write_tests(graph, matrix, starts[0] + tests)
        found = graph.apply(
            "TreeEnsemble",
            matrix,
            n_targets=len(roots) if shares else forest.n_outputs,
            tree_roots=test_numbers[roots],
            nodes_featureids=places,
            nodes_splits=thresholds,
            nodes_modes=np.full(len(tests), _BRANCH_LT, np.uint8),
            nodes_missing_value_tracks_true=forest.missing_left[nodes][tests].astype(np.int64),
            nodes_truenodeids=numbers[left],
            nodes_trueleafs=is_leaf[left].astype(np.int64),
            nodes_falsenodeids=numbers[right] + is_leaf[tests],
            nodes_falseleafs=is_leaf[right].astype(np.int64),
            leaf_targetids=trees[leaves] if shares else (first + trees[leaves]) % forest.n_outputs,
            leaf_weights=np.arange(len(leaves), dtype=np.float64) if shares else values,
        )
        if not shares:
            return found
        gathered = graph.apply("Gather", values, graph.cast(found, np.int64))
        return graph.apply("ReduceSum", gathered, [1], keepdims=0)

    def _write_tests(
        self, graph: Graph, matrix: Tensor, nodes: Array
    ) -> tuple[Tensor, Array, Array]:
        """Widen the matrix by some nodes' sets. Return it, and each node's place and threshold."""
        forest, parts, width = self._forest, [matrix], len(self._order)
        places, sets = self._places[forest.column[nodes]], forest.left_levels[nodes]
        thresholds = self._thresholds[self._firsts[places] + forest.cut[nodes]]
        thresholds[sets != 0] = 0.5
        for place in np.unique(places[sets != 0]).tolist():
            chosen = (places == place) & (sets != 0)
            distinct, numbers = np.unique(sets[chosen], return_inverse=True)
            bits = self._features.bits(self._order[place])
            goes_right = graph.cast((distinct >> bits[:, np.newaxis]) & 1 == 0, np.float64)
            positions = graph.cast(graph.apply("Gather", matrix, place, axis=1), np.int64)
            parts.append(graph.apply("Gather", goes_right, positions))
            places[chosen] = width + numbers
            width += len(distinct)
        return graph.apply("Concat", *parts, axis=1) if parts[1:] else matrix, places, thresholds
