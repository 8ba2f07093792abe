"""A forest's nodes as the model file holds them: splits first, and blank where they can be derived.

Runs of blanks, and of the zeros that leaves have for a split's fields, compress to almost nothing.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.jit import Array
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.validation import require, validate_structure

_BLANK = -1
"""Among integers. Among floats it is NaN."""


def store_nodes(forest: Forest) -> dict[str, Array]:
    """Return `is_split`, and the fields of the nodes in their stored form."""
    is_split = forest.left > 0
    nodes = {name: vars(forest)[name].copy() for name in NODE_FIELDS}
    nodes["left"][forest.left == _left_in_level_order(is_split, forest.tree_starts)] = _BLANK
    nodes["weight"][~is_split & (forest.weight == forest.rows)] = np.nan
    for splits, left in forest.list_levels():
        for name, derived in derive_splits(forest, left).items():
            actual = nodes[name][splits]
            nodes[name][splits] = np.where(actual == derived, _blank(actual), actual)
    order = _splits_first(is_split)
    return {"is_split": is_split} | {name: one[order] for name, one in nodes.items()}


def restore_nodes(stored: Forest, is_split: Array) -> Forest:
    """Undo `store_nodes`, given a forest that holds what it returned."""
    places = np.empty(len(is_split), np.intp)
    places[_splits_first(is_split)] = np.arange(len(is_split))
    require([len(vars(stored)[name]) == len(places) for name in NODE_FIELDS], "nodes are missing")
    nodes = {name: vars(stored)[name][places] for name in NODE_FIELDS}
    forest, starts = replace(stored, **nodes), stored.tree_starts
    require((starts >= 0) & (starts <= len(places)), "trees are missing")
    require(len(starts) > 1 and starts[-1] - starts[0] == len(places), "trees are missing")
    _fill(forest.left, slice(None), _left_in_level_order(is_split, starts))
    validate_structure(forest)
    _fill(forest.weight, ~is_split, forest.rows[~is_split])
    for splits, left in reversed(forest.list_levels()):
        for name, derived in derive_splits(forest, left).items():
            _fill(nodes[name], splits, derived)
    return forest


def derive_splits(forest: Forest, left: Array) -> dict[str, Array]:
    """Return what splits would have by their children, of which the `left` ones are given.

    Rows and weights add up, and a value is the children's weighted mean.
    """
    weights, values, right = forest.weight, forest.value, left + 1
    with np.errstate(all="ignore"):
        weight = weights[left] + weights[right]
        share = np.where(weight > 0, weights[left] / weight, 0.5)
        value = (share * values[left].T + (1 - share) * values[right].T).T
    return {"rows": forest.rows[left] + forest.rows[right], "weight": weight, "value": value}


def _splits_first(is_split: Array) -> Array:
    return np.argsort(~is_split, kind="stable")


def _left_in_level_order(is_split: Array, tree_starts: Array) -> Array:
    """Return each node's left child, if a tree's children are in the order of their parents."""
    before = np.append(0, np.cumsum(is_split))
    ranks = before[:-1] - np.repeat(before[tree_starts[:-1]], np.diff(tree_starts))
    return (2 * ranks + 1) * is_split


def _blank(like: Array) -> Any:
    return np.nan if like.dtype.kind == "f" else _BLANK


def _fill(array: Array, where: Array | slice, derived: Array) -> None:
    stored = array[where]
    is_blank = np.isnan(stored) if array.dtype.kind == "f" else stored == _BLANK
    array[where] = np.where(is_blank, derived, stored)
