"""Measures a model of the time to an event."""

import math
from typing import Any

import numpy as np

from stagewise.evaluation.concordance import concordance
from stagewise.evaluation.printing import Report, Section, count_rows
from stagewise.jit import Array
from stagewise.losses import ScoredTargets
from stagewise.losses.survival import Curve, SurvivalLoss

_MEASURES = {"concordance": "Concordance", "loss": "Loss"}


class SurvivalEvaluation(Report):
    """Harrell's `concordance`, which is NaN if no two rows can be compared, and the mean `loss`.

    `baseline` maps each to its value for a forecast with no skill: the best constant for the rows
    measured, plus any offsets. `n_events` counts the rows whose event was seen.
    """

    def __init__(
        self,
        loss: SurvivalLoss,
        learnt: Curve,
        sample: ScoredTargets,
        offsets: Array | None,
        is_weighted: bool,
    ) -> None:
        targets, scores, weights = sample
        self.n_rows, self.n_events = len(targets), int(np.count_nonzero(targets[:, 1]))
        self.is_weighted, self._meaning = is_weighted, loss.description
        self.concordance = concordance(targets, loss.risk_sign * scores[0], weights)
        self.loss, plain_loss = loss.model_and_null_loss(sample, offsets, learnt)
        chance = math.nan if math.isnan(self.concordance) else 0.5
        self._has_offsets = offsets is not None
        if offsets is not None:
            chance = concordance(targets, loss.risk_sign * offsets[0], weights)
        self.baseline = {"concordance": chance, "loss": plain_loss}

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {"concordance": self.concordance, "loss": self.loss}

    def sections(self) -> list[Section]:
        rows = [(text, getattr(self, key), self.baseline[key]) for key, text in _MEASURES.items()]
        events = f"{self.n_events:,} event{'s' * (self.n_events != 1)}"
        title = f"Survival on {count_rows(self.n_rows, self.is_weighted)}, with {events}"
        no_skill = "knows only the offsets" if self._has_offsets else "treats all rows alike"
        note = (
            "Concordance is the share of comparable pairs that are put in the right order. The "
            f"loss is {self._meaning}, per row. The no-skill forecast {no_skill}."
        )
        return [Section(title, ["", "Model", "No skill"], rows, [note])]

    def to_dict(self) -> dict[str, Any]:
        names = "n_rows", "n_events", *_MEASURES, "baseline"
        return {name: getattr(self, name) for name in names}
