"""Turns the sums of players, or of pairs of them, into those of the user's columns."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.explain.splits import Splits
from stagewise.jit import Array, kernel


class Credit(NamedTuple):
    """A linear map from the kernel's slots to the cells of one row's result."""

    shape: tuple[int, ...]
    pair_slots: Array
    steps: list[Any]
    """Sparse matrices to apply in turn."""
    cells: Array
    """The cell of each row of the last step. All other cells are zero."""

    @property
    def n_slots(self) -> int:
        return self.steps[0].shape[1]


def credit_columns(shares: Any) -> Credit:
    """Return the map for SHAP values, given each player's shares by column."""
    own = shares.tocoo()
    step, cells = _gather(own.data, own.col, own.row, shares.shape[0])
    return Credit((shares.shape[1],), np.empty((0, 0), np.int32), [step], cells)


def credit_pairs(shares: Any, splits: Splits) -> Credit:
    """Return the map for interactions. It makes a players' matrix `M`, then `shares' M shares`."""
    n_players, n_columns = shares.shape
    slots, players = np.zeros((n_players, n_players), np.int32), np.arange(n_players)
    _mark_pairs(splits.records, np.empty(splits.records["level"].max(initial=0), np.int64), slots)
    firsts, seconds = np.nonzero(slots)
    pairs = np.arange(n_players, n_slots := n_players + len(firsts))
    slots[firsts, seconds] = slots[seconds, firsts] = pairs

    # Each side of the diagonal gets half of a pair's sum. The diagonal keeps the rest of a value.
    amounts = np.repeat([1, 0.5, -0.5, -0.5], [n_players, *[len(pairs)] * 3])
    places = np.hstack([players, pairs, firsts, seconds]), np.hstack([players, *[pairs] * 3])
    halving = sparse.csr_array((amounts, places), (n_slots, n_slots))

    down = shares[np.hstack([players, firsts, seconds])].tocoo()
    across = shares[np.hstack([players, seconds, firsts])[down.row]].tocoo()
    step, cells = _gather(
        down.data[across.row] * across.data,
        down.col[across.row].astype(np.int64) * n_columns + across.col,
        np.hstack([players, pairs, pairs])[down.row[across.row]],
        n_slots,
    )
    return Credit((n_columns, n_columns), slots, [halving, step], cells)


def _gather(amounts: Array, cells: Array, slots: Array, n_slots: int) -> tuple[Any, Array]:
    """Return a matrix with a row for each distinct cell, and those cells."""
    distinct, rows = np.unique(cells, return_inverse=True)
    return sparse.csr_array((amounts, (rows, slots)), (len(distinct), n_slots)), distinct


@kernel
def _mark_pairs(records: Array, path: Array, marks: Array) -> None:
    """Mark, above the diagonal, the players that meet on some path."""
    for at in range(len(records)):
        depth, player = records[at].level - 1, records[at].player
        path[depth] = player
        for above in range(depth):
            if path[above] != player:
                marks[min(player, path[above]), max(player, path[above])] = 1
