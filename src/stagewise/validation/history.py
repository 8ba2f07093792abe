"""How some held-out rows fared after each round."""

import math
from dataclasses import dataclass, field

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.jit import Array
from stagewise.scoring.rounds import ScoredRows


@dataclass
class History:
    """Each round's loss and, with `scoring`, each of its scorers' results."""

    losses: list[float] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)

    def record(self, booster: Booster, rows: ScoredRows | None) -> float:
        """Measure a `booster`'s held-out `rows` after a round, and return its `badness`."""
        self.losses.append(booster.evaluate())
        if rows is not None:
            self.scores.append(rows.measure(booster.held_out_scores()))
        return self.badness(len(self.losses))

    def badness(self, number: int) -> float:
        """Return what early stopping lowers, in the round of this `number`."""
        if not self.scores:
            return self.losses[number - 1]
        return math.inf if math.isnan(score := self.scores[number - 1][0]) else -score

    def curves(self, n_rounds: int) -> tuple[Array | None, Array | None]:
        """Return any losses, and any deciding scores, of the first `n_rounds`."""
        deciding = [scores[0] for scores in self.scores[:n_rounds]]
        return (
            np.array(self.losses[:n_rounds]) if self.losses else None,
            np.array(deciding) if deciding else None,
        )
