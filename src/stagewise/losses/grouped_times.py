"""Proportional hazards for times that are recorded in periods (Prentice and Gloeckler, 1978).

A row that reaches period `t` has its event there with probability `1 - exp(-x)`, where
`x = exp(score) * h` and `h` is the period's baseline hazard. Its loss is `x` for each period that
it outlasts, and `-log(1 - exp(-x))` for the period of its event. A censored row outlasts its last.

Each evaluation solves for the `h` that suit its scores, which is Kalbfleisch and Prentice's
estimate, and Kaplan and Meier's where all scores are equal. With `f(x) = x / (exp(x) - 1)`, and `R`
the sum of `weight * exp(score)` over the rows that outlast the period, that is

    h * R = sum of weight * f(x) over the period's events.

The loss is flat in `h` there, so a row's gradient is `E - f(x)`. `E` is its cumulative hazard over
the periods that it outlasts, and `f(x)` counts only for an event. Its hessian is Cox's,
`(2 * E + f(x)) / 3`, plus the second derivative of the event's term, `f(x) * (f(x) + x - 1)`. Where
every `x` is small, `f(x)` is 1, and both derivatives are those of the partial likelihood.
"""

import math

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.losses.base import BaseLoss
from stagewise.losses.elementary import SMALLEST, exp, log
from stagewise.losses.survival import HazardObjective, split_targets
from stagewise.threads import Threads, blocks

_CERTAIN = 40.0
"""An `x` at which `1 - exp(-x)` rounds to 1."""
_SERIES_BELOW = 0.05
_TOLERANCE, _MOST_STEPS = 1e-7, 200


class GroupedTimes(HazardObjective):
    """The negative log likelihood of each row's period. `times` holds the periods with events."""

    def __init__(self, loss: BaseLoss, targets: Array, weights: Array | None) -> None:
        super().__init__(loss, targets, weights)
        times, events = split_targets(targets)
        self._weights = np.ones(len(times)) if weights is None else weights
        event_rows = np.flatnonzero(events)
        self._event_rows = event_rows[np.argsort(times[event_rows], kind="stable")]
        self._event_weights = self._weights[self._event_rows]
        self.times, starts = np.unique(times[self._event_rows], return_index=True)
        self._starts = np.append(starts, len(event_rows))
        self._n_outlasted = (np.searchsorted(self.times, times, "right") - events).astype(np.uint32)
        self._log_hazards = np.empty(len(self.times))
        self._log_cumulative = np.empty(len(self.times) + 1)
        self._event_terms = np.zeros((len(times), 2))

    def fill_block(self, scores: Array, rows: slice, pairs: Array) -> None:
        event_terms = self._event_terms[rows].ravel()
        _fill(scores[rows], self._n_outlasted[rows], event_terms, self._log_cumulative, pairs)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        """Also leave the baseline hazard, and each event's part of the derivatives."""
        row_scores, (peaks, log_totals) = scores[0], np.empty((2, len(self.times) + 1))
        risks = np.empty(len(row_scores))
        _sum_survivors(row_scores, self._weights, self._n_outlasted, risks, peaks, log_totals)
        losses = np.empty(len(self.times))

        def solve(span: slice, worker: int) -> None:
            starts = self._starts[span.start : span.stop + 1]
            events = row_scores, self._event_rows, self._event_weights, risks
            periods = starts, log_totals[1:][span], self._log_hazards[span], losses[span]
            _solve_periods(*events, *periods, self._event_terms)

        # Each period has a separate place in every result, so any division gives the same bits.
        spans = blocks(len(losses), len(losses) // len(self._blocks) + 1)
        threads.map(solve, spans, self._is_parallel)
        _accumulate(self._log_hazards, self._log_cumulative)
        return float(losses.sum()) / self.total_weight

    def log_cumulative_hazard(self, scores: Array) -> Array:
        """Return the baseline's log at each of `times`, for `scores` of shape (n_rows,)."""
        self.mean_loss(np.ascontiguousarray(scores[None]), Threads(1))
        return self._log_cumulative[1:].copy()


@inline
def _add_logs(first: float, second: float) -> float:
    if min(first, second) == -math.inf:
        return max(first, second)
    return max(first, second) + log(1.0 + exp(-abs(first - second)))


@inline
def _event_share(x: float) -> float:
    """Return `x / (exp(x) - 1)`, by its series where the subtraction would lose digits."""
    square = x * x
    series = 1.0 - 0.5 * x + square * (1 / 12 - square * (1 / 720 - square * (1 / 30240)))
    return series if x < _SERIES_BELOW else x / (exp(x) - 1.0)


@kernel
def _sum_survivors(
    scores: Array, weights: Array, n_outlasted: Array, risks: Array, peaks: Array, log_totals: Array
) -> None:
    """Write `log(R)` for the rows that outlast at least 0, 1, 2... periods.

    Rows that outlast equally many are added up beside their highest score, so that none underflow
    however far apart the scores are. `risks` and `peaks` are buffers.
    """
    for count in range(len(peaks)):
        peaks[count], log_totals[count] = -math.inf, 0.0
    for row in range(len(scores)):
        peaks[n_outlasted[row]] = max(peaks[n_outlasted[row]], scores[row])
    for row in range(len(scores)):
        risks[row] = scores[row] - peaks[n_outlasted[row]]
    for row in range(len(scores)):
        risks[row] = weights[row] * exp(risks[row])
    for row in range(len(scores)):
        log_totals[n_outlasted[row]] += risks[row]
    later = -math.inf
    for count in range(len(peaks) - 1, -1, -1):
        later = _add_logs(later, peaks[count] + log(max(log_totals[count], SMALLEST)))
        log_totals[count] = later


@routine
def _solve_hazard(risks: Array, weights: Array) -> float:
    """Return `h * R`, given each event's `exp(score) / R` in `risks`.

    The equation is convex and falling in `h`, so Newton's method rises to its root from zero.
    """
    expected = 0.0
    for _ in range(_MOST_STEPS):
        observed, derivative = 0.0, 1.0
        for event in range(len(risks)):
            x = min(risks[event] * expected, _CERTAIN)
            share = _event_share(x)
            fall = 0.5 - x / 6 if x < 1e-4 else share * (share + x - 1.0) / x
            is_open = x < _CERTAIN
            observed += weights[event] * share * is_open
            derivative += weights[event] * risks[event] * fall * is_open
        step = (observed - expected) / derivative
        if step <= _TOLERANCE * expected:
            return expected + max(step, 0.0)
        expected += step
    return expected


@kernel
def _solve_periods(
    scores: Array,
    event_rows: Array,
    weights: Array,
    risks: Array,
    starts: Array,
    log_totals: Array,
    log_hazards: Array,
    losses: Array,
    event_terms: Array,
) -> None:
    """Write each period's `log(h)` and loss, and its events' terms of the derivatives.

    `event_rows`, `weights` and the buffer `risks` list the events by period, from `starts`.
    `event_terms` has shape (n_rows, 2).
    """
    for period in range(len(losses)):
        start, stop, log_total = starts[period], starts[period + 1], log_totals[period]
        rows, event_weights, ratios = event_rows[start:stop], weights[start:stop], risks[start:stop]
        lowest = math.inf
        for event in range(len(rows)):
            ratios[event] = scores[rows[event]]
            lowest = min(lowest, ratios[event])
        if log_total == -math.inf:  # No row outlasts it, so the best hazard is infinite.
            log_hazard, loss = math.log(_CERTAIN) - lowest, 0.0
        else:
            for event in range(len(rows)):
                ratios[event] = exp(min(ratios[event] - log_total, 300.0))
            loss = _solve_hazard(ratios, event_weights)
            log_hazard = log(max(loss, SMALLEST)) - log_total
        for event in range(len(rows)):
            row = rows[event]
            log_x = min(scores[row] + log_hazard, math.log(_CERTAIN))
            x = exp(log_x)
            share = _event_share(x)
            # `1 - exp(-x)` is `x / (f(x) + x)`, whose log keeps its digits for a tiny `x`.
            loss += event_weights[event] * (log(share + x) - log_x)
            event_terms[row, 0] = -share
            event_terms[row, 1] = share * (share + x - 2 / 3)
        log_hazards[period], losses[period] = log_hazard, loss


@kernel
def _accumulate(log_hazards: Array, log_cumulative: Array) -> None:
    log_cumulative[0] = -math.inf
    for period in range(len(log_hazards)):
        log_cumulative[period + 1] = _add_logs(log_cumulative[period], log_hazards[period])


@kernel
def _fill(
    scores: Array, n_outlasted: Array, event_terms: Array, log_cumulative: Array, pairs: Array
) -> None:
    for row in range(len(scores)):
        expected = exp(scores[row] + log_cumulative[n_outlasted[row]])
        pairs[2 * row] = expected + event_terms[2 * row]
        pairs[2 * row + 1] = expected * (2 / 3) + event_terms[2 * row + 1]
