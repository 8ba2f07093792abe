"""Gauss-Legendre rules on [0, 1], laid out in vectors."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from stagewise.jit import Array
from stagewise.jit.vectors import LANES


class Rules(NamedTuple):
    """For each tree, a rule that integrates its slopes exactly."""

    points: Array
    weights: Array
    starts: Array
    sizes: Array
    """The entries of each tree's rule, which fill whole vectors."""


def choose_rules(most_players: Array, rows_in_lanes: bool) -> Rules:
    """Return rules whose vectors hold one point for several rows, or several points for one row."""
    # With `d` players a slope has degree `d - 1`, and `n` points are exact up to degree `2n - 1`.
    needed = (most_players + 1) // 2
    counts = needed if rows_in_lanes else -(-needed // LANES) * LANES
    distinct, choices = np.unique(counts, return_inverse=True)
    copies = LANES if rows_in_lanes else 1
    rules = [_find_rule(count) for count in distinct.tolist() if count]
    points, weights = np.hstack([np.empty((2, 0)), *rules]).repeat(copies, axis=1)
    starts = np.cumsum(distinct) - distinct
    return Rules(points, weights, copies * starts[choices], copies * counts)


@functools.cache
def _find_rule(n_points: int) -> Array:
    points, weights = special.roots_legendre(n_points)
    return np.array([(points + 1) / 2, weights / 2])
