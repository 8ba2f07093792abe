"""Ranks a text column's words from the model alone.

A word score's weights do not say which output it serves, or in which direction. The trees do: each
split on it moves some outputs up or down. Those moves add up to a slope, and a word's effect is its
weights times the slopes.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stagewise.explain.phrases import WordScores, find_word_scores, spell, to_frame
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.model.forest import Forest

if TYPE_CHECKING:
    import polars as pl

_LEAST_NOTABLE = 0.1


class Word(NamedTuple):
    """A word or pair, and what it does to one output."""

    text: str
    strength: float
    """From -1 to 1, as a share of the column's strongest."""
    frequency: float
    """The share of the distinct training cells that hold it."""


class StrongestWords(NamedTuple):
    """The words that raise one output and those that lower it, both strongest first."""

    raising: list[Word]
    lowering: list[Word]

    def notable(self) -> tuple[list[str], ...]:
        """Return both lists as text, without any word that is weak beside the strongest."""
        least = _LEAST_NOTABLE * max(
            (abs(one.strength) for side in self for one in side), default=0
        )
        return tuple([one.text for one in side if abs(one.strength) >= least] for side in self)


def find_strongest(model: FittedModel, n: int, n_rounds: int) -> dict[int, list[StrongestWords]]:
    """Return up to `n` words each way for each output, by the position of their column."""
    found = {}
    for scores in find_word_scores(model, n_rounds):
        slopes = _sum_moves(model.forest, scores.inputs, n_rounds)
        slopes /= _estimate_spreads(scores)[:, np.newaxis]
        if name_outputs(model).kind == "class":  # What raises all classes alike favours none.
            slopes -= slopes.mean(axis=1, keepdims=True)
        found[scores.position] = _rank(scores, slopes, n)
    return found


def tabulate_strongest(model: FittedModel, n: int, n_rounds: int) -> "pl.DataFrame":
    """Return `find_strongest` as a table, in which each output's strengths descend."""
    rows = [
        (position, output, *word)
        for position, outputs in find_strongest(model, n, n_rounds).items()
        for output, (raising, lowering) in enumerate(outputs)
        for word in raising + lowering[::-1]
    ]
    types = {"column": int, "output": int, "word": str, "strength": float, "frequency": float}
    return to_frame(model, rows, types)


def _sum_moves(forest: Forest, inputs: Array, n_rounds: int) -> Array:
    """Return how far the splits on each of `inputs` move each output, as (n_inputs, n_outputs).

    A split's step counts by the rows near its threshold. Under a logistic distribution, their
    density is proportional to the product of the two sides' shares.
    """
    columns = forest.column[: forest.tree_starts[forest.count_trees(n_rounds)]]
    splits = np.flatnonzero(np.isin(columns, inputs, kind="table"))
    trees = forest.tree_starts.searchsorted(splits, "right") - 1
    roots, weight = forest.tree_starts[trees], forest.weight
    left = roots + forest.left[splits]
    with np.errstate(invalid="ignore"):  # A node may have no weight.
        near = np.nan_to_num(weight[left] / weight[splits] * (weight[left + 1] / weight[roots]))
    steps = (forest.value[left + 1] - forest.value[left]).T * near
    places, moves = inputs.searchsorted(columns[splits]), np.zeros((len(inputs), forest.n_outputs))
    if forest.shares_trees:
        return np.column_stack([np.bincount(places, one, len(inputs)) for one in steps])
    np.add.at(moves, (places, trees % forest.n_outputs), steps)
    return moves


def _estimate_spreads(scores: WordScores) -> Array:
    """Return each input's standard deviation, as if phrases and levels were independent."""
    tables = scores.column.tables
    shares, entries = tables[0] / (tables[0].sum() or 1.0), tables[scores.parts]
    of_levels = np.square(entries - (entries @ shares)[:, np.newaxis]) @ shares
    spreads = np.sqrt(of_levels + np.square(scores.deviations).sum(axis=0))
    return np.where(spreads > 0, spreads, np.inf)


def _rank(scores: WordScores, slopes: Array, n: int) -> list[StrongestWords]:
    """Choose each output's words, given `slopes` of shape (n_inputs, n_outputs)."""
    (phrases, frequencies, held, _), strengths = scores.known, scores.deviations @ slopes
    # A pair that only softens its words would be read as saying the opposite of what it does.
    strengths[np.sign(strengths) != np.sign(held @ (scores.weights @ slopes))] = 0
    strengths /= np.abs(strengths).max(initial=0) or 1.0

    def choose(signed: Array, sign: int) -> list[Word]:
        sizes = sign * signed
        least = np.sort(sizes)[-n:].min(initial=1)
        best = np.flatnonzero((sizes >= least) & (sizes > 0))
        best = best[np.argsort(-sizes[best], kind="stable")[:n]]
        return [Word(spell(phrases[at]), signed[at].item(), frequencies[at].item()) for at in best]

    return [StrongestWords(choose(one, 1), choose(one, -1)) for one in strengths.T]
