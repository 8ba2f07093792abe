"""Symmetric (oblivious) trees, as in CatBoost: all the nodes of a level share one split.

`queue_level` takes the place of the grower's `queue_splits`. It needs the histogram of every open
node, which is one that has a slot and no children. A node that the level's split would not divide
stays open for the next level. A categorical split parts one level of the category from the rest.
"""

from stagewise.data.binned import Features
from stagewise.jit import Array, Record, inline, kernel, routine
from stagewise.jit.hashing import random_fraction
from stagewise.jit.vectors import LANES, Vector, count_true, lane, load, repeat, store, where
from stagewise.tree.grower import GrowerState, push_node, release_slot
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS
from stagewise.tree.splitting import SplitRules, finalize_split, soft_threshold

MAX_DEPTH = 7
"""All the nodes of the last level that has histograms must fit in one of the grower's batches."""


@kernel
def queue_level(
    grower: GrowerState, histograms: Array, rules: SplitRules, features: Features, buffer: Array
) -> None:
    """Find the best split of the open nodes together, and queue those that it divides.

    `buffer` has room for one group's histogram.
    """
    counters, n_features = grower.counters[0], len(features.columns)
    nodes = grower.tree.nodes[: counters.nodes]
    best_gain, best_feature, best_place = 0.0, -1, 0
    n_wanted, n_left = grower.rules.features_per_level, grower.rules.features_per_tree
    for group in range(len(features.group_starts) - 1):
        _sum_gains(nodes, histograms, group, rules, features, buffer)
        for feature in range(group * LANES, min((group + 1) * LANES, n_features)):
            if not grower.in_tree[feature]:
                continue
            n_left -= 1
            if random_fraction(nodes[-1].key, feature) * (n_left + 1) >= n_wanted:
                continue
            n_wanted -= 1
            gains = buffer[LANES + feature % LANES :]
            cut = random_fraction(nodes[-1].key, -1 - feature) if rules.random_cuts else -1.0
            n_bins = features.position_starts[feature + 1] - features.position_starts[feature]
            place = _choose_place(gains, 2 * (n_bins - 1 + features.is_categorical[feature]), cut)
            if gains[place * LANES] > best_gain:
                best_gain, best_feature, best_place = gains[place * LANES], feature, place
    for index in range(len(nodes) if best_feature >= 0 else 0):
        node, split = nodes[index], grower.tree.splits[index]
        if node.left or node.slot < 0:
            continue
        split.feature, split.below, split.missing_left = (
            best_feature,
            best_place // 2,
            best_place % 2 == 0,
        )
        if _fill_split(split, node, histograms[node.slot], rules, features):
            push_node(grower, index)
        else:
            node.depth += 1
            if node.depth == grower.rules.max_depth:
                release_slot(grower.free_slots, counters, node)


@inline
def _choose_place(gains: Array, n_places: int, cut: float) -> int:
    """Return a feature's best place, or the one at a `cut` from 0 to 1 among those that gain."""
    best = n_useful = 0
    for place in range(n_places):
        n_useful += gains[place * LANES] > 0.0
        best = place if gains[place * LANES] > gains[best * LANES] else best
    n_before = int(cut * n_useful)
    for place in range(n_places if cut >= 0.0 else 0):
        n_before -= gains[place * LANES] > 0.0
        if n_before < 0:
            return place
    return best


@routine
def _sum_gains(
    nodes: Array, histograms: Array, group: int, rules: SplitRules, features: Features, gains: Array
) -> None:
    """Add up the open nodes' gains at each place to split one group of features.

    From its second vector on, `gains` gets two for each bin: with missing values left, and right.
    """
    start, stop = features.group_starts[group], features.group_starts[group + 1]
    for at in range((1 + 2 * (stop - start)) * LANES):
        gains[at] = 0.0
    for index in range(min(LANES, len(features.columns) - group * LANES)):
        gains[index] = not features.is_categorical[group * LANES + index]
    is_ordered = load(gains, 0)
    for index in range(len(nodes)):
        node = nodes[index]
        if node.left or node.slot < 0 or node.count < rules.min_samples_split:
            continue
        histogram = histograms[node.slot, start * BIN_SIZE :]
        has_missing = count_true(load(histogram, COUNTS) * is_ordered > 0.0) > 0
        missing = load(histogram, 0), load(histogram, HESSIANS), load(histogram, COUNTS)
        gradient = hessian = count = repeat(0.0)
        for code in range(stop - start):
            gradient = gradient * is_ordered + load(histogram, code * BIN_SIZE)
            hessian = hessian * is_ordered + load(histogram, code * BIN_SIZE + HESSIANS)
            count = count * is_ordered + load(histogram, code * BIN_SIZE + COUNTS)
            gain, at = _gain(gradient, hessian, count, node, rules), (1 + 2 * code) * LANES
            store(gains, at, load(gains, at) + gain)
            if has_missing:
                gain = _gain(
                    gradient - missing[0], hessian - missing[1], count - missing[2], node, rules
                )
            store(gains, at + LANES, load(gains, at + LANES) + gain * is_ordered)


@inline
def _gain(
    gradient: Vector, hessian: Vector, count: Vector, node: Record, rules: SplitRules
) -> Vector:
    """Return the gain of each of some left sides, or 0 where it is not allowed."""
    other, whole = node.gradient - gradient, repeat(node.gradient)
    if rules.l1:
        gradient, other = soft_threshold(gradient, rules.l1), soft_threshold(other, rules.l1)
        whole = soft_threshold(whole, rules.l1)
    left, right = hessian + rules.l2, node.hessian - hessian + rules.l2
    gain = (gradient * gradient * right + other * other * left) / (left * right)
    allowed = (count >= rules.min_samples_leaf) & (count <= node.count - rules.min_samples_leaf)
    allowed = (
        allowed & (hessian >= rules.min_hessian) & (hessian <= node.hessian - rules.min_hessian)
    )
    unsplit = lane(whole, 0) * lane(whole, 0) / (node.hessian + rules.l2)
    return where(allowed, gain - unsplit, repeat(0.0))


@routine
def _fill_split(
    split: Record, node: Record, histogram: Array, rules: SplitRules, features: Features
) -> bool:
    """Complete a `split` that has its feature, bin and missing side. Say if it is allowed."""
    group, is_categorical = split.feature // LANES, features.is_categorical[split.feature]
    start, stop = features.group_starts[group], features.group_starts[group + 1]
    sums = histogram[start * BIN_SIZE + split.feature % LANES :]
    first = split.below if is_categorical else int(not split.missing_left)
    gradient = hessian = count = 0.0
    for code in range(first, split.below + 1):
        gradient += sums[code * BIN_SIZE]
        hessian += sums[code * BIN_SIZE + HESSIANS]
        count += sums[code * BIN_SIZE + COUNTS]
    split.left_gradient, split.left_hessian, split.left_count = gradient, hessian, count
    split.above, split.saw_missing = split.below + 1, sums[COUNTS] > 0.0
    split.left_levels, split.seen_levels = is_categorical << split.below if is_categorical else 0, 0
    for code in range(min(stop - start, 32) if is_categorical else 0):
        split.seen_levels |= (sums[code * BIN_SIZE + COUNTS] > 0.0) << code
    split.missing_left &= not (is_categorical and split.below)
    gain = lane(_gain(repeat(gradient), repeat(hessian), repeat(count), node, rules), 0)
    if gain == 0.0 or node.count < rules.min_samples_split:
        return False
    split.gain = 0.0
    finalize_split(split, node, rules, features)
    split.gain = max(gain, 0.0)  # A penalty may outweigh it here, but not over the whole level.
    return split.gain >= rules.min_gain
