"""Rows gathered by query, and the NDCG of their scores.

Rows with the same score share their places: each gets the mean of those places' discounts. That is
the mean over every way of ordering them, so the order in which they were given does not matter.
"""

import math
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, count_true, load, store
from stagewise.losses.elementary import LN2, portable_exp, portable_expm1, portable_log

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
    buffer_size: int
    """The rows of the longest query, and a vector's length more."""

    def average(self, values: Array) -> float:
        """Return the weighted mean of a value for each query, or NaN if none counts."""
        total = float(self.weights.sum())
        return float((values * self.weights).sum()) / total if total else math.nan


class QueryRanking(NamedTuple):
    """Buffers that hold one query's order by its present scores."""

    scores: Array
    discounts: Array
    """For each row. It is zero below the places that count."""
    top_rows: Array
    """For each place that counts, a row that holds it."""
    ties: Array
    """At the first place of each score, how many rows have that score."""


def gather_queries(targets: Array, weights: Array | None, cutoff: int, gain: str) -> Queries:
    """Sort rows by query. `targets`, of shape (n_rows, 2), holds relevances and query numbers."""
    relevances, numbers = targets.T
    rows = np.lexsort((-relevances, numbers))
    starts = np.flatnonzero(np.diff(numbers[rows], prepend=-1, append=-1))
    firsts, sizes, relevances = starts[:-1], np.diff(starts), relevances[rows]
    highest = np.repeat(relevances[firsts], sizes)
    if gain == "linear":
        gains = relevances / np.where(highest > 0, highest, 1.0)
    else:  # 2**relevance - 1 over 2**highest, which neither overflows nor cancels.
        gains = portable_exp(LN2 * (relevances - highest)) * -portable_expm1(-LN2 * relevances)
    discounts = LN2 / portable_log(2 + np.arange(min(cutoff, sizes.max())))
    places = np.arange(len(rows)) - np.repeat(firsts, sizes)
    best = np.add.reduceat(gains * np.append(discounts, 0.0).take(places, mode="clip"), firsts)
    gains /= np.repeat(np.where(best > 0, best, 1.0), sizes)
    counted = (best > 0) * (1.0 if weights is None else weights[rows[firsts]] / weights.max())
    padded = np.append(gains, np.zeros(LANES))
    return Queries(rows, starts, padded, discounts, counted, int(sizes.max()) + LANES)


def new_ranking(queries: Queries) -> QueryRanking:
    """Return buffers that are large enough for any of the `queries`."""
    places = np.empty((2, queries.buffer_size), np.int64)
    return QueryRanking(*np.zeros((2, queries.buffer_size)), *places)


def measure_ndcg(queries: Queries, scores: Array) -> Array:
    """Return each query's NDCG, or zero where it has no relevant row."""
    ndcgs = np.empty(len(queries.weights))
    _measure(queries, np.require(scores, np.float64, ["C", "W"]), new_ranking(queries), ndcgs)
    return ndcgs


@kernel
def _measure(queries: Queries, scores: Array, ranking: QueryRanking, ndcgs: Array) -> None:
    for query in range(len(ndcgs)):
        ndcgs[query] = rank_query(queries, query, scores, ranking)


@routine
def rank_query(queries: Queries, query: int, all_scores: Array, ranking: QueryRanking) -> float:
    """Fill in the `ranking` of one `query`, and return its NDCG."""
    start, size = queries.starts[query], queries.starts[query + 1] - queries.starts[query]
    rows, gains = queries.rows[start:], queries.gains[start:]
    scores, discounts, top_rows, ties = ranking
    for row in range(size):
        scores[row] = all_scores[np.uint64(rows[row])]
    n_places = min(size, len(queries.discounts))
    if size <= _MOST_ROWS_TO_COUNT:
        _count_places(scores, size, top_rows, ties)
    else:
        _sort_top_places(scores, size, top_rows, n_places, discounts)
    for row in range(size):
        discounts[row] = 0.0
    place, ndcg = 0, 0.0
    while place < n_places:
        score, end, shared = scores[top_rows[place]], place + 1, queries.discounts[place]
        while end < n_places and scores[top_rows[end]] == score:
            shared += queries.discounts[end]
            end += 1
        if end < n_places or end == size:
            ties[place] = end - place
            shared /= end - place
            for tied in range(place, end):
                discounts[top_rows[tied]] = shared
                ndcg += shared * gains[top_rows[tied]]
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
def _count_places(scores: Array, size: int, top_rows: Array, taken: Array) -> None:
    """Sort a short query by counting the scores above each, which has no branch to mispredict."""
    store(scores, size, -np.inf)
    for row in range(size):
        taken[row] = 0
    for row in range(size):
        above = 0
        for other in range(0, size, LANES):
            above += count_true(load(scores, other) > scores[row])
        top_rows[np.uint64(above + taken[np.uint64(above)])] = row
        taken[np.uint64(above)] += 1


@inline
def _sort_top_places(scores: Array, size: int, top_rows: Array, n_places: int, best: Array) -> None:
    """Sort only the top places. Most of a long query's rows then cost one comparison."""
    for row in range(size):
        score, place = scores[row], min(row, n_places - 1)
        if row < n_places or score > best[place]:
            while place and score > best[np.uint64(place - 1)]:
                best[np.uint64(place)] = best[np.uint64(place - 1)]
                top_rows[np.uint64(place)] = top_rows[np.uint64(place - 1)]
                place -= 1
            best[place], top_rows[place] = score, row
