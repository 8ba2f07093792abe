"""Searches a batch's histograms on the GPU, by the CPU's own rules.

A block takes one node and one group of features. Each thread scans a short stretch of one feature,
starting from the sums of the stretches before it.
"""

from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.cuda.arguments import shared
from stagewise.backends.cuda.batch import Batch
from stagewise.backends.cuda.blocks import Place, in_block, meet
from stagewise.backends.cuda.histograms import MOST_BINS
from stagewise.backends.records import BIN_SIZE, COUNTS, HESSIANS, SPLIT
from stagewise.backends.rounding import Rounding, read_scales
from stagewise.data.binned import Features
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.vectors import LANES, lane, load_one
from stagewise.training.levels import SORTED_SHAPE, name_levels, sort_levels
from stagewise.training.splits import (
    SplitRules,
    Stretch,
    describe_sides,
    offer,
    scale_rules,
    scan,
)

_STRETCH_BINS = 32
_STRETCHES = MOST_BINS // _STRETCH_BINS


class Bench(NamedTuple):
    """A block's shared memory."""

    histogram: Any = shared(np.float64, MOST_BINS * BIN_SIZE)
    before: Any = shared(np.float64, (_STRETCHES + 1) * BIN_SIZE)
    """Like a histogram, with the sums of all the bins before each stretch."""
    found: Any = shared(np.float64, 2 * _STRETCHES * LANES, 2)
    """For each way of missing values, stretch and feature: the best separation and its bin."""
    levels: Any = shared(np.float64, *SORTED_SHAPE)
    best: Any = shared(SPLIT, 1)
    no_ranks: Any = shared(np.uint32, 0)


@routine
def search_jobs(
    at: Place,
    batch: Batch,
    rounding: Rounding,
    rules: SplitRules,
    features: Features,
    histograms: Array,
    candidates: Array,
    bench: Bench,
) -> None:
    """Fill `candidates[search, group]`. There must be a block for each."""
    n_groups = len(features.group_starts) - 1
    search, group = at.block // n_groups, at.block % n_groups
    node, start = batch.searched[search], features.group_starts[group]
    if node.slot < 0:
        return
    n_bins, built = features.group_starts[group + 1] - start, batch.searched[search & -2].slot
    own, sibling = histograms[node.slot, start * BIN_SIZE :], histograms[built, start * BIN_SIZE :]
    for place in in_block(at, n_bins * BIN_SIZE):
        bench.histogram[place] = own[place] - (sibling[place] if search & 1 else 0.0)
    for place in in_block(at, n_bins * BIN_SIZE if search & 1 else 0):
        own[place] = bench.histogram[place]  # The slot held its parent's until now.
    meet()
    scaled, first = scale_rules(rules, read_scales(rounding, False)[0]), group * LANES
    unordered, n_levels = features.unordered[first : first + LANES], min(n_bins, SORTED_SHAPE[1])
    for place in in_block(at, len(unordered)):
        if unordered[place]:
            sort_levels(bench.histogram[place:], n_levels, scaled.l2, bench.levels[place])
    meet()
    _add_up_stretches(at, bench, n_bins, node)
    usable, directions = batch.usable[search, first:], features.directions[first:]
    for item in in_block(at, 2 * _STRETCHES * LANES):
        _scan_stretch(bench, item, n_bins, usable, node, scaled, directions)
    meet()
    if at.thread:
        return
    best = bench.best[0]
    best.gain = -1.0
    for item in range(2 * _STRETCHES * LANES if node.count >= rules.rows_to_split else 0):
        found = bench.found[item, 0], bench.found[item, 1]
        offer(best, first + item % LANES, item // (_STRETCHES * LANES), found, features)
    if best.gain >= 0.0:
        place = best.feature - first
        describe_sides(bench.histogram[place:], n_bins, best)
        name_levels(best, n_levels * unordered[place], bench.levels[place], bench.no_ranks)
    candidates[search, group] = best


@inline
def _add_up_stretches(at: Place, bench: Bench, n_bins: int, node: Record) -> None:
    """Fill `bench.before`, and give the root its totals."""
    before = bench.before
    for item in in_block(at, _STRETCHES * BIN_SIZE):
        start, total = item // BIN_SIZE * _STRETCH_BINS, 0.0
        for index in range(start, min(start + _STRETCH_BINS, n_bins)):
            total += bench.histogram[index * BIN_SIZE + item % BIN_SIZE]
        before[item + BIN_SIZE] = total
    meet()
    for place in in_block(at, BIN_SIZE):
        before[place] = 0.0
        for stretch in range(_STRETCHES):
            before[(stretch + 1) * BIN_SIZE + place] += before[stretch * BIN_SIZE + place]
    meet()
    if not node.depth and not at.thread:  # Every block finds the same.
        totals = before[_STRETCHES * BIN_SIZE :]
        node.gradient, node.hessian = totals[0], totals[HESSIANS]
    meet()


@inline
def _scan_stretch(
    bench: Bench,
    item: int,
    n_bins: int,
    usable: Array,
    node: Record,
    rules: SplitRules,
    directions: Array,
) -> None:
    first, stretch, place = item // (_STRETCHES * LANES), item // LANES % _STRETCHES, item % LANES
    histogram, before = bench.histogram[place:], bench.before[stretch * BIN_SIZE + place :]
    bench.found[item, 0] = -1.0
    if not usable[place] or (first and not histogram[COUNTS]):
        return
    skips, start = 1.0 if first and stretch else 0.0, stretch * _STRETCH_BINS
    sums = (
        load_one(before, 0) - load_one(histogram, 0) * skips,
        load_one(before, HESSIANS) - load_one(histogram, HESSIANS) * skips,
        load_one(before, COUNTS) - load_one(histogram, COUNTS) * skips,
    )
    own = Stretch(n_bins, first, max(start, first), min(start + _STRETCH_BINS, n_bins - 1), sums)
    best, below = scan(histogram, own, load_one(usable, place), node, rules, directions[place:])
    bench.found[item, 0], bench.found[item, 1] = lane(best, 0), lane(below, 0)
