"""The boosting loop, and when it ends. Every model of every kind of fit is trained here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stagewise.boosting.booster import Booster
from stagewise.clock import Deadline
from stagewise.params.limits import MAX_NODES, require_within

_ROUNDS_TO_FORECAST = 10


def train(
    boosters: Sequence[Booster],
    rule: "StoppingRule",
    evaluate: Callable[[], float] | None = None,
    callback: Callable[[int, bool], bool | None] | None = None,
) -> None:
    """Add rounds to some `boosters`, in step, until the `rule` is met (Friedman, 2001).

    After each round, `evaluate` gives the loss that early stopping watches. `callback` is told the
    number of rounds and whether that was the last, and may return True to stop.
    """
    first = boosters[0]
    is_last = rule.is_met(first)
    while not is_last:
        for booster in boosters:
            booster.fit_trees()  # To the gradients. Their leaf values are added to the scores.
            booster.compute_gradients()  # At those new scores.
        if evaluate is not None:
            rule.early_stopping.update(first.n_rounds, evaluate())
        is_last = rule.is_met(first)
        if callback is not None and callback(first.n_rounds, is_last):
            return


@dataclass
class EarlyStopping:
    """Remembers the best round, and ends a fit after `patience` rounds without improvement."""

    patience: float = math.inf
    best_round: int = 0
    best_loss: float = math.inf
    improved_round: int = 0
    """The last round that improved by more than its tolerance."""
    _improved_loss: float | None = None

    def update(self, n_rounds: int, loss: float, tolerance: float = 0.0) -> bool:
        """Note the `loss` after `n_rounds`, and say whether it is the best so far."""
        is_best = self._improved_loss is None or loss < self.best_loss
        if is_best:
            self.best_round, self.best_loss = n_rounds, loss
        if self._improved_loss is None or loss + tolerance < self._improved_loss:
            self.improved_round, self._improved_loss = n_rounds, loss
        return is_best

    def has_stalled(self, n_rounds: int) -> bool:
        """Say whether patience has run out by `n_rounds`."""
        return n_rounds - self.improved_round >= self.patience


@dataclass(frozen=True)
class StoppingRule:
    """`n_rounds` in all, unless the `deadline` or `early_stopping` comes first."""

    n_rounds: int
    deadline: Deadline = field(default_factory=Deadline)
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    is_fixed: bool = False
    """Whether nothing can end the fit sooner, so that its final size can be foreseen."""

    def is_met(self, booster: Booster) -> bool:
        """Say whether a `booster` should stop. However late it is, a model needs one round."""
        if not (done := booster.n_rounds):
            return False
        horizon = self.n_rounds if self.is_fixed and done >= _ROUNDS_TO_FORECAST else done
        if (n_nodes := booster.n_nodes * horizon // done) > MAX_NODES:
            require_few_nodes(n_nodes, horizon)
        has_stalled = self.early_stopping.has_stalled(done)
        return done >= self.n_rounds or has_stalled or self.deadline.has_passed


def require_few_nodes(n_nodes: int, n_rounds: int) -> None:
    """Refuse trees that would have `n_nodes` by the end of `n_rounds`, if that is too many."""
    subject = f"By round {n_rounds:,} the trees would have about {{}} nodes"
    require_within(n_nodes, MAX_NODES, subject, "Lower n_estimators, max_depth or max_leaf_nodes.")
