"""Finds the columns that LightGBM's `pandas_categorical` lists belong to.

The file has the levels of each pandas category, in the order of the columns, but not which columns
those were. An ordered category was trained on as a number, and a column of plain integers may have
been declared categorical. So lists are aligned with columns by what `feature_infos` says of each:
its codes, `[least:most]` for a number, or `none` if it never varied.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.data.source import find_columns, label_columns, listed
from stagewise.data.values import as_levels
from stagewise.importing.foreign import ForeignModel
from stagewise.jit import Array
from stagewise.model.validation import require
from stagewise.params.limits import require_within

MAX_ALIGNMENTS = 25_000_000
"""The pandas categories, times the other columns."""


class AmbiguousLevelsError(ValueError):
    """The file is sound, but does not say which columns were categories."""


def read_codes(info: str) -> Array:
    """Return the codes in a column's entry of `feature_infos`. A number has none."""
    codes = np.array([] if info == "none" or info[0] == "[" else info.split(":"), np.int64)
    return codes[codes >= 0]


def place_levels(
    model: ForeignModel,
    level_lists: list[list[Any]],
    infos: list[str],
    category_columns: Sequence[str | int] | None,
) -> ForeignModel:
    """Return the `model` with its levels, which belong to any `category_columns`."""
    require([isinstance(one, list) for one in level_lists], "its pandas categories are wrong")
    lists: list[Any] = [as_levels(one) for one in level_lists]
    labels = label_columns(model.names and tuple(model.names), model.n_columns)  # type: ignore[arg-type]
    if category_columns is not None:
        given = (one.replace(" ", "_") if isinstance(one, str) else one for one in category_columns)
        try:
            positions = sorted(find_columns("category_columns", given, labels))
        except ValueError as error:
            raise AmbiguousLevelsError(str(error).rstrip(".")) from error
        if len(positions) != len(lists):
            raise AmbiguousLevelsError(
                f"category_columns names {len(positions)}, but it has the levels of {len(lists)}"
            )
        return replace(model, levels=dict(zip(positions, lists, strict=True)))
    if not lists:
        return model
    require(len(lists) <= model.n_columns, "its pandas categories do not match its columns")
    levels, doubtful = _align(lists, infos)
    used = set(np.concatenate([tree.column for tree in model.trees]).tolist())
    if doubtful & used:
        raise AmbiguousLevelsError(
            f"it does not say which of {listed([labels[at] for at in sorted(doubtful)])} were "
            f"pandas categories. List the {len(lists):,} that the training table had in "
            "stagewise.load(path, category_columns=[...])"
        )
    return replace(model, levels=levels, unread=doubtful)


def _align(lists: list[list[Any]], infos: list[str]) -> tuple[dict[int, list[Any]], set[int]]:
    """Return the levels on which all the best alignments agree, and the other columns in them."""
    n_spare = len(infos) - len(lists)
    subject = "Its pandas categories could be placed in {} ways"
    require_within(len(lists) * (n_spare + 1), MAX_ALIGNMENTS, subject, "Pass category_columns")
    # List `k` can only belong to a column from `k` to `k + n_spare`, which its row stands for.
    scores = _score_matches(lists, infos, n_spare)
    ahead, behind = np.zeros_like(scores), np.zeros_like(scores)
    for at in range(1, len(lists)):
        ahead[at] = np.maximum.accumulate(ahead[at - 1] + scores[at - 1])
        behind[~at] = np.maximum.accumulate((behind[-at] + scores[-at])[::-1])[::-1]
    totals = ahead + scores + behind
    require(np.isfinite(totals.max()), "its pandas categories do not match its columns")
    levels, doubtful = {}, set()
    for at, is_best in enumerate(totals == totals.max()):
        columns = (at + np.flatnonzero(is_best)).tolist()
        if len(columns) == 1:
            levels[columns[0]] = lists[at]
        else:
            doubtful.update(columns)
    return levels, doubtful


def _score_matches(lists: list[list[Any]], infos: list[str], n_spare: int) -> Array:
    """Return how well each list suits each column that it could belong to, or minus infinity."""
    lowest, highest, is_category = np.zeros(len(infos)), np.full(len(infos), -1.0), []
    for at, info in enumerate(infos):
        is_category.append(len(codes := read_codes(info)) > 0)
        if len(codes):
            highest[at] = codes.max()
        elif info[0] == "[":
            lowest[at], highest[at] = map(float, info[1:-1].split(":"))
    could_be_codes = (lowest >= 0) & (lowest == np.floor(lowest)) & (highest == np.floor(highest))
    # Nearly always, each categorical column has a list. That outweighs all other evidence.
    base = np.where(could_be_codes, np.array(is_category) * (len(lists) + 1.0), -np.inf)
    scores = np.empty((len(lists), n_spare + 1))
    for at, levels in enumerate(lists):
        span = slice(at, at + n_spare + 1)
        # A wrong guess for text is safe, since text in a column of numbers is refused.
        is_text = any(isinstance(level, str) for level in levels)
        fills = is_text & (lowest[span] == 0) & (highest[span] == len(levels) - 1)
        scores[at] = np.where(highest[span] < len(levels), base[span] + fills, -np.inf)
    return scores
