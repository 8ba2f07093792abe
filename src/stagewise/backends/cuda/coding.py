"""Turns a table's values into bins on the GPU."""

import functools
from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.cuda.arguments import DeviceArray
from stagewise.backends.cuda.blocks import Place, own_items
from stagewise.backends.cuda.gpu import Gpu
from stagewise.data.coding import Coder, Search, find_code, locate
from stagewise.data.on_gpu import GpuArray
from stagewise.data.parted import AnyTable, each_part
from stagewise.data.table import DenseTable
from stagewise.jit import Array, routine
from stagewise.jit.intrinsics import read_like, widen
from stagewise.threads import Threads, blocks

NOT_DENSE = 'device="cuda" takes no sparse matrix. Make it dense, or use "cpu".'
_BLOCK_CELLS, _MOST_SENDERS = 2**22, 8


def encode_table(gpu: Gpu, coder: Coder, table: AnyTable, threads: Threads) -> DeviceArray:
    """Return the codes in the shape `(features, rows)`. Values pass through a block at a time."""
    codes = gpu.empty(coder.dtype, max(1, len(coder.columns)), table.n_rows)
    searches: dict[Any, Search] = {kind: gpu.put_each(own) for kind, own in coder.searches.items()}
    gpu.wait()
    sender_of = functools.cache(lambda worker: _Sender(coder, searches, codes))
    with threads.team(min(threads.size, _MOST_SENDERS)) as team:
        for rows, part in each_part(table):
            if not isinstance(part, DenseTable):
                raise ValueError(NOT_DENSE)
            pieces = [
                _Block(part, rows.start, matrix, pairs, own)
                for matrix, pairs in coder.by_matrix(part).items()
                for own in blocks(part.n_rows, -(-_BLOCK_CELLS // part.matrices[matrix].shape[1]))
            ]
            is_large = part.n_rows * len(codes) > _BLOCK_CELLS
            team.map(lambda piece, worker: sender_of(worker).encode(piece), pieces, is_large)
            for feature, found in coder.encode_large_integers(part, slice(None)):
                gpu.send(codes[feature][rows], found.astype(coder.dtype))
    return codes


class _Block(NamedTuple):
    """Some rows of one of a table's matrices."""

    table: DenseTable
    start: int
    """The position of the table's first row among all."""
    matrix: int
    pairs: Array
    rows: slice


class _Sender:
    """One thread's queue, and its room on the GPU for a block of values."""

    def __init__(self, coder: Coder, searches: dict[Any, Search], codes: DeviceArray) -> None:
        self._coder, self._searches, self._codes, self._gpu = coder, searches, codes, Gpu()
        self._columns = self._gpu.empty(np.int64, len(codes), 3)
        self._room = self._gpu.empty(np.uint8, 0)

    def encode(self, block: _Block) -> None:
        """Code a block, and wait for that."""
        gpu, (table, start, matrix, pairs, rows) = self._gpu, block
        if isinstance(whole := table.matrices[matrix], GpuArray):
            values = whole.floats(rows if table.selection is None else table.selection[rows])
            address = values.data.ptr
        else:
            values = self._coder.as_floats(table.read(matrix, rows))
            values = values if values.flags.forc else values.copy("K")
            if values.nbytes > self._room.nbytes:
                self._room = gpu.empty(np.uint8, values.nbytes)
            gpu.send(self._room, values)
            address = self._room.address
        gpu.send(self._columns, locate(address, values.strides, pairs))
        arrays = self._columns[: len(pairs)], self._searches[values.dtype], self._codes
        launch = gpu.bind(encode_rows, *arrays, start + rows.start, len(values))
        launch(gpu.count_blocks(len(values)))
        gpu.wait()


@routine
def encode_rows(
    at: Place, columns: Array, search: Search, codes: Array, start: int, n_rows: int
) -> None:
    """Code the `columns`, which are the triples of a `Plan`, into `codes[feature, start:]`."""
    for row in own_items(at, n_rows):
        for index in range(len(columns)):
            feature, address = columns[index, 0], columns[index, 1] + row * columns[index, 2]
            value = read_like(search.thresholds, address)
            codes[feature, start + row] = find_code(search, feature, value)


@routine
def copy_by_row(at: Place, codes: Array, by_row: Array, width: int) -> None:
    """Fill `by_row[slab, row]` with the bins of `width` features, eight to a word."""
    for row in own_items(at, codes.shape[1]):
        for first in range(0, len(by_row) * width, 8):
            word = 0
            for place in range(min(8, len(codes) - first)):
                word |= widen(codes[first + place, row]) << 8 * place
            by_row[first // width, row, first % width >> 3] = word
