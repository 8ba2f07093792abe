"""Prediction by tree traversal, where bit vectors do not pay: for single rows and huge trees.

Both kernels are branch-free and advance many traversals a level at a time, so that their memory
reads overlap. `RowScorer` takes one row through many trees; `add_by_traversal` does the reverse.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.bin_mapper import BinMapper, SearchTrees, find_bin
from stagewise.jit import Array, inline, kernel, specialise
from stagewise.jit.vectors import LANES, load, ones_where, store
from stagewise.model.predict.coded_forest import CodedForest, find_conditions

_BATCH_TREES = 64
_NODE = np.dtype([("left", "u4"), ("condition", "u4"), ("leaf", "u4")])
"""Numbered across the forest. A leaf is its own left child, and its condition 0 is never true."""
TRAVERSAL_ROWS = 256


class _RowModel(NamedTuple):
    search: SearchTrees
    features: Array
    """Shape (n_features, 3): each feature's input, and the start and stop of its conditions."""
    conditions: Array
    """Shape (3, n_conditions + LANES): `missing_right`, `last_left` and the right levels' bits."""
    trees: Array
    """Shape (n_trees, 2): each tree's root and depth."""
    nodes: Array
    values: Array
    intercept: Array


class RowScorer:
    """A forest, prepared for single rows of float64 inputs."""

    def __init__(self, trees: CodedForest, coder: BinMapper, intercept: Array) -> None:
        (distinct, inverse), search = find_conditions(trees), coder.float_search
        assert search is not None
        levels = trees.left_levels[distinct]
        last_left = np.where(levels, np.uint32(2**32 - 1), trees.last_left[distinct])
        right_levels = np.where(levels, ~levels, 0)
        conditions = np.zeros((3, len(distinct) + LANES), np.uint32)
        conditions[:, :-LANES] = trees.missing_right[distinct], last_left, right_levels
        starts = np.searchsorted(trees.feature[distinct], np.arange(len(coder.columns) + 1))
        features = np.column_stack([np.array(coder.columns, np.int64), starts[:-1], starts[1:]])
        nodes, sizes = np.zeros(len(trees.left), _NODE), np.diff(trees.starts)
        roots, splits = trees.starts[:-1], trees.splits
        nodes["left"] = np.arange(len(nodes))
        nodes["left"][splits] = (np.repeat(roots, sizes) + trees.left)[splits]
        nodes["condition"][splits] = inverse + 1
        nodes["leaf"] = np.repeat(4 * trees.subtree_starts[:-1], sizes) + trees.leaf_index
        outlines = np.column_stack([roots, _find_depths(roots, nodes)])
        values = trees.values.reshape(len(trees.values), -1)
        self._model = _RowModel(search, features, conditions, outlines, nodes, values, intercept)
        self._n_outputs, self._buffer_size = len(intercept), _BATCH_TREES + 1 + conditions.shape[1]
        matrix = np.empty((1, 1))
        self._score = specialise(_score, matrix, 0, matrix, np.empty(1, np.uint32), self._model)

    def score(self, inputs: Array, n_trees: int) -> Array:
        """Return the raw scores of the first `n_trees` trees, of shape (n_outputs, n_rows).

        `inputs` must be a writable, C-contiguous float64 matrix. Nothing checks that it is.
        """
        scores = np.empty((self._n_outputs, len(inputs)))
        self._score(inputs, n_trees, scores, np.empty(self._buffer_size, np.uint32), self._model)
        return scores


def _find_depths(roots: Array, nodes: Array) -> Array:
    depths, tree_ids, level, depth = np.zeros_like(roots), np.arange(len(roots)), roots, 0
    while len(level):
        depths[tree_ids], is_split = depth, nodes["condition"][level] > 0
        lefts, tree_ids = nodes["left"][level[is_split]], np.tile(tree_ids[is_split], 2)
        level, depth = np.concatenate([lefts, lefts + 1]), depth + 1
    return depths


@inline
def _evaluate_conditions(model: _RowModel, inputs: Array, goes_right: Array) -> None:
    """Write to `goes_right` a 0, and then each condition's result for the row `inputs`."""
    goes_right[0], conditions = 0, model.conditions
    for feature in range(len(model.features)):
        code = find_bin(model.search, feature, inputs[model.features[feature, 0]])
        for at in range(model.features[feature, 1], model.features[feature, 2], LANES):
            by_value = ones_where(code - load(conditions[0], at) > load(conditions[1], at))
            store(goes_right, at + 1, (load(conditions[2], at) >> (code & 31) & 1) + by_value)


@inline
def _descend(trees: Array, nodes: Array, goes_right: Array, positions: Array) -> None:
    depth = 0
    for tree in range(len(positions)):
        positions[tree], depth = trees[tree, 0], max(depth, trees[tree, 1])
    for _ in range(depth):
        for tree in range(len(positions)):
            node = nodes[positions[tree]]
            positions[tree] = node.left + goes_right[node.condition]


@kernel
def _score(inputs: Array, n_trees: int, scores: Array, buffer: Array, model: _RowModel) -> None:
    goes_right, nodes, values = buffer[_BATCH_TREES:], model.nodes, model.values
    has_vectors = values.shape[1] > 1
    for row in range(len(inputs)):
        _evaluate_conditions(model, inputs[row], goes_right)
        for output in range(len(scores)):
            scores[output, row] = model.intercept[output]
        for first in range(0, n_trees, _BATCH_TREES):
            positions = buffer[: min(_BATCH_TREES, n_trees - first)]
            _descend(model.trees[first:], nodes, goes_right, positions)
            for output in range(len(scores)):
                total, column = scores[output, row], np.uint64(output * has_vectors)
                start = 0 if has_vectors else (output - first) % len(scores)
                for tree in range(start, len(positions), 1 if has_vectors else len(scores)):
                    total += values[nodes[positions[np.uint64(tree)]].leaf, column]
                scores[output, row] = total


@inline
def _traverse(trees: CodedForest, root: int, codes: Array, first: int, positions: Array) -> None:
    """Write to `positions` the leaf, counted from `root`, of each row from `first` on."""
    for row in range(len(positions)):
        positions[row] = 0
    moving = trees.left[root]
    while moving:
        moving = 0
        for row in range(len(positions)):
            node = np.uint64(root + positions[row])
            left, code = trees.left[node], codes[trees.feature[node], np.uint64(first + row)]
            levels = trees.left_levels[node]
            by_value = codes.dtype.type(code - trees.missing_right[node]) > trees.last_left[node]
            by_level = np.uint32(levels >> (code & 31)) & 1 == 0
            right = (by_value & (levels == 0)) | ((levels != 0) & by_level)
            positions[row] += (left + right - positions[row]) * (left > 0)
            moving |= left


@kernel
def add_by_traversal(
    trees: CodedForest,
    tree_ids: Array,
    codes: Array,
    scores: Array,
    rows: tuple[int, int],
    buffer: Array,
) -> None:
    """Do what an `Adder` does. `trees.values` must have two axes."""
    width = len(scores) if trees.values.shape[1] > 1 else 1
    for place in range(len(tree_ids)):
        root = trees.starts[tree_ids[place]]
        values = trees.values[4 * trees.subtree_starts[tree_ids[place]] :]
        sums = scores[place * width % len(scores) :]
        for first in range(rows[0], rows[1], TRAVERSAL_ROWS):
            ends = buffer[: min(TRAVERSAL_ROWS, rows[1] - first)]
            _traverse(trees, root, codes, first - rows[0], ends)
            for row in range(len(ends)):
                for output in range(width):
                    sums[output, first + row] += values[trees.leaf_index[root + ends[row]], output]
