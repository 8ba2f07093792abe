"""Exact quantiles of groups whose values lie on several machines, from a few small sums.

Each group's quantile is known to lie in a range. The range is cut into cells, every machine sums
its weights in each, and the cell that holds the quantile becomes the next range, until that has one
value. This is selection by histogram, and gives what `selection.quantiles` does in memory.
"""

from functools import partial

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.groups import TOLERANCE, Groups, SpreadGroups

_N_CELLS = 256
_WEIGHT, _LEAST, _GREATEST = range(3)


def narrow_quantiles(groups: SpreadGroups, level: float) -> Array:
    """Return each group's quantile: the middle of the values that minimise its pinball loss."""
    ranges = np.full((groups.n_groups, 2), [-np.inf, np.inf])
    cells = groups.reduce(partial(_sum_cells, np.arange(groups.n_groups), ranges, 1), _merge_cells)
    totals, ranges = cells[_WEIGHT, :, 0], cells[_LEAST:, :, 0].T.copy()
    wanted, slack = level * totals, TOLERANCE * totals * min(level, 1 - level)
    weights, next_up = totals.copy(), np.full(groups.n_groups, np.inf)
    while len(wide := np.flatnonzero((ranges[:, 0] < ranges[:, 1]) & np.isfinite(ranges).all(1))):
        cells = groups.reduce(partial(_sum_cells, wide, ranges[wide], _N_CELLS), _merge_cells)
        reached, each = cells[_WEIGHT].cumsum(axis=1), np.arange(len(wide))
        is_short = reached < (wanted - slack)[wide, np.newaxis]
        chosen = np.minimum(is_short.sum(axis=1), _N_CELLS - 1)
        weights[wide], ranges[wide] = cells[_WEIGHT, each, chosen], cells[_LEAST:, each, chosen].T
        wanted[wide] -= reached[each, chosen] - weights[wide]
        is_above = np.arange(_N_CELLS) > chosen[:, np.newaxis]
        above = cells[_LEAST].min(axis=1, where=is_above, initial=np.inf)
        next_up[wide] = np.minimum(next_up[wide], above)
    values = np.where(totals > 0, ranges[:, 0], 0.0)
    is_between = (weights <= wanted + slack) & (next_up < np.inf)
    return np.where(is_between, values / 2 + next_up / 2, values)


def _sum_cells(numbers: Array, ranges: Array, n_cells: int, groups: Groups) -> Array:
    """Return each cell's weight, least value and greatest, of shape (3, n_numbers, n_cells)."""
    cells = np.zeros((3, len(numbers), n_cells))
    cells[_LEAST], cells[_GREATEST] = np.inf, -np.inf
    _fill_cells(groups, numbers.copy(), ranges.copy(), cells)
    return cells


def _merge_cells(first: Array, second: Array) -> Array:
    merges = np.add, np.minimum, np.maximum
    return np.array([merge(*both) for merge, *both in zip(merges, first, second, strict=True)])


@kernel
def _fill_cells(groups: Groups, numbers: Array, ranges: Array, cells: Array) -> None:
    last = cells.shape[2] - 1
    for index in range(len(numbers)):
        low, high, group = ranges[index, 0], ranges[index, 1], numbers[index]
        scale = 1.0 if high - low < np.inf else 0.5
        for place in range(groups.starts[group], groups.starts[group + 1]):
            value = groups.values[place]
            if low <= value <= high:
                share = (value * scale - low * scale) / (high * scale - low * scale)
                cell = int(share * last) if last else 0
                cells[_WEIGHT, index, cell] += groups.weights[place] if len(groups.weights) else 1.0
                cells[_LEAST, index, cell] = min(cells[_LEAST, index, cell], value)
                cells[_GREATEST, index, cell] = max(cells[_GREATEST, index, cell], value)
