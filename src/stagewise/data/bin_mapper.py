"""Maps values to bin numbers, or *codes*, for training and for prediction.

Values are compared in their own dtype and read where they lie, without a copy of the table.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from stagewise.data.table import LookupMatrix, SparseTable, Table
from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.intrinsics import prefetch_at, read_like
from stagewise.jit.vectors import (
    SPREAD_LANES,
    count_true,
    load_sixteen,
    load_spread,
    ones_where,
    store_narrowed,
)

_TILE_ROWS, _MAX_LINEAR_SEARCH = 128, 48

ReadPlan = list[tuple[int | np.dtype, Array]]
"""Where a table holds the features. An entry is one of:

- a matrix that must be copied or looked up: its number, and rows of (feature, column in it);
- a dtype that is read in place, and rows of (feature, address, stride);
- for a sparse table: 0, and each column's feature or -1.
"""


class SearchTrees(NamedTuple):
    """A 16-way search tree over each feature's thresholds, searched with SIMD comparisons.

    A tree's last level holds all the thresholds, and each level above holds every 16th of the next.
    Levels are padded with NaN, which no value reaches.
    """

    thresholds: Array
    """Every level of every tree, end to end."""
    level_starts: Array
    """(n_levels + 1,): where each level begins in `thresholds`."""
    first_levels: Array
    """(n_features + 1,): each feature's top level."""
    sizes: Array
    """(n_features,): each feature's number of thresholds."""


class BinMapper:
    """Bins a table's `columns`, given the ascending `thresholds` of each.

    A missing value has code 0. Any other has 1 plus the number of thresholds that it reaches.
    """

    def __init__(self, columns: list[int], thresholds: Sequence[Array]) -> None:
        self.columns, self._thresholds = columns, thresholds
        self.dtype = np.dtype(np.uint8 if max(map(len, thresholds), default=0) < 255 else np.uint32)
        self._large_integers = [at for at, cuts in enumerate(thresholds) if cuts.dtype.kind != "f"]
        self._lookups: dict[int, tuple[Array, Array]] = {}
        """By its first feature, the values of a `LookupMatrix` and their codes."""
        search = _build_search(
            [cuts if cuts.dtype.kind == "f" else cuts[:0] for cuts in thresholds]
        )
        self.searches = {
            np.dtype(np.float64): search,
            np.dtype(np.float32): search._replace(thresholds=_round_up(search.thresholds)),
        }

    def plan(self, table: Table) -> ReadPlan:
        """Work out once where `table` holds the features."""
        if isinstance(table, SparseTable):
            features = np.full(table.n_columns, -1, np.int64)
            features[self.columns] = np.arange(len(self.columns))
            return [(0, features)]
        by_matrix, in_place, plan = defaultdict(list), defaultdict[Any, list[Any]](list), []
        for feature, column in enumerate(self.columns):
            matrix, position = table.places[column]
            by_matrix[matrix].append((feature, position))
        for matrix, listed in by_matrix.items():
            values = table.matrices[matrix]
            if table.selection is None and self._is_ready(values):
                in_place[values.dtype] += _locate(values, listed)
            else:
                plan.append((matrix, np.array(listed, np.int64)))
        return [*plan, *((dtype, np.array(found, np.int64)) for dtype, found in in_place.items())]

    def _is_ready(self, values: Array | LookupMatrix) -> TypeGuard[Array]:
        if not isinstance(values, np.ndarray) or np.ma.isMaskedArray(values):
            return False
        return values.dtype in self.searches

    def encode(self, table: Table, plan: ReadPlan, rows: slice, codes: Array, start: int) -> None:
        """Write the codes of `rows` to `codes[:, start:]`, which has a row for each feature."""
        if isinstance(table, SparseTable):
            self._encode_sparse(table, plan[0][1], rows, codes[:, start:])
            return
        first, stop, _ = rows.indices(table.n_rows)
        for source, columns in plan:
            if isinstance(source, np.dtype):
                _encode(columns, first, stop, self.searches[source], codes, start)
                continue
            if isinstance(matrix := table.matrices[source], LookupMatrix):
                entries = matrix.entries[rows if table.selection is None else table.selection[rows]]
                _look_up(self._code_entries(matrix, columns), columns, entries, codes, start)
            else:
                self._encode_matrix(table.read(source, rows), columns, codes, start)
        for feature in self._large_integers:  # No float can hold their thresholds.
            values = table.column(self.columns[feature], rows)
            found = _encode_large_integers(values, self._thresholds[feature])
            codes[feature, start : start + len(found)] = found

    def _encode_sparse(self, table: SparseTable, places: Array, rows: slice, codes: Array) -> None:
        entries = table.by_row[rows].tocoo()
        features = places[entries.col]
        used = np.flatnonzero(features >= 0)
        found, absent = self.encode_entries(features[used], entries.data[used]), self.zero_codes
        if table.absent_is_missing is not None:
            absent = absent * ~table.absent_is_missing[self.columns]
        codes[:, : entries.shape[0]] = absent[:, np.newaxis]
        codes[features[used], entries.row[used]] = found

    def _encode_matrix(self, values: Array, pairs: Array, codes: Array, start: int) -> None:
        if not self._is_ready(values):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        columns = np.array(_locate(values, pairs.tolist()), np.int64)
        _encode(columns, 0, len(values), self.searches[values.dtype], codes, start)

    def _code_entries(self, matrix: LookupMatrix, pairs: Array) -> Array:
        """Return every entry's code for each of some `pairs` of (feature, column in `matrix`)."""
        known = self._lookups.get(first := int(pairs[0, 0]))
        if known is None or known[0] is not matrix.values:
            codes = np.empty((len(pairs), matrix.values.shape[1]), self.dtype)
            for at, (feature, column) in enumerate(pairs.tolist()):
                values = matrix.values[column]
                codes[at] = self.encode_entries(np.full(len(values), feature), values)
            self._lookups[first] = known = matrix.values, codes
        return known[1]

    def encode_entries(self, features: Array, values: Array) -> Array:
        """Return the code of each `values[i]` in feature `features[i]`."""
        codes, search = np.empty(len(values), np.uint32), self.searches[np.dtype(np.float64)]
        _encode_entries(features.astype(np.int64), values.astype(np.float64), search, codes)
        for feature in self._large_integers:
            selected = features == feature
            codes[selected] = _encode_large_integers(values[selected], self._thresholds[feature])
        return codes

    @property
    def float_search(self) -> SearchTrees | None:
        """The search trees for float64 values, or None if a threshold does not fit that type."""
        return None if self._large_integers else self.searches[np.dtype(np.float64)]

    @cached_property
    def zero_codes(self) -> Array:
        return self.encode_entries(np.arange(len(self.columns)), np.zeros(len(self.columns)))


def _build_search(thresholds: Sequence[Array]) -> SearchTrees:
    levels, first_levels = [], [0]
    for cuts in thresholds:
        for height in range(max(1, (len(cuts).bit_length() - 1) // 4), -1, -1):
            levels.append(cuts[16**height - 1 :: 16**height])
        first_levels.append(len(levels))
    starts = np.cumsum([0, *((len(level) | 15) + 1 for level in levels)], dtype=np.int64)
    joined = np.full(starts[-1], np.nan)
    for start, level in zip(starts.tolist(), levels, strict=False):
        joined[start : start + len(level)] = level
    sizes = np.array(list(map(len, thresholds)), np.int64)
    return SearchTrees(joined, starts, np.array(first_levels, np.int64), sizes)


def _round_up(thresholds: Array) -> Array:
    """Return the float32 thresholds that split float32 values exactly as `thresholds` do."""
    with np.errstate(all="ignore"):
        rounded = thresholds.astype(np.float32)
        return np.where(rounded < thresholds, np.nextafter(rounded, np.float32(np.inf)), rounded)


def _encode_large_integers(column: Array, thresholds: Array) -> Array:
    values = np.asarray(column)
    missing = np.ma.getmaskarray(column) | np.isnan(values)
    if values.dtype != thresholds.dtype:  # Only Python compares large integers and floats exactly.
        values, thresholds = np.where(missing, 0, values).astype(object), thresholds.astype(object)
    return np.where(missing, 0, np.searchsorted(thresholds, values, side="right") + 1)


def _locate(matrix: Array, pairs: Iterable[Sequence[int]]) -> list[tuple[int, int, int]]:
    """Turn `pairs` of (feature, column) in `matrix` into the triples of a `ReadPlan`."""
    start, (stride, step) = matrix.ctypes.data, matrix.strides
    return [(feature, start + column * step, stride) for feature, column in pairs]


@kernel
def _encode(
    columns: Array, start: int, stop: int, search: SearchTrees, codes: Array, place: int
) -> None:
    # A tile of rows stays in the cache while its columns are read.
    for first in range(start, stop, _TILE_ROWS):
        for index in range(len(columns)):
            feature, stride = columns[index, 0], columns[index, 2]
            address, size = columns[index, 1] + first * stride, min(_TILE_ROWS, stop - first)
            out = codes[feature, place + first - start :]
            # Neighbouring columns share their cache lines, and so the work of fetching them.
            for row in range(_TILE_ROWS + index % 4, 2 * _TILE_ROWS, 4):
                prefetch_at(address + row * stride)
            n_vectorised = size & -SPREAD_LANES if search.sizes[feature] < 256 else 0
            _encode_vectors(search, feature, address, stride, out[:n_vectorised])
            for row in range(n_vectorised, size):
                value = read_like(search.thresholds, address + row * stride)
                out[row] = find_bin(search, feature, value)


@routine
def _encode_vectors(
    search: SearchTrees, feature: int, address: int, stride: int, codes: Array
) -> None:
    """Bin `len(codes)` values, a multiple of `SPREAD_LANES`, with a search tree of two levels.

    The top level is compared with a vector of values at once. So is every threshold, if few.
    """
    thresholds, size, top = search.thresholds, search.sizes[feature], search.first_levels[feature]
    is_short, leaves = size <= _MAX_LINEAR_SEARCH, search.level_starts[top + 1]
    first = leaves if is_short else search.level_starts[top]
    for row in range(0, len(codes), SPREAD_LANES):
        values = load_spread(thresholds, address + row * stride, stride)
        present = ones_where(values == values)
        reached = present & 0
        for place in range(first, first + (size if is_short else size // 16)):
            reached = reached + ones_where(values >= thresholds[np.uint64(place)])
        store_narrowed(codes, row, (reached << (0 if is_short else 4)) + present)
    for row in range(0 if is_short else len(codes)):
        value, code = read_like(thresholds, address + row * stride), codes[row]
        codes[row] = code + count_true(load_sixteen(thresholds, leaves + (code & 240)) <= value)


@kernel
def _look_up(by_entry: Array, pairs: Array, entries: Array, codes: Array, place: int) -> None:
    for index in range(len(pairs)):
        known, out = by_entry[index], codes[pairs[index, 0], place:]
        for row in range(len(entries)):
            out[row] = known[np.uint64(entries[row])]


@kernel
def _encode_entries(features: Array, values: Array, search: SearchTrees, codes: Array) -> None:
    for entry in range(len(values)):
        codes[entry] = find_bin(search, features[entry], values[entry])


@inline
def find_bin(search: SearchTrees, feature: int, value: float) -> int:
    """Return the code of `value` in `feature`."""
    reached = 0
    for level in range(search.first_levels[feature], search.first_levels[feature + 1]):
        node = search.level_starts[np.uint64(level)] + 16 * reached
        reached = 16 * reached + count_true(load_sixteen(search.thresholds, node) <= value)
    return reached + (value == value)
