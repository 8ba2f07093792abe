"""Ordered target encoding, as in CatBoost (Prokhorenkova et al., 2018).

A level's encoding is `sum(numerators) / (sum(denominators) + prior)` over its rows: a shrunken
Newton step, where those are weighted residuals and hessians. So that no training row learns its own
target from a level of few rows, rows are put into buckets at random, and each sees only earlier
buckets. A level of many rows shows them all its final value, which is what new rows will get, and
lets trees single it out.

The caller rounds the terms to a grid on which their sums are exact, so parts add up in any order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, kernel, routine
from stagewise.jit.hashing import hash_integers

_BUCKETS = 64
_BUCKETS_OF_COMMON_LEVEL = 48
"""About 90 units fill 48 buckets. A row's target then hardly leaks through its level."""


class Terms(NamedTuple):
    """What each row, or each cell, adds to its level: a weighted residual and hessian."""

    numerators: Array
    denominators: Array

    def beyond(self, effects: Array) -> "Terms":
        """Return the terms that are left once each has its entry in `effects` explained."""
        return Terms(self.numerators - self.denominators * effects, self.denominators)


class Buckets(NamedTuple):
    """Some entries in the order of their buckets, and where each bucket starts."""

    order: Array
    starts: Array


class Cells(NamedTuple):
    """Sums of rows that share a level and a bucket. At first, each row is a cell."""

    n_levels: int
    codes: Array
    buckets: Buckets
    terms: list[Terms]
    """One entry for each encoding."""


class TargetEncodings(NamedTuple):
    """The target encodings of one category's levels."""

    values: Array
    """Of shape `(n_encodings, n_levels)`."""
    priors: Sequence[float]
    is_common: Array
    """Whether each level is common enough for its training rows to see its final values."""
    cells: Cells
    """Those of the other levels."""


def assign_buckets(key: int, units: Array) -> Buckets:
    """Put rows into buckets at random. Rows with the same number in `units` share one."""
    assigned = (hash_integers(key, units) % _BUCKETS).astype(np.uint8)
    starts = np.cumsum([0, *np.bincount(assigned, minlength=_BUCKETS)])
    return Buckets(np.argsort(assigned, kind="stable"), starts)


def merge_cells(first: Cells, second: Cells) -> Cells:
    """Return one cell for each level and bucket that either has."""
    size = first.n_levels
    keys, places = np.unique(np.append(_list_keys(first), _list_keys(second)), return_inverse=True)

    def add_up(*both: Terms) -> Terms:
        return Terms(*(np.bincount(places, np.append(*pair)) for pair in zip(*both, strict=True)))

    buckets = Buckets(np.arange(len(keys)), np.searchsorted(keys, np.arange(_BUCKETS + 1) * size))
    return Cells(size, keys % size, buckets, list(map(add_up, first.terms, second.terms)))


def fit_encodings(cells: Cells, priors: Sequence[float]) -> TargetEncodings:
    """Return each level's encodings, given a prior for each entry in `cells.terms`."""
    size, (order, starts) = cells.n_levels, cells.buckets
    n_buckets, codes = np.zeros(size, np.int64), cells.codes[order]
    for bucket in np.split(codes, starts[1:-1]):
        n_buckets[bucket] += 1
    sums = [[np.bincount(cells.codes, part, size) for part in terms] for terms in cells.terms]
    numerators, denominators = np.reshape(sums, (-1, 2, size)).transpose(1, 0, 2)
    is_common = n_buckets >= _BUCKETS_OF_COMMON_LEVEL
    needed = np.flatnonzero(~is_common[codes])
    buckets = Buckets(np.arange(len(needed)), np.searchsorted(needed, starts))
    terms = [Terms(*(part[order[needed]] for part in terms)) for terms in cells.terms]
    values = numerators / (denominators + np.reshape(priors, (-1, 1)))
    return TargetEncodings(values, priors, is_common, Cells(size, codes[needed], buckets, terms))


def encode_training_rows(
    encodings: TargetEncodings, codes: Array, buckets: Buckets, window: int
) -> list[Array]:
    """Return what the training rows with these `codes` and `buckets` see of each encoding.

    With a `window`, the buckets form a ring, and a row sees that many before its own. It then sees
    nearly as much as a new row will, but trees can fit the gap, so it needs early stopping.
    """
    cells, columns = encodings.cells, []
    for values, prior, terms in zip(encodings.values, encodings.priors, cells.terms, strict=True):
        column = values[codes]
        if len(cells.codes):
            sums, earlier = np.zeros((cells.n_levels, 2)), np.empty(len(codes))
            _encode_in_order(
                cells.codes, terms, cells.buckets, window, prior, sums, codes, buckets, earlier
            )
            column = np.where(encodings.is_common[codes], column, earlier)
        columns.append(column)
    return columns


def _list_keys(cells: Cells) -> Array:
    (order, starts), keys = cells.buckets, cells.codes.copy()
    keys[order] += np.repeat(np.arange(_BUCKETS) * cells.n_levels, np.diff(starts))
    return keys


@kernel
def _encode_in_order(
    codes: Array,
    terms: Terms,
    buckets: Buckets,
    window: int,
    prior: float,
    sums: Array,
    row_codes: Array,
    rows: Buckets,
    seen: Array,
) -> None:
    """Fill `seen`, of shape (n_rows,), from the cells of the buckets before each row's.

    `sums`, of shape (n_levels, 2), holds the running numerators and denominators.
    """
    order, starts = buckets
    _add_cells(codes, terms, order[starts[_BUCKETS - window] :], 1.0, sums)
    for bucket in range(_BUCKETS):
        for row in rows.order[rows.starts[bucket] : rows.starts[bucket + 1]]:
            seen[row] = sums[row_codes[row], 0] / (sums[row_codes[row], 1] + prior)
        _add_cells(codes, terms, order[starts[bucket] : starts[bucket + 1]], 1.0, sums)
        if window:
            oldest = (bucket - window) % _BUCKETS
            _add_cells(codes, terms, order[starts[oldest] : starts[oldest + 1]], -1.0, sums)


@routine
def _add_cells(codes: Array, terms: Terms, cells: Array, sign: float, sums: Array) -> None:
    for cell in cells:
        sums[codes[cell], 0] += sign * terms.numerators[cell]
        sums[codes[cell], 1] += sign * terms.denominators[cell]
