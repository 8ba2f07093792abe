"""The tree grower: which nodes are split next, and whose histograms are built or kept.

Nodes with a split worth making wait in a heap. Leaf-wise (best-first) growth, as in LightGBM, takes
the node with the highest gain. With no limit on leaves the order cannot change the tree, so the
newest nodes are taken in batches, which keeps few histograms alive however deep the tree is.

Only the smaller child's histogram is built from rows. The larger child's comes from histogram
subtraction, if the parent's was kept in the histogram pool.

The grower touches no rows. A back end calls `start_tree`, and then repeats these steps for as long
as there are `requests`:

1. Partition the rows of the nodes in `batch`, build the histograms in `requests`, and search them
   into `candidates`.
2. Call `queue_splits` and `next_batch`.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.jit import Array, Record, by_reference, inline, routine
from stagewise.jit.hashing import random_bits, random_fraction
from stagewise.tree.nodes import GrowingTree
from stagewise.tree.splitting import N_RANDOM_CUTS, SplitRules, finalize_split, is_better

BATCH_NODES = 64
MAX_SEARCHES = 4 * BATCH_NODES
"""Each node of a batch makes up to two requests, and each request names up to two nodes."""
_TREE_DRAW = -3
"""A node's key seeds its own features from index 0 up, and its children at -1 and -2."""

COUNTERS = np.dtype([(name, "i8") for name in ("nodes", "queued", "free", "batch", "requests")])
"""The used lengths of a grower's `tree.nodes`, `heap`, `free_slots`, `batch` and `requests`."""


@by_reference
class GrowthRules(NamedTuple):
    """The limits on a tree's shape, and how it and its nodes sample features."""

    max_depth: int
    max_leaves: int
    leaf_wise: bool
    features_per_tree: int
    features_per_node: int
    """Of the tree's features."""
    random_cuts: bool
    features_per_level: int
    """In a symmetric tree, whose nodes have no features of their own. In any other it is 0."""


@by_reference
class HistogramPool(NamedTuple):
    """Which nodes' histograms a back end stores, each in a *slot*. No tree depends on this."""

    min_rows_to_keep: int
    """From this size on, histogram subtraction repays the cost of keeping a node's histogram."""
    min_rows_to_share: int
    """From this size on, several threads build a node's histogram, so it needs a slot."""
    slots_per_batch: int
    max_slots: int


@by_reference
class GrowerState(NamedTuple):
    """The state of the tree being grown."""

    tree: GrowingTree
    rules: GrowthRules
    pool: HistogramPool
    counters: Array
    """(1,) of `COUNTERS`."""
    heap: Array
    """(max_leaves,): a binary heap of the nodes that wait to be split."""
    free_slots: Array
    """(n_slots,): a stack of the pool's unused slots."""
    batch: Array
    """(BATCH_NODES,): the nodes whose rows are to be partitioned."""
    requests: Array
    """(MAX_SEARCHES,): pairs of a node to build from rows, and its sibling to subtract or -1."""
    in_tree: Array
    """(n_features,): 1 for the features that were sampled for this tree, and 0 for the rest."""
    usable: Array
    """(MAX_SEARCHES, n_groups * LANES): 0 if that node may not use a feature, else a random cut."""
    interactions: Array
    """`Features.interactions`."""
    open_interactions: Array
    """(max_nodes, n_words): the interaction constraints that include every feature on the path."""
    candidates: Array
    """(MAX_SEARCHES, max_spans) of `SPLIT`: that node's best split in each span of features."""


@inline
def start_tree(
    grower: GrowerState, n_rows: int, key: int, n_features: int, rules: SplitRules
) -> None:
    """Begin a tree on `n_rows` sampled rows, and request the root's histogram if it can split."""
    counters, root = grower.counters[0], grower.tree.nodes[0]
    counters.nodes, counters.queued, counters.batch, counters.requests = 1, 0, 0, 0
    counters.free = len(grower.free_slots)
    for index in range(counters.free):
        grower.free_slots[index] = counters.free - 1 - index
    root.gradient, root.hessian, root.count, root.key = 0.0, 0.0, n_rows, key
    root.left, root.depth, root.slot, root.has_rows, root.varies = 0, 0, -1, True, False
    root.lower_bound, root.upper_bound = -np.inf, np.inf
    for word in range(len(grower.interactions)):
        grower.open_interactions[0, word] = -1
    n_wanted, tree_key = grower.rules.features_per_tree, random_bits(key, _TREE_DRAW)
    for feature in range(n_features if n_wanted < n_features else 0):
        taken = random_fraction(tree_key, feature) * (n_features - feature) < n_wanted
        grower.in_tree[feature], n_wanted = taken, n_wanted - taken
    if n_rows >= rules.min_samples_split and n_features:
        _request_histogram(grower, 0, -1, n_features)


@inline
def queue_splits(grower: GrowerState, n_spans: int, rules: SplitRules, features: Features) -> None:
    """Take each searched node's best of `n_spans` candidates, and queue it if worth making."""
    counters = grower.counters[0]
    for search in range(0 if grower.rules.features_per_level else 2 * counters.requests):
        index = grower.requests[search]
        if index < 0:
            continue
        candidates, best = grower.candidates[search], 0
        for span in range(1, n_spans):
            if is_better(
                candidates[span].gain, candidates[span].feature, candidates[best], features
            ):
                best = span
        grower.tree.splits[index] = candidates[best]
        node = grower.tree.nodes[index]
        worthwhile = finalize_split(grower.tree.splits[index], node, rules, features)
        if worthwhile:
            push_node(grower, index)
        # Two slots stay free, for the children of a node that had to give up its slot.
        if not (worthwhile and _is_worth_keeping(grower, node) and counters.free >= 2):
            release_slot(grower.free_slots, counters, node)


@inline
def next_batch(grower: GrowerState, n_features: int, min_samples_split: int) -> None:
    """Split queued nodes until some have children to search. An empty batch ends the tree."""
    counters, rules, nodes = grower.counters[0], grower.rules, grower.tree.nodes
    counters.batch = counters.requests = 0
    max_nodes, max_batch = 2 * rules.max_leaves - 1, 1 if rules.leaf_wise else BATCH_NODES
    min_free = max(2, counters.free - grower.pool.slots_per_batch + 1)
    min_free = min_free if len(grower.free_slots) else 0
    while counters.queued and counters.nodes < max_nodes and counters.batch < max_batch:
        if counters.batch and counters.free < min_free:
            break
        index, left = _pop(grower), counters.nodes
        _make_children(grower, index, left)
        counters.nodes += 2
        smaller = left + (nodes[left + 1].count < nodes[left].count)
        parent, larger = nodes[index], 2 * left + 1 - smaller
        at_limit = counters.nodes == max_nodes or parent.depth + 1 == rules.max_depth
        if at_limit or nodes[larger].count < min_samples_split:
            release_slot(grower.free_slots, counters, parent)
            continue
        nodes[smaller].has_rows = nodes[larger].has_rows = True
        grower.batch[counters.batch] = index
        counters.batch += 1
        nodes[larger].slot, parent.slot = parent.slot, -1
        subtracts = nodes[larger].slot >= 0
        if subtracts or nodes[smaller].count >= min_samples_split:
            _request_histogram(grower, smaller, larger if subtracts else -1, n_features)
        if not subtracts:
            _request_histogram(grower, larger, -1, n_features)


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
        child.lower_bound = split.middle if order > 0 else parent.lower_bound
        child.upper_bound = split.middle if order < 0 else parent.upper_bound
        for word in range(len(grower.interactions)):
            kept = grower.open_interactions[index, word] & grower.interactions[word, split.feature]
            grower.open_interactions[left + side, word] = kept


@routine
def _request_histogram(grower: GrowerState, built: int, sibling: int, n_features: int) -> None:
    """Request a search of the node `built` and of any `sibling`, and sample their features."""
    counters, rules, nodes = grower.counters[0], grower.rules, grower.tree.nodes
    if nodes[built].count >= grower.pool.min_rows_to_share or _is_worth_keeping(
        grower, nodes[built]
    ):
        counters.free -= 1
        nodes[built].slot = grower.free_slots[counters.free]
    first = 2 * counters.requests
    grower.requests[first], grower.requests[first + 1] = built, sibling
    counters.requests += 1
    allows_all = rules.features_per_tree == n_features and not len(grower.interactions)
    for search in range(first, first + 1 + (sibling >= 0)):
        usable, index = grower.usable[search, :n_features], grower.requests[search]
        n_wanted, n_allowed, key = rules.features_per_node, n_features, nodes[index].key
        if not allows_all:
            n_allowed = _mark_allowed(grower, grower.open_interactions[index], usable)
            n_wanted = -(-n_wanted * n_allowed // rules.features_per_tree)
        # Selection sampling (Knuth's Algorithm S) takes exactly `n_wanted` features in one pass.
        for feature in range(n_features if n_wanted < n_allowed or rules.random_cuts else 0):
            is_allowed = usable[feature] > 0 or allows_all
            taken = is_allowed & (random_fraction(key, feature) * n_allowed < n_wanted)
            usable[feature] = taken * (1 + random_bits(key, feature) % N_RANDOM_CUTS)
            n_wanted, n_allowed = n_wanted - taken, n_allowed - is_allowed


@inline
def _mark_allowed(grower: GrowerState, still_open: Array, usable: Array) -> int:
    """Set `usable` to 1 for the tree's features in any `still_open` constraint, and count them."""
    interactions, count = grower.interactions, 0
    for feature in range(len(usable)):
        usable[feature] = len(interactions) == 0
    for word in range(len(interactions)):
        for feature in range(len(usable) if still_open[word] else 0):
            usable[feature] |= interactions[word, feature] & still_open[word] != 0
    for feature in range(len(usable)):
        usable[feature] &= grower.in_tree[feature]
        count += usable[feature]
    return count


@inline
def _is_worth_keeping(grower: GrowerState, node: Record) -> bool:
    has_use = node.depth + 1 < grower.rules.max_depth or grower.rules.features_per_level > 0
    return has_use and node.count >= grower.pool.min_rows_to_keep


@inline
def release_slot(free_slots: Array, counters: Record, node: Record) -> None:
    """Give up the histogram of a `node`, if it has one."""
    if node.slot >= 0:
        free_slots[counters.free], node.slot = node.slot, -1
        counters.free += 1


@inline
def _precedes(grower: GrowerState, first: int, second: int) -> bool:
    if not grower.rules.leaf_wise:
        return first > second
    gain, other = grower.tree.splits[first].gain, grower.tree.splits[second].gain
    return gain > other or (gain == other and first < second)


@inline
def push_node(grower: GrowerState, node: int) -> None:
    """Queue a `node` whose split is final."""
    heap, counters = grower.heap, grower.counters[0]
    hole = counters.queued
    counters.queued += 1
    while hole and _precedes(grower, node, heap[(hole - 1) // 2]):
        heap[hole], hole = heap[(hole - 1) // 2], (hole - 1) // 2
    heap[hole] = node


@inline
def _pop(grower: GrowerState) -> int:
    heap, counters = grower.heap, grower.counters[0]
    counters.queued -= 1
    top, last, hole = heap[0], heap[counters.queued], 0
    while 2 * hole + 1 < counters.queued:
        child = 2 * hole + 1
        child += child + 1 < counters.queued and _precedes(grower, heap[child + 1], heap[child])
        if _precedes(grower, last, heap[child]):
            break
        heap[hole], hole = heap[child], child
    heap[hole] = last
    return top
