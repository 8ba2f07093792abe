"""Searches a histogram whose bins may be ranks or unordered levels.

The best way to part levels into two sets is a cut in their order by mean gradient (Fisher, 1958).
So levels are sorted in place, searched like any bins, and put back.
"""

from stagewise.data.binned import Features
from stagewise.data.columns import MOST_DIRECT_LEVELS
from stagewise.jit import Array, Record, routine
from stagewise.jit.vectors import LANES
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS
from stagewise.tree.splitting import SplitRules, search_group

SORTED_SHAPE = LANES, MOST_DIRECT_LEVELS + 2, 5
"""For each of a group's features and bins: three sums, the sort key, and their own bin."""
_KEY, _BIN = 3, 4


@routine
def _sort_levels(histogram: Array, n_bins: int, l2: float, sorted_bins: Array) -> None:
    """Sort one feature's bins into `sorted_bins`. Missing stays first, and empty bins go last."""
    for index in range(n_bins):
        at, place = index * BIN_SIZE, index
        key = histogram[at] / (histogram[at + HESSIANS] + l2 + 1.0)
        key = key if histogram[at + COUNTS] else 1e300
        while place > 1 and sorted_bins[place - 1, _KEY] > key:
            sorted_bins[place, _KEY] = sorted_bins[place - 1, _KEY]
            sorted_bins[place, _BIN] = sorted_bins[place - 1, _BIN]
            place -= 1
        sorted_bins[place, _KEY], sorted_bins[place, _BIN] = key, index
    for place in range(n_bins):
        for part in range(3):
            at = int(sorted_bins[place, _BIN]) * BIN_SIZE + part * LANES
            sorted_bins[place, part] = histogram[at]


@routine
def _write_levels(histogram: Array, n_bins: int, sorted_bins: Array, restore: bool) -> None:
    for place in range(n_bins):
        at = (int(sorted_bins[place, _BIN]) if restore else place) * BIN_SIZE
        for part in range(3):
            histogram[at + part * LANES] = sorted_bins[place, part]


@routine
def search_bins(
    histogram: Array,
    group: int,
    usable: Array,
    node: Record,
    rules: SplitRules,
    features: Features,
    best: Record,
    ranked_bins: Array,
    sorted_bins: Array,
) -> None:
    """Improve `best` from one group. `ranked_bins` is empty, or `Ranking.bins` for its ranks."""
    if node.count < rules.rows_to_split:
        return
    unordered = features.unordered[group * LANES : (group + 1) * LANES]
    n_bins = min(len(histogram) // BIN_SIZE, SORTED_SHAPE[1])
    for lane in range(len(unordered)):
        if unordered[lane]:
            _sort_levels(histogram[lane:], n_bins, rules.l2, sorted_bins[lane])
            _write_levels(histogram[lane:], n_bins, sorted_bins[lane], False)
    if search_group(histogram, group, usable, node, rules, features, best):
        lane, best.left_levels, best.seen_levels = best.feature % LANES, 0, 0
        for place in range(n_bins if unordered[lane] else 0):
            if sorted_bins[lane, place, 2]:
                code = int(sorted_bins[lane, place, _BIN])
                bit = 1 << (ranked_bins[lane, code] if len(ranked_bins) else code)
                best.seen_levels |= bit
                best.left_levels |= bit * (place <= best.below if place else best.missing_left)
        if len(ranked_bins) and not unordered[lane]:
            best.below, best.above = ranked_bins[lane, best.below], ranked_bins[lane, best.above]
    for lane in range(len(unordered)):
        if unordered[lane]:
            _write_levels(histogram[lane:], n_bins, sorted_bins[lane], True)
