"""The metrics of a model of the time to an event: its loss, and Harrell's concordance."""

import math
from typing import Any, NamedTuple

import numpy as np

from stagewise.evaluation.metrics import Evaluation, Metric
from stagewise.evaluation.printing import Section, count_rows
from stagewise.jit import Array, inline, kernel
from stagewise.losses import ScoredTargets
from stagewise.losses.survival import Curve, SurvivalLoss


class SurvivalRows(NamedTuple):
    """What the formulas take. A risk is higher where the event is expected earlier."""

    targets: Array
    """Of shape (n_rows, 2): the time, and 1 for an event."""
    weights: Array | None
    risks: Array
    loss: float


def _concordance(rows: SurvivalRows) -> float:
    return concordance(rows.targets, rows.risks, rows.weights)


SURVIVAL_METRICS: list[Metric[SurvivalRows]] = [
    Metric("concordance", "Concordance", _concordance, is_headline=True),
    Metric("loss", "Loss", lambda rows: rows.loss, is_headline=True),
]


class SurvivalEvaluation(Evaluation):
    """Harrell's `concordance`, which is NaN if no two rows can be compared, and the mean `loss`.

    `baseline` maps each to its value for a forecast with no skill: the best constant for the rows
    measured, plus any offsets. `n_events` counts the rows whose event was seen.
    """

    concordance: float
    loss: float

    def __init__(
        self,
        loss: SurvivalLoss,
        curve: Curve,
        sample: ScoredTargets,
        offsets: Array | None,
        is_weighted: bool,
    ) -> None:
        targets, scores, weights = sample
        self.n_rows, self.n_events = len(targets), int(np.count_nonzero(targets[:, 1]))
        self.is_weighted, self._has_offsets = is_weighted, offsets is not None
        self._description = loss.description
        mean_loss, no_skill_loss = loss.model_and_null_loss(sample, offsets, curve)
        rows = SurvivalRows(targets, weights, loss.risk_sign * scores[0], mean_loss)
        risks = np.zeros(self.n_rows) if offsets is None else loss.risk_sign * offsets[0]
        self._measure(SURVIVAL_METRICS, rows, rows._replace(risks=risks, loss=no_skill_loss))

    def sections(self) -> list[Section]:
        events = f"{self.n_events:,} event{'s' * (self.n_events != 1)}"
        title = f"Survival on {count_rows(self.n_rows, self.is_weighted)}, with {events}"
        no_skill = "knows only the offsets" if self._has_offsets else "treats all rows alike"
        note = (
            "Concordance is the share of comparable pairs that are put in the right order. The "
            f"loss is {self._description}, per row. The no-skill forecast {no_skill}."
        )
        return [self._tabulate(title, [note])]

    def to_dict(self) -> dict[str, Any]:
        return {"n_rows": self.n_rows, "n_events": self.n_events} | super().to_dict()


def concordance(targets: Array, risks: Array, weights: Array | None) -> float:
    """Return the share of comparable pairs in which the earlier event has the higher risk.

    `targets` has a time and an event for each row. An event is comparable with any later row, and
    with one that was censored at the same time. A pair weighs the product of its rows' weights, and
    equal risks count as half right. Without any such pair, the result is NaN.
    """
    times, events = targets[:, 0], targets[:, 1] > 0
    order = np.lexsort((events, -times))
    levels, ranks = np.unique(risks, return_inverse=True)
    shares = np.ones(len(risks)) if weights is None else weights / weights.max()
    tree = np.zeros(len(levels) + 1)
    right, total = _count_pairs(times[order], events[order], ranks[order], shares[order], tree)
    return min(right / total, 1.0) if total else math.nan


@inline
def _weight_below(tree: Array, rank: int) -> float:
    total = 0.0
    while rank:
        total += tree[rank]
        rank &= rank - 1
    return total


@kernel
def _count_pairs(
    times: Array, events: Array, ranks: Array, weights: Array, tree: Array
) -> tuple[float, float]:
    """Walk from the latest row, with a Fenwick tree of those that outlast the present one."""
    right = total = later = 0.0
    entered = 0
    for row in range(len(times)):
        if not events[row]:
            continue
        while times[entered] > times[row] or not events[entered]:
            place = ranks[entered] + 1
            while place < len(tree):
                tree[place] += weights[entered]
                place += place & -place
            later += weights[entered]
            entered += 1
        lower, no_higher = _weight_below(tree, ranks[row]), _weight_below(tree, ranks[row] + 1)
        right += weights[row] * 0.5 * (lower + no_higher)
        total += weights[row] * later
    return right, total
