"""When a booster has had enough rounds, or too many."""

from typing import NamedTuple

from stagewise.boosting.booster import Booster
from stagewise.clock import Deadline
from stagewise.params.limits import MAX_NODES, require_within

_ROUNDS_TO_FORECAST = 10


class Goal(NamedTuple):
    """So many rounds, unless time runs out or the loss stalls for `patience` rounds first."""

    n_rounds: int
    deadline: Deadline = Deadline()
    patience: int | None = None
    is_firm: bool = False
    """Whether nothing can end the fit sooner, so that its final size can be foreseen."""

    def is_met(self, booster: Booster) -> bool:
        """Say whether to stop. However late it is, a model needs one round."""
        if not (done := booster.n_rounds):
            return False
        horizon = self.n_rounds if self.is_firm and done >= _ROUNDS_TO_FORECAST else done
        if (n_nodes := booster.n_nodes * horizon // done) > MAX_NODES:
            require_few_nodes(n_nodes, horizon)
        return (
            done >= self.n_rounds or booster.has_stalled(self.patience) or self.deadline.has_passed
        )


def require_few_nodes(n_nodes: int, n_rounds: int) -> None:
    """Refuse trees that would be too many or too large by some round."""
    subject = f"By round {n_rounds:,} the trees would have about {{}} nodes"
    require_within(n_nodes, MAX_NODES, subject, "Lower n_estimators, max_depth or max_leaf_nodes.")
