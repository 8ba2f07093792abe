"""LambdaMART's derivatives.

Each pair of a query's rows has a logistic loss for being in the wrong order, weighted by its stake:
the NDCG that would change if the two swapped places, which is their gap in gain times their drop in
discount. Where scores tie, the drop is its mean over every order of the tied rows. Only pairs with
a row in the top places have a stake, so a query costs its rows times the cut-off.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, Vector, lane, load, repeat, store, where
from stagewise.losses.elementary import exp, log
from stagewise.losses.queries import Queries, Standings, new_standings, place_rows

_GRID = 1.5 * 2.0**14
"""Adding it and taking it away leaves a multiple of 2**-38."""
_WIDEST_SPAN = 200.0
"""How far a leader's score may be below the one that odds are measured from."""


class Pairs(NamedTuple):
    """One query at a time. The arrays have an entry for each of its rows."""

    standings: Standings
    odds: Array
    """Exponentials of the scores, so that no pair needs one of its own."""
    gradients: Array
    hessians: Array


def new_pairs(queries: Queries) -> Pairs:
    """Return room for any one of the queries."""
    return Pairs(new_standings(queries), *np.zeros((3, queries.room)))


@kernel
def fill_lambdas(
    queries: Queries,
    block: tuple[int, int],
    scores: Array,
    pairs: Pairs,
    derivatives: Array,
    ndcgs: Array,
) -> None:
    """Write the NDCG of a block of queries, and the gradients and hessians of their rows."""
    for query in range(*block):
        ndcgs[query] = place_rows(queries, query, scores, pairs.standings)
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
            own = derivatives[np.uint64(rows[row])]
            own[0], own[1] = damping * pairs.gradients[row], damping * pairs.hessians[row]


@inline
def _snap(value: Vector) -> Vector:
    """Round terms to a grid, on which their sum does not depend on the order of the rows."""
    return (value + _GRID) - _GRID


@inline
def _add_pairs(pairs: Pairs, gains: Array, size: int, discounts: Array) -> None:
    standings, n_places = pairs.standings, min(size, len(discounts))
    store(standings.discounts, size, np.inf)  # Lanes that overhang the query are never below.
    place, reference = 0, np.inf
    while place < n_places:
        leader, n_tied = standings.leaders[place], standings.ties[place]
        if reference - standings.scores[leader] > _WIDEST_SPAN:
            reference = standings.scores[leader]
            for row in range(size):
                pairs.odds[row] = exp(min(standings.scores[row] - reference, 0.0))
        drops = 0.0
        for above in range(min(n_tied, n_places - place)):
            drops += discounts[place + above] * (n_tied - 1 - 2 * above)
        # Half the mean drop between tied rows, since each such pair is met from both sides.
        inner = drops / (n_tied * (n_tied - 1)) if n_tied > 1 else 0.0
        if place + n_tied <= n_places:
            for tied in range(place, place + n_tied):
                _pair_leader(pairs, gains, size, standings.leaders[tied], inner)
        else:  # Any number of rows may tie across the cut-off.
            for step in range(-1, 2, 2):
                _pair_tied(pairs, gains, size, leader, inner, step)
        place += n_tied


@inline
def _pair_leader(pairs: Pairs, gains: Array, size: int, leader: int, inner: float) -> None:
    """Pair a row with every row whose score is no higher."""
    discounts = pairs.standings.discounts
    gain, discount, odds = gains[leader], discounts[leader], pairs.odds[leader]
    zeros = pulls = bends = repeat(0.0)
    for row in range(0, size, LANES):
        drop, gap = discount - load(discounts, row), gain - load(gains, row)
        other = load(pairs.odds, row)
        share = 1.0 / (odds + other)
        loses, wins = other * share, odds * share
        drop = where(drop == 0.0, inner, where(drop > 0.0, drop, zeros))
        pull = drop * gap * where(gap > 0.0, loses, wins)
        pull, bend = _snap(pull), _snap(pull * where(gap > 0.0, wins, zeros - loses))
        store(pairs.gradients, row, load(pairs.gradients, row) + pull)
        store(pairs.hessians, row, load(pairs.hessians, row) + bend)
        pulls, bends = pulls + pull, bends + bend
    pairs.gradients[leader] -= _add_lanes(pulls)
    pairs.hessians[leader] += _add_lanes(bends)


@inline
def _add_lanes(vector: Vector) -> float:
    total = 0.0
    for place in range(LANES // 2):
        total += lane(vector, place) + lane(vector, place + LANES // 2)
    return total


@routine
def _pair_tied(pairs: Pairs, gains: Array, size: int, leader: int, inner: float, step: int) -> None:
    """Pair all the rows that tie with a leader at once, with each other and with lower scores.

    It walks down the gains, or up them if `step` is -1, and gives each row its part of the pairs
    with rows already passed. A stake is linear in the gap, so running sums stand for all of those.
    """
    scores, discounts = pairs.standings.scores, pairs.standings.discounts
    score, discount, odds = scores[leader], discounts[leader], pairs.odds[leader]
    row = 0 if step > 0 else size - 1
    gain = gains[row]
    n_tied = pulls = bends = 0.0  # Of the rows passed,
    gaps = gradient = hessian = 0.0  # and the same, each times its gap from this row.
    for _ in range(size):
        gap, gain = abs(gain - gains[row]), gains[row]
        gaps, gradient, hessian = gaps + n_tied * gap, gradient + pulls * gap, hessian + bends * gap
        is_tied = scores[row] == score
        drop = inner if is_tied else max(discount - discounts[row], 0.0)
        share = 1.0 / (odds + pairs.odds[row])
        loses, wins = pairs.odds[row] * share, odds * share
        before, after = (loses, wins) if step > 0 else (wins, loses)
        pairs.gradients[row] += step * _snap(gaps * drop * before + is_tied * gradient)
        pairs.hessians[row] += _snap(gaps * drop * loses * wins + is_tied * hessian)
        n_tied += is_tied
        pulls += _snap(drop * after)
        bends += _snap(drop * loses * wins)
        row += step
