"""Finds the best split in a histogram, for `LANES` features at once.

With `a = H_left + l2` and `b = H_right + l2`, a split's gain is
`G_left**2 / a + G_right**2 / b - G**2 / (H + l2)`. Since `a + b` is the same for all of a node's
splits, and `G_left**2 / a + G_right**2 / b = (G**2 + (G_left * b - G_right * a)**2 / (a * b)) /
(a + b)`, the search need only maximise the last fraction, the *separation*. Unlike the usual form
it cancels nothing large, and it is exactly zero where both sides have the same mean.

Under monotone constraints, a step that is held at a distance `d` from `-G / (H + l2)` by its node's
bounds gains `(H + l2) * d**2` less.
"""

from typing import NamedTuple

from stagewise.data.binned import Features
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.vectors import LANES, Vector, count_true, lane, load, repeat, to_floats, where
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS, Scales

LEAST_CURVATURE = 1e-3
"""A Newton step over less curvature than this is not to be trusted, so no leaf is made for one."""
CUT_PLACES = 127
"""A random cut aims at one of this many evenly spaced shares of a node's rows."""
_ROUNDING_NOISE = 1e-20


class SplitRules(NamedTuple):
    """What a split must satisfy, in the user's units or in those of one tree's histograms."""

    l2: float
    rows_to_split: int
    least_rows: float
    least_hessian: float
    least_gain: float
    splits_without_gain: bool
    """Whether a node whose gradients vary is split even for no gain, as in scikit-learn."""
    random_cuts: bool
    """Whether each feature offers one split at random, and not its best."""


@inline
def scale_rules(rules: SplitRules, scales: Scales) -> SplitRules:
    """Restate the rules in the units of a tree's histograms."""
    return SplitRules(
        min(rules.l2 * scales.hessian, 1e100),
        rules.rows_to_split,
        rules.least_rows,
        max(1.0, rules.least_hessian * scales.hessian),
        rules.least_gain * scales.gradient / scales.hessian * scales.gradient,
        rules.splits_without_gain,
        rules.random_cuts,
    )


@inline
def _aim(histogram: Array, first: int, aims: Vector, least: Vector, most: Vector) -> Vector:
    """Return the count of rows on the left, within bounds, that is nearest to each aim."""
    count, nearest, best = repeat(0.0), repeat(-1.0), repeat(1e300)
    for index in range(first, len(histogram) // BIN_SIZE - 1):
        count = count + load(histogram, index * BIN_SIZE + COUNTS)
        miss = (count - aims) * (count - aims)
        better = (count >= least) & (count <= most) & (best > miss)
        nearest, best = where(better, count, nearest), where(better, miss, best)
    return nearest


@inline
def _bounded_step(gradient: float, hessian: float, node: Record) -> float:
    return min(max(-gradient / hessian, node.lowest), node.highest)


@inline
def _bounded_steps(gradient: Vector, hessian: Vector, node: Record) -> tuple[Vector, Vector]:
    """Return Newton steps within a node's bounds, and the gain that those cost."""
    free = (0.0 - gradient) / hessian
    steps = where(free >= node.highest, node.highest, where(free <= node.lowest, node.lowest, free))
    return steps, hessian * (steps - free) * (steps - free)


@inline
def _scan(
    histogram: Array, first: int, cuts: Vector, node: Record, rules: SplitRules, directions: Array
) -> Vector:
    """Return each feature's best separation, or -1, and its bin. Bins before `first` go right."""
    gradient = hessian = count = best_bin = repeat(0.0)
    best = repeat(-1.0)
    total_gradient, total_hessian = node.gradient, node.hessian
    least_rows, most_rows = repeat(rules.least_rows), repeat(node.count - rules.least_rows)
    if rules.random_cuts:
        aims = to_floats(cuts) * (node.count / (CUT_PLACES + 1))
        # Missing values alone on the right would mirror a split that the first direction offers.
        short_of_all = node.count - 1.0 - load(histogram, COUNTS) * float(first)
        most_rows = where(most_rows > short_of_all, short_of_all, most_rows)
        least_rows = most_rows = _aim(histogram, first, aims, least_rows, most_rows)
    most_hessian, whole_cost = total_hessian - rules.least_hessian, repeat(0.0)
    if len(directions):
        whole = repeat(total_gradient), repeat(total_hessian + rules.l2)
        whole_cost = _bounded_steps(whole[0], whole[1], node)[1]
    for index in range(first, len(histogram) // BIN_SIZE - 1):
        gradient = gradient + load(histogram, index * BIN_SIZE)
        hessian = hessian + load(histogram, index * BIN_SIZE + HESSIANS)
        count = count + load(histogram, index * BIN_SIZE + COUNTS)
        left, right = hessian + rules.l2, total_hessian - hessian + rules.l2
        difference = gradient * right - (total_gradient - gradient) * left
        separation = difference * difference / (left * right)
        allowed = (count >= least_rows) & (count <= most_rows)
        allowed = allowed & (hessian >= rules.least_hessian) & (hessian <= most_hessian)
        if len(directions):
            left_step, left_cost = _bounded_steps(gradient, left, node)
            right_step, right_cost = _bounded_steps(total_gradient - gradient, right, node)
            separation = separation - (left_cost + right_cost - whole_cost) * (left + right)
            # Missing values by themselves have no place in the order.
            rise, wanted = right_step - left_step, load(directions, 0) * min(index, 1)
            allowed = allowed & (rise * wanted >= 0.0) & (rise * rise > 0.0)
        better = allowed & (separation > best)
        best, best_bin = where(better, separation, best), where(better, index, best_bin)
    return best, best_bin


@inline
def outranks(gain: float, feature: int, other: Record, features: Features) -> bool:
    """Say whether a split beats another. A tie goes to the earlier of the user's columns."""
    if gain == other.gain and gain >= 0.0:
        return features.columns[feature] < features.columns[other.feature]
    return gain > other.gain


@routine
def search_group(
    histogram: Array,
    group: int,
    usable: Array,
    node: Record,
    rules: SplitRules,
    features: Features,
    best: Record,
) -> bool:
    """Replace `best` if one of a group's usable features beats it, and say whether one did.

    Until `settle` is called, `best.gain` holds the separation.
    """
    cuts, n_bins = load(usable, group * LANES), len(histogram) // BIN_SIZE
    offered = cuts > 0
    n_directions = 1 + (count_true(offered & (load(histogram, COUNTS) > 0.0)) > 0)
    improved, directions = False, features.directions[group * LANES :]
    for first in range(n_directions if count_true(offered) else 0):
        separations, bins = _scan(histogram, first, cuts, node, rules, directions)
        for index in range(LANES):
            feature, separation = group * LANES + index, lane(separations, index)
            if usable[feature] and outranks(separation, feature, best, features):
                best.gain, best.feature, best.below = separation, feature, int(lane(bins, index))
                best.missing_left, improved = first == 0, True
    if improved:
        own = histogram[best.feature - group * LANES :]
        gradient = hessian = count = 0.0
        for index in range(0 if best.missing_left else 1, best.below + 1):
            gradient += own[index * BIN_SIZE]
            hessian += own[index * BIN_SIZE + HESSIANS]
            count += own[index * BIN_SIZE + COUNTS]
        best.left_gradient, best.left_hessian, best.left_count = gradient, hessian, count
        best.saw_missing, best.above = own[COUNTS] > 0.0, best.below + 1
        while best.above < n_bins - 1 and own[best.above * BIN_SIZE + COUNTS] == 0.0:
            best.above += 1
    return improved


@routine
def settle(split: Record, node: Record, rules: SplitRules, features: Features) -> bool:
    """Complete a node's best split, and say whether it is worth making."""
    if split.gain < 0.0:
        return False
    whole = node.gradient * node.gradient / (node.hessian + rules.l2)
    split.gain = (split.gain - whole * rules.l2) / (node.hessian + 2 * rules.l2)
    if not split.saw_missing:
        split.missing_left = 2 * split.left_count >= node.count
    if split.left_levels and 2 * split.left_count >= node.count:
        split.left_levels |= ~split.seen_levels
    # Empty bins between the two sides are shared out at the midpoint.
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
        split.middle = _bounded_step(split.left_gradient, split.left_hessian + rules.l2, node) / 2
        split.middle += _bounded_step(gradient, hessian + rules.l2, node) / 2
    helps = node.varies if rules.splits_without_gain else split.gain > whole * _ROUNDING_NOISE
    return helps and split.gain >= rules.least_gain
