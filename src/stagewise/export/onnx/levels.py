"""Matches a category's values with its levels."""

import unicodedata
from collections.abc import Hashable

import numpy as np

from stagewise.data.values import Level
from stagewise.export.onnx.graph import TEXT, Graph, Tensor
from stagewise.export.onnx.inputs import Given
from stagewise.export.onnx.searching import look_up

# ONNX Runtime's Python interface calls `str` on the None, NaN or pd.NA in an array of objects.
_SPELLINGS_OF_MISSING = "", "None", "nan", "<NA>"


def match_levels(
    graph: Graph, name: Hashable, given: Given, levels: tuple[Level, ...], missing_text: str
) -> Tensor:
    """Return each row's level's position, their count if it is unseen, or one more if missing."""
    unseen, missing = len(levels), len(levels) + 1
    if given.kind == TEXT:
        texts = dict.fromkeys([missing_text, *_SPELLINGS_OF_MISSING], missing)
        texts |= _spell_levels(name, levels)
        keys, entries = np.array([*texts], TEXT), np.array([*texts.values()])
        return look_up(graph, given.values, keys, entries, unseen)
    if given.kind.kind == "f":
        values = graph.cast(given.values, np.float64)
        found = look_up(graph, values, np.array(levels, np.float64), np.arange(unseen), unseen)
        return graph.apply("Where", graph.apply("IsNaN", values), missing, found)
    integers = {level: position for position, level in enumerate(levels)}
    if given.missing is not None:
        integers[given.missing] = missing
    keys, entries = np.array([*integers], given.kind), np.array([*integers.values()])
    # Both casts wrap the largest unsigned integers around alike.
    values = graph.cast(given.values, np.int64)
    return look_up(graph, values, keys.astype(np.int64), entries, unseen)


def _spell_levels(name: Hashable, levels: tuple[Level, ...]) -> dict[str, int]:
    """Return the position of the level that each text stands for."""
    positions: dict[str, int] = {}
    for position, level in enumerate(levels):
        if positions.setdefault(str(level), position) != position:
            raise ValueError(
                f"Column {name!r} has both the number {level} and the text {level!r} as levels, "
                "which an ONNX input of text cannot tell apart. Give it one type, and fit again."
            )
    # ONNX cannot normalise text, so the other spellings are listed too.
    others = {unicodedata.normalize("NFD", text): at for text, at in positions.items()}
    for position, level in enumerate(levels):
        if isinstance(level, int):
            others |= {str(int(level)): position, f"{int(level)}.0": position}
    return others | positions
