"""What every export has to compute."""

from dataclasses import dataclass

import numpy as np

from stagewise.losses import BaseLoss
from stagewise.losses.links import Link, SurvivalLink
from stagewise.model.fitted import FittedModel, Outputs, name_outputs


@dataclass(frozen=True)
class Plan:
    """A model's first `n_rounds`, and the way from their raw scores to its predictions.

    Each raw score is multiplied by the link's `scale`, `shift` is added, and the inverse link is
    applied. Several quantiles are then sorted into the order of their levels.

    A single score or a label's picks the second class if it is above zero. Among several classes
    the first of the highest scores wins.
    """

    model: FittedModel
    n_rounds: int
    link: Link
    shift: float

    @property
    def outputs(self) -> Outputs:
        return name_outputs(self.model)

    @property
    def takes_exposure(self) -> bool:
        return self.link.is_log_mean


def plan_export(model: FittedModel, loss: BaseLoss, n_rounds: int, at_zero: float) -> Plan:
    """Describe the `model`, which predicts `at_zero` for a raw score of zero."""
    if model.settings.get("own_link"):
        raise ValueError(
            f"{model.settings['loss']}.inverse_link is Python code, which no export can hold."
        )
    shift = float(np.log(at_zero)) if isinstance(loss.link, SurvivalLink) else 0.0
    return Plan(model, n_rounds, loss.link, shift)
