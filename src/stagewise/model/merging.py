"""Makes one forest of several."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagewise.jit import Array
from stagewise.model.forest import NODE_FIELDS, Forest


def chain_forests(forests: Sequence[Forest]) -> Forest:
    """Return the forests' rounds one after another, with the first one's intercept."""
    thresholds = tuple(map(_unite, zip(*(one.thresholds for one in forests), strict=True)))
    nodes = {name: np.concatenate([vars(one)[name] for one in forests]) for name in NODE_FIELDS}
    nodes["cut"] = np.concatenate([_cuts_among(one, thresholds) for one in forests])
    rounds = _starts([np.diff(one.round_starts) for one in forests])
    trees = _starts([np.diff(one.tree_starts) for one in forests])
    return Forest(forests[0].intercept, thresholds, rounds, trees, **nodes)


def add_forests(intercept: Array, parts: Sequence[tuple[Forest, float]]) -> Forest:
    """Return the weighted sum of forests. Its round `r` holds round `r` of each that has one."""
    chained = chain_forests(
        [replace(one, value=one.value * weight, gain=one.gain * weight) for one, weight in parts]
    )
    rounds = np.concatenate(
        [np.repeat(np.arange(one.n_rounds), np.diff(one.round_starts)) for one, _ in parts]
    )
    order = np.argsort(rounds, kind="stable")
    sizes = np.diff(chained.tree_starts)[order]
    starts = _starts([sizes])
    places = np.arange(starts[-1]) + np.repeat(chained.tree_starts[order] - starts[:-1], sizes)
    nodes = {name: vars(chained)[name][places] for name in NODE_FIELDS}
    return Forest(intercept, chained.thresholds, _starts([np.bincount(rounds)]), starts, **nodes)


def _starts(sizes: list[Array]) -> Array:
    return np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int64)


def _cuts_among(forest: Forest, thresholds: tuple[Array, ...]) -> Array:
    pairs = zip(thresholds, forest.thresholds, strict=True)
    moved = [np.concatenate([[0], np.searchsorted(more, own) + 1]) for more, own in pairs]
    starts = np.cumsum([0, *map(len, moved)])
    return np.concatenate(moved)[starts[forest.column.clip(0)] + forest.cut].astype(np.int32)


def _unite(lists: tuple[Array, ...]) -> Array:
    used = [own for own in lists if len(own)]
    if len({own.dtype for own in used}) > 1:
        raise ValueError(
            "warm_start needs each column on the same scale as before, but one holds integers "
            "beyond 2**52 in only one of the two fits."
        )
    return np.unique(np.concatenate(used)) if used else lists[0]
