"""Cox's partial likelihood, with Breslow's rule for ties. `grouped_times` serves where ties matter.

The score is the log of a row's hazard, relative to a baseline. At each time with events, their
weight `d` is shared among the rows still at risk, whose `weight * exp(score)` add up to `S`. A row
thus expects `E = exp(score) * sum(d / S)` events over the times that it reached, and its gradient
is `E - event`. Weights only ever enter sums, so a whole weight acts as repeated rows.

With the baseline held still, a leaf that observes `O` events is best at `log(O / E)`. A hessian of
`E` would make the step `O / E - 1`, which is huge for an early event. With `(2 * E + event) / 3`
the step stays between -1.5 and 3, and a split's gain matches the deviance to third order.
"""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import Objective, ScoredTargets
from stagewise.losses.elementary import exp, log, portable_exp
from stagewise.losses.grouped_times import GroupedTimes
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.survival import Curve, HazardObjective, SurvivalLoss, split_targets
from stagewise.params.declaration import AUTO, declares_parameters, param, words
from stagewise.threads import Threads

_WIDEST_SPAN = 300.0
"""Scores further apart than this are added up as logs, since late risk sets could underflow."""
_NEGLIGIBLE_TIES = 1e-3
"""Up to this share of a risk set failing together, Breslow's rule errs by about as little."""
_UNIT_SLOPE = np.ones(1)
"""The calibration slope, which multiplies the scores in a survival curve, where none is saved."""
_STEEPEST_SLOPE = 4.0


@declares_parameters
class Cox(SurvivalLoss):
    """Proportional hazards, by the partial likelihood or the likelihood of grouped times."""

    cox_ties: str = param(
        "auto",
        'How loss="cox" treats events at the same time. "grouped" takes each time as a period, and '
        'is right for any number of ties. "breslow" is faster, and right for few. "auto" is '
        '"grouped" unless ties are negligible or method="friedman".',
        words("breslow", "grouped"),
        AUTO,
    )

    names = ("cox",)
    risk_sign = 1.0

    @property
    def description(self) -> str:
        if self.cox_ties == "grouped":
            return "the negative log likelihood of the periods"
        return "the negative log partial likelihood"

    def bind(self, targets: Array, weights: Array | None) -> Objective:
        return (GroupedTimes if self.cox_ties == "grouped" else _RiskSets)(self, targets, weights)

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        super().resolve_auto(rows)
        if self.cox_ties != "auto":
            return self
        targets, weights, _ = rows.whole
        return replace(self, cox_ties="grouped" if _ties_matter(targets, weights) else "breslow")

    def intercept(self, rows: PartitionedLabels) -> Array:
        """Start a typical row at a relative hazard of one, as every constant has the same loss."""
        return np.zeros(1) - rows.mean_offsets()

    def fit_curve(self, sample: ScoredTargets) -> Curve:
        targets, [scores], weights = sample
        if self.cox_ties != "grouped" and not _ties_matter(targets, weights):
            sets = _RiskSets(self, targets, weights)
            return {"event_times": sets.times, "log_hazard": sets.add_logs(scores)[1][1:]}
        slope = 1.0 if self.cox_ties == "grouped" else _measure_attenuation(sample)
        periods = GroupedTimes(self, targets, weights)
        logs = periods.log_cumulative_hazard(slope * scores)
        return {"event_times": periods.times, "log_hazard": logs, "slope": np.array([slope])}

    def is_valid_curve(self, curve: Curve) -> bool:
        times, logs = curve["event_times"], curve["log_hazard"]
        are_sorted = all((np.diff(values) >= 0).all() for values in (times, logs))
        slope = curve.get("slope", _UNIT_SLOPE)
        return len(times) == len(logs) and are_sorted and len(slope) == 1 and slope[0] > 0

    def survival(self, scores: Array, times: Array, curve: Curve) -> Array:
        reached = np.searchsorted(curve["event_times"], times, "right")
        logs = np.append(-np.inf, curve["log_hazard"])[reached]
        return portable_exp(-portable_exp(curve.get("slope", _UNIT_SLOPE) * scores[:, None] + logs))

    def predict_outcome(self, scores: Array, curve: Curve) -> Array:
        return portable_exp(scores)

    def model_and_null_loss(
        self, sample: ScoredTargets, offsets: Array | None, curve: Curve
    ) -> tuple[float, float]:
        sets = self.bind(sample.targets, sample.weights)
        no_skill = np.zeros_like(sample.scores) if offsets is None else offsets
        return sets.evaluate(sample.scores)[0], sets.evaluate(no_skill)[0]


def _ties_matter(targets: Array, weights: Array | None) -> bool:
    """Say whether the mean event shares its time with more than a negligible part of its risk set.

    `targets` has shape (n_rows, 2). Whole `weights` count as repeated rows.
    """
    times, events = split_targets(targets)
    weights = np.ones(len(times)) if weights is None else weights
    copies = weights if np.array_equal(weights, np.rint(weights)) else 1.0
    places = np.unique_inverse(times).inverse_indices
    at_risk = np.bincount(places, weights)[::-1].cumsum()[::-1]
    deaths, counts = np.bincount(places, weights * events), np.bincount(places, copies * events)
    others = deaths * (1 - 1 / np.maximum(counts, 1))
    return bool((deaths * others / at_risk).sum() > _NEGLIGIBLE_TIES * deaths.sum())


def _measure_attenuation(sample: ScoredTargets) -> float:
    """Return the factor by which Breslow's rule has shrunk the scores of `sample`.

    It compares the best multiples of the scores under the two rules. The grouped rule's alone would
    also undo the shrinkage that the learning rate is there to give.
    """
    centred = sample.scores[0] - np.average(sample.scores[0], weights=sample.weights)
    start = sample._replace(scores=np.zeros_like(sample.scores))
    grouped, breslow = (
        Cox(cox_ties=rule).best_step(start, 0, centred) for rule in ("grouped", "breslow")
    )
    return min(max(grouped / breslow, 1.0), _STEEPEST_SLOPE) if breslow else 1.0


class _RiskSets(HazardObjective):
    """Each row knows how many event times it reached, so no round needs to reorder the rows."""

    def __init__(self, loss: Cox, targets: Array, weights: Array | None) -> None:
        super().__init__(loss, targets, weights)
        times, self._events = split_targets(targets)
        self._weights = np.empty(0) if weights is None else weights
        self._observed = self._events if weights is None else self._events * weights
        self.times = np.unique(times[self._events > 0])
        order, self._reached = np.argsort(times), np.empty(len(times), np.uint32)
        self._reached[order] = np.searchsorted(self.times, times[order], "right")
        self._deaths = np.bincount(self._reached, self._observed, len(self.times) + 1)[1:]
        self._risks = np.empty(len(times))
        self._hazards, self._terms = np.empty(len(self.times) + 1), np.empty(len(self.times))

    def fill_block(self, scores: Array, rows: slice, pairs: Array) -> None:
        _fill(self._risks[rows], self._reached[rows], self._events[rows], self._hazards, pairs)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        """Also leave a factor for each row and for each time, whose products are the `E`."""
        highest = scores.max()
        if highest - scores.min() > _WIDEST_SPAN:
            log_totals, log_hazards = self.add_logs(shifted := scores[0] - highest)
            self._risks[:], self._hazards[:] = np.exp(shifted + log_hazards[self._reached]), 1
            loss = (self._deaths * log_totals).sum() - (self._observed * shifted).sum()
            return float(loss) / self.total_weight

        def exponentiate(rows: slice, worker: int) -> float:
            return _exponentiate(scores[0, rows], highest, self._observed[rows], self._risks[rows])

        observed = sum(threads.map(exponentiate, self._blocks, self._is_parallel))
        _add_hazards(
            self._risks, self._weights, self._reached, self._deaths, self._hazards, self._terms
        )
        return (float(self._terms.sum()) - observed) / self.total_weight

    def add_logs(self, scores: Array) -> tuple[Array, Array]:
        """Return the logs of each `S`, and of the cumulative hazard after 0, 1... event times."""
        logs = scores if self.weights is None else scores + np.log(self.weights)
        order, lasts = self._latest_first
        log_totals = np.logaddexp.accumulate(logs[order])[lasts]
        steps = np.append(-np.inf, np.log(self._deaths) - log_totals)
        return log_totals, np.logaddexp.accumulate(steps)

    @cached_property
    def _latest_first(self) -> tuple[Array, Array]:
        """An order in which every risk set starts with the first row, and where each one ends."""
        sizes = np.bincount(self._reached)[:0:-1].cumsum()[::-1]
        return np.argsort(self._reached)[::-1], sizes - 1


@kernel
def _exponentiate(scores: Array, highest: float, observed: Array, risks: Array) -> float:
    for row in range(len(scores)):
        risks[row] = exp(scores[row] - highest)
    total = 0.0
    for row in range(len(scores)):
        total += observed[row] * (scores[row] - highest)
    return total


@kernel
def _add_hazards(
    risks: Array, weights: Array, reached: Array, deaths: Array, hazards: Array, terms: Array
) -> None:
    """Write the cumulative hazard after 0, 1, 2... event times, and each time's `d * log(S)`."""
    for time in range(len(hazards)):
        hazards[time] = 0.0
    for row in range(len(risks)):
        hazards[reached[row]] += risks[row] * weights[row] if len(weights) else risks[row]
    total, later = 0.0, hazards[1:]
    for time in range(len(deaths) - 1, -1, -1):
        total += later[time]
        terms[time] = total
    hazards[0] = total = 0.0
    for time in range(len(deaths)):
        total += deaths[time] / terms[time]
        later[time] = total
    for time in range(len(deaths)):
        terms[time] = deaths[time] * log(terms[time])


@kernel
def _fill(risks: Array, reached: Array, events: Array, hazards: Array, pairs: Array) -> None:
    for row in range(len(risks)):
        expected = risks[row] * hazards[reached[row]]
        pairs[2 * row] = expected - events[row]
        pairs[2 * row + 1] = (2.0 * expected + events[row]) * (1 / 3)
