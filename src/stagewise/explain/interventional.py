"""Interventional Shapley values: unknown columns take the values of given background rows.

Shapley values add up over trees. Trees whose inputs each have one column or two are solved exactly
by `coalitions`. Those that split a linear score, and all those of a model of few columns, are
scored on hybrid rows: for every coalition of their columns if those are few, and otherwise along
sampled permutations.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.explain.coalitions import add_coalitions, new_walk
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.model.hybrids import CodedRows, HybridScorer
from stagewise.threads import Threads, blocks

_MOST_ENUMERATED_COLUMNS = 10
_FEWEST_PERMUTATIONS = 64
"""Over all the background rows. Each is also taken in reverse."""
_MOST_COLUMNS_NOT_WALKED = 9
"""Up to here, predicting for every coalition is quicker than walking."""
_BLOCK_ROWS, _CALL_WALKS, _CALL_COALITIONS = 16, 2**17, 2**10


class _Coalitions(NamedTuple):
    """Some coalitions, and the linear map from their scores to the players' values."""

    holds: Array
    """Of shape `(players, coalitions)`."""
    matrix: Any
    """Of the same shape."""


class Interventional:
    """The first rounds of a model, and a background."""

    def __init__(self, scorer: HybridScorer, background: CodedRows, n_rounds: int) -> None:
        self._scorer, self._background, forest = scorer, background, scorer.forest
        trees = np.arange(forest.count_trees(n_rounds))
        is_wide = np.array([len(columns) > 2 for columns in scorer.feature_columns], np.bool_)
        is_narrow = len(scorer.columns_of(scorer.features_in(trees))) <= _MOST_COLUMNS_NOT_WALKED
        self._scored_trees = trees if is_narrow else np.intersect1d(trees, scorer.trees_of(is_wide))
        self._walked_trees = np.setdiff1d(trees, self._scored_trees)
        self._players = scorer.columns_of(scorer.features_in(self._scored_trees))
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
        """Return the values of some rows, in the shape `(rows, columns, outputs)`."""
        sums = np.zeros((rows.n_rows, self._scorer.schema.n_columns, self._scorer.forest.n_outputs))

        def explain(block: slice, worker: int) -> None:
            if len(self._walked_trees):
                self._walk(rows.take(block), sums[block], threads)
            self._score(rows.take(block), sums[block], threads)

        size = min(_BLOCK_ROWS, math.ceil(rows.n_rows / threads.size))
        threads.map(explain, blocks(rows.n_rows, size))
        return sums

    def _walk(self, rows: CodedRows, sums: Array, threads: Threads) -> None:
        """Fill `sums`, which is zero, with the values of the trees that are walked."""
        walk = new_walk(sums.shape[1])
        forest = self._trees, self._walked_trees, self._feature_columns
        # Calls are short enough for Ctrl-C to be heard between them.
        size = min(_CALL_WALKS // (len(self._walked_trees) + 1), self._scorer.block_size // 64)
        for block in blocks(self._background.n_rows, max(1, size)):
            codes = self._encode_cases(rows, self._background.take(block))
            for row_codes, row_sums in zip(codes, sums, strict=True):
                threads.raise_if_stopped()
                add_coalitions(*forest, row_codes, walk, row_sums)
        sums /= self._background.n_rows

    def _encode_cases(self, rows: CodedRows, others: CodedRows) -> Array:
        """Return the codes for `add_coalitions`, in the shape `(rows, others, features, 4)`."""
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
        for others, coalitions in self._list_coalitions() if len(self._players) else ():
            known = np.zeros((sums.shape[1], len(others)), np.bool_)
            known[self._players], references = coalitions.holds, self._background.take(others, None)
            for block in blocks(rows.n_rows, max(1, self._scorer.block_size // len(others))):
                threads.raise_if_stopped()
                scores = self._scorer.score(self._scored_trees, rows.take(block), references, known)
                for output, of_output in enumerate(scores):
                    sums[block, self._players, output] += (coalitions.matrix @ of_output).T

    def _list_coalitions(self) -> Iterator[tuple[Array, _Coalitions]]:
        """Yield batches of coalitions, and the position of each one's background row."""
        n_others, n_players = self._background.n_rows, len(self._players)
        if n_players <= _MOST_ENUMERATED_COLUMNS:
            for batch in blocks(n_others, max(1, _CALL_COALITIONS >> n_players)):
                holds, matrix = _enumerate(n_players, batch.stop - batch.start)
                yield np.r_[batch].repeat(2**n_players), _Coalitions(holds, matrix / n_others)
            return
        count = math.ceil(_FEWEST_PERMUTATIONS / n_others) * n_others
        for batch in blocks(count, math.ceil(_CALL_COALITIONS / (2 * n_players))):
            holds, matrix = _sample(n_players, batch)
            others = (np.r_[batch] % n_others).repeat(2 * (n_players + 1))
            yield others, _Coalitions(holds, matrix / count)


@functools.lru_cache(4)
def _enumerate(n_players: int, n_copies: int) -> _Coalitions:
    """Return `n_copies` of every coalition, with the weights of Shapley's formula."""
    holds = np.tile(np.arange(2**n_players), n_copies) >> np.arange(n_players)[:, np.newaxis] & 1
    by_size = np.array([1 / n_players / math.comb(n_players - 1, k) for k in range(n_players)])
    weights = (2 * holds - 1) * by_size[holds.sum(axis=0) - holds]
    return _Coalitions(holds > 0, sparse.csr_array(weights))


def _sample(n_players: int, numbers: slice) -> _Coalitions:
    """Return the coalitions along the random permutations with some numbers, and their reverses.

    A permutation and its reverse together are exact where columns interact only in pairs.
    """
    count, key = numbers.stop - numbers.start, derive_key("permutations", numbers.start)
    ranks = random_fractions(key, count * n_players).reshape(count, -1).argsort(axis=1)
    ranks = np.hstack([ranks, n_players - 1 - ranks]).reshape(-1, n_players).T
    holds = (ranks[:, :, np.newaxis] < np.arange(n_players + 1)).reshape(n_players, -1)
    before = (ranks + (n_players + 1) * np.arange(2 * count)).ravel()
    places = np.tile(np.arange(n_players).repeat(2 * count), 2), np.append(before, before + 1)
    weights = np.repeat([-0.5, 0.5], len(before))
    return _Coalitions(holds, sparse.csr_array((weights, places), holds.shape))
