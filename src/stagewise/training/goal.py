"""When a booster has had enough rounds."""

from typing import NamedTuple

from stagewise.clock import Deadline
from stagewise.training.boosting import Booster


class Goal(NamedTuple):
    """So many rounds, unless time runs out or the loss stalls for `patience` rounds first."""

    n_rounds: int
    deadline: Deadline = Deadline()
    patience: int | None = None

    def is_met(self, booster: Booster) -> bool:
        """Say whether to stop. However late it is, a model needs one round."""
        done = booster.n_rounds
        return done >= self.n_rounds or (
            done > 0 and (booster.has_stalled(self.patience) or self.deadline.has_passed)
        )
