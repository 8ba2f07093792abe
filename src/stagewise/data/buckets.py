"""Rows dealt into buckets at random, and what each sees of its level in the buckets before it."""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, kernel, routine
from stagewise.jit.hashing import random_fractions

_BUCKETS = 64


class Buckets(NamedTuple):
    """Some entries in the order of their buckets, and where each bucket starts."""

    order: Array
    starts: Array


class Cells(NamedTuple):
    """Sums of rows that share a level and a bucket. At first, each row is a cell of its own."""

    codes: Array
    buckets: Buckets
    residuals: list[Array]
    weights: Array | None
    counts: Array
    """The rows of each level."""


def deal_buckets(key: int, first: int, n_rows: int) -> Buckets:
    """Deal the rows from position `first` on."""
    dealt = (random_fractions(key, n_rows, first) * _BUCKETS).astype(np.uint8)
    starts = np.cumsum([0, *np.bincount(dealt, minlength=_BUCKETS)])
    return Buckets(np.argsort(dealt, kind="stable"), starts)


def merge_cells(first: Cells, second: Cells) -> Cells:
    """Return one cell for each level and bucket that either has."""
    size = len(first.counts)
    keys, places = np.unique(np.append(_list_keys(first), _list_keys(second)), return_inverse=True)

    def add_up(*both: Array) -> Array:
        return np.bincount(places, np.concatenate(both))

    weights = (
        np.ones(len(own.codes)) if own.weights is None else own.weights for own in (first, second)
    )
    return Cells(
        codes=keys % size,
        buckets=Buckets(
            np.arange(len(keys)), np.searchsorted(keys, np.arange(_BUCKETS + 1) * size)
        ),
        residuals=list(map(add_up, first.residuals, second.residuals)),
        weights=add_up(*weights),
        counts=first.counts + second.counts,
    )


def look_back(
    cells: Cells, codes: Array, buckets: Buckets, window: int, prior: float, seen: Array
) -> None:
    """Write the shrunk mean that each row sees: of all earlier buckets, or a ring's `window`."""
    weights = np.empty(0) if cells.weights is None else cells.weights
    for residuals, own in zip(cells.residuals, seen, strict=True):
        sums, entries = np.zeros((len(cells.counts), 2)), (cells.codes, residuals, weights)
        _walk(*entries, cells.buckets, window, prior, sums, codes, buckets, own)


def _list_keys(cells: Cells) -> Array:
    (order, starts), keys = cells.buckets, cells.codes.copy()
    keys[order] += np.repeat(np.arange(_BUCKETS) * len(cells.counts), np.diff(starts))
    return keys


@kernel
def _walk(
    codes: Array,
    residuals: Array,
    weights: Array,
    buckets: Buckets,
    window: int,
    prior: float,
    sums: Array,
    row_codes: Array,
    rows: Buckets,
    seen: Array,
) -> None:
    order, starts = buckets
    _add_cells(codes, residuals, weights, order[starts[_BUCKETS - window] :], 1.0, sums)
    for bucket in range(_BUCKETS):
        for row in rows.order[rows.starts[bucket] : rows.starts[bucket + 1]]:
            seen[row] = sums[row_codes[row], 0] / (sums[row_codes[row], 1] + prior)
        _add_cells(codes, residuals, weights, order[starts[bucket] : starts[bucket + 1]], 1.0, sums)
        if window:
            oldest = (bucket - window) % _BUCKETS
            leaving = order[starts[oldest] : starts[oldest + 1]]
            _add_cells(codes, residuals, weights, leaving, -1.0, sums)


@routine
def _add_cells(
    codes: Array, residuals: Array, weights: Array, cells: Array, sign: float, sums: Array
) -> None:
    for cell in cells:
        own = sums[codes[cell]]
        own[0] += sign * residuals[cell]
        own[1] += sign * (weights[cell] if len(weights) else 1.0)
