"""Groups that lie in several parts have the very centres that they have in one."""

import functools

import numpy as np
import pytest

from stagewise.losses.groups import Groups, SpreadGroups
from stagewise.losses.huber_centres import huber_centres
from stagewise.losses.selection import quantiles

N_GROUPS = 12
DRAWS = {
    "normal": lambda random, size: random.normal(size=size),
    "heavy": lambda random, size: random.standard_cauchy(size) ** 3,
    "tied": lambda random, size: random.integers(-2, 3, size) / 10,
    "clusters": lambda random, size: np.arange(size) % 2 * 1e9 + random.random(size) * 1e-6,
    "extreme": lambda random, size: random.choice([-1e308, -5e-324, 0, 5e-324, 1e308], size),
}


def group(values, weights, numbers):
    order = np.argsort(numbers, kind="stable")
    starts = np.searchsorted(numbers[order], np.arange(N_GROUPS + 1))
    return Groups(values[order], weights[order] if len(weights) else weights, starts)


def draw(kind, weighing):
    random = np.random.default_rng(0)
    numbers = random.permutation(np.repeat(np.arange(N_GROUPS), [0, 1, *2 ** np.arange(1, 11)]))
    values, size = DRAWS[kind](random, len(numbers)), len(numbers)
    weights = [np.empty(0), random.integers(1, 4, size) / 1.0, random.random(size)][weighing]
    cuts = slice(1), slice(1, 900), slice(900, None)
    parts = [group(values[rows], weights[rows], numbers[rows]) for rows in cuts]
    spread = SpreadGroups(N_GROUPS, lambda step, merge: functools.reduce(merge, map(step, parts)))
    return group(values, weights, numbers), spread


@pytest.mark.parametrize("weighing", range(3))
@pytest.mark.parametrize("kind", DRAWS)
def test_quantiles(kind, weighing):
    for level in 0.001, 0.25, 0.5, 0.9:
        whole, spread = draw(kind, weighing)
        np.testing.assert_array_equal(quantiles(spread, level), quantiles(whole, level))


def test_medians_are_numpys():
    whole, spread = draw("normal", 0)
    expected = [np.median(values) for values in np.split(whole.values, whole.starts[1:-1])[1:]]
    np.testing.assert_allclose(quantiles(spread, 0.5)[1:], expected, rtol=1e-15)


@pytest.mark.parametrize("weighing", range(3))
@pytest.mark.parametrize("kind", DRAWS)
def test_huber_centres(kind, weighing):
    whole, spread = draw(kind, weighing)
    for delta in 1e-3, 1.0:
        np.testing.assert_array_equal(huber_centres(spread, delta), huber_centres(whole, delta))
