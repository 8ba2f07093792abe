"""Rounds nonconformity scores, so that none can be matched to a row's out-of-fold score.

A model keeps both, and a match would give that row's target. Scores move only outwards, by about a
rank, so coverage does not fall.
"""

import numpy as np

from stagewise.jit import Array

_GROUP_ROWS = 5
_STEPS_PER_SPREAD = 0.1
"""For each row. Where errors are normal, a step is about the gap between two at the 90% limit."""


def coarsen_classes(nonconformity: Array) -> Array:
    """Give each five rows that are next to each other in a column the highest of their scores.

    The groups owe nothing to the labels, so a saved score could be that of any row in its group.
    """
    coarse = nonconformity.copy()
    for column in coarse.T:
        rows = np.flatnonzero(np.isfinite(column))
        descending = rows[np.argsort(-column[rows])]
        n_groups = max(len(rows) // _GROUP_ROWS, 1)
        groups = np.minimum(np.arange(len(rows)) // _GROUP_ROWS, n_groups - 1)
        column[descending] = column[descending[groups * _GROUP_ROWS]]
    return coarse


def coarsen_errors(ascending: Array) -> Array:
    """Round the lower half of some errors down to a grid, and the upper half up."""
    finite = ascending[np.isfinite(ascending)]
    middle = finite[len(finite) // 10 : len(finite) - len(finite) // 10]
    if len(middle) < 2:
        return ascending
    # A mean of many rows, unlike a quantile, is no one row's error.
    step = np.abs(middle - middle.mean()).mean() / (_STEPS_PER_SPREAD * len(finite))
    with np.errstate(all="ignore"):
        lower, upper = np.array_split(ascending / step, 2)
        coarse = step * np.concatenate([np.floor(lower), np.ceil(upper)])
    return np.where(np.isfinite(coarse), coarse, ascending)
