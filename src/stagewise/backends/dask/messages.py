"""Compact encodings of what travels between workers: splits, trees and histograms.

A histogram of quantized gradients holds integers, which seldom need more than three bytes. So each
vector of `LANES` is packed as a width in bytes, 0 if all are zero, then integers of that width.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.jit.intrinsics import read_long, to_integer, write_long
from stagewise.jit.vectors import LANES
from stagewise.tree.nodes import SPLIT, GrowingTree

_SPLIT_FIELDS = "feature", "last_left", "left_levels", "missing_left"
_SPLIT_RECORD = np.dtype(
    [
        ("node", "i4"),
        ("left", "i4"),
        ("has_rows", "?"),
        *((name, SPLIT[name]) for name in _SPLIT_FIELDS),
    ]
)
_SPARE_BYTES = 8  # Every integer is written and read as a whole word.


class TreeUpdate(NamedTuple):
    """A finished tree, as it is added to the scores."""

    output: int
    """The first output that it adds to."""
    splits: bytes
    """From `encode_tree`."""
    values: Array
    """Shape (n_outputs of the tree, n_nodes)."""


def encode_splits(tree: GrowingTree, nodes: Array) -> bytes:
    """Return the splits of `nodes`, with only the fields that decide where a row goes."""
    splits = np.empty(len(nodes), _SPLIT_RECORD)
    splits["node"], splits["left"] = nodes, tree.nodes["left"][nodes]
    splits["has_rows"] = tree.nodes["has_rows"][splits["left"]]
    for name in _SPLIT_FIELDS:
        splits[name] = tree.splits[name][nodes]
    return splits.tobytes()


def decode_splits(tree: GrowingTree, encoded: bytes) -> Array:
    """Apply the `encoded` splits to `tree`, and return the nodes that were split."""
    splits = np.frombuffer(encoded, _SPLIT_RECORD)
    lefts, has_rows = tree.nodes["left"], tree.nodes["has_rows"]
    nodes, children = splits["node"], splits["left"] + np.array([[0], [1]])
    lefts[children], has_rows[children] = 0, splits["has_rows"]
    lefts[nodes] = splits["left"]
    for name in _SPLIT_FIELDS:
        tree.splits[name][nodes] = splits[name]
    return nodes


def encode_tree(tree: GrowingTree, size: int) -> bytes:
    """Return every split of `tree`, which has `size` nodes."""
    return encode_splits(tree, np.flatnonzero(tree.nodes["left"][:size]))


def decode_tree(tree: GrowingTree, encoded: bytes) -> int:
    """Overwrite `tree` with the result of `encode_tree`, and return its number of nodes."""
    tree.nodes["left"][0], tree.nodes["has_rows"][0] = 0, True
    return 1 + 2 * len(decode_splits(tree, encoded))


def pack(histograms: Array) -> Array:
    """Return the contiguous `histograms` as bytes."""
    packed = np.empty(histograms.nbytes + _SPARE_BYTES, np.uint8)
    return packed[: _pack(histograms.reshape(-1), packed)]


def add_packed(histograms: Array, packed: Array) -> Array:
    """Add the result of `pack` to `histograms`, in place, and return them."""
    _add_packed(histograms.reshape(-1), packed)
    return histograms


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
