"""Splits as messages: only what decides where a row goes."""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array
from stagewise.tree.nodes import SPLIT, GrowingTree

_OF_SPLIT = "feature", "last_left", "left_levels", "missing_left"
_ROUTE = np.dtype(
    [("node", "i4"), ("left", "i4"), ("parts_rows", "?"), *((own, SPLIT[own]) for own in _OF_SPLIT)]
)


class Addition(NamedTuple):
    """A finished tree, as it is added to the scores."""

    output: int
    routes: bytes
    values: Array
    """For each output from that one on, and each node."""


def write_routes(tree: GrowingTree, nodes: Array) -> bytes:
    """Describe the splits of some nodes."""
    routes = np.empty(len(nodes), _ROUTE)
    routes["node"], routes["left"] = nodes, tree.nodes["left"][nodes]
    routes["parts_rows"] = tree.nodes["has_rows"][routes["left"]]
    for name in _OF_SPLIT:
        routes[name] = tree.splits[name][nodes]
    return routes.tobytes()


def read_routes(tree: GrowingTree, written: bytes) -> Array:
    """Make some splits, whose other children are then leaves. Return the nodes that were split."""
    routes, lefts, has_rows = np.frombuffer(written, _ROUTE), *_links(tree)
    nodes, children = routes["node"], routes["left"] + np.array([[0], [1]])
    lefts[children], has_rows[children] = 0, routes["parts_rows"]
    lefts[nodes] = routes["left"]
    for name in _OF_SPLIT:
        tree.splits[name][nodes] = routes[name]
    return nodes


def write_tree(tree: GrowingTree, size: int) -> bytes:
    """Describe every split of a tree of so many nodes."""
    return write_routes(tree, np.flatnonzero(tree.nodes["left"][:size]))


def read_tree(tree: GrowingTree, written: bytes) -> int:
    """Replace a tree by one that was written whole, and count its nodes."""
    lefts, has_rows = _links(tree)
    lefts[0], has_rows[0] = 0, True
    return 1 + 2 * len(read_routes(tree, written))


def _links(tree: GrowingTree) -> tuple[Array, Array]:
    return tree.nodes["left"], tree.nodes["has_rows"]
