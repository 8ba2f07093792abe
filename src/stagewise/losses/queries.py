"""Rows gathered by query, and the NDCG of their scores.

Rows with the same score share their places: each gets the mean of those places' discounts. That is
the mean over every way of ordering them, so the order in which they were given does not matter.
"""

import math
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, count_true, load, store

GAINS = "exponential", "linear"
_MOST_ROWS_TO_COUNT = 64


class Queries(NamedTuple):
    """Rows by query, and within each from the most relevant down."""

    rows: Array
    starts: Array
    """Where each query starts in `rows`, and where the last one ends."""
    gains: Array
    """In the order of `rows`, over their query's best DCG. A vector's length of zeros follows."""
    discounts: Array
    """For each place that counts."""
    weights: Array
    """For each query. It is zero for one with no relevant row, whose NDCG is undefined."""
    room: int
    """The rows of the longest query, and a vector's length more."""

    def average(self, values: Array) -> float:
        """Return the weighted mean of a value for each query, or NaN if none counts."""
        total = float(self.weights.sum())
        return float((values * self.weights).sum()) / total if total else math.nan


class Standings(NamedTuple):
    """One query at a time, by its present scores."""

    scores: Array
    discounts: Array
    """For each row. It is zero below the places that count."""
    leaders: Array
    """For each place that counts, a row that holds it."""
    ties: Array
    """At the first place of each score, how many rows have that score."""


def gather_queries(targets: Array, weights: Array | None, cutoff: int, gain: str) -> Queries:
    """Arrange rows whose targets are a relevance and a query's number."""
    relevances, numbers = targets.T
    rows = np.lexsort((-relevances, numbers))
    starts = np.flatnonzero(np.diff(numbers[rows], prepend=-1, append=-1))
    firsts, sizes, relevances = starts[:-1], np.diff(starts), relevances[rows]
    highest = np.repeat(relevances[firsts], sizes)
    if gain == "linear":
        gains = relevances / np.where(highest > 0, highest, 1.0)
    else:  # 2**relevance - 1 over 2**highest, which neither overflows nor cancels.
        gains = np.exp2(relevances - highest) * -np.expm1(-math.log(2) * relevances)
    discounts = 1 / np.log2(2 + np.arange(min(cutoff, sizes.max())))
    places = np.arange(len(rows)) - np.repeat(firsts, sizes)
    best = np.add.reduceat(gains * np.append(discounts, 0.0).take(places, mode="clip"), firsts)
    gains /= np.repeat(np.where(best > 0, best, 1.0), sizes)
    counted = (best > 0) * (1.0 if weights is None else weights[rows[firsts]] / weights.max())
    padded = np.append(gains, np.zeros(LANES))
    return Queries(rows, starts, padded, discounts, counted, int(sizes.max()) + LANES)


def new_standings(queries: Queries) -> Standings:
    """Return room for any one of the queries."""
    places = np.empty((2, queries.room), np.int64)
    return Standings(*np.zeros((2, queries.room)), *places)


def measure_ndcg(queries: Queries, scores: Array) -> Array:
    """Return each query's NDCG, or zero where it has no relevant row."""
    ndcgs = np.empty(len(queries.weights))
    _measure(queries, np.require(scores, np.float64, ["C", "W"]), new_standings(queries), ndcgs)
    return ndcgs


@kernel
def _measure(queries: Queries, scores: Array, standings: Standings, ndcgs: Array) -> None:
    for query in range(len(ndcgs)):
        ndcgs[query] = place_rows(queries, query, scores, standings)


@routine
def place_rows(queries: Queries, query: int, all_scores: Array, standings: Standings) -> float:
    """Fill in a query's standings, and return its NDCG."""
    start, size = queries.starts[query], queries.starts[query + 1] - queries.starts[query]
    rows, gains = queries.rows[start:], queries.gains[start:]
    scores, discounts, leaders, ties = standings
    for row in range(size):
        scores[row] = all_scores[np.uint64(rows[row])]
    n_places = min(size, len(queries.discounts))
    if size <= _MOST_ROWS_TO_COUNT:
        _count_places(scores, size, leaders, ties)
    else:
        _find_leaders(scores, size, leaders, n_places, discounts)
    for row in range(size):
        discounts[row] = 0.0
    place, ndcg = 0, 0.0
    while place < n_places:
        score, end, shared = scores[leaders[place]], place + 1, queries.discounts[place]
        while end < n_places and scores[leaders[end]] == score:
            shared += queries.discounts[end]
            end += 1
        if end < n_places or end == size:
            ties[place] = end - place
            shared /= end - place
            for tied in range(place, end):
                discounts[leaders[tied]] = shared
                ndcg += shared * gains[leaders[tied]]
        else:  # Rows beyond the cut-off may have the last score too.
            count, gain = 0, 0.0
            for row in range(size):
                count += scores[row] == score
            ties[place] = count
            shared /= count
            for row in range(size):
                if scores[row] == score:
                    discounts[row] = shared
                    gain += gains[row]
            ndcg += shared * gain
        place = end
    return min(ndcg, 1.0)


@inline
def _count_places(scores: Array, size: int, leaders: Array, taken: Array) -> None:
    """Sort a short query by counting the scores above each, which has no branch to mispredict."""
    store(scores, size, -np.inf)
    for row in range(size):
        taken[row] = 0
    for row in range(size):
        above = 0
        for other in range(0, size, LANES):
            above += count_true(load(scores, other) > scores[row])
        leaders[np.uint64(above + taken[np.uint64(above)])] = row
        taken[np.uint64(above)] += 1


@inline
def _find_leaders(scores: Array, size: int, leaders: Array, n_places: int, best: Array) -> None:
    """Sort only the top places. Most of a long query's rows then cost one comparison."""
    for row in range(size):
        score, place = scores[row], min(row, n_places - 1)
        if row < n_places or score > best[place]:
            while place and score > best[np.uint64(place - 1)]:
                best[np.uint64(place)] = best[np.uint64(place - 1)]
                leaders[np.uint64(place)] = leaders[np.uint64(place - 1)]
                place -= 1
            best[place], leaders[place] = score, row
