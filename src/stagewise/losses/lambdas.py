"""LambdaMART's gradients and hessians (Burges, 2010).

Each pair of a query's rows has a logistic loss for being in the wrong order, weighted by |ΔNDCG|:
the NDCG that would change if the two swapped places, which is their gap in gain times their drop in
discount. Where scores tie, the drop is its mean over every order of the tied rows. Only pairs with
a row in the top places have any weight, so a query costs its rows times the cut-off.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, Vector, lane, load, repeat, store, where
from stagewise.losses.elementary import exp, log
from stagewise.losses.queries import Queries, QueryRanking, new_ranking, rank_query

_GRID = 1.5 * 2.0**14
"""Adding it and taking it away leaves a multiple of 2**-38."""
_WIDEST_SPAN = 200.0
"""How far a top row's score may be below the one that odds are measured from."""


class PairBuffers(NamedTuple):
    """Buffers for one query at a time. The arrays have an entry for each of its rows."""

    ranking: QueryRanking
    odds: Array
    """Exponentials of the scores, so that no pair needs one of its pair."""
    gradients: Array
    hessians: Array


def new_pair_buffers(queries: Queries) -> PairBuffers:
    """Return buffers that are large enough for any of the `queries`."""
    return PairBuffers(new_ranking(queries), *np.zeros((3, queries.buffer_size)))


@kernel
def fill_lambdas(
    queries: Queries,
    block: tuple[int, int],
    scores: Array,
    pairs: PairBuffers,
    derivatives: Array,
    ndcgs: Array,
) -> None:
    """Write the NDCG of a block of queries, and the gradients and hessians of their rows."""
    for query in range(*block):
        ndcgs[query] = rank_query(queries, query, scores, pairs.ranking)
        start, size = queries.starts[query], queries.starts[query + 1] - queries.starts[query]
        rows, gains = queries.rows[start:], queries.gains[start:]
        for row in range(size):
            pairs.gradients[row] = pairs.hessians[row] = 0.0
        if gains[0] > gains[size - 1]:
            _add_pairs(pairs, gains, size, queries.discounts)
        total = 0.0
        for row in range(size):
            total += abs(pairs.gradients[row])
        # A long query has far more pairs, but counts no more in the mean NDCG.
        damping = log(1.0 + total) / total if total else 1.0
        for row in range(size):
            pair = derivatives[np.uint64(rows[row])]
            pair[0], pair[1] = damping * pairs.gradients[row], damping * pairs.hessians[row]


@inline
def _round_to_grid(value: Vector) -> Vector:
    """Round terms to a grid, on which their sum does not depend on the order of the rows."""
    return (value + _GRID) - _GRID


@inline
def _add_pairs(pairs: PairBuffers, gains: Array, size: int, discounts: Array) -> None:
    ranking, n_places = pairs.ranking, min(size, len(discounts))
    store(ranking.discounts, size, np.inf)  # Lanes that overhang the query are never below.
    place, reference = 0, np.inf
    while place < n_places:
        top_row, n_tied = ranking.top_rows[place], ranking.ties[place]
        if reference - ranking.scores[top_row] > _WIDEST_SPAN:
            reference = ranking.scores[top_row]
            for row in range(size):
                pairs.odds[row] = exp(min(ranking.scores[row] - reference, 0.0))
        drops = 0.0
        for above in range(min(n_tied, n_places - place)):
            drops += discounts[place + above] * (n_tied - 1 - 2 * above)
        # Half the mean drop between tied rows, since each such pair is met from both sides.
        inner = drops / (n_tied * (n_tied - 1)) if n_tied > 1 else 0.0
        if place + n_tied <= n_places:
            for tied in range(place, place + n_tied):
                _pair_top_row(pairs, gains, size, ranking.top_rows[tied], inner)
        else:  # Any number of rows may tie across the cut-off.
            for step in range(-1, 2, 2):
                _pair_tied(pairs, gains, size, top_row, inner, step)
        place += n_tied


@inline
def _pair_top_row(pairs: PairBuffers, gains: Array, size: int, top_row: int, inner: float) -> None:
    """Pair `top_row` with every row whose score is no higher."""
    discounts = pairs.ranking.discounts
    gain, discount, odds = gains[top_row], discounts[top_row], pairs.odds[top_row]
    zeros = gradients = hessians = repeat(0.0)
    for row in range(0, size, LANES):
        drop, gap = discount - load(discounts, row), gain - load(gains, row)
        other = load(pairs.odds, row)
        share = 1.0 / (odds + other)
        loses, wins = other * share, odds * share
        drop = where(drop == 0.0, inner, where(drop > 0.0, drop, zeros))
        gradient = drop * gap * where(gap > 0.0, loses, wins)
        gradient, hessian = (
            _round_to_grid(gradient),
            _round_to_grid(gradient * where(gap > 0.0, wins, zeros - loses)),
        )
        store(pairs.gradients, row, load(pairs.gradients, row) + gradient)
        store(pairs.hessians, row, load(pairs.hessians, row) + hessian)
        gradients, hessians = gradients + gradient, hessians + hessian
    pairs.gradients[top_row] -= _add_lanes(gradients)
    pairs.hessians[top_row] += _add_lanes(hessians)


@inline
def _add_lanes(vector: Vector) -> float:
    total = 0.0
    for place in range(LANES // 2):
        total += lane(vector, place) + lane(vector, place + LANES // 2)
    return total


@routine
def _pair_tied(
    pairs: PairBuffers, gains: Array, size: int, top_row: int, inner: float, step: int
) -> None:
    """Pair all the rows that tie with `top_row` at once, with each other and with lower scores.

    It walks down the gains, or up them if `step` is -1, and gives each row its part of the pairs
    with rows already passed. |ΔNDCG| is linear in the gap, so running sums stand for all of those.
    """
    scores, discounts = pairs.ranking.scores, pairs.ranking.discounts
    score, discount, odds = scores[top_row], discounts[top_row], pairs.odds[top_row]
    row = 0 if step > 0 else size - 1
    gain = gains[row]
    n_tied = gradient_sum = hessian_sum = 0.0  # Of the rows passed,
    gaps = gradient = hessian = 0.0  # and the same, each times its gap from this row.
    for _ in range(size):
        gap, gain = abs(gain - gains[row]), gains[row]
        gaps += n_tied * gap
        gradient, hessian = gradient + gradient_sum * gap, hessian + hessian_sum * gap
        is_tied = scores[row] == score
        drop = inner if is_tied else max(discount - discounts[row], 0.0)
        share = 1.0 / (odds + pairs.odds[row])
        loses, wins = pairs.odds[row] * share, odds * share
        before, after = (loses, wins) if step > 0 else (wins, loses)
        pairs.gradients[row] += step * _round_to_grid(gaps * drop * before + is_tied * gradient)
        pairs.hessians[row] += _round_to_grid(gaps * drop * loses * wins + is_tied * hessian)
        n_tied += is_tied
        gradient_sum += _round_to_grid(drop * after)
        hessian_sum += _round_to_grid(drop * loses * wins)
        row += step
