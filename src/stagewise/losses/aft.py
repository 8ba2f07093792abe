"""The accelerated failure time model: `log(time) = score + scale * noise`.

The loss is the negative log likelihood of the log times, which is the same in any unit of time. An
automatic scale is profiled out: each evaluation solves for the scale that suits its own scores, so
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
from stagewise.losses.survival import (
    BLOCK_ROWS,
    PARALLEL_FROM_ROWS,
    Learnt,
    SurvivalLoss,
    draw_panel,
    split_targets,
)
from stagewise.params.declaration import AUTO, between, declares_parameters, param, words
from stagewise.threads import Threads, blocks

_PANEL_ROWS = 1024
"""So many events, and so many censored rows, decide the scale during boosting."""
_PRIOR_WEIGHT = 0.1
"""Of an imagined event, one spread from its score. It keeps the scale finite and above zero."""
_LEARNT = "scale", "instant"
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
    meaning = "the negative log likelihood of the log times"
    risk_sign = -1.0
    instant = 1.0
    """What stands for a time of zero, which has no log."""
    spread = 1.0
    """Of the log times, before any tree."""

    def bind(self, targets: Array, weights: Array | None) -> "_LogTimes":
        return _LogTimes(self, targets, weights)

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        targets, weights, offsets = rows.whole
        own, times = copy.copy(super().resolve_auto(rows)), targets[:, 0]
        if not times.any():
            raise ValueError(f"loss='aft' needs a positive time, but all {len(times):,} are zero.")
        own.instant = float(times[times > 0].min()) / 2
        logs = own.take_logs(times) - (0.0 if offsets is None else offsets[0])
        deviations = logs - np.average(logs, weights=weights)
        own.spread = math.sqrt(np.average(deviations**2, weights=weights)) if np.ptp(logs) else 1.0
        return own

    def take_logs(self, times: Array) -> Array:
        """Return the log of each time."""
        return np.log(np.where(times > 0, times, self.instant))

    def intercept(self, rows: PartitionedLabels) -> Array:
        targets, weights, offsets = rows.whole
        objective = self.bind(targets, weights)
        starts = np.zeros((1, len(targets))) if offsets is None else offsets
        residuals = objective.logs - starts[0]
        if not targets[:, 1].any():  # A fold may lack the few events, and its loss falls forever.
            return np.array([residuals.max()])

        def slope(shift: float) -> float:
            return float(np.average(objective.evaluate(starts + shift)[1][0], weights=weights))

        near, step = float(np.average(residuals, weights=weights)), self.spread
        side = math.copysign(1.0, slope(near))
        while side * slope(far := near - side * step) > 0:
            near, step = far, 2 * step
        return np.array(
            [scipy.optimize.brentq(slope, near, far, xtol=1e-9 * self.spread, disp=False)]
        )

    def reach(self, sample: ScoredTargets, output: int) -> float:
        return 10 * (self.spread + float(np.ptp(self.take_logs(sample.targets[:, 0]))))

    def learn(self, sample: ScoredTargets) -> Learnt:
        scale = self.bind(sample.targets, sample.weights).find_scale(sample.scores[0], exactly=True)
        return {"scale": np.array([scale]), "instant": np.array([self.instant])}

    def can_use(self, learnt: Learnt) -> bool:
        are_positive = all(len(learnt[name]) == 1 and learnt[name][0] > 0 for name in _LEARNT)
        return are_positive and self.aft_distribution in NOISES

    def survival(self, scores: Array, times: Array, learnt: Learnt) -> Array:
        noise = NOISES[self.aft_distribution]
        return noise.survival((portable_log(times) - scores[:, None]) / learnt["scale"][0])

    def forecast(self, scores: Array, learnt: Learnt) -> Array:
        return portable_exp(scores + learnt["scale"][0] * NOISES[self.aft_distribution].median)

    def measure(
        self, sample: ScoredTargets, offsets: Array | None, learnt: Learnt
    ) -> tuple[float, float]:
        (targets, scores, weights), plain = sample, replace(self, aft_scale="auto")
        fitted = replace(self, aft_scale=learnt["scale"][0])
        plain.instant = fitted.instant = learnt["instant"][0]
        constant = np.full_like(
            scores, plain.intercept(PartitionedLabels.of(targets, weights, offsets))[0]
        )
        constant += 0.0 if offsets is None else offsets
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
        self._blocks = blocks(len(times), BLOCK_ROWS)
        self._is_automatic = isinstance(loss.aft_scale, str)

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        scale, noise = self.find_scale(scores[0]), self._noise
        # Trees that chase outliers shrink an automatic scale, so no step may be longer than it.
        form = noise.code, 1.0 if self._is_automatic else noise.least_bend, scale

        def add_up(rows: slice, worker: int) -> float:
            own = self.logs[rows] - scores[0, rows], self._events[rows], self._weights[rows]
            total = _fill(*form, *own, np.empty((3, _CHUNK_ROWS)), derivatives[0, rows].ravel())
            if visit is not None:
                visit(rows, worker)
            return total

        total = sum(threads.map(add_up, self._blocks, len(self.logs) >= PARALLEL_FROM_ROWS))
        return (total + self._event_weight * math.log(scale)) / self.total_weight

    def find_scale(self, scores: Array, exactly: bool = False) -> float:
        """Return any given scale, or else the best for these scores: by default, on the panel."""
        if not self._is_automatic:
            return float(self.loss.aft_scale)
        everyone = slice(None), self.logs, self._events, self._weights
        rows, logs, events, weights = everyone if exactly else self._panel
        own = logs - scores[rows], events, weights, np.empty((3, len(logs)))
        return _solve_scale(self._noise.code, self.loss.spread, *own)

    @cached_property
    def _panel(self) -> tuple[Array, Array, Array, Array]:
        """Rows that stand for all, with their log times, events and weights."""
        rows, weights = draw_panel(self._events, self._weights, _PANEL_ROWS)
        return rows, self.logs[rows], self._events[rows], weights


@kernel
def _fill(
    code: int,
    least_bend: float,
    scale: float,
    residuals: Array,
    events: Array,
    weights: Array,
    terms: Array,
    pairs: Array,
) -> float:
    """Write the derivatives, and return the weighted loss without `log(scale)`."""
    total, per_slope, per_bend = 0.0, -1.0 / scale, 1.0 / (scale * scale)
    for start in range(0, len(events), _CHUNK_ROWS):
        stop = start + _CHUNK_ROWS
        fill_noise(code, 1.0 / scale, residuals[start:stop], events[start:stop], terms)
        own_weights, own_pairs = weights[start:stop], pairs[2 * start :]
        for row in range(len(own_weights)):
            total += own_weights[row] * terms[0, row]
            own_pairs[2 * row] = per_slope * terms[1, row]
            own_pairs[2 * row + 1] = per_bend * max(terms[2, row], least_bend * abs(terms[1, row]))
    return total


@kernel
def _solve_scale(
    code: int, spread: float, residuals: Array, events: Array, weights: Array, terms: Array
) -> float:
    """Minimise over `1 / scale`, in which the loss is convex, by Newton's method in a bracket."""
    count = _PRIOR_WEIGHT
    squares = prior = _PRIOR_WEIGHT * spread * spread
    for row in range(len(events)):
        count += weights[row] * events[row]
        if events[row] or residuals[row] > 0.0:
            squares += weights[row] * residuals[row] * residuals[row]
    precision, low, high, last = math.sqrt(count / squares), 0.0, math.inf, math.inf
    for _ in range(_MOST_STEPS):
        fill_noise(code, precision, residuals, events, terms)
        slope, bend = prior * precision - count / precision, prior + count / precision**2
        for row in range(len(events)):
            pull = weights[row] * residuals[row]
            slope += pull * terms[1, row]
            bend += pull * residuals[row] * terms[2, row]
        step = slope / bend
        if abs(step) <= _TOLERANCE * precision:
            return 1.0 / (precision - step)
        low, high = (low, precision) if slope > 0.0 else (precision, high)
        # Newton's method only creeps down an exponential, so steps that hardly shrink are refused.
        if not low < precision - step < high or (high < math.inf and abs(step) > 0.5 * last):
            step = precision - 0.5 * (low + high)
        precision, last = precision - step, abs(step)
    return 1.0 / precision
