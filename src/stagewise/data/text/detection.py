"""Finds the columns that hold text, and chooses their vocabularies. No target is looked at."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from stagewise.data.columns import (
    CategoryColumn,
    Column,
    IgnoredColumn,
    LevelColumn,
    TargetEncodedColumn,
)
from stagewise.data.joining import to_levels
from stagewise.data.schema_inference import is_named_like_id
from stagewise.data.text.cells import LENGTH, NUMBERS, TextCells
from stagewise.data.text.column import FEWEST_ROWS, TextCandidate
from stagewise.data.text.tokenizer import tokenize
from stagewise.data.text.vocabulary import TokenIndex, Vocabulary
from stagewise.data.values import Level, Values
from stagewise.jit import Array
from stagewise.params.limits import MAX_TOKENS

CellCounts = Counter[Level | None]
"""The rows that hold each value, in a sample of a column."""

_MOST_WEIGHTS, _FEWEST_TOKENS = 2**19, 2**12
"""Each output has a weight for each token, so many outputs get a smaller vocabulary."""
_MOST_CHARACTERS, _MOST_WITH_NGRAMS, _LONGEST_CELL, _LONGEST_TOKEN = 2**23, 2**21, 4000, 64
"""These bound the search for a vocabulary. Cells are read whole once there is one."""
_LONGEST_WITH_NGRAMS, _CELLS_GLANCED_AT = 80, 300
_FEWEST_VALUES, _FREE_SHARE, _RARE_SHARE, _CONSTANT = 20, 0.2, 0.05, 0.95
_FEWEST_SHARING, _MOST_SHARING, _LEAST_COVERED = 3, 0.6, 0.5
"""In text, most cells share a token with a few others. "Shop 1" shares one with all, or none."""
_SPACES_IN_PROSE, _SWITCHES_IN_KEY, _SERIAL_SHARE, _SERIAL_GAP = 3, 5, 0.99, 10
_JOINED_PARTS = re.compile(r"[^\W_][\W_]+[^\W_]")
_SWITCH = re.compile(r"[0-9](?=[a-zA-Z])|[a-zA-Z](?=[0-9])")


def may_be_text(name: Hashable, column: Column) -> bool:
    """Say whether what schema inference made of a column leaves room for text."""
    is_id = is_named_like_id(name, is_whole=not column.levels)
    return has_cells(column) and not (is_id or column.parsed_kind)


def has_cells(column: Column) -> bool:
    """Say whether a column's values vary, and were read as levels that have no order."""
    if isinstance(column, IgnoredColumn):
        return column.reason in ("id", "rare levels")
    return isinstance(column, CategoryColumn | TargetEncodedColumn)


def require_text(name: Hashable, column: Column) -> None:
    """Refuse a column that `text_features` names, if it holds something else."""
    if column.parsed_kind or not (has_cells(column) or isinstance(column, IgnoredColumn)):
        found = (
            "ordered levels"
            if column.levels and column.is_ordinal
            else f"{column.parsed_kind or column.kind}s"
        )
        raise ValueError(f"text_features names {name!r}, which holds {found}. Make it text.")


def count_cells(values: Values) -> CellCounts:
    """Return how many rows hold each of a column's values."""
    found, counts = to_levels(values), CellCounts()
    rows = np.bincount(found.codes + 1)
    levels, used = [None, *found.levels], np.flatnonzero(rows)
    for at, count in zip(used.tolist(), rows[used].tolist(), strict=True):
        counts[levels[at]] += count
    return counts


def find_text(
    column: Column, counts: CellCounts, is_named: bool, n_rows: int, n_outputs: int
) -> Column:
    """Return a `column` as a `TextCandidate`, if the user named it or its cells look like text."""
    known = column.entries if isinstance(column, LevelColumn) else {None: 0}
    n_present = counts.total() - counts[None]
    n_unseen = sum(count for level, count in counts.items() if level not in known)
    is_free = n_unseen > _FREE_SHARE * n_present
    is_category = isinstance(column, CategoryColumn)
    if not is_named and (len(counts) < _FEWEST_VALUES or (is_category and not is_free)):
        return column
    cells, rows = _list_cells(counts)
    some = cells[:: 1 + len(cells) // _CELLS_GLANCED_AT] or [""]
    n_spaces = np.mean([cell.strip().count(" ") for cell in some])
    if not is_named and n_spaces < 1 and _are_plain_codes(some, rows):
        return column
    most_tokens = min(max(_MOST_WEIGHTS // n_outputs, _FEWEST_TOKENS), MAX_TOKENS)
    has_ngrams = bool(np.mean([*map(len, some)]) <= _LONGEST_WITH_NGRAMS)
    step = 1 + has_ngrams * sum(map(len, cells)) // _MOST_WITH_NGRAMS
    vocabulary, covered = _choose_vocabulary(cells[::step], rows[::step], has_ngrams, most_tokens)
    measures = LENGTH, *_list_numbers(cells, n_rows, has_spaces=bool(n_spaces >= 1))
    is_phrase_with_number = n_spaces > 1 and len(measures) > 1
    if not (is_named or covered >= _LEAST_COVERED or is_phrase_with_number):
        return column
    # The folds' models are added up, so no fold may split on sets of levels while others cannot.
    is_sure = is_named or is_category or (is_free and n_spaces >= _SPACES_IN_PROSE)
    return TextCandidate(
        column.levels,
        is_mixed=isinstance(column, LevelColumn) and column.is_mixed,
        tables=_count_entries(column, counts, n_rows),
        vocabulary=vocabulary,
        measures=measures,
        is_free_text=is_free,
        fallback=None if is_sure else column,
    )


def _list_cells(counts: CellCounts) -> tuple[list[str], Array]:
    """Return enough distinct cells, in an order that no partitioning changes, and their rows."""
    levels: list[Any] = sorted((level for level in counts if level is not None), key=str)
    cells = [str(level)[:_LONGEST_CELL] for level in levels]
    step = 1 + sum(map(len, cells)) // _MOST_CHARACTERS
    return cells[::step], np.array([counts[level] for level in levels[::step]], np.float64)


def _are_plain_codes(cells: list[str], rows: Array) -> bool:
    """Say whether some `cells` of one word are not worth reading, given all the cells' `rows`."""
    # The first characters of UUIDs and the like often tell the time.
    if sum(len(_SWITCH.findall(cell)) for cell in cells) >= _SWITCHES_IN_KEY * len(cells):
        return True
    if 2 * sum(bool(_JOINED_PARTS.search(cell)) for cell in cells) > len(cells):
        return False
    are_common = rows[rows < FEWEST_ROWS].sum() < _RARE_SHARE * rows.sum()
    return are_common or "".join(cells).isdigit()


def _choose_vocabulary(
    cells: list[str], rows: Array, has_ngrams: bool, most: int
) -> tuple[Vocabulary, float]:
    """Return the commonest tokens, and the share of `cells` that have one in common with others."""
    tokens = tokenize(cells, has_ngrams)
    hashes = np.sort(tokens.hashes)
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    repeated = repeats[np.diff(repeats, prepend=~repeats[:1]) != 0]
    numbers, places, ends = TokenIndex(repeated).find(tokens)
    owners = np.repeat(np.arange(len(cells)), np.diff(ends, prepend=0))
    n_cells, n_rows = (np.bincount(numbers, one, len(repeated)) for one in (None, rows[owners]))
    examples = np.empty(len(repeated), np.intp)
    examples[numbers] = places
    is_usable = (n_rows >= FEWEST_ROWS) & (n_cells > 1) & (n_cells < _CONSTANT * len(cells))
    is_usable &= np.diff(tokens.spans[examples])[:, 0] <= _LONGEST_TOKEN
    kept = np.flatnonzero(is_usable)
    kept = kept[np.argsort(-n_cells[kept], kind="stable")[:most]]
    # Rounding also keeps the last bits of the logarithm out of the model.
    idfs = np.round(64 * (1 + np.log(len(cells) / n_cells[kept]))) / 64
    is_shared = is_usable & (n_cells >= _FEWEST_SHARING) & (n_cells <= _MOST_SHARING * len(cells))
    covered = np.count_nonzero(np.bincount(owners, is_shared[numbers])) / max(len(cells), 1)
    return Vocabulary(tuple(tokens.spell(examples[kept])), idfs, has_ngrams), covered


def _list_numbers(cells: list[str], n_rows: int, has_spaces: bool) -> list[str]:
    """Return the measures that enough cells have, but no serial number, which tells the order."""
    some = cells[:: 1 + len(cells) // (10 * _CELLS_GLANCED_AT)]
    found, names = TextCells(some, np.arange(len(some))), []
    for name in NUMBERS:
        values = found.measure(name)
        if len(values := values[np.isfinite(values)]) < FEWEST_ROWS:
            continue
        are_distinct = len(np.unique(values)) >= max(_SERIAL_SHARE * len(values), _FEWEST_VALUES)
        is_dense = np.ptp(values) <= _SERIAL_GAP * n_rows
        if not (are_distinct and (values % 1 == 0).all() and (is_dense or not has_spaces)):
            names.append(name)
    return names


def _count_entries(column: Column, counts: CellCounts, n_rows: int) -> Array:
    """Return the `tables` of a column that has no target encoding yet."""
    if isinstance(column, TargetEncodedColumn):
        return column.tables
    sizes = np.array([[*(counts[level] for level in column.levels), 0, counts[None]]])
    return np.round(sizes * (n_rows / counts.total()))
