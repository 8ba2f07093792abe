"""Shapley values of the words of a cell, by sampling permutations (Štrumbelj and Kononenko, 2010).

A word score is a sum over the cell's phrases. One at a time, they replace their share of a made-up
cell, while the rest of the row stays as it is, and each is credited with the change that it makes.

The made-up cells' scores vary about zero as real ones do. A single empty cell would not serve: the
words on its own side of a threshold would get no credit.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.data.text.cells import TextCells
from stagewise.explain.phrases import WordScores, find_word_scores, list_phrases, spell, to_frame
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.model.fitted import FittedModel
from stagewise.model.hybrids import HybridScorer

if TYPE_CHECKING:
    import polars as pl

OTHER_WORDS = "(other words)"
_MOST_PHRASES, _PERMUTATIONS = 100, 32
"""Each permutation is also taken in reverse."""


def tabulate_contributions(
    model: FittedModel, table: Table, source: Source, n_rounds: int
) -> "pl.DataFrame":
    """Return a line for each phrase of each text cell and each output, largest first."""
    scorer, lines = HybridScorer(model.schema, model.forest, model.predictor), list[Any]()
    for scores in find_word_scores(model, n_rounds):
        for row, words, values in _Game(scorer, scores, n_rounds).play(table, source):
            for output, some in enumerate(values):
                order = np.argsort(-np.abs(some), kind="stable")
                lines += [(row, scores.position, output, words[at], some[at]) for at in order]
    types = {"row": int, "column": int, "output": int, "word": str, "contribution": float}
    return to_frame(model, lines, types).sort("row", maintain_order=True)


class _Game:
    """The raw score as a function of which phrases one column's cell has."""

    def __init__(self, scorer: HybridScorer, scores: WordScores, n_rounds: int) -> None:
        self._scorer, self._scores, self._add = scorer, scores, scorer.predictor.new_adder()
        is_moved = np.isin(scorer.predictor.coder.columns, scores.inputs)
        self._features, trees = np.flatnonzero(is_moved), scorer.trees_of(is_moved)
        self._trees = trees[trees < scorer.forest.count_trees(n_rounds)]
        self._made_up = _draw_scores(scores.deviations)

    def play(self, table: Table, source: Source) -> Iterator[tuple[int, list[str], Array]]:
        """Yield each row that has known words, those words, and values of (n_outputs, n_words)."""
        column, position = self._scores.column, self._scores.position
        values, codes = source.read(position, True), self._scorer.encode(table, source).codes
        entries = column.match_levels(self._scorer.schema.name(position), values)
        cells, starts = TextCells.of(values), column.tables[self._scores.parts].T
        norms = cells.tokens(column.vocabulary).norms
        for row, cell in enumerate(cells.codes.tolist()):
            words, terms = self._divide(cells.texts[cell])
            if words:
                yield (
                    row,
                    words,
                    self._credit(codes[:, row], starts[entries[row]], terms / norms[cell]),
                )

    def _divide(self, cell: str) -> tuple[list[str], Array]:
        """Return a cell's phrases, and their terms of its sums of weights: (n_words, n_inputs)."""
        phrases = list_phrases(cell)
        owned = self._scores.find_tokens(phrases)[1]
        # A token counts once in a cell, so the words that have an n-gram in common share it.
        owned.data /= np.bincount(owned.indices, owned.data)[owned.indices].clip(1)
        terms = owned @ self._scores.weights
        sizes = np.abs(terms).sum(axis=1)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        kept, rest = order[:_MOST_PHRASES], order[_MOST_PHRASES:]
        words = [spell(phrases[at]) for at in kept]
        if not len(rest):
            return words, terms[kept]
        return [*words, OTHER_WORDS], np.vstack([terms[kept], terms[rest].sum(axis=0)])

    def _credit(self, row_codes: Array, start: Array, terms: Array) -> Array:
        """Return each phrase's mean change in the scores, as its `terms` replace a made-up cell's.

        `start` is what the row's level gives each input.
        """
        predictor, orders = self._scorer.predictor, _permute(len(terms))
        sizes, made_up = np.abs(terms).sum(axis=1, keepdims=True), self._made_up[:, np.newaxis]
        steps = np.hstack([made_up, terms[orders] - sizes[orders] / sizes.sum() * made_up])
        inputs = (start + steps.cumsum(axis=1)).reshape(-1, len(start)).T
        size = inputs.shape[1]
        codes = predictor.new_codes(size)
        codes[:, :size] = row_codes[:, np.newaxis]
        found = predictor.coder.encode_entries(self._features.repeat(size), inputs.ravel())
        codes[self._features, :size] = found.reshape(inputs.shape)
        # Rounding must not take the whole cell across a threshold.
        codes[:, len(terms) : size : len(terms) + 1] = row_codes[:, np.newaxis]
        scores = np.zeros((self._scorer.forest.n_outputs, size))
        self._add(self._trees, codes, scores, (0, size))
        changes = np.diff(scores.reshape(len(scores), len(orders), -1))
        return np.take_along_axis(changes, orders.argsort()[np.newaxis], 2).mean(axis=1)


def _draw_scores(deviations: Array) -> Array:
    """Return a made-up cell's word scores for each order. An order and its reverse share one."""
    fractions = random_fractions(derive_key("cells"), _PERMUTATIONS // 2 * len(deviations))
    signs = np.sign(fractions - 0.5).reshape(_PERMUTATIONS // 2, len(deviations))
    scores = np.einsum("cp,pi->ci", signs, deviations)
    return np.vstack([scores, -scores, scores, -scores])


@cache
def _permute(n_phrases: int) -> Array:
    """Return fixed random orders and their reverses, of shape (n_orders, n_phrases)."""
    fractions = random_fractions(derive_key("phrases"), _PERMUTATIONS * n_phrases)
    orders = fractions.reshape(_PERMUTATIONS, -1).argsort()
    return np.vstack([orders, orders[:, ::-1]])
