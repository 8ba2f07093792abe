"""Turns values into bin numbers, for training and for prediction, at the values' own precision."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stagewise.data.table import Table
from stagewise.jit import Array, kernel
from stagewise.jit.intrinsics import read_like
from stagewise.jit.vectors import count_true, load_sixteen

BYTE_THRESHOLDS = 254
_SEARCH_SIZE = 16 + 256
_TILE_ROWS = 128


class Coder:
    """Codes some of a table's columns: 0 if missing, else one more than the thresholds reached."""

    def __init__(self, columns: Sequence[int], thresholds: Sequence[Array]) -> None:
        self.columns, self.thresholds = columns, thresholds
        self.dtype = np.min_scalar_type(max(map(len, thresholds), default=0) + 1)
        self._is_quick = [
            self.dtype == np.uint8 and values.dtype.kind == "f" for values in thresholds
        ]
        # A two-level search tree a column: every 16th threshold, then all. NaN is never reached.
        search = np.full((len(columns), _SEARCH_SIZE), np.nan)
        for feature, values in enumerate(thresholds):
            if self._is_quick[feature]:
                search[feature, 16 : 16 + len(values)] = values
        search[:, :16] = search[:, 31::16]
        self._searches = {np.dtype(np.float64): search, np.dtype(np.float32): _round_up(search)}

    def plan(self, table: Table) -> list[tuple[int, Array]]:
        """Pair each of the table's matrices with its quick features and their positions in it."""
        found = defaultdict(list)
        for feature, column in enumerate(self.columns):
            if self._is_quick[feature]:
                matrix, position = table.locate(column)
                found[matrix].append((feature, position))
        return [(matrix, np.array(pairs, np.int64)) for matrix, pairs in found.items()]

    def encode(
        self, table: Table, plan: list[tuple[int, Array]], rows: slice, codes: Array, start: int
    ) -> None:
        """Write the codes of some rows to `codes[feature, start:]`."""
        for matrix, pairs in plan:
            values = table.read(matrix, rows)
            if np.ma.isMaskedArray(values) or values.dtype not in self._searches:
                values = np.ma.filled(values.astype(np.float64), np.nan)
            search, address = self._searches[values.dtype], values.ctypes.data
            _encode_bytes(address, values.strides, len(values), pairs, search, codes, start)
        for feature, is_quick in enumerate(self._is_quick):
            if not is_quick:
                values = table.column(self.columns[feature], rows)
                found = _encode_column(values, self.thresholds[feature])
                codes[feature, start : start + len(found)] = found


def _round_up(thresholds: Array) -> Array:
    """Return the float32 thresholds that part float32 values exactly as these do."""
    with np.errstate(all="ignore"):
        rounded = thresholds.astype(np.float32)
        return np.where(rounded < thresholds, np.nextafter(rounded, np.float32(np.inf)), rounded)


def _encode_column(column: Array, thresholds: Array) -> Array:
    values = np.asarray(column)
    missing = np.ma.getmaskarray(column) | np.isnan(values)
    if thresholds.dtype.kind == "f":
        values = values.astype(np.float64)
    elif (
        values.dtype != thresholds.dtype
    ):  # Only Python compares large integers and floats exactly.
        values, thresholds = np.where(missing, 0, values).astype(object), thresholds.astype(object)
    return np.where(missing, 0, np.searchsorted(thresholds, values, side="right") + 1)


@kernel
def _encode_bytes(
    address: int,
    strides: tuple[int, ...],
    n_rows: int,
    pairs: Array,
    search: Array,
    codes: Array,
    start: int,
) -> None:
    for first in range(0, n_rows, _TILE_ROWS):  # A tile stays in cache while its columns are read.
        for index in range(len(pairs)):
            feature, column = pairs[index, 0], address + pairs[index, 1] * strides[1]
            tree = feature * _SEARCH_SIZE
            pivots = load_sixteen(search, tree)
            for row in range(first, min(first + _TILE_ROWS, n_rows)):
                value = read_like(search, column + row * strides[0])
                reached = 16 * count_true(pivots <= value)
                reached += count_true(load_sixteen(search, tree + 16 + reached) <= value)
                codes[np.uint64(feature), np.uint64(start + row)] = reached + (value == value)
