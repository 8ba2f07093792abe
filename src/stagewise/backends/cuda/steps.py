"""Trees as a GPU follows them: four words a node, which one load fetches."""

import numpy as np

from stagewise.backends.cuda.blocks import Place, own_items
from stagewise.backends.records import GrowingTree, bin_goes_right, level_goes_right
from stagewise.jit import Array, Record, inline, kernel, routine
from stagewise.jit.intrinsics import widen
from stagewise.jit.vectors import lane, load_aligned
from stagewise.model.coded_trees import Trees

STEP_WORDS = 4
_FEATURE, _RULE, _LEFT, _FLAGS = range(STEP_WORDS)
_BY_LEVELS, _MISSING_LEFT = 1, 2
"""The flags' first byte. The next two hold each child's job, counted from one, or 0."""


@inline
def _write(
    step: Array, left: int, feature: int, last_left: int, left_levels: int, missing_left: bool
) -> None:
    step[_FEATURE], step[_LEFT] = feature if left else 0, left
    step[_RULE] = left_levels if left_levels else last_left
    step[_FLAGS] = _BY_LEVELS * (left_levels > 0) + _MISSING_LEFT * missing_left


@inline
def write_step(step: Array, left: int, split: Record) -> None:
    """Describe a node with this left child, which is 0 for a leaf."""
    _write(step, left, split.feature, split.last_left, split.left_levels, split.missing_left)


@inline
def mark_job(step: Array, side: int, job: int) -> None:
    """Note that a job sums the rows that go to one side. A leaf's own rows count as its left."""
    step[_FLAGS] |= (job + 1) << 8 * (1 + side)


@kernel
def write_tree(tree: GrowingTree, steps: Array) -> None:
    """Describe as many of a tree's nodes as there are steps."""
    for node in range(len(steps)):
        write_step(steps[node], tree.nodes[node].left, tree.splits[node])


@kernel
def write_forest(trees: Trees, steps: Array) -> None:
    """Describe all of a forest's nodes."""
    for node in range(len(steps)):
        rule = widen(trees.last_left[node]) + trees.turn[node], trees.left_levels[node]
        _write(steps[node], trees.left[node], trees.feature[node], *rule, not trees.turn[node])


@inline
def take_step(steps: Array, root: int, node: int, codes: Array, row: int) -> tuple[int, int]:
    """Return the child that a row goes to, or its own node if that is a leaf, and any job or -1.

    It does not branch, so that a thread can have several rows' reads under way.
    """
    step = load_aligned(steps, STEP_WORDS * (root + node))
    rule, left, flags = widen(lane(step, _RULE)), widen(lane(step, _LEFT)), lane(step, _FLAGS)
    code = widen(codes[lane(step, _FEATURE), np.uint64(row if left else 0)])
    by_level = level_goes_right(rule, code & 31)
    by_bin = bin_goes_right(rule, flags & _MISSING_LEFT > 0, code)
    side = (by_level if flags & _BY_LEVELS else by_bin) & (left > 0)
    return left + side if left else node, (flags >> 8 * (1 + side) & 255) - 1


@routine
def add_trees(
    at: Place, steps: Array, roots: Array, values: Array, codes: Array, scores: Array
) -> None:
    """Add some trees to every row's scores. Unless shared, they come in sets of one an output.

    `values` has a column for each output that a tree serves.
    """
    width = values.shape[1]
    for row in own_items(at, scores.shape[1]):
        for first in range(len(scores) // width):
            score = scores[first, row]
            for tree in range(first, len(roots), len(scores) // width):
                root, node, child = roots[tree], -1, 0
                while child != node:
                    node, child = child, take_step(steps, root, child, codes, row)[0]
                score += values[root + node, 0]
                for output in range(1, width):
                    scores[output, row] += values[root + node, output]
            scores[first, row] = score
