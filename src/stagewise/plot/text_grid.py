"""Chooses what a text column is set to in a picture of its partial dependence."""

import numpy as np

from stagewise.data.text.column import HASH_PREFIX, TextColumn
from stagewise.data.values import Level
from stagewise.explain.strongest_words import find_strongest
from stagewise.inspection.data import InspectionData
from stagewise.inspection.grids import ValueCounts
from stagewise.model.fitted import FittedModel

_LEAST_KNOWN_SHARE = 0.5


class WordCounts(ValueCounts):
    """Words, each with the share of the training cells that hold it."""


def choose_words(
    data: InspectionData, position: int, counts: ValueCounts, most: int
) -> ValueCounts:
    """Return a column's strongest words if it is text that its levels say little about.

    Otherwise return its `counts`.
    """
    if not isinstance(column := data.model.schema.column(position), TextColumn):
        return counts
    is_known = [level in column.entries for level in counts.distinct]
    if counts.weights[is_known].sum() > _LEAST_KNOWN_SHARE * counts.weights.sum():
        return counts
    outputs = find_strongest(data.model, most // 2, data.n_rounds).get(position, [])
    words = [word for raising, lowering in outputs for word in raising + lowering]
    words.sort(key=lambda word: -abs(word.strength))
    frequencies = {word.text: word.frequency for word in words}
    chosen = sorted([*frequencies][:most])
    masses = np.array([frequencies[word] for word in chosen])
    return WordCounts("category", np.array(chosen, object), masses, 0) if chosen else counts


def list_readable(levels: tuple[Level, ...]) -> list[Level]:
    """Return the `levels` that are not hashes."""
    return [level for level in levels if not str(level).startswith(HASH_PREFIX)]


def has_only_cells(model: FittedModel, position: int) -> bool:
    """Say whether a column is text with no level or word to draw in place of its cells."""
    column = model.schema.column(position)
    if not isinstance(column, TextColumn) or list_readable(column.levels):
        return False
    return not any(map(any, find_strongest(model, 1, model.best_round).get(position, [])))
