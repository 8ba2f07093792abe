"""The boosting loop and its early stopping, on boosters that only count."""

import numpy as np
import pytest

from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.clock import Deadline


class CountingBooster:
    def __init__(self):
        self.n_rounds, self.n_nodes, self.calls = 0, 0, []

    def fit_trees(self):
        self.n_rounds += 1
        self.calls.append("trees")

    def compute_gradients(self):
        self.calls.append("gradients")


def test_boosters_go_in_step_and_the_callback_knows_the_last_round():
    boosters, seen = [CountingBooster(), CountingBooster()], []
    train(boosters, StoppingRule(3), callback=lambda *progress: seen.append(progress))
    assert [booster.calls for booster in boosters] == [["trees", "gradients"] * 3] * 2
    assert seen == [(1, False), (2, False), (3, True)]


def test_a_callback_or_a_deadline_ends_training_but_not_before_one_round():
    stopped, late = CountingBooster(), CountingBooster()
    train([stopped], StoppingRule(9), callback=lambda n_rounds, is_last: n_rounds == 4)
    train([late], StoppingRule(9, Deadline.after(-1)))
    assert (stopped.n_rounds, late.n_rounds) == (4, 1)


@pytest.mark.parametrize("seed", range(20))
def test_early_stopping_ends_once_the_best_round_is_patience_rounds_old(seed):
    random = np.random.default_rng(seed)
    losses, patience = random.integers(30, size=40) - np.arange(40) // 2, random.integers(1, 8)
    ages = [n_rounds - 1 - losses[:n_rounds].argmin() for n_rounds in range(1, 41)]
    expected = next((at + 1 for at, age in enumerate(ages) if age >= patience), 40)
    booster, stopping = CountingBooster(), EarlyStopping(patience)
    train([booster], StoppingRule(40, early_stopping=stopping), iter(losses).__next__)
    assert booster.n_rounds == expected
    assert stopping.best_round == losses[:expected].argmin() + 1


def test_a_gain_within_the_tolerance_is_best_but_does_not_reset_patience():
    stopping = EarlyStopping(patience=2)
    for n_rounds, loss in enumerate([1.0, 0.99, 0.98], 1):
        assert stopping.update(n_rounds, loss, tolerance=0.1)
    assert stopping.best_round == 3
    assert stopping.has_stalled(3)
