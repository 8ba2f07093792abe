"""The portable `exp` and `log` agree with NumPy's over the whole range of floats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stagewise.losses.elementary import portable_exp, portable_log, portable_log1p

SIZES = np.append(np.geomspace(5e-324, 1e308, 20_000), np.linspace(0, 750, 20_000))
EVERY_FLOAT = np.concatenate([SIZES, -SIZES, [1, np.inf, -np.inf, np.nan]])
ABOVE_MINUS_ONE = np.concatenate([SIZES, -SIZES[SIZES < 1], [1e-9 - 1]])


@pytest.mark.parametrize(
    ("ours", "numpys", "values"),
    [
        (portable_exp, np.exp, EVERY_FLOAT),
        (portable_log, np.log, EVERY_FLOAT),
        (portable_log1p, np.log1p, ABOVE_MINUS_ONE),
    ],
)
def test_only_the_last_bits_differ(ours, numpys, values):
    with np.errstate(all="ignore"):
        expected = numpys(values)
    assert_allclose(ours(values), expected, rtol=1e-15, atol=1e-323)


def test_shapes_and_arguments_are_kept():
    values = np.arange(6.0).reshape(2, 3).T
    assert_allclose(portable_log(portable_exp(values)), np.arange(6.0).reshape(2, 3).T, atol=1e-15)
    assert values[2, 1] == 5
    assert portable_exp(0) == 1
    assert portable_log(1) == 0
