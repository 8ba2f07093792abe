"""Finds the functions of other columns on which a category's levels have different slopes.

Each level's rows are cut into two halves, and each half's residuals are summed in the bins of the
other column. If the levels interact with that column, the two halves of a level rise and fall
together across its bins. Their products, summed over the levels, form a matrix whose leading
eigenvectors are the functions wanted. By chance alone its standardised form is a Wigner matrix,
whose eigenvalues stay below twice the root of its size.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.target_encoding import Terms
from stagewise.jit import Array, kernel

MOST_BINS = 33
_LEAST_EXCESS, _MOST_CONTRASTS, _FEWEST_ROWS = 2.5, 4, 4
_MOST_LEVEL_ROWS, _MOST_ROWS = 200, 24_000


class Contrast(NamedTuple):
    """A function of one binned column, with mean 0 and variance 1 over the rows."""

    strength: float
    """How far its eigenvalue is beyond what chance gives."""
    column: int
    values: Array
    """One for each bin."""


def find_contrasts(
    codes: Array, halves: Array, terms: Terms, bins: Array, least_share: float = 0.0
) -> list[Contrast]:
    """Return the functions of other columns that interact with the levels in `codes`.

    `halves` is 0 or 1 for each row, `terms` has its residual beyond its level's effect, and `bins`
    has shape `(n_rows, n_columns)` and values below `MOST_BINS`. Slopes that seem to explain less
    than `least_share` of the residuals' variance are left out.
    """
    order, starts = _list_rows(codes)
    residuals = terms.numerators / max(float(np.abs(terms.numerators).max()), 1e-300)
    n_bins = bins.max(axis=0).astype(np.int64) + 1
    products, squares = np.zeros((2, bins.shape[1], MOST_BINS, MOST_BINS))
    sums = np.zeros((2, bins.shape[1], MOST_BINS))
    _multiply_halves(order, starts, halves, residuals, bins, n_bins, sums, products, squares)
    found = []
    for column, size in enumerate(n_bins.tolist()):
        product, square = products[column, :size, :size], squares[column, :size, :size]
        product, square = product + product.T, square + square.T
        n_used = np.count_nonzero(square.any(axis=0))
        eigenvalues = np.linalg.eigvalsh(product / np.sqrt(np.where(square > 0, square, np.inf)))
        excesses = eigenvalues[::-1][: min(_MOST_CONTRASTS, max(n_used - 1, 0))] - 2 * n_used**0.5
        if len(excesses := excesses[excesses > _LEAST_EXCESS]):
            masses = np.bincount(bins[:, column], terms.denominators, size)
            variances, functions = _find_functions(product, masses)
            # An eigenvalue is about half the rows times the share that its slopes explain.
            n_large = np.count_nonzero(2 * variances > least_share * len(order))
            pairs = zip(excesses[:n_large].tolist(), functions, strict=False)
            found += [Contrast(excess, column, values) for excess, values in pairs]
    return found


def _list_rows(codes: Array) -> tuple[Array, Array]:
    """Return enough rows of enough levels, level by level, and where each level starts."""
    sizes = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable")
    taken = np.minimum(sizes, _MOST_LEVEL_ROWS) * (sizes >= _FEWEST_ROWS)
    levels = np.flatnonzero(taken)[:: 1 + taken.sum() // _MOST_ROWS]
    starts = np.append(0, np.cumsum(taken[levels]))
    # Evenly spaced, since a table may be sorted by the very column that matters.
    places = np.arange(starts[-1]) - np.repeat(starts[:-1], taken[levels])
    steps = np.repeat(sizes[levels] / taken[levels], taken[levels])
    firsts = np.repeat((np.cumsum(sizes) - sizes)[levels], taken[levels])
    return order[firsts + (places * steps).astype(np.intp)], starts


def _find_functions(products: Array, masses: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, descending, and for each eigenvector a row of values by bin."""
    roots = np.sqrt(masses / masses.sum())
    inverses = np.divide(1, roots, out=np.zeros(len(roots)), where=roots > 0)
    centring = (np.eye(len(roots)) - np.outer(roots, roots)) * inverses
    centred = np.einsum("ik,lk->il", np.einsum("ij,jk->ik", centring, products), centring)
    eigenvalues, vectors = np.linalg.eigh(centred)
    functions = vectors.T[::-1] * inverses
    signs = np.sign(functions[np.arange(len(functions)), np.abs(functions).argmax(axis=1)])
    # Rounding keeps the last bits of LAPACK's results out of the model.
    return eigenvalues[::-1], (functions * signs[:, np.newaxis]).round(3)


@kernel
def _multiply_halves(
    order: Array,
    starts: Array,
    halves: Array,
    residuals: Array,
    bins: Array,
    n_bins: Array,
    sums: Array,
    products: Array,
    squares: Array,
) -> None:
    for level in range(len(starts) - 1):
        total = 1e-100
        for row in order[starts[level] : starts[level + 1]]:
            total += residuals[row] * residuals[row]
            half = sums[halves[row]]
            for column in range(len(n_bins)):
                half[column, bins[row, column]] += residuals[row]
        for column in range(len(n_bins)):
            for first in range(n_bins[column]):
                # Dividing by its own size keeps a level with outliers from deciding alone.
                factor, sums[0, column, first] = sums[0, column, first] / total, 0.0
                for second in range(n_bins[column] if factor else 0):
                    product = factor * sums[1, column, second]
                    products[column, first, second] += product
                    squares[column, first, second] += product * product
            for second in range(n_bins[column]):
                sums[1, column, second] = 0.0
