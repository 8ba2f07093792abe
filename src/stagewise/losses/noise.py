"""The distributions of an accelerated failure time model's noise, in their standard forms.

A row's loss at `z` is minus the log of the density if its event was seen, and otherwise minus the
log of the chance of exceeding `z`. Both are convex in `z` for all three distributions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # It loads `special`, which is slow, on first use.

from stagewise.jit import Array, inline, routine
from stagewise.losses.elementary import exp, log, polynomial, portable_exp

_NORMAL, _LOGISTIC, _EXTREME = range(3)
_LOG_ROOT_TAU = math.log(math.tau) / 2
_HIGHEST_EXTREME = 200.0
"""Beyond this `z`, sums of `exp(z)` could overflow."""
# fmt: off
_MILLS_SERIES = np.array([
    -4.809165451054772e-08, 5.540738735968868e-07, 7.608458771654927e-07,
    -6.068644628006348e-06, -9.905848097938968e-06, 4.098948405347377e-05,
    0.00012469728944274216, -0.00014836635853043845, -0.0013658463331249018,
    -0.00200011947403785, 0.00750328037604733, 0.05212553254737174,
    0.17325473432367397, 0.41364471282647886, 0.7859110755375259,
    1.241547061682264, 1.6678665951890248, 1.9280810471524896,
])
# fmt: on
"""`(x + 5) * tail(x) / density(x)` for a normal `x >= 0`, in powers of `(5 - x) / (5 + x)`.

It is the polynomial that is exact at 18 Chebyshev points.
"""


class Noise(NamedTuple):
    """One distribution."""

    code: int
    """What kernels know it by."""
    survival: Callable[[Array], Array]
    median: float
    hessian_floor: float
    """The least hessian, as a share of the gradient. A straight tail would make steps huge."""


NOISES = {
    "normal": Noise(_NORMAL, lambda z: scipy.special.ndtr(-z), 0.0, 0.0),
    "logistic": Noise(_LOGISTIC, lambda z: scipy.special.expit(-z), 0.0, 0.25),
    "extreme": Noise(
        _EXTREME, lambda z: portable_exp(-portable_exp(z)), math.log(math.log(2)), 0.25
    ),
}


@inline
def _mills(z: float) -> float:
    inverse = 1.0 / (5.0 + abs(z))
    return inverse * polynomial(_MILLS_SERIES, 10.0 * inverse - 1.0)


@inline
def _normal_loss(z: float) -> float:
    return 0.5 * z * z + _LOG_ROOT_TAU


@inline
def _normal(z: float, event: float, mills: float, density: float) -> tuple[float, float, float]:
    # Above zero, the density is divided out of the tail, which would underflow with it.
    normal_loss, density = _normal_loss(z), density if z < 0.0 else 1.0
    tail = 1.0 - density * mills if z < 0.0 else mills
    hazard, loss = density / tail, (0.0 if z < 0.0 else normal_loss) - log(tail)
    hessian = min(max(hazard * (hazard - z), 0.0), 1.0)
    return (normal_loss if event else loss), (z if event else hazard), (1.0 if event else hessian)


@inline
def _logistic(z: float, event: float) -> tuple[float, float, float]:
    small = exp(-abs(z))
    larger = 1.0 / (1.0 + small)
    below, times = larger if z > 0.0 else small * larger, 1.0 + event
    loss = times * (max(z, 0.0) + log(1.0 + small)) - event * z
    return loss, times * below - event, times * small * larger * larger


@inline
def _extreme(z: float, event: float) -> tuple[float, float, float]:
    z = min(z, _HIGHEST_EXTREME)
    hazard = exp(z)
    return hazard - event * z, hazard - event, hazard


@routine
def fill_noise(code: int, precision: float, residuals: Array, events: Array, terms: Array) -> None:
    """Write as `terms` the loss at each `z = precision * residual`, and its two derivatives."""
    losses, gradients, hessians = terms[0], terms[1], terms[2]
    # A loop each, so that they vectorise.
    if code == _NORMAL:  # Short loops let the processor overlap more rows.
        for row in range(len(events)):
            gradients[row] = _mills(precision * residuals[row])
        for row in range(len(events)):
            hessians[row] = exp(-_normal_loss(precision * residuals[row]))
        for row in range(len(events)):
            z = precision * residuals[row]
            losses[row], gradients[row], hessians[row] = _normal(
                z, events[row], gradients[row], hessians[row]
            )
    elif code == _LOGISTIC:
        for row in range(len(events)):
            z = precision * residuals[row]
            losses[row], gradients[row], hessians[row] = _logistic(z, events[row])
    else:
        for row in range(len(events)):
            z = precision * residuals[row]
            losses[row], gradients[row], hessians[row] = _extreme(z, events[row])
