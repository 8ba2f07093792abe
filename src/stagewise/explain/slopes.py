"""The kernel that finds Shapley values, as integrals of a tree's slopes.

Let each player be known with a chance `t` of its own. A tree's expected value is then linear in
each `t`. A player's Shapley value is the integral of its slope along the line where all the `t`
rise together from 0 to 1 (Owen, 1972), and a pair's interaction is that of their mixed slope.

Under those chances a split is soft. If the row has disagreed with a branch of the same player
above, that player must be unknown, and the split divides by weight. Otherwise the player is known
with the chance `known = t / (t + cover * (1 - t))`. So the chance of going left is

    left_share + lean * known,    with    lean = agrees * (goes_left - left_share).

One pass down a tree gives the chance to `reach` each split, and one pass up gives the `mean` value
of each branch. A split then adds `reach * (left mean - right mean) * lean * known'` to its player's
slope. This takes a few operations for each split and point, with no branch that depends on a row.
"""

from typing import NamedTuple

import numpy as np

from stagewise.explain.quadrature import Rules
from stagewise.explain.splits import Splits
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


class Room(NamedTuple):
    """One thread's memory of the path from the root, for a tile of lanes.

    Each array has a row for each level, or for each of its two branches.
    """

    path: Array
    is_last: Array
    """Whether a level is its player's last on the path."""
    known: Array
    rises: Array
    """The derivative of `known`, times the point's weight."""
    agrees: Array
    """1 where the row takes this branch and all those above that have the same player."""
    leans: Array
    reaches: Array
    means: Array
    rates: Array
    """The derivative of the log of `reach`, by the chance of the player one level up."""
    terms: Array
    """What the current split adds to its player's integral."""


class Block(NamedTuple):
    """Some rows' codes, as `(features, lanes)`, and their sums, as `(slots, outputs, lanes)`."""

    codes: Array
    sums: Array
    n_lanes: int
    pair_slots: Array
    """Each player has the slot of its number. These are the pairs', unless they are not wanted."""


class _Tile(NamedTuple):
    """Where one tree meets some lanes."""

    first_lane: int
    n_lanes: int
    first_point: int
    n_points: int
    first_output: int


def room_shapes(depth: int, n_points: int, n_outputs: int, width: int) -> list[tuple[int, int]]:
    """Return the shapes of a room's arrays of floats, for tiles of `width` lanes."""
    # An odd count of cache lines keeps the levels from falling into the same cache sets.
    levels, plane = depth + 1, (n_points * width // LANES**2 | 1) * LANES
    by_point, by_lane = [(levels, n_points)] * 2, [(2 * levels, width), (levels, width)]
    by_both = [(count, plane) for count in (levels, 2 * levels * n_outputs, levels, 1)]
    return [*by_point, *by_lane, *by_both]


def new_room(shapes: list[tuple[int, int]]) -> Room:
    """Allocate one thread's working memory."""
    free, arrays = aligned_zeros(sum(rows * size for rows, size in shapes), np.float64), []
    for rows, size in shapes:
        arrays.append(free[: rows * size].reshape(rows, size))
        free = free[rows * size :]
    room = Room(np.zeros(shapes[0][0], np.int64), np.zeros(shapes[0][0], np.bool_), *arrays)
    room.agrees[0] = room.reaches[0] = 1
    return room


@kernel
def add_trees(
    splits: Splits, rules: Rules, first: int, last: int, block: Block, room: Room
) -> None:
    """Add some trees' integrals to the sums of a block."""
    records, width = splits.records, room.leans.shape[1]
    for lane in range(0, block.n_lanes, width):
        for tree in range(first, last):
            output = tree * splits.values.shape[1] % block.sums.shape[1]
            n_lanes, end = min(width, block.n_lanes - lane), splits.starts[tree + 1]
            tile = _Tile(lane, n_lanes, rules.starts[tree], rules.sizes[tree], output)
            for at in range(splits.starts[tree], end):
                split = records[at]
                room.path[split.level] = at
                _enter(split, rules, block.codes, tile, room)
                if len(block.pair_slots) and split.level > 1:
                    _find_rates(split, records[room.path[split.level - 1]], rules, tile, room)
                following = records[at + 1].level if at + 1 < end else 1
                for level in range(split.level, following - 1, -1):
                    for served in range(splits.values.shape[1]):
                        _leave(records[room.path[level]], splits.values, served, block, tile, room)
                        if len(block.pair_slots):
                            _add_pairs(records, level, served, block, tile, room)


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
def _enter(split: Record, rules: Rules, codes: Array, tile: _Tile, room: Room) -> None:
    """Work out how a split divides the rows, and their chances of reaching it."""
    # Fields are read once, since the compiler must assume that any store might change them.
    level, earlier, cover, left_share = split.level, split.earlier, split.cover, split.left_share
    feature, turn, last_left, levels = split.feature, split.turn, split.last_left, split.left_levels
    sign, share = 1.0 - 2 * split.side, repeat(split.share)
    for point in range(0, tile.n_points, LANES):
        chance = load(rules.points, tile.first_point + point)
        weight = load(rules.weights, tile.first_point + point)
        inverse = 1.0 / (chance + cover * (1.0 - chance))
        _write(room.known, level, point, chance * inverse)
        _write(room.rises, level, point, weight * cover * (inverse * inverse))
    at = 0
    for lane in range(0, tile.n_lanes, LANES):
        own = _read(codes, feature, tile.first_lane + lane)
        agrees = _read(room.agrees, earlier, lane)
        if levels:
            left = where((levels >> (own & 31)) & 1 == 1, agrees, repeat(0.0))
        else:
            left = where(own - turn <= last_left, agrees, repeat(0.0))
        _write(room.agrees, 2 * level, lane, left)
        _write(room.agrees, 2 * level + 1, lane, agrees - left)
        _write(room.leans, level, lane, left - agrees * left_share)
        lean = _read(room.leans, level - 1, lane) * sign
        for point in range(0, tile.n_points, LANES):
            taken = multiply_add_lanes(lean, _read(room.known, level - 1, point), share)
            _write(room.reaches, level, at, taken * _read(room.reaches, level - 1, at))
            at += LANES


@inline
def _open_branch(means: Array, row: int, values: Array, leaf: int, served: int) -> int:
    """Return a mask for places in a branch's means. A leaf's are all alike, so one vector does."""
    if leaf < 0:
        return -1
    _write(means, row, 0, repeat(values[leaf, served]))
    return 0


@inline
def _leave(
    split: Record, values: Array, served: int, block: Block, tile: _Tile, room: Room
) -> None:
    """Credit a split's player, and hand its mean to its parent, for one output."""
    level, player, left_share = split.level, split.player, repeat(split.left_share)
    left = 2 * (served * len(room.path) + level)
    above, has_pairs = left - 2 + split.side, len(block.pair_slots) > 0
    left_mask = _open_branch(room.means, left, values, split.leaves[0], served)
    right_mask = _open_branch(room.means, left + 1, values, split.leaves[1], served)
    at = 0
    for lane in range(0, tile.n_lanes, LANES):
        lean, total = _read(room.leans, level, lane), repeat(0.0)
        for point in range(0, tile.n_points, LANES):
            right_mean = _read(room.means, left + 1, at & right_mask)
            gap = _read(room.means, left, at & left_mask) - right_mean
            goes_left = multiply_add_lanes(lean, _read(room.known, level, point), left_share)
            _write(room.means, above, at, multiply_add_lanes(goes_left, gap, right_mean))
            stake, rise = gap * _read(room.reaches, level, at), _read(room.rises, level, point)
            total = multiply_add_lanes(stake, rise, total)
            if has_pairs:
                _write(room.terms, 0, at, stake * rise * lean)
            at += LANES
        _add(block.sums, player, tile.first_output + served, tile.first_lane + lane, total * lean)


@inline
def _find_rates(split: Record, parent: Record, rules: Rules, tile: _Tile, room: Room) -> None:
    """Differentiate the log of `cover * (1 - t) + agrees * t`: the parent's player's factor."""
    level, cover = split.level, parent.cover * split.share
    branch = 2 * parent.level + split.side
    for point in range(0, tile.n_points, LANES):
        chance = load(rules.points, tile.first_point + point)
        if_agrees, otherwise = (1 - cover) / (chance + cover * (1.0 - chance)), 1.0 / (chance - 1.0)
        at = point
        for lane in range(0, tile.n_lanes, LANES):
            agrees = _read(room.agrees, branch, lane) > 0.0
            _write(room.rates, level, at, where(agrees, if_agrees, otherwise))
            at += tile.n_points


@inline
def _add_pairs(
    records: Array, level: int, served: int, block: Block, tile: _Tile, room: Room
) -> None:
    """Credit the pairs of the split that was just left and each other player above it."""
    for above in range(1, level + 1):
        room.is_last[above] = True
        room.is_last[records[room.path[above]].earlier // 2] = False
    player = records[room.path[level]].player
    for above in range(1, level):
        if not room.is_last[above]:
            continue
        slot, at = block.pair_slots[player, records[room.path[above]].player], 0
        for lane in range(0, tile.n_lanes, LANES):
            total = repeat(0.0)
            for _ in range(0, tile.n_points, LANES):
                rate = _read(room.rates, above + 1, at)
                total = multiply_add_lanes(_read(room.terms, 0, at), rate, total)
                at += LANES
            _add(block.sums, slot, tile.first_output + served, tile.first_lane + lane, total)
