"""The exact mean of the trees' sum over a table's rows, with some features set to given points.

A row, with a point's values put in, reaches a leaf if the row passes the path's splits on the other
features and the point passes the rest. The two conditions are independent. So the rows go down
each tree once, to find each leaf's share of them, and then the points do, to collect the leaves'
values times those shares. The cost is that of rows plus points, not of their product.
"""

import numpy as np

from stagewise.inspection.bitsets import WORD_ROWS
from stagewise.inspection.coded import CodedStudy
from stagewise.inspection.routing import new_room, spread_leaves, weigh_leaves
from stagewise.jit import Array
from stagewise.threads import Threads, blocks, usable_threads

_BLOCK_ROWS, _BLOCK_STEPS, _PARALLEL_FROM_STEPS = 2**14, 2**31, 2**26
_BLOCK_BYTES = 2**24
_TOTAL_WEIGHT = 2**62


def average_trees(coded: CodedStudy, features: Array, points: Array, n_points: int) -> Array:
    """Return means of shape `(points, outputs)`, given the points' codes in the marked features."""
    study, trees, forest = coded.study, coded.trees, coded.study.model.forest
    n_nodes = int(trees.starts[study.n_trees])
    most_rows = max(study.table.n_rows, n_points)
    steps = most_rows * (n_nodes + WORD_ROWS * coded.n_features)
    most_nodes = int(np.diff(trees.starts).max())
    sums = np.zeros((forest.n_outputs, n_points + WORD_ROWS))
    with Threads(1 if steps < _PARALLEL_FROM_STEPS else usable_threads(study.n_jobs)) as threads:
        rooms = [new_room(most_nodes, most_rows) for _ in range(threads.size)]
        weights, total = _whole_weights(study.weights, study.table.n_rows)
        totals, others = np.zeros((threads.size, n_nodes), np.int64), ~features

        def weigh(rows: slice, worker: int) -> None:
            codes, n_rows = coded.encode_rows(rows), rows.stop - rows.start
            own, room = weights[rows.start :], rooms[worker]
            weigh_leaves(trees, study.n_trees, others, codes, n_rows, own, room, totals[worker])

        threads.map(weigh, _blocks(study.table.n_rows, n_nodes, coded.n_features, threads.size))
        values = forest.value[:n_nodes].reshape(n_nodes, -1) if n_nodes else np.zeros((0, 1))
        effects = np.ascontiguousarray(totals.sum(axis=0) / total * values.T)

        def spread(part: slice, worker: int) -> None:
            ends, room = (part.start, part.stop), rooms[worker]
            for own, outputs in zip(effects, np.split(sums, len(effects)), strict=True):
                spread_leaves(trees, study.n_trees, features, points, ends, own, room, outputs)

        threads.map(spread, _blocks(n_points, n_nodes, 1, threads.size))
    return sums[:, :n_points].T


def _blocks(n_rows: int, n_nodes: int, n_features: int, n_threads: int) -> list[slice]:
    """Cut rows at whole words, in blocks that are brief enough for Ctrl-C to be heard."""
    size = min(_BLOCK_ROWS, _BLOCK_STEPS // (n_nodes + 1), _BLOCK_BYTES // n_features)
    n_blocks = -(-n_rows // (max(size, 1) * n_threads)) * n_threads
    return blocks(n_rows, -(-n_rows // (n_blocks * WORD_ROWS)) * WORD_ROWS)


def _whole_weights(weights: Array | None, n_rows: int) -> tuple[Array, int]:
    """Scale weights to integers, whose sums do not depend on how threads share the rows."""
    if weights is None:
        return np.empty(0, np.int64), n_rows
    whole = np.zeros(n_rows + WORD_ROWS, np.int64)
    whole[:n_rows] = np.rint(weights / weights.sum() * _TOTAL_WEIGHT)
    return whole, int(whole.sum())
