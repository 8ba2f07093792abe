"""Matches a category's values with its levels."""

from collections.abc import Mapping

import numpy as np

from stagewise.data.columns import LevelColumn
from stagewise.data.imported_columns import GroupedColumn
from stagewise.export.fields import Field, ascii_lower_forms, list_keys, unicode_forms
from stagewise.export.onnx.graph import (
    TEXT,
    Graph,
    InputTensor,
    Tensor,
    count_reached,
    look_up,
    replace_codes,
)

# ONNX Runtime's Python interface calls `str` on the None, NaN or pd.NA in an array of objects.
_SPELLINGS_OF_MISSING = "", "None", "nan", "<NA>"


def match_levels(
    graph: Graph, field: Field[LevelColumn], given: InputTensor, missing_text: str
) -> Tensor:
    """Return each row's entry, as `LevelColumn.match_levels` does."""
    levels = field.column.levels
    unseen, missing = len(levels), len(levels) + 1
    if given.dtype == TEXT:
        return _match_text(graph, field, given.values, missing_text)
    if given.dtype.kind == "f":
        values = graph.cast(given.values, np.float64)
        found = look_up(graph, values, np.array(levels, np.float64), np.arange(unseen), unseen)
        found = graph.apply("Where", graph.apply("IsNaN", values), missing, found)
    else:
        integers = {level: at for at, level in enumerate(levels)}
        if given.missing is not None:
            integers[given.missing] = missing
        keys, entries = np.array([*integers], given.dtype), np.array([*integers.values()])
        # Both casts wrap the largest unsigned integers around alike.
        values = graph.cast(given.values, np.int64)
        found = look_up(graph, values, keys.astype(np.int64), entries, unseen)
    return replace_codes(graph, given, field.missing("number"), missing, found)


def match_codes(graph: Graph, column: GroupedColumn, numbers: Tensor) -> Tensor:
    """Return the entry of each of some doubles, as `GroupedColumn.match_codes` does."""
    counts = count_reached(graph, numbers, column.code_edges)
    found = graph.apply("Gather", column.code_entries.astype(np.int64), counts)
    return graph.apply("Where", graph.apply("IsNaN", numbers), len(column.levels) + 1, found)


def _match_text(graph: Graph, field: Field[LevelColumn], text: Tensor, missing_text: str) -> Tensor:
    column, codes = field.column, field.missing_texts
    keys, levels = list_keys(column), column.levels
    unseen, missing = len(levels), len(levels) + 1
    gaps = [one for one in (missing_text, *_SPELLINGS_OF_MISSING) if one not in levels]
    # The graph strips only spaces, so a level with any padding is listed as it is.
    padded = {one: at for one, at in column.entries.items() if str(one) != str(one).strip()}
    exact = _spell_numbers(field.name, column) | dict.fromkeys(gaps, missing)
    exact |= {str(level): at for level, at in padded.items()} | keys.exact
    exact |= {key: missing for key in exact if key.strip() in codes}
    lowered = {
        form: at for at in keys.lowered.values() for form in ascii_lower_forms(str(levels[at]))
    }
    stripped_text, lowered_text = _strip_and_lower(graph, text)
    # An operator needs at least one key, and no text that has been lowered is "A".
    found = _look_up_text(graph, lowered_text, lowered or {"A": unseen}, unseen)
    stripped = keys.stripped | dict.fromkeys(codes, missing)
    for values, entries in (stripped_text, stripped), (text, exact):
        if entries:
            forms = {form: at for key, at in entries.items() for form in unicode_forms([key])}
            earlier = _look_up_text(graph, values, forms, -1)
            found = graph.apply("Where", graph.apply("Less", earlier, 0), found, earlier)
    return found


def _strip_and_lower(graph: Graph, text: Tensor) -> tuple[Tensor, Tensor]:
    """Return a column of `text` without the spaces around it, and that in ASCII's lower case."""
    # With no rows, or only blank ones, neither operator would keep the shape.
    longer = graph.apply("Concat", text, np.array([["a"]], TEXT), axis=0)
    pieces, _ = graph.apply_many("StringSplit", 2, longer, maxsplit=0)
    stripped = graph.apply("Reshape", pieces, [-1])
    # Every system has this locale, and it means the same on all.
    lowered = graph.apply("StringNormalizer", stripped, case_change_action="LOWER", locale="C")

    def restore(vector: Tensor) -> Tensor:
        return graph.apply("Unsqueeze", graph.apply("Slice", vector, [0], [-1]), [1])

    return restore(stripped), restore(lowered)


def _look_up_text(graph: Graph, text: Tensor, entries: Mapping[str, int], default: int) -> Tensor:
    return look_up(graph, text, np.array([*entries], TEXT), np.array([*entries.values()]), default)


def _spell_numbers(name: str, column: LevelColumn) -> dict[str, int]:
    """Return the position of the number among a column's mixed levels that each text stands for."""
    positions: dict[str, int] = {}
    for at, level in enumerate(column.levels):
        if isinstance(level, str):
            continue
        if str(level) in column.entries:
            raise ValueError(
                f"Column {name!r} has both the number {level} and the text {str(level)!r} as "
                "levels, which an ONNX input of text cannot tell apart. Give it one type, and fit "
                "again."
            )
        others = [str(int(level)), f"{int(level)}.0"] if isinstance(level, int) else []
        positions |= {text: at for text in [str(level), *others] if text not in column.entries}
    return positions
