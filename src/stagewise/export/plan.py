"""What every export has to compute."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.model.outputs import Outputs, name_outputs

Link = Literal["identity", "exp", "sort", "logistic", "softmax", "scaled_logistic"]


@dataclass(frozen=True)
class Plan:
    """A model's first `n_rounds`, and the way from their raw scores to its predictions.

    Each raw score is multiplied by `scale`, and `shift` is added. The `link` then makes of them:

    - "identity", "exp" and "logistic": that function of each. A classifier whose link is the
      identity has no probabilities.
    - "sort": the same numbers, in the order of the quantile levels that `outputs` names.
    - "softmax": the classes' probabilities.
    - "scaled_logistic": the logistic function of each, over the sum of those.

    A single score or a label's picks the second class if it is above zero. Among several classes
    the first of the highest scores wins.
    """

    model: FittedModel
    n_rounds: int
    link: Link
    scale: float = 1.0
    shift: float = 0.0

    @property
    def outputs(self) -> Outputs:
        return name_outputs(self.model)

    @property
    def takes_exposure(self) -> bool:
        """Whether it predicts a mean by a log link. Only a survival model has learnt times."""
        return self.link == "exp" and "times" not in self.model.learnt


def plan_export(model: FittedModel, loss: BaseLoss, n_rounds: int, at_zero: float) -> Plan:
    """Describe a model, given what it predicts for a raw score of zero."""
    if model.settings.get("own_link"):
        raise ValueError(
            f"{model.settings['loss']}.inverse_link is Python code, which no export can hold."
        )
    kind = name_outputs(model).kind
    if kind == "quantile":
        return Plan(model, n_rounds, "sort")
    if loss.link == "identity":
        return Plan(model, n_rounds, "identity")
    if loss.link == "logit":
        return Plan(model, n_rounds, "softmax" if kind == "class" else "logistic")
    if loss.link == "half_logit":
        return Plan(model, n_rounds, "scaled_logistic" if kind == "class" else "logistic", 2.0)
    if loss.link in ("log", "log_time", "log_hazard"):
        return Plan(model, n_rounds, "exp", shift=float(np.log(at_zero)))
    raise ValueError(f"No export knows the {loss.link!r} link of {model.settings['loss']!r}.")
