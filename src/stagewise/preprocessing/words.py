"""Learns what a column's words say of some residuals, by ridge regression on a bag of words.

A *document* is one row, or all the rows of one level. Documents are put into inner folds, and each
is scored by a regression on the other folds, so no target reaches its own row. Since a level is
held out whole, its score is what an unseen level would get. New cells get the folds' mean weights.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.level_effects import LevelSample
from stagewise.data.target_encoding import Terms
from stagewise.data.text.cells import TextCells
from stagewise.data.text.column import TextCandidate
from stagewise.data.text.vocabulary import TokenMatrix
from stagewise.data.weights import on_grid
from stagewise.dataset import Dataset
from stagewise.jit import Array, kernel
from stagewise.jit.hashing import derive_key, hash_integers
from stagewise.threads import blocks

_FOLDS, _PASSES = 5, 3
_PENALTY, _HEAVY_PENALTY, _STRONG = 1.5, 25.0, 8.0
"""The heavy one is tried too if no z-score is that strong, since it finds a weak signal sooner."""
_MOST_ROWS_A_LEVEL = 4.0
"""A level counts for no more rows than this, since it has an effect of its own beyond its words."""
_MEASURE_BINS, _RESIDUALS_AT_ONCE = 8, 8


class TextRows(NamedTuple):
    """Some training rows of a column of text."""

    column: TextCandidate
    cells: TextCells
    rows: Array
    """Each one's row in `cells`."""
    entries: Array
    folds: Array

    @classmethod
    def read(
        cls, column: TextCandidate, cells: TextCells, dataset: Dataset, entries: Array
    ) -> Self:
        """Return the rows of a `dataset`, given all its source's `cells` and its own `entries`."""
        is_level = entries < len(column.levels)
        folds = _assign_folds(np.where(is_level, entries, ~dataset.unit_keys))
        return cls(column, cells, dataset.source_rows, entries, folds)

    @property
    def tokens(self) -> TokenMatrix:
        return self.cells.tokens(self.column.vocabulary)

    @property
    def codes(self) -> Array:
        """Each one's row in `tokens`."""
        return self.cells.codes[self.rows]

    def measure(self, name: str) -> Array:
        return self.cells.measure(name)[self.rows]


class WordModel(NamedTuple):
    """The inner folds' regressions of one residual."""

    weights: Array
    """Of shape (n_tokens, n_folds)."""
    intercept: float
    bound: float
    """No score is larger."""
    z_score: float
    """How well they predict other documents, in standard deviations above chance."""

    def score(self, rows: TextRows) -> Array:
        """Return each training row's score, from the regression that did not see it."""
        return self.intercept + rows.tokens.score(self.weights)[rows.codes, rows.folds]

    def for_new_rows(self, column: TextCandidate) -> tuple[Array, Array]:
        """Return the mean weights, and for each entry what restores its score in training."""
        weights = self.weights.mean(axis=1)
        weights = on_grid(weights, float(np.abs(weights).sum()))
        scores = column.level_tokens.score(np.column_stack([self.weights, weights]))
        levels = np.arange(len(scores))
        gaps = scores[levels, _assign_folds(levels)] - scores[:, -1]
        return weights, self.intercept + np.append(gaps, [0.0, 0.0])


class Documents:
    """The documents of some `rows` in memory. Missing cells make none."""

    def __init__(self, rows: TextRows) -> None:
        n_levels, self.rows = len(rows.column.levels), rows
        self._present = present = np.flatnonzero(rows.entries <= n_levels)
        keys = np.where(rows.entries[present] < n_levels, rows.entries[present], ~present)
        # In the order of their hashes, since the regression converges fastest in a random order.
        _, firsts, self._numbers = np.unique(hash_integers(0, keys), True, True)
        self._firsts = present[firsts]

    def __len__(self) -> int:
        return len(self._firsts)

    def fit(self, residuals: Sequence[Terms]) -> list[WordModel]:
        """Return a model of each of some `residuals`, whose terms are by row."""
        batches = [residuals[some] for some in blocks(len(residuals), _RESIDUALS_AT_ONCE)]
        models = [model for batch in batches for model in self._fit(batch, _PENALTY)]
        if max(model.z_score for model in models) > _STRONG:
            return models
        others = (model for batch in batches for model in self._fit(batch, _HEAVY_PENALTY))
        return [max(both, key=lambda one: one.z_score) for both in zip(models, others, strict=True)]

    def test_measure(self, name: str, residuals: Sequence[Terms]) -> float:
        """Return how clearly any of some `residuals` changes with a measure, as a z-score."""
        values = self.rows.measure(name)[self._firsts]
        cuts = np.sort(values)[len(values) * np.arange(1, _MEASURE_BINS) // _MEASURE_BINS]
        codes = np.where(np.isnan(values), _MEASURE_BINS, cuts.searchsorted(values))
        bins = LevelSample(codes, _MEASURE_BINS + 1, None)
        return max(bins.measure(self._pool(terms)[0]).z_score for terms in residuals)

    def _pool(self, terms: Terms) -> tuple[Terms, float]:
        """Return each document's terms, in typical rows and beyond their mean, and that mean."""
        unit = float(terms.denominators.mean()) or 1.0
        sums, masses = (np.bincount(self._numbers, part[self._present]) / unit for part in terms)
        shrinkage = 1 / (1 + masses / _MOST_ROWS_A_LEVEL)
        sums, masses = sums * shrinkage, masses * shrinkage
        mean = float(sums.sum() / (masses.sum() or np.inf))
        return Terms(sums - mean * masses, masses), mean

    def _fit(self, residuals: Sequence[Terms], penalty: float) -> list[WordModel]:
        rows, idfs = self.rows, self.rows.column.vocabulary.idfs
        codes, folds = rows.codes[self._firsts], rows.folds[self._firsts]
        pooled, means = zip(*map(self._pool, residuals), strict=True)
        terms = Terms(*(np.column_stack(parts) for parts in zip(*pooled, strict=True)))
        n_lanes = len(residuals) * _FOLDS
        weights, duals = np.zeros((len(idfs), n_lanes)), np.zeros((len(codes), n_lanes))
        _fit_ridge(
            rows.tokens, idfs, codes, folds, terms, penalty, duals, weights, np.empty(n_lanes)
        )
        models = []
        for one, mean, some in zip(pooled, means, np.hsplit(weights, len(residuals)), strict=True):
            slope, z_score = _test_scores(one, rows.tokens.score(some)[codes, folds])
            scaled = slope * some
            length = (np.square(some).T / idfs).sum(axis=1).max() ** 0.5
            models.append(WordModel(scaled, mean, abs(mean) + slope * length, z_score))
        return models


def _assign_folds(keys: Array) -> Array:
    return hash_integers(derive_key("words"), keys) % _FOLDS


def _test_scores(terms: Terms, scores: Array) -> tuple[float, float]:
    """Return the slope of some documents' residuals on their held-out `scores`, and its z-score."""
    size = float(np.abs(scores).max()) or 1.0
    (sums, masses), scores = terms, scores / size
    product, square = (sums / size * scores).sum(), (masses * scores * scores).sum()
    if not product > 0:
        return 0.0, 0.0
    errors = (sums / size - product / square * masses * scores) * scores
    # Each pair of documents counts twice, once in the score of each.
    return product / square, product / max(np.sqrt(2 * np.square(errors).sum()), 1e-9 * product)


@kernel
def _fit_ridge(
    matrix: TokenMatrix,
    idfs: Array,
    codes: Array,
    folds: Array,
    terms: Terms,
    penalty: float,
    duals: Array,
    weights: Array,
    steps: Array,
) -> None:
    """Fill `weights` by dual coordinate descent (Hsieh et al., 2008), for all the lanes at once.

    A lane is one residual in one fold. `terms` have shape (n_documents, n_residuals), `duals`
    (n_documents, n_lanes) and `weights` (n_tokens, n_lanes).
    """
    n_lanes = len(steps)
    for _ in range(_PASSES):
        for document in range(len(codes)):
            cell = codes[document]
            tokens, norm = (
                matrix.tokens[matrix.starts[cell] : matrix.starts[cell + 1]],
                matrix.norms[cell],
            )
            for lane in range(n_lanes):
                steps[lane] = 0.0
            for token in tokens:
                for lane in range(n_lanes):
                    steps[lane] += weights[token, lane]
            for lane in range(n_lanes):
                mass = terms.denominators[document, lane // _FOLDS]
                error = terms.numerators[document, lane // _FOLDS] - mass * steps[lane] / norm
                step = (error - penalty * duals[document, lane]) / (mass + penalty)
                step *= lane % _FOLDS != folds[document]
                duals[document, lane] += step
                steps[lane] = step / norm
            for token in tokens:
                for lane in range(n_lanes):
                    weights[token, lane] += steps[lane] * idfs[token]
