"""Shrinks histograms for the network.

Their numbers are whole, and seldom need more than three bytes. So each vector of `LANES` is written
as a width in bytes, which is 0 if they are all zeros, and then as integers of that width.
"""

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.jit.intrinsics import read_long, to_integer, write_long
from stagewise.jit.vectors import LANES

_SPARE_BYTES = 8  # Every integer is written and read as a whole word.


def pack(histograms: Array) -> Array:
    """Return the bytes of some adjacent histograms."""
    packed = np.empty(histograms.nbytes + _SPARE_BYTES, np.uint8)
    return packed[: _pack(histograms.reshape(-1), packed)]


def add_packed(histograms: Array, packed: Array) -> None:
    """Add packed histograms to as many others."""
    _add_packed(histograms.reshape(-1), packed)


@kernel
def _pack(values: Array, packed: Array) -> int:
    at = 0
    for first in range(0, len(values), LANES):
        bits = 0
        for lane in range(LANES):
            bits |= to_integer(abs(values[np.uint64(first + lane)]))
        width = 0
        for byte in range(7):  # One bit is for the sign.
            width += 2 * bits >> 8 * byte > 0
        write_long(packed, at, width)
        for lane in range(LANES):
            write_long(packed, at + 1 + lane * width, to_integer(values[np.uint64(first + lane)]))
        at += 1 + LANES * width
    write_long(packed, at, 0)
    return at + _SPARE_BYTES


@kernel
def _add_packed(values: Array, packed: Array) -> None:
    at = 0
    for first in range(0, len(values), LANES):
        width = read_long(packed, at) & 255
        if width:
            unused = 64 - 8 * width
            for lane in range(LANES):
                word = read_long(packed, at + 1 + lane * width)
                values[np.uint64(first + lane)] += word << unused >> unused
        at += 1 + LANES * width
