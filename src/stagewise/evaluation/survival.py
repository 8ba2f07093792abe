"""The metrics of a model of the time to an event: its loss, and Harrell's concordance."""

import math
from typing import Any, NamedTuple

import numpy as np

from stagewise.evaluation.groups import Cells
from stagewise.evaluation.metrics import Evaluation, Metric
from stagewise.evaluation.pairs import Pairs
from stagewise.evaluation.printing import Section, count_rows
from stagewise.evaluation.sampling import Estimate, Sample
from stagewise.jit import Array
from stagewise.losses import ScoredTargets
from stagewise.losses.survival import Curve, SurvivalLoss


class SurvivalRows(NamedTuple):
    """What the formulas take. A risk is higher where the event is expected earlier."""

    targets: Array
    """Of shape (n_rows, 2): the time, and 1 for an event."""
    weights: Array | None
    risks: Array
    loss: float


def _concordance(rows: SurvivalRows) -> Estimate:
    return estimate_concordance(rows.targets, rows.risks, rows.weights)


SURVIVAL_METRICS: list[Metric[SurvivalRows]] = [
    Metric("concordance", "Concordance", _concordance, "logit", is_headline=True),
    Metric("loss", "Loss", lambda rows: Estimate(rows.loss), "linear", is_headline=True),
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
        no_skill = rows._replace(risks=risks, loss=no_skill_loss)
        self._measure(SURVIVAL_METRICS, rows, no_skill, Sample(weights, self.n_rows))

    def key_figures(self) -> Cells:
        return {"Events": self.n_events, **super().key_figures()}

    def sections(self) -> list[Section]:
        events = f"{self.n_events:,} event{'s' * (self.n_events != 1)}"
        title = f"Survival on {count_rows(self.n_rows, self.is_weighted)}, with {events}"
        no_skill = "knows only the offsets" if self._has_offsets else "treats all rows alike"
        note = (
            "Concordance is the share of comparable pairs that are put in the right order. The "
            f"loss is {self._description}, per row. The no-skill forecast {no_skill}."
        )
        return [self._tabulate(title, [note]), *self.group_sections()]

    def to_dict(self) -> dict[str, Any]:
        return {"n_rows": self.n_rows, "n_events": self.n_events} | super().to_dict()


def concordance(targets: Array, risks: Array, weights: Array | None) -> float:
    """Return the share of comparable pairs in which the earlier event has the higher risk.

    `targets` has a time and an event for each row. An event is comparable with any later row, and
    with one that was censored at the same time. A pair weighs the product of its rows' weights, and
    equal risks count as half right. Without any such pair, the result is NaN.
    """
    pairs = Pairs(targets, risks, weights)
    return _share_right(pairs.count_as_earlier(), pairs.weights)


def _share_right(counts: Array, weights: Array) -> float:
    right, total = (counts * weights).sum(axis=1).tolist()
    return min(right / total, 1.0) if total else math.nan


def estimate_concordance(targets: Array, risks: Array, weights: Array | None) -> Estimate:
    """Do as `concordance` does. A row's influence is in the pairs where it is first or second."""
    pairs = Pairs(targets, risks, weights)
    first = pairs.count_as_earlier()
    if math.isnan(value := _share_right(first, pairs.weights)):
        return Estimate(value)
    right, total = first + pairs.count_as_later()
    influence = np.empty(len(right))
    influence[pairs.order] = (right - value * total) * (
        pairs.weights.sum() / (pairs.weights @ first[1])
    )
    return Estimate(value, influence)
