"""Scores one row at a time: it answers every distinct test, then descends many trees at once."""

from typing import NamedTuple

import numpy as np

from stagewise.data.bin_mapper import BinMapper, SearchTrees, find_bin
from stagewise.jit import Array, inline, kernel, specialise
from stagewise.jit.vectors import LANES, load, ones_where, store
from stagewise.model.predict.coded_forest import CodedForest, find_tests

_TREES_AT_ONCE = 64
_NODE = np.dtype([("left", "u4"), ("answer", "u4"), ("leaf", "u4")])
"""In the whole forest's numbering. A leaf is its own left child, and its answer is always 0."""


class _Model(NamedTuple):
    search: SearchTrees
    features: Array
    """Each feature's input, and the range of its tests."""
    tests: Array
    """Rows of turns, of last codes on the left, and of a bit for each level that goes right."""
    trees: Array
    """Each tree's root and depth."""
    nodes: Array
    values: Array
    intercept: Array


class RowScorer:
    """A forest, prepared for single rows of float64 inputs."""

    def __init__(self, trees: CodedForest, coder: BinMapper, intercept: Array) -> None:
        (dataset, places), search = find_tests(trees), coder.float_search
        assert search is not None
        levels, tests = trees.left_levels[dataset], np.zeros((3, len(dataset) + LANES), np.uint32)
        last_left = np.where(levels, np.uint32(2**32 - 1), trees.last_left[dataset])
        tests[:, :-LANES] = trees.missing_right[dataset], last_left, np.where(levels, ~levels, 0)
        starts = np.searchsorted(trees.feature[dataset], np.arange(len(coder.columns) + 1))
        features = np.column_stack([np.array(coder.columns, np.int64), starts[:-1], starts[1:]])
        nodes, sizes = np.zeros(len(trees.left), _NODE), np.diff(trees.starts)
        nodes["left"] = np.arange(len(nodes))
        nodes["left"][trees.splits] = (np.repeat(trees.starts[:-1], sizes) + trees.left)[
            trees.splits
        ]
        nodes["answer"][trees.splits] = places + 1
        nodes["leaf"] = np.repeat(4 * trees.twig_starts[:-1], sizes) + trees.slot
        outlines = np.column_stack([trees.starts[:-1], _find_depths(trees.starts[:-1], nodes)])
        values = trees.values.reshape(len(trees.values), -1)
        self._model = _Model(search, features, tests, outlines, nodes, values, intercept)
        self._n_outputs, self._room_size = len(intercept), _TREES_AT_ONCE + 1 + tests.shape[1]
        matrix = np.empty((1, 1))
        self._score = specialise(_score, matrix, 0, matrix, np.empty(1, np.uint32), self._model)

    def score(self, inputs: Array, n_trees: int) -> Array:
        """Return raw scores of shape `(outputs, rows)`. Nothing checks that `inputs` is plain."""
        scores = np.empty((self._n_outputs, len(inputs)))
        self._score(inputs, n_trees, scores, np.empty(self._room_size, np.uint32), self._model)
        return scores


def _find_depths(roots: Array, nodes: Array) -> Array:
    depths, owners, level, depth = np.zeros_like(roots), np.arange(len(roots)), roots, 0
    while len(level):
        depths[owners], is_split = depth, nodes["answer"][level] > 0
        lefts, owners, depth = (
            nodes["left"][level[is_split]],
            np.tile(owners[is_split], 2),
            depth + 1,
        )
        level = np.concatenate([lefts, lefts + 1])
    return depths


@inline
def _answer(model: _Model, inputs: Array, answers: Array) -> None:
    """Write 0, and then for each test whether it sends the row right."""
    answers[0], tests = 0, model.tests
    for feature in range(len(model.features)):
        code = find_bin(model.search, feature, inputs[model.features[feature, 0]])
        for test in range(model.features[feature, 1], model.features[feature, 2], LANES):
            by_value = ones_where(code - load(tests[0], test) > load(tests[1], test))
            store(answers, test + 1, (load(tests[2], test) >> (code & 31) & 1) + by_value)


@inline
def _descend(trees: Array, nodes: Array, answers: Array, places: Array) -> None:
    depth = 0
    for tree in range(len(places)):
        places[tree], depth = trees[tree, 0], max(depth, trees[tree, 1])
    for _ in range(depth):
        for tree in range(len(places)):
            node = nodes[places[tree]]
            places[tree] = node.left + answers[node.answer]


@kernel
def _score(inputs: Array, n_trees: int, scores: Array, room: Array, model: _Model) -> None:
    answers, nodes, values = room[_TREES_AT_ONCE:], model.nodes, model.values
    is_shared = values.shape[1] > 1
    for row in range(len(inputs)):
        _answer(model, inputs[row], answers)
        for output in range(len(scores)):
            scores[output, row] = model.intercept[output]
        for first in range(0, n_trees, _TREES_AT_ONCE):
            places = room[: min(_TREES_AT_ONCE, n_trees - first)]
            _descend(model.trees[first:], nodes, answers, places)
            for output in range(len(scores)):
                total, column = scores[output, row], np.uint64(output * is_shared)
                own = (0, 1) if is_shared else ((output - first) % len(scores), len(scores))
                for tree in range(own[0], len(places), own[1]):
                    total += values[nodes[places[np.uint64(tree)]].leaf, column]
                scores[output, row] = total
