"""`effort`, the screening of very wide tables, and the effects of groups."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import mean_squared_error
from tables import make_table

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load
from stagewise.auto.effort import EFFORTS


def list_styles(model):
    return {style["style"] for style in model.params_["styles"]}


def test_more_effort_gives_a_lower_loss_on_new_rows(tmp_path):
    random = np.random.default_rng(0)
    X = random.random((2250, 4))
    y = np.sin(6 * (X[:, 0] - X[:, 1])) + X[:, 2] + 0.2 * random.normal(size=len(X))
    low, high = (
        GradientBoostingRegressor(effort=effort, learning_rate=0.2).fit(X[:250], y[:250])
        for effort in ("low", "high")
    )
    errors = [mean_squared_error(y[250:], model.predict(X[250:])) for model in (low, high)]
    assert errors[1] < 0.8 * errors[0]
    assert (low.params_["cv"], high.params_["cv"]) == (5, 10)
    assert not low.params_["derived_inputs"]
    assert high.cv_loss_.min() < low.cv_loss_.min()
    high.save(tmp_path / "model.json")
    assert_array_equal(load(tmp_path / "model.json").predict(X), high.predict(X))


def test_high_effort_returns_its_best_so_far_when_time_runs_out():
    X, y = make_table(2000, 8)
    model = GradientBoostingRegressor(effort="high", time_limit=0.3).fit(X, y)
    assert model.params_["cut_short"]
    assert model.score(X, y) > 0


@pytest.mark.parametrize("given", [{"monotonic_cst": {0: -1}}, {"max_leaf_nodes": 3}])
def test_what_symmetric_trees_cannot_obey_goes_to_other_trees(given):
    X, y = make_table(200, 4)
    assert list_styles(GradientBoostingRegressor(effort="low", **given).fit(X, y)) == {"plain"}


def make_wide(n_rows, seed):
    return np.random.default_rng(seed).normal(size=(n_rows, 700))


def test_screening_keeps_effects_that_rise_fall_or_lie_in_missing_values():
    X = make_wide(250, 0)
    y = X[:, 5] + (np.abs(X[:, 350]) < 0.7) * 2.0 + (X[:, 699] > 0.5) * 2.0
    X[X[:, 699] > 0.5, 699] = np.nan
    X[:, 699] *= make_wide(250, 1)[:, 0]
    model = GradientBoostingRegressor(effort="low").fit(X, y)
    assert set(np.argsort(model.feature_importances_)[-3:]) == {5, 350, 699}


def test_screening_does_not_flatter_the_held_out_loss():
    y = np.arange(100) % 2
    model = GradientBoostingClassifier(effort="low").fit(make_wide(100, 2), y)
    assert np.mean((model.oof_prediction_[:, 1] > 0.5) == y) < 0.62


def test_trees_do_not_learn_each_groups_own_level(monkeypatch):
    random = np.random.default_rng(0)
    groups = np.arange(9000) // 15
    X = np.column_stack([random.random((9000, 2)), random.random((600, 4))[groups]])
    signal = np.sin(7 * X[:, 0]) * X[:, 1] * 2
    y = signal + 1.5 * random.normal(size=600)[groups] + 0.2 * random.normal(size=9000)

    def measure():
        model = GradientBoostingRegressor(learning_rate=0.2)
        model.fit(X[:1500], y[:1500], groups=groups[:1500])
        return np.std(model.predict(X[1500:]) - signal[1500:])

    with_effects = measure()
    monkeypatch.setattr("stagewise.auto.planning.estimate_group_effects", lambda *fold: None)
    assert with_effects < 0.9 * measure()


def test_a_long_noisy_table_still_leads_with_deep_trees():
    short, long = (EFFORTS["medium"].adapted(n, 0.9, lambda _: True) for n in (10**4, 10**7))
    assert short.presets[0].symmetric
    assert long.presets == EFFORTS["medium"].presets


def test_classes_of_few_groups_are_learnt_from_all_of_them(monkeypatch):
    random = np.random.default_rng(0)
    groups = np.arange(1200) % 12
    y = groups % 6
    X = 2 * random.normal(size=(6, 5))[y] + random.normal(size=(12, 5))[groups]
    X += 0.5 * random.normal(size=X.shape)

    def measure():
        model = GradientBoostingClassifier(effort="low")
        model.fit(X[:600], y[:600], groups=groups[:600])
        return model.evaluate(X[600:], y[600:]).log_loss

    refitted = measure()
    monkeypatch.setattr("stagewise.auto.fit._FEWEST_GROUPS_A_CLASS", 0)
    assert refitted < 0.9 * measure()
