"""Finds predictors that all but equal the target, which are seldom known when a model is used."""

import numpy as np
import polars as pl

from stagewise.cli.io.cells import nan_to_null, unnamed
from stagewise.data.scans import Scan

_MOST_ROWS, _FEWEST_ROWS = 5000, 20
_LEAST_CORRELATION, _MOST_ERRORS_LEFT = 0.995, 0.03


def find_leaks(X: Scan | pl.DataFrame, y: pl.Series, is_class: bool) -> list[str]:
    """Return the columns of `X` that give away `y`, going by a sample of the first batch."""
    first = X if isinstance(X, pl.DataFrame) else next(iter(X.read(list(X.names))))
    step = -(-len(first) // _MOST_ROWS) or 1
    rows, y = first.gather_every(step), unnamed(y)[: len(first)].gather_every(step)
    target, classes = _rank(y), y.rank("dense").to_numpy().astype(np.intp)
    leaks = []
    for name, column in zip(rows.columns, map(unnamed, rows), strict=True):
        if column.dtype.is_nested() or column.count() < max(_FEWEST_ROWS, len(y) / 2):
            continue
        if is_class:
            is_leak = _names_classes(column, classes)
        else:
            present = (ranks := _rank(column)) == ranks
            is_leak = column.dtype.is_numeric() and _correlate(ranks[present], target[present])
        leaks += [name] * bool(is_leak)
    return leaks


def _rank(column: pl.Series) -> np.ndarray:
    return nan_to_null(column).rank().cast(pl.Float64).to_numpy()


def _correlate(first: np.ndarray, second: np.ndarray) -> bool:
    is_varied = len(first) > 1 and np.ptp(first) and np.ptp(second)
    return bool(is_varied) and abs(np.corrcoef(first, second)[0, 1]) > _LEAST_CORRELATION


def _names_classes(column: pl.Series, classes: np.ndarray) -> bool:
    """Say whether a `column`'s few values, or its ranges, stand for the `classes`."""
    values = column.rank("dense").fill_null(0).to_numpy().astype(np.intp)
    is_fine = values.max() > 2 * classes.max()
    if is_fine and not column.dtype.is_numeric():
        return False
    if classes.max() * _FEWEST_ROWS > 4 * len(classes):
        return False
    if is_fine:  # Cut the numbers where the classes would part, if each had a range to itself.
        sizes = np.bincount(classes)
        order = np.argsort(np.bincount(classes, values) / np.maximum(sizes, 1))
        cuts = np.sort(values)[(np.cumsum(sizes[order]) - 1).clip(0)]
        values = np.searchsorted(cuts, values)
    table = np.zeros((values.max() + 1, classes.max() + 1))
    np.add.at(table, (values, classes), 1)
    errors, errors_without = len(classes) - table.max(1).sum(), len(classes) - table.sum(0).max()
    return bool(errors < _MOST_ERRORS_LEFT * errors_without)
