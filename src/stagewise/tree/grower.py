"""The growth policy: which nodes are split next, and whose histograms are built or kept.

Nodes with a split worth making wait in a queue. Best-first growth takes the one with the highest
gain. Otherwise order does not matter, so the newest are taken many at a time, which keeps few
histograms alive however deep the tree is.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.hashing import random_bits, random_fraction
from stagewise.tree.nodes import GrowingTree
from stagewise.tree.splitting import CUT_PLACES, SplitRules, outranks, settle

BATCH_NODES = 64
MAX_SEARCHES = 4 * BATCH_NODES
"""Each node of a batch gives up to two jobs, and each job has room for two searches."""

COUNTERS = np.dtype([(name, "i8") for name in ("nodes", "queued", "free", "batch", "requests")])


class Limits(NamedTuple):
    """Bounds on a tree's shape, and on the histograms held while it grows."""

    depth: int
    leaves: int
    best_first: bool
    features_per_node: int
    random_cuts: bool
    min_rows_to_keep: int
    """From this size on, subtraction repays the cost of keeping a node's histogram."""
    min_rows_to_share: int
    """From this size on, several threads build a node's histogram, in a slot."""
    slots_per_batch: int


class GrowerState(NamedTuple):
    """The state of the tree being grown."""

    tree: GrowingTree
    limits: Limits
    counters: Array
    queue: Array
    """A binary heap of nodes."""
    free_slots: Array
    batch: Array
    """The nodes whose rows are to be split."""
    requests: Array
    """Pairs of nodes to search: one summed from its rows, and its sibling by subtraction or -1."""
    usable: Array
    """For each place in `requests` and feature, 0 if its node may not use it, or a random cut."""
    groups: Array
    """`Features.groups`."""
    open_groups: Array
    """For each node, the interaction groups that hold every feature on the path to it."""
    candidates: Array
    """For each place in `requests`, the best split that each task found."""


@inline
def _precedes(grower: GrowerState, first: int, second: int) -> bool:
    if not grower.limits.best_first:
        return first > second
    gain, other = grower.tree.splits[first].gain, grower.tree.splits[second].gain
    return gain > other or (gain == other and first < second)


@inline
def _push(grower: GrowerState, node: int) -> None:
    queue, counters = grower.queue, grower.counters[0]
    place = counters.queued
    counters.queued += 1
    while place and _precedes(grower, node, queue[(place - 1) // 2]):
        queue[place], place = queue[(place - 1) // 2], (place - 1) // 2
    queue[place] = node


@inline
def _pop(grower: GrowerState) -> int:
    queue, counters = grower.queue, grower.counters[0]
    counters.queued -= 1
    top, last, place = queue[0], queue[counters.queued], 0
    while 2 * place + 1 < counters.queued:
        child = 2 * place + 1
        child += child + 1 < counters.queued and _precedes(grower, queue[child + 1], queue[child])
        if _precedes(grower, last, queue[child]):
            break
        queue[place], place = queue[child], child
    queue[place] = last
    return top


@inline
def _release(free_slots: Array, counters: Record, node: Record) -> None:
    if node.slot >= 0:
        free_slots[counters.free], node.slot = node.slot, -1
        counters.free += 1


@inline
def _worth_keeping(limits: Limits, node: Record) -> bool:
    return node.count >= limits.min_rows_to_keep and node.depth + 1 < limits.depth


@inline
def _mark_open(groups: Array, open_groups: Array, usable: Array) -> int:
    """Mark the features that are in a group that is still open, and count them."""
    count = 0
    for feature in range(len(usable)):
        usable[feature] = 0
    for word in range(len(groups)):
        for feature in range(len(usable) if open_groups[word] else 0):
            is_new = (groups[word, feature] & open_groups[word] != 0) & (usable[feature] == 0)
            usable[feature], count = usable[feature] + is_new, count + is_new
    return count


@routine
def add_job(grower: GrowerState, built: int, derived: int, n_features: int) -> None:
    """Ask for a node's histogram, and for a search of it and of the sibling derived from it."""
    counters, limits, nodes = grower.counters[0], grower.limits, grower.tree.nodes
    if nodes[built].count >= limits.min_rows_to_share or _worth_keeping(limits, nodes[built]):
        counters.free -= 1
        nodes[built].slot = grower.free_slots[counters.free]
    place = 2 * counters.requests
    grower.requests[place], grower.requests[place + 1] = built, derived
    counters.requests += 1
    for search in range(place, place + 1 + (derived >= 0)):
        usable, index = grower.usable[search, :n_features], grower.requests[search]
        wanted, offered, key = limits.features_per_node, n_features, nodes[index].key
        if len(grower.groups):
            offered = _mark_open(grower.groups, grower.open_groups[index], usable)
            wanted = -(-wanted * offered // n_features)
        for feature in range(n_features if wanted < offered or limits.random_cuts else 0):
            is_open = usable[feature] > 0 or not len(grower.groups)
            taken = is_open & (random_fraction(key, feature) * offered < wanted)  # Selection.
            usable[feature] = taken * (1 + random_bits(key, feature) % CUT_PLACES)
            wanted, offered = wanted - taken, offered - is_open


@inline
def plant_root(
    grower: GrowerState, count: int, key: int, n_features: int, rules: SplitRules
) -> None:
    """Begin a new tree, and ask for a search of its root if that has rows enough."""
    counters, root = grower.counters[0], grower.tree.nodes[0]
    counters.nodes, counters.queued, counters.batch, counters.requests = 1, 0, 0, 0
    counters.free = len(grower.free_slots)
    for place in range(counters.free):
        grower.free_slots[place] = counters.free - 1 - place
    root.gradient, root.hessian, root.count, root.key = 0.0, 0.0, count, key
    root.left, root.depth, root.slot, root.has_rows, root.varies = 0, 0, -1, True, False
    root.lowest, root.highest = -np.inf, np.inf
    for word in range(len(grower.groups)):
        grower.open_groups[0, word] = -1
    if count >= rules.rows_to_split and n_features:
        add_job(grower, 0, -1, n_features)


@inline
def queue_splits(
    grower: GrowerState, n_candidates: int, rules: SplitRules, features: Features
) -> None:
    """Queue each searched node whose best split is worth making."""
    counters = grower.counters[0]
    for search in range(2 * counters.requests):
        index = grower.requests[search]
        if index < 0:
            continue
        found, winner = grower.candidates[search], 0
        for other in range(1, n_candidates):
            if outranks(found[other].gain, found[other].feature, found[winner], features):
                winner = other
        grower.tree.splits[index] = found[winner]
        node = grower.tree.nodes[index]
        worthwhile = settle(grower.tree.splits[index], node, rules, features)
        if worthwhile:
            _push(grower, index)
        # Two slots stay free, for the children of a node that had to give its own up.
        if not (worthwhile and _worth_keeping(grower.limits, node) and counters.free >= 2):
            _release(grower.free_slots, counters, node)


@inline
def _make_children(grower: GrowerState, index: int, left: int) -> None:
    parent, split = grower.tree.nodes[index], grower.tree.splits[index]
    parent.left = left
    for side in range(2):
        child, order = grower.tree.nodes[left + side], split.direction * (2 * side - 1)
        child.gradient = parent.gradient - split.left_gradient if side else split.left_gradient
        child.hessian = parent.hessian - split.left_hessian if side else split.left_hessian
        child.count = parent.count - split.left_count if side else split.left_count
        child.key, child.depth = random_bits(parent.key, -1 - side), parent.depth + 1
        child.left, child.slot, child.has_rows = 0, -1, False
        child.lowest = split.middle if order > 0 else parent.lowest
        child.highest = split.middle if order < 0 else parent.highest
        for word in range(len(grower.groups)):
            still_open = grower.open_groups[index, word] & grower.groups[word, split.feature]
            grower.open_groups[left + side, word] = still_open


@inline
def next_batch(grower: GrowerState, n_features: int, rows_to_split: int) -> None:
    """Split queued nodes until some have children to search. No batch means the tree is done."""
    counters, limits, nodes = grower.counters[0], grower.limits, grower.tree.nodes
    counters.batch = counters.requests = 0
    max_nodes = 2 * limits.leaves - 1
    most_batch = 1 if limits.best_first else BATCH_NODES
    least_free = max(2, counters.free - limits.slots_per_batch + 1) if len(grower.free_slots) else 0
    while counters.queued and counters.nodes < max_nodes and counters.batch < most_batch:
        if counters.batch and counters.free < least_free:
            break
        index, left = _pop(grower), counters.nodes
        _make_children(grower, index, left)
        counters.nodes += 2
        smaller = left + (nodes[left + 1].count < nodes[left].count)
        parent, larger = nodes[index], 2 * left + 1 - smaller
        full = counters.nodes == max_nodes or parent.depth + 1 == limits.depth
        if full or nodes[larger].count < rows_to_split:
            _release(grower.free_slots, counters, parent)
            continue
        nodes[smaller].has_rows = nodes[larger].has_rows = True
        grower.batch[counters.batch] = index
        counters.batch += 1
        nodes[larger].slot, parent.slot = parent.slot, -1
        subtracts = nodes[larger].slot >= 0
        if subtracts or nodes[smaller].count >= rows_to_split:
            add_job(grower, smaller, larger if subtracts else -1, n_features)
        if not subtracts:
            add_job(grower, larger, -1, n_features)
