"""Joins foreign trees into one table of nodes, in a forest's order. Their links are not trusted."""

from dataclasses import fields, replace

import numpy as np

from stagewise.importing.foreign import ForeignTree
from stagewise.jit import Array
from stagewise.model.validation import require
from stagewise.params.limits import MAX_NODES, require_within

_ARRAYS = [field.name for field in fields(ForeignTree) if field.name != "sets"]


def join_trees(trees: list[ForeignTree]) -> tuple[ForeignTree, Array]:
    """Return all the nodes that can be reached, and then each tree's first node and their number.

    Each tree is in level order, and its links count from its root. No bound is NaN.
    """
    sizes = np.array([len(tree.left) for tree in trees])
    require_within(int(sizes.sum()), MAX_NODES, "Its trees have {} nodes")
    for name in _ARRAYS:
        require(
            np.array([len(getattr(tree, name)) for tree in trees]) == sizes, "nodes are missing"
        )
    require(sizes > 0, "a tree is empty")
    roots, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(trees)), sizes)
    arrays = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in _ARRAYS}
    sets = {
        root + node: codes
        for root, tree in zip(roots.tolist(), trees, strict=True)
        for node, codes in tree.sets.items()
    }
    nodes = _without_open_bounds(ForeignTree(**arrays, sets=sets))
    order = _list_in_level_order(nodes, roots, owners)
    starts = np.searchsorted(owners[order], np.arange(len(trees) + 1))
    places = np.full(len(owners), -1)
    places[order] = np.arange(len(order))
    arrays = {name: getattr(nodes, name)[order] for name in _ARRAYS}
    is_split, owners = arrays["left"] != -1, owners[order]
    for side in "left", "right":
        children = places[roots[owners] + arrays[side] * is_split] - starts[owners]
        arrays[side] = np.where(is_split, children, -1)
    kept = {int(places[node]): codes for node, codes in sets.items() if places[node] >= 0}
    return ForeignTree(**arrays, sets=kept), starts


def _without_open_bounds(nodes: ForeignTree) -> ForeignTree:
    """Turn around each split that sends every number left, so that it sends none."""
    is_open = np.isnan(nodes.bound) & (nodes.left != -1)
    is_open[list(nodes.sets)] = False
    return replace(
        nodes,
        left=np.where(is_open, nodes.right, nodes.left),
        right=np.where(is_open, nodes.left, nodes.right),
        bound=np.where(np.isnan(nodes.bound), -np.inf, nodes.bound),
        missing_left=nodes.missing_left != is_open,
    )


def _list_in_level_order(nodes: ForeignTree, roots: Array, owners: Array) -> Array:
    """Go down all the trees a level at a time. XGBoost leaves pruned nodes among the others."""
    sizes, levels, n_reached = np.bincount(owners), [roots], len(roots)
    while len(splits := levels[-1][nodes.left[levels[-1]] != -1]):
        trees = owners[splits].repeat(2)
        children = np.column_stack([nodes.left[splits], nodes.right[splits]]).ravel()
        require(
            (children > 0) & (children < sizes[trees]), "a node's children are outside its tree"
        )
        levels.append(roots[trees] + children)
        n_reached += len(children)
        require(n_reached <= len(owners), "a node has several parents")
    reached = np.concatenate(levels)
    require(np.bincount(reached) <= 1, "a node has several parents")
    return reached[np.argsort(owners[reached], kind="stable")]
