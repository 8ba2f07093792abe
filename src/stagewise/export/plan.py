"""What every export has to compute."""

from dataclasses import dataclass

from stagewise.losses.links import Link
from stagewise.model.fitted import FittedModel, Outputs, name_outputs


@dataclass(frozen=True)
class Plan:
    """A model's first `n_rounds`, and the way from their raw scores to its predictions.

    Each raw score is multiplied by the link's `scale`, `shift` is added, and the inverse link is
    applied. Several quantiles are then sorted into the order of their levels.

    A single score or a label's picks the second class if it is above `cut`. Among several
    classes the first of the highest scores wins.
    """

    model: FittedModel
    n_rounds: int
    link: Link
    shift: float
    cut: float

    @property
    def outputs(self) -> Outputs:
        return name_outputs(self.model)
