"""Smooths and forecasts levels that change with time, by Gaussian process regression.

A level is a constant, plus a trend whose slope fades (an integrated Ornstein-Uhlenbeck process),
plus a wandering part that returns to it (an Ornstein-Uhlenbeck process). The kernels of a grid of
sizes and time scales are averaged by their marginal likelihood, so a slope is extrapolated only as
far as the past supports it. Time runs from -1 to 0 over the training rows.
"""

import itertools
from functools import cache

import numpy as np

from stagewise.jit import Array
from stagewise.losses.elementary import portable_exp, portable_log

N_PERIODS = 32
_N_FUTURE_KNOTS, _LAST_KNOT = 24, 4.0
_PERIODS = (np.arange(N_PERIODS) + 0.5) / N_PERIODS - 1
_FUTURE = _LAST_KNOT * np.linspace(0, 1, _N_FUTURE_KNOTS) ** 2
KNOTS = np.concatenate([[-1.0], _PERIODS, _FUTURE])
"""The times at which a curve is given. It is straight between them, and flat beyond."""
PRESENT = 1 + N_PERIODS
"""The knot at time 0."""

_TRENDS = (0.0, 1.0), *itertools.product((1.0, 12.0), (0.25, 3.0))
_WANDERINGS = (0.0, 1.0), *itertools.product((0.01, 0.1, 1.0), (0.05, 0.25, 1.5))
"""A variance, as a multiple of that of the periods' means, and a time scale."""
_NUGGETS = 1e-6, 0.03, 0.3
_MOST_CURVES_JUDGED, _CURVES_AT_ONCE = 16, 1024


def find_periods(times: Array) -> Array:
    """Return the period of each of some `times` from -1 to 0."""
    return ((times + 1) * N_PERIODS).astype(np.intp).clip(0, N_PERIODS - 1)


def fit_curves(means: Array, precisions: Array) -> Array:
    """Return curves of shape `(n_curves, n_knots)`, which share their sizes and time scales.

    `means` and `precisions` have the shape `(n_curves, N_PERIODS)`. An empty period's is 0.
    """
    totals = precisions.sum(axis=1, keepdims=True)
    centres = (means * precisions).sum(axis=1, keepdims=True) / np.maximum(totals, 1e-300)
    deviations = np.where(precisions > 0, means - centres, 0.0)
    variance = (deviations**2 * precisions).sum() / max(totals.sum(), 1e-300)
    if not 0 < variance < np.inf:
        return np.zeros((len(means), len(KNOTS)))
    # Whitened, a period without rows needs no special case.
    roots = np.sqrt(np.minimum(precisions * variance, 1e8))
    values = roots * deviations / np.sqrt(variance)
    judged = np.argsort(-totals[:, 0], kind="stable")
    judged = judged[:: -(-len(judged) // _MOST_CURVES_JUDGED)]
    among, across = _list_kernels()
    shares = _weigh_kernels(among, roots[judged], values[judged])
    kernel, to_knots = (np.einsum("g,gkp->kp", shares, one) for one in (among, across))
    curves = np.zeros((len(means), len(KNOTS)))
    for first in range(0, len(means), _CURVES_AT_ONCE):
        some = slice(first, first + _CURVES_AT_ONCE)
        [covariances] = _add_noise(kernel[np.newaxis], roots[some])
        solved = np.linalg.solve(covariances, values[some, :, np.newaxis])[..., 0] * roots[some]
        curves[some] = np.einsum("cp,kp->ck", solved, to_knots)
    return centres + curves * np.sqrt(variance)


def _weigh_kernels(kernels: Array, roots: Array, values: Array) -> Array:
    """Return each kernel's posterior probability."""
    # Bordered by the values, a Cholesky factor ends in a row that holds their whitened form.
    bordered = np.full((len(kernels), len(roots), N_PERIODS + 1, N_PERIODS + 1), 1e30)
    bordered[..., :-1, :-1] = _add_noise(kernels, roots)
    bordered[..., -1, :-1] = bordered[..., :-1, -1] = values
    factors = np.linalg.cholesky(bordered)
    logs = portable_log(np.diagonal(factors, axis1=2, axis2=3)[..., :-1])
    costs = (logs + factors[..., -1, :-1] ** 2 / 2).sum(axis=(1, 2))
    shares = portable_exp(costs.min() - costs)
    return shares / shares.sum()


def _add_noise(kernels: Array, roots: Array) -> Array:
    """Return the whitened covariances, of shape `(n_kernels, n_curves, N_PERIODS, N_PERIODS)`."""
    scales = roots[:, :, np.newaxis] * roots[:, np.newaxis]
    return kernels[:, np.newaxis] * scales + np.eye(N_PERIODS)


@cache
def _list_kernels() -> tuple[Array, Array]:
    """Return each kernel's covariances among the periods, and between the knots and the periods."""

    def variogram(lags: Array, scale: float) -> Array:
        ratios = np.abs(lags) / scale
        return scale**2 * (ratios - 1 + portable_exp(-ratios))

    # From the middle of the training rows, where the trend is zero.
    knots, periods = KNOTS[:, np.newaxis] + 0.5, _PERIODS + 0.5
    lags, among, across = np.abs(knots - periods), [], []
    for (slope, fading), (size, scale) in itertools.product(_TRENDS, _WANDERINGS):
        trend = variogram(knots, fading) + variogram(periods, fading) - variogram(lags, fading)
        kernel = 1 + slope * trend + size * portable_exp(-lags / scale)
        among += [kernel[1:PRESENT] + nugget * np.eye(N_PERIODS) for nugget in _NUGGETS]
        across += [kernel] * len(_NUGGETS)
    return np.array(among), np.array(across)
