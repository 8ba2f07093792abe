"""Finds the best split in a histogram, for a group of `LANES` features at once.

The gain is XGBoost's second-order one. With `a = H_left + l2` and `b = H_right + l2`, it is
`G_left**2 / a + G_right**2 / b - G**2 / (H + l2)`. Since `a + b` is the same for all of a node's
splits, and `G_left**2 / a + G_right**2 / b = (G**2 + (G_left * b - G_right * a)**2 / (a * b)) /
(a + b)`, the search need only maximise the last fraction, which we call the *separation*. Unlike
the usual form it cancels nothing large, and it is exactly zero where both sides have the same mean.

- **Missing values** are tried on each side, as in XGBoost.
- **Categorical features.** The best division of levels into two sets is a cut in their order by
  mean gradient (Fisher, 1958). So levels are sorted in place, scanned like any bins, and put back.
- **The L1 penalty and monotonic constraints** both hold a step `w` at some distance `d` from
  `-G / (H + l2)`. It then gains `(H + l2) * d**2 + 2 * l1 * abs(w)` less.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.data.columns import MOST_DIRECT_LEVELS
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.intrinsics import lowest_bit
from stagewise.jit.vectors import (
    LANES,
    Vector,
    count_true,
    lane,
    load,
    repeat,
    store,
    to_floats,
    where,
)
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS, Scales

MIN_HESSIAN = 1e-3
"""A Newton step over a smaller hessian sum is not to be trusted, so no leaf is made for one."""
N_RANDOM_CUTS = 127
"""A random cut aims at one of this many evenly spaced quantiles of a node's rows."""
_MOST_BINS = MOST_DIRECT_LEVELS + 2
_RANKS, SORT_BUFFER_SIZE = _MOST_BINS * BIN_SIZE, _MOST_BINS * (BIN_SIZE + 2 * LANES)
"""A group's categorical bins as they were, then the rank of each, and then its sort key."""
_ROUNDING_NOISE = 1e-20


class SplitRules(NamedTuple):
    """What a split must satisfy, in the user's units or in those of one tree's histograms."""

    l1: float
    l2: float
    min_samples_split: int
    min_samples_leaf: float
    min_hessian: float
    min_hessian_leaf: float
    """The user's limit, which `scale_rules` folds into `min_hessian`."""
    min_gain: float
    splits_without_gain: bool
    """Whether a node whose gradients vary is split even for no gain, as in scikit-learn."""
    random_cuts: bool
    """Whether each feature offers a random split instead of its best, as in Extra-Trees."""


@inline
def scale_rules(rules: SplitRules, scales: Scales, unit: float) -> SplitRules:
    """Restate `rules` in the units of histograms that were quantized with `scales`.

    `unit` is the tree's entry in `TreeConfig.derivative_units`.
    """
    return SplitRules(
        min(rules.l1 * unit * scales.gradient, 1e100),
        min(rules.l2 * scales.hessian, 1e100),
        rules.min_samples_split,
        rules.min_samples_leaf,
        max(1.0, max(rules.min_hessian, rules.min_hessian_leaf * unit) * scales.hessian),
        0.0,
        rules.min_gain * scales.gradient / scales.hessian * scales.gradient,
        rules.splits_without_gain,
        rules.random_cuts,
    )


@routine
def find_split(
    histogram: Array,
    group: int,
    usable: Array,
    node: Record,
    rules: SplitRules,
    features: Features,
    best: Record,
    buffer: Array,
) -> bool:
    """Replace the split `best` if one of the `usable` features of `group` has a better one.

    `histogram` is the group's, for `node`, and `buffer` holds `SORT_BUFFER_SIZE` floats. The result
    says whether `best` was replaced.
    """
    if node.count < rules.min_samples_split:
        return False
    n_levels = sorted_lanes = 0
    for feature in range(group * LANES, min((group + 1) * LANES, len(features.columns))):
        if features.is_categorical[feature] and usable[feature]:
            n_bins = features.position_starts[feature + 1] - features.position_starts[feature]
            n_levels, sorted_lanes = max(n_levels, n_bins), sorted_lanes | 1 << feature % LANES
    n_levels = min(n_levels, len(histogram) // BIN_SIZE)
    unsorted, ranks = buffer[: n_levels * BIN_SIZE], buffer[_RANKS:]
    if sorted_lanes:
        _sort_levels(histogram, unsorted, ranks, sorted_lanes, rules.l2)
    improved = _find_ordered_split(histogram, group, usable, node, rules, features, best)
    if improved:
        index, best.left_levels, best.seen_levels = best.feature % LANES, 0, 0
        for code in range(n_levels if features.is_categorical[best.feature] else 0):
            bit = (unsorted[code * BIN_SIZE + COUNTS + index] > 0.0) << code
            is_left = ranks[code * LANES + index] <= best.below if code else best.missing_left
            best.seen_levels |= bit
            best.left_levels |= bit * is_left
    for at in range(0, len(unsorted), LANES):
        store(histogram, at, load(unsorted, at))
    return improved


@routine
def finalize_split(split: Record, node: Record, rules: SplitRules, features: Features) -> bool:
    """Give the best `split` of `node` its gain and threshold, and say if it is worth making."""
    if split.gain < 0.0:
        return False
    unsplit = node.gradient * node.gradient / (node.hessian + rules.l2)
    split.gain = (split.gain - unsplit * rules.l2) / (node.hessian + 2 * rules.l2)
    # Missing values and levels that the node has not seen go to the larger child.
    if not split.saw_missing:
        split.missing_left = 2 * split.left_count >= node.count
    if split.left_levels and 2 * split.left_count >= node.count:
        split.left_levels |= ~split.seen_levels
    # Empty bins between the two sides are divided at the midpoint.
    positions = features.positions[features.position_starts[split.feature] :]
    low, high = split.below, split.above
    middle = positions[low] / 2 + positions[high] / 2
    while split.below and high - low > 1:
        probe = (low + high) // 2
        low, high = (probe, high) if positions[probe] < middle else (low, probe)
    split.last_left = low
    split.direction = features.directions[split.feature] if len(features.directions) and low else 0
    if split.direction:
        gradient, hessian = node.gradient - split.left_gradient, node.hessian - split.left_hessian
        split.middle = _held_step(split.left_gradient, split.left_hessian, node, rules) / 2
        split.middle += _held_step(gradient, hessian, node, rules) / 2
    helps = node.varies if rules.splits_without_gain else split.gain > unsplit * _ROUNDING_NOISE
    return helps and split.gain >= rules.min_gain


@inline
def is_better(gain: float, feature: int, other: Record, features: Features) -> bool:
    """Say whether `gain` on `feature` beats the split `other`. The earlier column wins a tie."""
    if gain == other.gain and gain >= 0.0:
        return features.columns[feature] < features.columns[other.feature]
    return gain > other.gain


@routine
def _find_ordered_split(
    histogram: Array,
    group: int,
    usable: Array,
    node: Record,
    rules: SplitRules,
    features: Features,
    best: Record,
) -> bool:
    """Do as `find_split` does, but take all bins as ordered. Say whether `best` was replaced."""
    cuts, n_bins = load(usable, group * LANES), len(histogram) // BIN_SIZE
    is_usable = cuts > 0
    n_scans = 1 + (count_true(is_usable & (load(histogram, COUNTS) > 0.0)) > 0)
    improved, directions = False, features.directions[group * LANES :]
    for first in range(n_scans if count_true(is_usable) else 0):
        separations, bins = _scan(histogram, first, cuts, node, rules, directions)
        for index in range(LANES):
            feature, separation = group * LANES + index, lane(separations, index)
            if usable[feature] and is_better(separation, feature, best, features):
                best.gain, best.feature, best.below = separation, feature, int(lane(bins, index))
                best.missing_left, improved = first == 0, True
    if improved:
        sums = histogram[best.feature - group * LANES :]
        gradient = hessian = count = 0.0
        for index in range(0 if best.missing_left else 1, best.below + 1):
            gradient += sums[index * BIN_SIZE]
            hessian += sums[index * BIN_SIZE + HESSIANS]
            count += sums[index * BIN_SIZE + COUNTS]
        best.left_gradient, best.left_hessian, best.left_count = gradient, hessian, count
        best.saw_missing, best.above = sums[COUNTS] > 0.0, best.below + 1
        while best.above < n_bins - 1 and sums[best.above * BIN_SIZE + COUNTS] == 0.0:
            best.above += 1
    return improved


@inline
def _scan(
    histogram: Array, first: int, cuts: Vector, node: Record, rules: SplitRules, directions: Array
) -> Vector:
    """Return each feature's best separation, or -1, and its bin. Bins before `first` go right."""
    gradient = hessian = count = best_bin = repeat(0.0)
    best = repeat(-1.0)
    total_gradient, total_hessian = node.gradient, node.hessian
    min_rows, max_rows = repeat(rules.min_samples_leaf), repeat(node.count - rules.min_samples_leaf)
    if rules.random_cuts:
        targets = to_floats(cuts) * (node.count / (N_RANDOM_CUTS + 1))
        # Missing values alone on the right would mirror a split that the first scan offers.
        all_but_one = node.count - 1.0 - load(histogram, COUNTS) * float(first)
        max_rows = where(max_rows > all_but_one, all_but_one, max_rows)
        min_rows = max_rows = _nearest_counts(histogram, first, targets, min_rows, max_rows)
    max_hessian, unsplit_cost = total_hessian - rules.min_hessian, repeat(0.0)
    is_held = len(directions) > 0 or rules.l1 > 0.0
    wanted = load(directions, 0) if len(directions) else repeat(0.0)
    if is_held:
        totals = repeat(total_gradient), repeat(total_hessian + rules.l2)
        unsplit_cost = _held_steps(totals[0], totals[1], node, rules.l1)[1]
    for index in range(first, len(histogram) // BIN_SIZE - 1):
        gradient = gradient + load(histogram, index * BIN_SIZE)
        hessian = hessian + load(histogram, index * BIN_SIZE + HESSIANS)
        count = count + load(histogram, index * BIN_SIZE + COUNTS)
        left, right = hessian + rules.l2, total_hessian - hessian + rules.l2
        difference = gradient * right - (total_gradient - gradient) * left
        separation = difference * difference / (left * right)
        allowed = (count >= min_rows) & (count <= max_rows)
        allowed = allowed & (hessian >= rules.min_hessian) & (hessian <= max_hessian)
        if is_held:
            left_step, left_cost = _held_steps(gradient, left, node, rules.l1)
            right_step, right_cost = _held_steps(total_gradient - gradient, right, node, rules.l1)
            separation = separation - (left_cost + right_cost - unsplit_cost) * (left + right)
            rise = right_step - left_step
            # Missing values by themselves have no place in the order.
            allowed = allowed & (rise * wanted * min(index, 1) >= 0.0) & (rise * rise > 0.0)
        better = allowed & (separation > best)
        best, best_bin = where(better, separation, best), where(better, index, best_bin)
    return best, best_bin


@inline
def _nearest_counts(
    histogram: Array, first: int, targets: Vector, low: Vector, high: Vector
) -> Vector:
    """Return the attainable left row counts, from `low` to `high`, that are nearest `targets`."""
    count, nearest, best = repeat(0.0), repeat(-1.0), repeat(1e300)
    for index in range(first, len(histogram) // BIN_SIZE - 1):
        count = count + load(histogram, index * BIN_SIZE + COUNTS)
        error = (count - targets) * (count - targets)
        better = (count >= low) & (count <= high) & (best > error)
        nearest, best = where(better, count, nearest), where(better, error, best)
    return nearest


@inline
def soft_threshold(gradient: Vector, l1: float) -> Vector:
    """Move sums of gradients towards zero by `l1`, which is all that the L1 penalty does."""
    return gradient - _clip(gradient, -l1, l1)


@inline
def _clip(values: Vector, low: float, high: float) -> Vector:
    return where(values >= high, high, where(values <= low, low, values))


@inline
def _held_step(gradient: float, hessian: float, node: Record, rules: SplitRules) -> float:
    return lane(_held_steps(repeat(gradient), repeat(hessian + rules.l2), node, rules.l1)[0], 0)


@inline
def _held_steps(
    gradient: Vector, hessian: Vector, node: Record, l1: float
) -> tuple[Vector, Vector]:
    """Return the best steps under `l1` and the bounds of `node`, and the gain that those cost."""
    free = (0.0 - gradient) / hessian
    shrunk = (0.0 - soft_threshold(gradient, l1)) / hessian if l1 else free
    steps = _clip(shrunk, node.lower_bound, node.upper_bound)
    cost = hessian * (steps - free) * (steps - free)
    return steps, cost + 2 * l1 * where(steps > 0.0, steps, 0.0 - steps) if l1 else cost


@routine
def _sort_levels(histogram: Array, unsorted: Array, ranks: Array, lanes: int, l2: float) -> None:
    """Copy the first bins to `unsorted`, and then sort those of the features with a bit in `lanes`.

    Missing stays first, and empty bins go last. Each bin's rank is a count of the keys below its
    own, which takes all the features at once and no branch.
    """
    n_levels, keys = len(unsorted) // BIN_SIZE, ranks[_MOST_BINS * LANES :]
    for at in range(0, len(unsorted), LANES):
        store(unsorted, at, load(histogram, at))
    for code in range(1, n_levels):
        at = code * BIN_SIZE
        key = load(unsorted, at) / (load(unsorted, at + HESSIANS) + l2 + 1.0)
        store(keys, code * LANES, where(load(unsorted, at + COUNTS) == 0.0, 1e300, key))
    for code in range(1, n_levels):
        key, rank = load(keys, code * LANES), repeat(1)
        for other in range(1, code):
            rank = where(key >= load(keys, other * LANES), rank + 1, rank)
        for other in range(code + 1, n_levels):
            rank = where(key > load(keys, other * LANES), rank + 1, rank)
        store(ranks, code * LANES, to_floats(rank))
    while lanes:
        index, lanes = lowest_bit(lanes), lanes & lanes - 1
        for code in range(1, n_levels):
            source = np.uint64(code * BIN_SIZE + index)
            target = np.uint64(int(ranks[np.uint64(code * LANES + index)]) * BIN_SIZE + index)
            for field in range(np.uint64(0), np.uint64(BIN_SIZE), np.uint64(LANES)):
                histogram[target + field] = unsorted[source + field]
