"""Restates the splits of one category as sets of groups, which the ordinary kernels can test."""

from typing import NamedTuple

import numpy as np

from stagewise.data.columns import MOST_DIRECT_LEVELS
from stagewise.data.imported_columns import GroupedColumn
from stagewise.importing.foreign import ForeignModel, ForeignTree, UnsupportedError
from stagewise.jit import Array
from stagewise.model.validation import require
from stagewise.params.limits import require_within

MAX_GROUPED_LEVELS = 200_000_000
"""A category's levels, times the inputs that its sets need."""
_OPEN_INPUTS = 64
"""How many of the latest inputs a set may join. Trying all would take quadratic time."""
_NO_GROUP = MOST_DIRECT_LEVELS
"""No level is in this group. It keeps a split's bits from being 0, which would mean no set."""


class GroupedSplits(NamedTuple):
    """A category, and for each of its splits the input that it reads and its `left_levels`."""

    column: GroupedColumn
    parts: Array
    left_levels: Array


def group_levels(
    model: ForeignModel, position: int, nodes: ForeignTree, splits: Array
) -> GroupedSplits:
    """Restate the `splits`, among all the `nodes`, of the column at `position`."""
    names, given = model.levels.get(position), [nodes.sets.get(at) for at in splits.tolist()]
    sets = [codes for codes in given if codes is not None]
    if 0 < len(sets) < len(splits):
        raise UnsupportedError(f"column {position} split both as a category and as a number")
    if names is None:
        codes = np.unique(np.concatenate([model.codes.get(position, sets[0]), *sets]))
    else:
        codes = np.arange(len(names))
        require(
            None not in names and all((one < len(names)).all() for one in sets),
            "a level has no name",
        )
    if sets:
        members = [np.searchsorted(codes, np.unique(one)) for one in sets]
        edges, entries = _list_ranges(*model.code_ranges(codes))
    else:
        members, edges = _read_ordered(model, position, nodes, splits)
        entries = codes
    distinct = {one.tobytes(): one for one in members}
    groups, parts = _pack(list(distinct.values()), len(codes) + 1)
    found = {
        key: (part, int(np.bitwise_or.reduce(2 << groups[part, one], initial=0)))
        for (key, one), part in zip(distinct.items(), parts, strict=True)
    }
    part_of, bits = np.array([found[one.tobytes()] for one in members]).T
    bits |= nodes.missing_left[splits]
    levels = tuple(codes.tolist() if names is None else names)
    column = GroupedColumn(
        levels,
        is_mixed=len({isinstance(level, str) for level in levels}) > 1,
        groups=np.column_stack([groups, np.full(len(groups), np.nan)]),
        code_edges=edges,
        code_entries=entries.astype(np.float64),
        has_names=names is not None,
    )
    column.validate()
    return GroupedSplits(column, part_of, np.where(bits, bits, 2 << _NO_GROUP))


def _list_ranges(lows: Array, highs: Array) -> tuple[Array, Array]:
    """Return `code_edges` and `code_entries`, given the numbers that each level's code covers."""
    edges = np.union1d(lows, highs)
    entries = np.full(len(edges) + 1, len(lows))
    entries[np.searchsorted(edges, lows) + 1] = np.arange(len(lows))
    return edges, entries


def _read_ordered(
    model: ForeignModel, position: int, nodes: ForeignTree, splits: Array
) -> tuple[list[Array], Array]:
    """Return the left entries of splits that compare codes with bounds, and edges between codes.

    LightGBM trains on an ordered category as a number, and reads an unseen level as missing.
    """
    codes, bounds = np.arange(len(model.levels[position])), nodes.bound[splits]
    numbers = np.append(codes, np.nan)
    if position in model.zero_is_missing:
        numbers[0] = np.nan
    members = [
        np.flatnonzero(np.where(np.isnan(numbers), missing_left, numbers < bound))
        for bound, missing_left in zip(bounds, nodes.missing_left[splits], strict=True)
    ]
    # Each bound becomes an edge, so that any number is read as a code that goes where it would.
    edges, inner = codes[1:] - 0.5, np.unique(bounds[(bounds > 0) & (bounds <= codes[-1])])
    edges[np.ceil(inner).astype(np.intp) - 1] = inner
    return members, edges


def _pack(sets: list[Array], n_entries: int) -> tuple[Array, list[int]]:
    """Return groups of shape (n_inputs, n_entries), and the input that serves each of the `sets`.

    Each set joins the input in which it divides the fewest groups, if that leaves few enough.
    """
    groups = np.zeros((_OPEN_INPUTS, n_entries), np.int8)
    sizes = np.zeros((_OPEN_INPUTS, MOST_DIRECT_LEVELS), np.int64)
    inputs: list[Array] = []
    parts, owners = [], [0] * _OPEN_INPUTS
    for members in sets:
        n_open = min(len(inputs), _OPEN_INPUTS)
        cells = groups[:n_open, members] + MOST_DIRECT_LEVELS * np.arange(n_open)[:, np.newaxis]
        inside = np.bincount(cells.ravel(), minlength=sizes.size).reshape(sizes.shape)
        is_divided, n_groups = (inside > 0) & (inside < sizes), np.count_nonzero(sizes, axis=1)
        n_new = is_divided.sum(axis=1)
        has_room = (n_groups > 0) & (n_groups + n_new <= MOST_DIRECT_LEVELS)
        if has_room.any():
            slot = int(np.where(has_room, n_new, MOST_DIRECT_LEVELS).argmin())
            renumbered = n_groups[slot] + np.cumsum(is_divided[slot]) - 1
            moved = members[is_divided[slot, groups[slot, members]]]
            groups[slot, moved] = renumbered[groups[slot, moved]]
        else:
            slot = len(inputs) % _OPEN_INPUTS
            subject = "The sets of one category would need tables of {} entries"
            require_within((len(inputs) + 1) * n_entries, MAX_GROUPED_LEVELS, subject)
            owners[slot], groups[slot] = len(inputs), 0
            groups[slot, members] = len(members) < n_entries
            inputs.append(groups[slot])
        sizes[slot] = np.bincount(groups[slot], minlength=MOST_DIRECT_LEVELS)
        inputs[owners[slot]] = groups[slot].copy()
        parts.append(owners[slot])
    return np.array(inputs, np.int64), parts
