"""The kernel of path-dependent TreeSHAP. It gives the values of Lundberg et al. (2020).

It integrates derivatives of the game's multilinear extension (Owen, 1972), by quadrature. The
players are *feature groups*. Let each be known with a probability `t` of its own. A tree's expected
value is then linear in each `t`. A group's Shapley value is the integral of its partial derivative
as all the `t` rise together from 0 to 1. A pair's interaction is that of their mixed derivative.

Under those probabilities a split is soft. If the row has disagreed with a branch on the same group
above, that group must be unknown, and the split divides by weight. Otherwise the group is known
with probability `known = t / (t + cover * (1 - t))`. So the probability of going left is

    left_share + shift * known,    with    shift = agrees * (goes_left - left_share).

One pass down a tree gives the probability to `reach` each split, and one pass up the `mean` value
of each branch. A split then adds `reach * (left mean - right mean) * shift * known'` to its group's
derivative. That is a few operations for each split and point, and no branch depends on a row.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from stagewise.explain.split_paths import SplitPaths
from stagewise.jit import Array, Record, inline, kernel
from stagewise.jit.vectors import (
    LANES,
    Vector,
    aligned_zeros,
    load,
    multiply_add_lanes,
    repeat,
    store,
    where,
)


class Quadrature(NamedTuple):
    """For each tree, a Gauss-Legendre rule on [0, 1] that integrates its derivatives exactly."""

    points: Array
    weights: Array
    starts: Array
    sizes: Array
    """The entries of each tree's rule, which fill whole vectors."""


def choose_quadrature(max_groups: Array, rows_in_lanes: bool) -> Quadrature:
    """Return rules whose vectors hold one point if `rows_in_lanes`, and otherwise several."""
    # With `d` groups a derivative has degree `d - 1`, and `n` points are exact up to `2n - 1`.
    needed = (max_groups + 1) // 2
    counts = needed if rows_in_lanes else -(-needed // LANES) * LANES
    distinct, choices = np.unique(counts, return_inverse=True)
    copies = LANES if rows_in_lanes else 1
    rules = [_find_rule(count) for count in distinct.tolist() if count]
    points, weights = np.hstack([np.empty((2, 0)), *rules]).repeat(copies, axis=1)
    starts = np.cumsum(distinct) - distinct
    return Quadrature(points, weights, copies * starts[choices], copies * counts)


@functools.cache
def _find_rule(n_points: int) -> Array:
    points, weights = special.roots_legendre(n_points)
    return np.array([(points + 1) / 2, weights / 2])


class ShapBuffers(NamedTuple):
    """One thread's memory of the path from the root, for a chunk of lanes.

    Each array has a row for each level, or for each of its two branches.
    """

    path: Array
    is_last: Array
    """Whether a level is its group's last on the path."""
    known: Array
    known_derivatives: Array
    """The derivative of `known`, times the point's weight."""
    agrees: Array
    """1 where the row takes this branch and all those above that have the same group."""
    shifts: Array
    reach: Array
    means: Array
    log_derivatives: Array
    """The derivative of the log of `reach`, by the probability of the group one level up."""
    terms: Array
    """What the current split adds to its group's integral."""


class ShapBlock(NamedTuple):
    """A block of rows. A *slot* holds the sum of one feature group, or of one pair of groups."""

    codes: Array
    """Shape (n_features, n_lanes)."""
    sums: Array
    """Shape (n_slots, n_outputs, n_lanes)."""
    n_lanes: int
    pair_slots: Array
    """Shape (n_groups, n_groups), or empty without interactions. Group `g` itself has slot `g`."""


class _Chunk(NamedTuple):
    """The lanes that go through one tree together, and that tree's points and outputs."""

    first_lane: int
    n_lanes: int
    first_point: int
    n_points: int
    first_output: int


def buffer_shapes(depth: int, n_points: int, n_outputs: int, width: int) -> list[tuple[int, int]]:
    """Return the shapes of the float arrays of `ShapBuffers`, for chunks of `width` lanes."""
    # An odd count of cache lines keeps the levels from falling into the same cache sets.
    levels, plane = depth + 1, (n_points * width // LANES**2 | 1) * LANES
    by_point, by_lane = [(levels, n_points)] * 2, [(2 * levels, width), (levels, width)]
    by_both = [(count, plane) for count in (levels, 2 * levels * n_outputs, levels, 1)]
    return [*by_point, *by_lane, *by_both]


def allocate_buffers(shapes: list[tuple[int, int]]) -> ShapBuffers:
    """Allocate one thread's working memory."""
    free, arrays = aligned_zeros(sum(rows * size for rows, size in shapes), np.float64), []
    for rows, size in shapes:
        arrays.append(free[: rows * size].reshape(rows, size))
        free = free[rows * size :]
    n_levels = shapes[0][0]
    buffers = ShapBuffers(np.zeros(n_levels, np.int64), np.zeros(n_levels, np.bool_), *arrays)
    buffers.agrees[0] = buffers.reach[0] = 1
    return buffers


@kernel
def add_tree_shap(
    splits: SplitPaths,
    rules: Quadrature,
    first: int,
    last: int,
    block: ShapBlock,
    buffers: ShapBuffers,
) -> None:
    """Add the integrals of the trees in `range(first, last)` to `block.sums`."""
    records, width = splits.records, buffers.shifts.shape[1]
    for lane in range(0, block.n_lanes, width):
        for tree in range(first, last):
            first_output = tree * splits.values.shape[1] % block.sums.shape[1]
            n_lanes, end = min(width, block.n_lanes - lane), splits.starts[tree + 1]
            chunk = _Chunk(lane, n_lanes, rules.starts[tree], rules.sizes[tree], first_output)
            for at in range(splits.starts[tree], end):
                split = records[at]
                buffers.path[split.level] = at
                _enter(split, rules, block.codes, chunk, buffers)
                if len(block.pair_slots) and split.level > 1:
                    parent = records[buffers.path[split.level - 1]]
                    _find_log_derivatives(split, parent, rules, chunk, buffers)
                following = records[at + 1].level if at + 1 < end else 1
                for level in range(split.level, following - 1, -1):
                    for output in range(splits.values.shape[1]):
                        finished = records[buffers.path[level]]
                        _leave(finished, splits.values, output, block, chunk, buffers)
                        if len(block.pair_slots):
                            _add_pairs(records, level, output, block, chunk, buffers)


@inline
def _read(array: Array, row: int, at: int) -> Vector:
    return load(array, row * array.shape[1] + at)


@inline
def _write(array: Array, row: int, at: int, vector: Vector) -> None:
    store(array, row * array.shape[1] + at, vector)


@inline
def _add(sums: Array, slot: int, output: int, lane: int, amounts: Vector) -> None:
    at = (slot * sums.shape[1] + output) * sums.shape[2] + lane
    store(sums, at, load(sums, at) + amounts)


@inline
def _enter(
    split: Record, rules: Quadrature, codes: Array, chunk: _Chunk, buffers: ShapBuffers
) -> None:
    """Compute how `split` divides the rows, and their probabilities of reaching it."""
    # Fields are read once, since the compiler must assume that any store might change them.
    level, earlier, cover, left_share = split.level, split.earlier, split.cover, split.left_share
    feature, missing_right = split.feature, split.missing_right
    last_left, levels = split.last_left, split.left_levels
    sign, share = 1.0 - 2 * split.side, repeat(split.share)
    for point in range(0, chunk.n_points, LANES):
        probability = load(rules.points, chunk.first_point + point)
        weight = load(rules.weights, chunk.first_point + point)
        inverse = 1.0 / (probability + cover * (1.0 - probability))
        _write(buffers.known, level, point, probability * inverse)
        _write(buffers.known_derivatives, level, point, weight * cover * (inverse * inverse))
    at = 0
    for lane in range(0, chunk.n_lanes, LANES):
        row_codes = _read(codes, feature, chunk.first_lane + lane)
        agrees = _read(buffers.agrees, earlier, lane)
        if levels:
            left = where((levels >> (row_codes & 31)) & 1 == 1, agrees, repeat(0.0))
        else:
            left = where(row_codes - missing_right <= last_left, agrees, repeat(0.0))
        _write(buffers.agrees, 2 * level, lane, left)
        _write(buffers.agrees, 2 * level + 1, lane, agrees - left)
        _write(buffers.shifts, level, lane, left - agrees * left_share)
        shift = _read(buffers.shifts, level - 1, lane) * sign
        for point in range(0, chunk.n_points, LANES):
            taken = multiply_add_lanes(shift, _read(buffers.known, level - 1, point), share)
            _write(buffers.reach, level, at, taken * _read(buffers.reach, level - 1, at))
            at += LANES


@inline
def _open_branch(means: Array, row: int, values: Array, leaf: int, output: int) -> int:
    """Return an index mask for `means[row]`. A leaf's mean is constant, so one vector holds it."""
    if leaf < 0:
        return -1
    _write(means, row, 0, repeat(values[leaf, output]))
    return 0


@inline
def _leave(
    split: Record, values: Array, output: int, block: ShapBlock, chunk: _Chunk, buffers: ShapBuffers
) -> None:
    """Add to the integral of `split`'s group, and pass its mean to its parent, for `output`."""
    level, group, left_share = split.level, split.group, repeat(split.left_share)
    left = 2 * (output * len(buffers.path) + level)
    above, has_pairs = left - 2 + split.side, len(block.pair_slots) > 0
    left_mask = _open_branch(buffers.means, left, values, split.leaves[0], output)
    right_mask = _open_branch(buffers.means, left + 1, values, split.leaves[1], output)
    at = 0
    for lane in range(0, chunk.n_lanes, LANES):
        shift, total = _read(buffers.shifts, level, lane), repeat(0.0)
        for point in range(0, chunk.n_points, LANES):
            right_mean = _read(buffers.means, left + 1, at & right_mask)
            gap = _read(buffers.means, left, at & left_mask) - right_mean
            goes_left = multiply_add_lanes(shift, _read(buffers.known, level, point), left_share)
            _write(buffers.means, above, at, multiply_add_lanes(goes_left, gap, right_mean))
            effect = gap * _read(buffers.reach, level, at)
            derivative = _read(buffers.known_derivatives, level, point)
            total = multiply_add_lanes(effect, derivative, total)
            if has_pairs:
                _write(buffers.terms, 0, at, effect * derivative * shift)
            at += LANES
        _add(block.sums, group, chunk.first_output + output, chunk.first_lane + lane, total * shift)


@inline
def _find_log_derivatives(
    split: Record, parent: Record, rules: Quadrature, chunk: _Chunk, buffers: ShapBuffers
) -> None:
    """Differentiate the log of `cover * (1 - t) + agrees * t`, the factor of `parent`'s group."""
    level, cover = split.level, parent.cover * split.share
    branch = 2 * parent.level + split.side
    for point in range(0, chunk.n_points, LANES):
        probability = load(rules.points, chunk.first_point + point)
        if_agrees = (1 - cover) / (probability + cover * (1.0 - probability))
        otherwise = 1.0 / (probability - 1.0)
        at = point
        for lane in range(0, chunk.n_lanes, LANES):
            agrees = _read(buffers.agrees, branch, lane) > 0.0
            _write(buffers.log_derivatives, level, at, where(agrees, if_agrees, otherwise))
            at += chunk.n_points


@inline
def _add_pairs(
    records: Array, level: int, output: int, block: ShapBlock, chunk: _Chunk, buffers: ShapBuffers
) -> None:
    """Add to the interactions of the split at `level` with each other group above it."""
    for above in range(1, level + 1):
        buffers.is_last[above] = True
        buffers.is_last[records[buffers.path[above]].earlier // 2] = False
    group = records[buffers.path[level]].group
    for above in range(1, level):
        if not buffers.is_last[above]:
            continue
        slot, at = block.pair_slots[group, records[buffers.path[above]].group], 0
        for lane in range(0, chunk.n_lanes, LANES):
            total = repeat(0.0)
            for _ in range(0, chunk.n_points, LANES):
                log_derivative = _read(buffers.log_derivatives, above + 1, at)
                total = multiply_add_lanes(_read(buffers.terms, 0, at), log_derivative, total)
                at += LANES
            _add(block.sums, slot, chunk.first_output + output, chunk.first_lane + lane, total)
