"""The accelerated failure time model: `log(time) = score + scale * noise`.

The loss is the negative log likelihood of the log times, which is the same in any unit of time. An
automatic scale is profiled out: each evaluation solves for the scale that suits its scores, so
nothing carries over between rounds. There the loss is flat in the scale, and the gradients are
those of a fixed one.
"""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy  # It loads `optimize`, which is slow, on first use.

from stagewise.jit import Array, kernel
from stagewise.losses.base import Objective, ScoredTargets, Visit
from stagewise.losses.elementary import portable_exp, portable_log
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.noise import NOISES, fill_noise
from stagewise.losses.survival import Curve, SurvivalLoss, split_targets, subsample_by_event
from stagewise.params.declaration import AUTO, between, declares_parameters, param, words
from stagewise.threads import Threads

_SUBSAMPLE_ROWS = 1024
"""The most events, and the most censored rows, that decide the scale during boosting."""
_PRIOR_WEIGHT = 0.1
"""Of an imagined event, one standard deviation from its score. It keeps the scale above zero."""
_CURVE_KEYS = "scale", "instant"
_CHUNK_ROWS = 512
_TOLERANCE, _MOST_STEPS = 1e-4, 100


@declares_parameters
class AcceleratedFailure(SurvivalLoss):
    """The negative log likelihood of a log-normal, log-logistic or Weibull time."""

    aft_distribution: str = param(
        "normal",
        'The noise in the log of the time under loss="aft". It makes the time log-normal, '
        'log-logistic or, for "extreme", Weibull.',
        words(*NOISES),
    )
    aft_scale: Any = param(
        "auto",
        'The size of that noise. "auto" estimates it along with the trees.',
        between(1e-6, 1e6),
        AUTO,
    )

    names = ("aft",)
    description = "the negative log likelihood of the log times"
    risk_sign = -1.0
    zero_time = 1.0
    """What stands for a time of zero, which has no log."""
    log_std = 1.0
    """The standard deviation of the log times, less any offsets."""

    def bind(self, targets: Array, weights: Array | None) -> "_LogTimes":
        return _LogTimes(self, targets, weights)

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        targets, weights, offsets = rows.whole
        resolved, times = copy.copy(super().resolve_auto(rows)), targets[:, 0]
        if not times.any():
            raise ValueError(f"loss='aft' needs a positive time, but all {len(times):,} are zero.")
        resolved.zero_time = float(times[times > 0].min()) / 2
        logs = resolved.take_logs(times) - (0.0 if offsets is None else offsets[0])
        deviations = logs - np.average(logs, weights=weights)
        variance = np.average(deviations**2, weights=weights)
        resolved.log_std = math.sqrt(variance) if np.ptp(logs) else 1.0
        return resolved

    def take_logs(self, times: Array) -> Array:
        """Return the log of each time."""
        return np.log(np.where(times > 0, times, self.zero_time))

    def intercept(self, rows: PartitionedLabels) -> Array:
        targets, weights, offsets = rows.whole
        objective = self.bind(targets, weights)
        starts = np.zeros((1, len(targets))) if offsets is None else offsets
        residuals = objective.logs - starts[0]
        if not targets[:, 1].any():  # A fold may lack the few events, and its loss falls forever.
            return np.array([residuals.max()])

        def gradient(shift: float) -> float:
            return float(np.average(objective.evaluate(starts + shift)[1][0], weights=weights))

        near, step = float(np.average(residuals, weights=weights)), self.log_std
        side = math.copysign(1.0, gradient(near))
        while side * gradient(far := near - side * step) > 0:
            near, step = far, 2 * step
        root = scipy.optimize.brentq(gradient, near, far, xtol=1e-9 * self.log_std, disp=False)
        return np.array([root])

    def largest_move(self, sample: ScoredTargets, output: int) -> float:
        return 10 * (self.log_std + float(np.ptp(self.take_logs(sample.targets[:, 0]))))

    def fit_curve(self, sample: ScoredTargets) -> Curve:
        scale = self.bind(sample.targets, sample.weights).find_scale(sample.scores[0], exactly=True)
        return {"scale": np.array([scale]), "instant": np.array([self.zero_time])}

    def is_valid_curve(self, curve: Curve) -> bool:
        are_positive = all(len(curve[name]) == 1 and curve[name][0] > 0 for name in _CURVE_KEYS)
        return are_positive and self.aft_distribution in NOISES

    def survival(self, scores: Array, times: Array, curve: Curve) -> Array:
        noise = NOISES[self.aft_distribution]
        return noise.survival((portable_log(times) - scores[:, None]) / curve["scale"][0])

    def predict_outcome(self, scores: Array, curve: Curve) -> Array:
        return portable_exp(scores + curve["scale"][0] * NOISES[self.aft_distribution].median)

    def model_and_null_loss(
        self, sample: ScoredTargets, offsets: Array | None, curve: Curve
    ) -> tuple[float, float]:
        (targets, scores, weights), plain = sample, replace(self, aft_scale="auto")
        fitted = replace(self, aft_scale=curve["scale"][0])
        plain.zero_time = fitted.zero_time = curve["instant"][0]
        intercept = plain.intercept(PartitionedLabels.of(targets, weights, offsets))[0]
        constant = np.full_like(scores, intercept) + (0.0 if offsets is None else offsets)
        loss = fitted.bind(targets, weights).evaluate(scores)[0]
        return loss, plain.bind(targets, weights).evaluate(constant)[0]


class _LogTimes(Objective):
    loss: AcceleratedFailure

    def __init__(self, loss: AcceleratedFailure, targets: Array, weights: Array | None) -> None:
        super().__init__(loss, targets, weights)
        times, self._events = split_targets(targets)
        self.logs, self._noise = loss.take_logs(times), NOISES[loss.aft_distribution]
        self._weights = np.ones(len(times)) if weights is None else weights
        self._event_weight = float((self._events * self._weights).sum())
        self._is_automatic = isinstance(loss.aft_scale, str)

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        scale, noise = self.find_scale(scores[0]), self._noise
        # Trees that chase outliers shrink an automatic scale, so no step may be longer than it.
        floor = 1.0 if self._is_automatic else noise.hessian_floor

        def fill(rows: slice, worker: int) -> float:
            residuals, pairs = self.logs[rows] - scores[0, rows], derivatives[0, rows].ravel()
            events, weights = self._events[rows], self._weights[rows]
            terms = np.empty((3, _CHUNK_ROWS))
            total = _fill(noise.code, floor, scale, residuals, events, weights, terms, pairs)
            if visit is not None:
                visit(rows, worker)
            return total

        total = sum(threads.map(fill, self._blocks, self._is_parallel))
        return (total + self._event_weight * math.log(scale)) / self.total_weight

    def find_scale(self, scores: Array, exactly: bool = False) -> float:
        """Return any given scale, or else the best for `scores`: sampled, unless `exactly`."""
        if not self._is_automatic:
            return float(self.loss.aft_scale)
        all_rows = slice(None), self.logs, self._events, self._weights
        rows, logs, events, weights = all_rows if exactly else self._subsample
        residuals, terms = logs - scores[rows], np.empty((3, len(logs)))
        return _solve_scale(self._noise.code, self.loss.log_std, residuals, events, weights, terms)

    @cached_property
    def _subsample(self) -> tuple[Array, Array, Array, Array]:
        """Rows that stand for all, with their log times, events and weights."""
        rows, weights = subsample_by_event(self._events, self._weights, _SUBSAMPLE_ROWS)
        return rows, self.logs[rows], self._events[rows], weights


@kernel
def _fill(
    code: int,
    hessian_floor: float,
    scale: float,
    residuals: Array,
    events: Array,
    weights: Array,
    terms: Array,
    pairs: Array,
) -> float:
    """Write the derivatives, and return the weighted loss without `log(scale)`."""
    total, gradient_factor, hessian_factor = 0.0, -1.0 / scale, 1.0 / (scale * scale)
    for start in range(0, len(events), _CHUNK_ROWS):
        stop = start + _CHUNK_ROWS
        fill_noise(code, 1.0 / scale, residuals[start:stop], events[start:stop], terms)
        chunk_weights, chunk_pairs = weights[start:stop], pairs[2 * start :]
        for row in range(len(chunk_weights)):
            total += chunk_weights[row] * terms[0, row]
            chunk_pairs[2 * row] = gradient_factor * terms[1, row]
            hessian = max(terms[2, row], hessian_floor * abs(terms[1, row]))
            chunk_pairs[2 * row + 1] = hessian_factor * hessian
    return total


@kernel
def _solve_scale(
    code: int, log_std: float, residuals: Array, events: Array, weights: Array, terms: Array
) -> float:
    """Minimise over `1 / scale`, in which the loss is convex, by Newton's method in a bracket."""
    count = _PRIOR_WEIGHT
    squares = prior = _PRIOR_WEIGHT * log_std * log_std
    for row in range(len(events)):
        count += weights[row] * events[row]
        if events[row] or residuals[row] > 0.0:
            squares += weights[row] * residuals[row] * residuals[row]
    precision, low, high, last = math.sqrt(count / squares), 0.0, math.inf, math.inf
    for _ in range(_MOST_STEPS):
        fill_noise(code, precision, residuals, events, terms)
        gradient, hessian = prior * precision - count / precision, prior + count / precision**2
        for row in range(len(events)):
            weighted = weights[row] * residuals[row]
            gradient += weighted * terms[1, row]
            hessian += weighted * residuals[row] * terms[2, row]
        step = gradient / hessian
        if abs(step) <= _TOLERANCE * precision:
            return 1.0 / (precision - step)
        low, high = (low, precision) if gradient > 0.0 else (precision, high)
        # Newton's method only creeps down an exponential, so steps that hardly shrink are refused.
        if not low < precision - step < high or (high < math.inf and abs(step) > 0.5 * last):
            step = precision - 0.5 * (low + high)
        precision, last = precision - step, abs(step)
    return 1.0 / precision
