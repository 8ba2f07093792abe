"""Interventional Shapley values: unknown columns take the values of given background rows.

Shapley values add up over trees, so each tree goes to the method that suits it.

Trees whose inputs each have one column or two use interventional TreeSHAP (Lundberg et al., 2020),
which we extend to inputs made from two columns. For one row and one background row, a traversal
forks wherever it matters which of the two a column comes from. Each leaf is reached by just the
coalitions that hold `k` certain columns and lack `u` others. Each of the `k` then gets
`(k-1)! u! / (k+u)!` times the leaf's value, and each of the `u` minus `k! (u-1)! / (k+u)!` of it.

Trees that split a linear score, and all trees of a model of few columns, are scored on hybrid rows:
for every coalition if the columns are few, and otherwise along sampled permutations.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.jit import Array, inline, kernel
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.model.hybrids import CodedRows, HybridScorer
from stagewise.model.predict.coded_forest import CodedForest
from stagewise.threads import Threads, blocks

_MOST_ENUMERATED_COLUMNS = 10
_FEWEST_PERMUTATIONS = 64
"""Over all the background rows. Each is also taken in reverse."""
_MOST_COLUMNS_NOT_TRAVERSED = 9
"""Up to here, predicting for every coalition is quicker than traversal."""
_BLOCK_ROWS, _CALL_TRAVERSALS, _CALL_COALITIONS = 16, 2**17, 2**10
_KNOWN, _UNKNOWN = 1, 2
_FORK = np.dtype([("node", "i8"), ("column", "i8"), ("n_known", "i8"), ("weight", "f8")])


class Interventional:
    """The first `n_rounds` rounds of a model, prepared for explaining against `background`."""

    def __init__(self, scorer: HybridScorer, background: CodedRows, n_rounds: int) -> None:
        self._scorer, self._background, forest = scorer, background, scorer.forest
        trees = np.arange(forest.count_trees(n_rounds))
        is_wide = np.array([len(columns) > 2 for columns in scorer.feature_columns], np.bool_)
        is_narrow = len(scorer.columns_of(scorer.features_in(trees))) <= _MOST_COLUMNS_NOT_TRAVERSED
        self._scored_trees = trees if is_narrow else np.intersect1d(trees, scorer.trees_of(is_wide))
        self._traversed_trees = np.setdiff1d(trees, self._scored_trees)
        self._scored_columns = scorer.columns_of(scorer.features_in(self._scored_trees))
        ends = [(columns[0], columns[-1]) for columns in scorer.feature_columns]
        self._feature_columns = np.array(ends, np.int64).reshape(-1, 2)
        # These types are the same for every model, so that one compiled kernel serves them all.
        coded = scorer.predictor.trees
        self._trees = coded._replace(
            missing_right=coded.missing_right.astype(np.uint32),
            last_left=coded.last_left.astype(np.uint32),
            values=forest.value.reshape(len(forest.left), -1).copy(),
        )

    def values(self, rows: CodedRows, threads: Threads) -> Array:
        """Return the values of `rows`, of shape (n_rows, n_columns, n_outputs)."""
        sums = np.zeros((rows.n_rows, self._scorer.schema.n_columns, self._scorer.forest.n_outputs))

        def explain(block: slice, worker: int) -> None:
            if len(self._traversed_trees):
                self._traverse(rows.take(block), sums[block], threads)
            self._score(rows.take(block), sums[block], threads)

        size = min(_BLOCK_ROWS, math.ceil(rows.n_rows / threads.size))
        threads.map(explain, blocks(rows.n_rows, size))
        return sums

    def _traverse(self, rows: CodedRows, sums: Array, threads: Threads) -> None:
        """Fill `sums`, which is zero, with the values of the trees that are traversed."""
        state = _Forks(np.zeros(sums.shape[1], np.uint8), np.zeros(sums.shape[1] + 1, _FORK))
        state.forks["weight"][0] = 1
        trees, tree_ids, columns = self._trees, self._traversed_trees, self._feature_columns
        # Short calls let Ctrl-C be handled promptly.
        size = min(_CALL_TRAVERSALS // (len(tree_ids) + 1), self._scorer.block_size // 64)
        for block in blocks(self._background.n_rows, max(1, size)):
            codes = self._encode_cases(rows, self._background.take(block))
            for row_codes, row_sums in zip(codes, sums, strict=True):
                threads.raise_if_stopped()
                _add_tree_values(trees, tree_ids, columns, row_codes, state, row_sums)
        sums /= self._background.n_rows

    def _encode_cases(self, rows: CodedRows, others: CodedRows) -> Array:
        """Return codes of shape (n_rows, n_others, n_features, 4), as `_add_tree_values` wants."""
        codes = np.empty((rows.n_rows, others.n_rows, len(rows.codes), 4), np.uint32)
        codes[..., 0], codes[..., 3] = others.codes.T, rows.codes.T[:, np.newaxis]
        known = dict(zip(self._scorer.combined_columns, rows.values[..., np.newaxis], strict=True))
        unknown = dict(zip(known, others.values, strict=True))
        for group in self._scorer.combined:
            for case, column in enumerate(group.columns if len(group.columns) == 2 else [], 1):
                found = group.encode((unknown | {column: known[column]}).__getitem__)
                codes[..., case][:, :, group.features] = found.transpose(1, 2, 0)
        return codes

    def _score(self, rows: CodedRows, sums: Array, threads: Threads) -> None:
        """Add to `sums` the values of the trees that are scored on hybrid rows."""
        for others, holds, matrix in self._list_coalitions() if len(self._scored_columns) else ():
            known = np.zeros((sums.shape[1], len(others)), np.bool_)
            known[self._scored_columns] = holds
            references = self._background.take(others, None)
            for block in blocks(rows.n_rows, max(1, self._scorer.block_size // len(others))):
                threads.raise_if_stopped()
                scores = self._scorer.score(self._scored_trees, rows.take(block), references, known)
                for output, of_output in enumerate(scores):
                    sums[block, self._scored_columns, output] += (matrix @ of_output).T

    def _list_coalitions(self) -> Iterator[tuple[Array, Array, Any]]:
        """Yield batches of coalitions, as each one's background row, `holds` and `matrix`.

        Both have shape (n_columns, n_coalitions). `matrix` maps scores to the columns' values.
        """
        n_others, n_columns = self._background.n_rows, len(self._scored_columns)
        if n_columns <= _MOST_ENUMERATED_COLUMNS:
            for batch in blocks(n_others, max(1, _CALL_COALITIONS >> n_columns)):
                holds, matrix = _enumerate(n_columns, batch.stop - batch.start)
                yield np.r_[batch].repeat(2**n_columns), holds, matrix / n_others
            return
        count = math.ceil(_FEWEST_PERMUTATIONS / n_others) * n_others
        for batch in blocks(count, math.ceil(_CALL_COALITIONS / (2 * n_columns))):
            holds, matrix = _sample(n_columns, batch)
            others = (np.r_[batch] % n_others).repeat(2 * (n_columns + 1))
            yield others, holds, matrix / count


@functools.lru_cache(4)
def _enumerate(n_columns: int, n_copies: int) -> tuple[Array, Any]:
    """Return `n_copies` of every coalition, with the weights of Shapley's formula."""
    holds = np.tile(np.arange(2**n_columns), n_copies) >> np.arange(n_columns)[:, np.newaxis] & 1
    by_size = np.array([1 / n_columns / math.comb(n_columns - 1, k) for k in range(n_columns)])
    weights = (2 * holds - 1) * by_size[holds.sum(axis=0) - holds]
    return holds > 0, sparse.csr_array(weights)


def _sample(n_columns: int, numbers: slice) -> tuple[Array, Any]:
    """Return the coalitions along the random permutations `numbers`, and their reverses.

    A permutation and its reverse together are exact where columns interact only in pairs.
    """
    count, key = numbers.stop - numbers.start, derive_key("permutations", numbers.start)
    ranks = random_fractions(key, count * n_columns).reshape(count, -1).argsort(axis=1)
    ranks = np.hstack([ranks, n_columns - 1 - ranks]).reshape(-1, n_columns).T
    holds = (ranks[:, :, np.newaxis] < np.arange(n_columns + 1)).reshape(n_columns, -1)
    before = (ranks + (n_columns + 1) * np.arange(2 * count)).ravel()
    places = np.tile(np.arange(n_columns).repeat(2 * count), 2), np.append(before, before + 1)
    weights = np.repeat([-0.5, 0.5], len(before))
    return holds, sparse.csr_array((weights, places), holds.shape)


class _Forks(NamedTuple):
    """One thread's record of the columns on which the current traversal has forked."""

    sides: Array
    """For each column: `_KNOWN`, `_UNKNOWN`, or 0 if the traversal has not forked on it."""
    forks: Array
    """Entry `d` is the `d`-th fork. Its `weight` is `k! u! / (k+u)!` after it."""


@kernel
def _add_tree_values(
    trees: CodedForest, tree_ids: Array, columns: Array, codes: Array, state: _Forks, sums: Array
) -> None:
    """Add to `sums`, of shape (n_columns, n_outputs), one row's values for each background row.

    `trees.values` has shape (n_nodes, n_outputs of one tree). `columns` has each feature's two
    columns, or its one column twice. `codes` has shape (n_background_rows, n_features, 4): bit 0 of
    the last index says that a feature's first column is known, and bit 1 its second.
    """
    for tree in tree_ids:
        root, output = trees.starts[tree], tree * trees.values.shape[1] % sums.shape[1]
        for other in range(len(codes)):
            node, depth = root, 0
            while True:
                while trees.left[node]:
                    goes_right, column = _decide(trees, node, columns, codes[other], state.sides)
                    if column < 0:
                        node = root + trees.left[node] + goes_right
                    else:
                        depth += 1
                        _fork(state, depth, node, column, _KNOWN)
                _add_leaf(state, depth, trees.values[node], sums, output)
                while depth and state.sides[state.forks[depth].column] == _UNKNOWN:
                    state.sides[state.forks[depth].column] = 0
                    depth -= 1
                if not depth:
                    break
                node = state.forks[depth].node
                _fork(state, depth, node, state.forks[depth].column, _UNKNOWN)


@inline
def _goes_right(trees: CodedForest, node: int, code: int) -> bool:
    levels, missing_right = trees.left_levels[node], trees.missing_right[node]
    by_value = (code > trees.last_left[node] + missing_right) | ((code == 0) & (missing_right > 0))
    by_level = levels >> (code & 31) & 1 == 0
    return (by_value & (levels == 0)) | (by_level & (levels != 0))


@inline
def _decide(
    trees: CodedForest, node: int, columns: Array, codes: Array, sides: Array
) -> tuple[bool, int]:
    """Return whether the hybrid goes right at `node` and -1, or else a column to fork on."""
    feature = trees.feature[node]
    first, second = columns[feature, 0], columns[feature, 1]
    # The cases with as few and as many known columns as the forks so far allow.
    fewest = (sides[first] == _KNOWN) + 2 * (sides[second] == _KNOWN)
    most = (sides[first] != _UNKNOWN) + 2 * (sides[second] != _UNKNOWN)
    branch = _goes_right(trees, node, codes[feature, fewest])
    is_decided = branch == _goes_right(trees, node, codes[feature, most])
    if first != second and most - fewest == 3:
        is_decided &= branch == _goes_right(trees, node, codes[feature, 1])
        is_decided &= branch == _goes_right(trees, node, codes[feature, 2])
    return branch, -1 if is_decided else (second if sides[first] else first)


@inline
def _fork(state: _Forks, depth: int, node: int, column: int, side: int) -> None:
    fork, before = state.forks[depth], state.forks[depth - 1]
    fork.node, fork.column, fork.n_known = node, column, before.n_known + (side == _KNOWN)
    fork.weight = before.weight * (fork.n_known if side == _KNOWN else depth - fork.n_known) / depth
    state.sides[column] = side


@inline
def _add_leaf(state: _Forks, depth: int, values: Array, sums: Array, output: int) -> None:
    n_known, weight = state.forks[depth].n_known, state.forks[depth].weight
    if_known, if_unknown = weight / max(n_known, 1), -weight / max(depth - n_known, 1)
    for level in range(1, depth + 1):
        column = state.forks[level].column
        share = if_known if state.sides[column] == _KNOWN else if_unknown
        for place in range(len(values)):
            sums[column, output + place] += share * values[place]
