"""The default model on a few small tables of the robustness benchmark, without its peers."""

import numpy as np
import pandas as pd
import pytest
from generated_tables import count_rows, generate_table
from robustness import bound_reported_ratio, check_table, summarise_losses

# The first small tables, so that none was picked for its result.
SEEDS = [seed for seed in range(100) if count_rows(seed) < 1500][:12]


@pytest.mark.parametrize("seed", SEEDS)
def test_default_model_beats_a_constant_reports_its_loss_and_covers(seed):
    result = check_table(generate_table(seed), peers={})
    assert not result.failures, f"{result.figures}, on {result.traits}"


def test_table_depends_only_on_its_seed():
    first, second = generate_table(SEEDS[0]), generate_table(SEEDS[0])
    pd.testing.assert_frame_equal(first.train.X, second.train.X)
    np.testing.assert_array_equal(first.test.y, second.test.y)


@pytest.mark.parametrize(("factor", "is_honest"), [(1, True), (0.5, False), (2, False)])
def test_rule_for_the_reported_loss_tells_honest_from_not(factor, is_honest):
    random, passes = np.random.default_rng(0), []
    for _ in range(200):
        held_out, test = (summarise_losses(random.normal(size=n) ** 2, None) for n in (500, 4000))
        low, high = bound_reported_ratio(held_out, test)
        passes.append(low <= factor * held_out.mean / test.mean <= high)
    assert np.mean(passes) == pytest.approx(float(is_honest), abs=0.01)
