import math

import numpy as np
import pytest

from stagewise.jit.sums import accumulate, total


@pytest.mark.parametrize("spread", [0, 3, 30, 300])
@pytest.mark.parametrize("scale", [1e-5, 0.4, 1.0, 3e7])
def test_a_sum_is_the_same_however_its_values_are_shared_out(spread, scale):
    random = np.random.default_rng(spread)
    values = scale * random.normal(size=5000) * 10.0 ** random.uniform(-spread, spread, 5000)
    whole = total(accumulate(values))
    assert whole == pytest.approx(math.fsum(values), rel=1e-14, abs=0)
    for order in random.permutation(5000), np.argsort(abs(values)):
        parts = np.split(values[order], np.sort(random.integers(0, 5000, 40)))
        assert total(sum(map(accumulate, parts))) == whole


@pytest.mark.parametrize(
    "values",
    [[], [0.0], [-1.5], [5e-324, 5e-324], [1.7e308, -1e308], [1.0, -1e-15, -1.0], [1.0, math.inf]],
)
def test_extreme_sums_are_right(values):
    assert total(accumulate(np.array(values))) == pytest.approx(math.fsum(values), rel=1e-4, abs=0)


def test_a_missing_value_spoils_a_sum():
    assert math.isnan(
        total(accumulate(np.array([1.0, math.nan])) + accumulate(np.array([math.inf])))
    )
