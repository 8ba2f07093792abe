"""The default model on dated tables: what it learns for later rows, and what it says of them."""

import numpy as np
import pandas as pd
import pytest
from dated import START, coverage, diverging, growing, make_panel, rising, rmse, split
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from tables import assert_same_trees
from workflows import WORKFLOWS

from stagewise import GradientBoostingClassifier as Classifier
from stagewise import GradientBoostingRegressor as Regressor
from stagewise import load, write_report
from stagewise.model.file import read_file, write_file


def both(day, shop, x):
    return growing(day, shop, x) + 0.1 * (shop % 2 - 0.5) * day


@pytest.fixture(scope="module")
def fitted():
    X, y, X_late, y_late = split(*make_panel(both, n_days=300))
    return Regressor(learning_rate=0.3).fit(X, y), X, y, X_late, y_late


@pytest.mark.parametrize(
    ("mean", "trend", "series", "limit"),
    [
        (rising, "additive", [], 1.3),
        (growing, "multiplicative", None, 3.0),
        (diverging, "additive", ["shop"], 1.6),
    ],
)
def test_trends_go_on(mean, trend, series, limit):
    X, y, X_late, y_late = split(*make_panel(mean))
    order = np.random.default_rng(0).permutation(len(X))
    model = Regressor().fit(X.iloc[order], y[order])
    assert model.time_column_ == "day"
    assert model.params_["forecast"]["trend"] == trend
    assert series in (None, model.params_["forecast"]["series"])
    assert rmse(model, X_late, y_late) < limit
    assert rmse(Regressor(time_column=None).fit(X, y), X_late, y_late) > 2 * limit
    assert coverage(model, X_late, y_late) > 0.8


def test_rows_inside_the_period_still_learn_each_day():
    shocks = np.random.default_rng(1).normal(0, 3, 120)
    X, y = make_panel(lambda day, *row: rising(day, *row) + shocks[day], 120, 30)
    is_held = np.random.default_rng(2).random(len(X)) < 0.25
    model, plain = (
        Regressor(time_column=one).fit(X[~is_held], y[~is_held]) for one in ("day", None)
    )
    error = rmse(model, X[is_held], y[is_held])
    assert error < 1.05 * rmse(plain, X[is_held], y[is_held])
    assert np.sqrt(model.cv_loss_[model.best_iteration_ - 1]) == pytest.approx(error, rel=0.15)
    assert 0.86 < coverage(model, X[is_held], y[is_held]) < 0.96
    assert np.sqrt(model.future_loss_) == pytest.approx(np.sqrt(10), rel=0.3)


def test_the_day_of_the_month_is_learnt():
    days = pd.date_range("2020-01-01", periods=1460)
    X = pd.DataFrame({"day": days, "x": np.random.default_rng(0).normal(size=1460)})
    y = 5 * (days.day <= 3) + X["x"].to_numpy() + np.random.default_rng(1).normal(0, 0.3, 1460)
    X, y, X_late, y_late = split(X, y)
    assert rmse(Regressor().fit(X, y), X_late, y_late) < 0.45


def test_a_late_change_of_regime_is_followed():
    X, y, X_late, y_late = split(*make_panel(lambda day, shop, x: np.where(day < 255, 3, -3) * x))
    assert rmse(Regressor().fit(X, y), X_late, y_late) < 1.5


def test_intervals_cover_a_wandering_level_and_widen():
    covered = []
    for seed in range(5):
        random, level = np.random.default_rng(seed), np.zeros(800)
        for day in range(1, 800):
            level[day] = 0.97 * level[day - 1] + 0.4 * random.normal()
        table = make_panel(lambda day, shop, x, level=level: 2 * x + level[day], 800, 1, 0.3, seed)
        X, y, X_late, y_late = split(*table)
        covered.append(coverage(model := Regressor().fit(X, y), X_late, y_late))
    assert np.mean(covered) > 0.8
    weeks = X["day"].max() + pd.to_timedelta([-7, 7, 371, 3647], "D")
    widths = np.diff(model.predict_interval(X.iloc[[0] * 4].assign(day=weeks)))[:, 0]
    assert (np.diff(widths) > 0).all()


def test_a_drifting_class_is_followed_and_covered():
    X, odds = make_panel(lambda day, shop, x: x + (day - 150) / 60, noise=0)
    X, y, X_late, y_late = split(X, np.random.default_rng(1).logistic(size=len(X)) < odds)
    model, plain = Classifier().fit(X, y), Classifier(time_column=None).fit(X, y)
    losses = [log_loss(y_late, one.predict_proba(X_late)) for one in (model, plain)]
    assert losses[0] < 0.95 * losses[1]
    assert model.predict_set(X_late, 0.97)[np.arange(len(y_late)), y_late.astype(int)].mean() > 0.93


@pytest.mark.parametrize(
    ("model", "to_target"),
    [
        (Regressor(loss="poisson"), lambda y: y.round()),
        (Regressor(loss="absolute_error"), lambda y: y),
        (Regressor(loss="quantile", quantile=[0.2, 0.5, 0.8]), lambda y: y),
        (Regressor(), lambda y: np.column_stack([y, -100 * y])),
        (Classifier(), lambda y: np.digitize(y, [70, 80])),
        (Classifier(class_weight="balanced"), lambda y: y > 82),
        (Regressor(max_depth=1), lambda y: y),
        (Regressor(monotonic_cst={"x": 1}), lambda y: y),
        (Regressor(cv=KFold(3, shuffle=True, random_state=0)), lambda y: y),
    ],
)
def test_other_losses_and_constraints_gain_too(model, to_target, tmp_path):
    X, y = make_panel(rising, n_days=300)
    X, y, X_late, y_late = split(X, to_target(y))
    model.set_params(learning_rate=0.3).fit(X, y).save(tmp_path / "model.json")
    models = load(tmp_path / "model.json"), model.set_params(time_column=None).fit(X, y)
    measure = "log_loss" if isinstance(model, Classifier) else "rmse" if y.ndim > 1 else "loss"
    timed, plain = (getattr(one.evaluate(X_late, y_late), measure) for one in models)
    assert timed < 0.85 * plain


def test_constraints_hold_for_later_rows():
    X, y, X_late, _ = split(*make_panel(both, n_days=200))
    rows = pd.concat([X[::50], X_late[::20]])
    additive = Regressor(interaction_cst="no_interactions", learning_rate=0.3).fit(X, y)
    assert np.ptp(additive.predict(rows.assign(x=1)) - additive.predict(rows.assign(x=-1))) < 1e-9
    falling = Regressor(monotonic_cst={"day": -1}, learning_rate=0.3).fit(X, y)
    later = rows.assign(day=rows["day"] + pd.Timedelta(days=70))
    assert (falling.predict(later) <= falling.predict(rows)).all()


def test_a_later_validation_set_is_scored_with_the_trend():
    X, y, X_late, y_late = split(*make_panel(rising))
    model = Regressor().fit(X, y, X_val=X_late, y_val=y_late)
    assert model.cv_loss_ is None
    assert (error := rmse(model, X_late, y_late)) < 2
    assert model.validation_loss_[model.best_iteration_ - 1] == pytest.approx(error**2)


def test_offsets_and_weights_are_kept():
    X, y = make_panel(rising)
    known, weights = 30 * np.sin(np.arange(len(X))), np.arange(len(X)) % 3
    is_late = (X["day"] > X["day"].quantile(0.75)).to_numpy()
    y = np.where((weights == 0) & ~is_late, -1e3, y + known)
    model = Regressor().fit(X[~is_late], y[~is_late], weights[~is_late], offset=known[~is_late])
    assert np.std(model.predict(X[is_late], offset=known[is_late]) - y[is_late]) < 1.3


def test_groups_are_new_in_forward_folds():
    # Each shop has a level that its `size` gives away, but that says nothing of a new shop.
    sizes, levels = np.random.default_rng(3).normal(0, 5, (2, 40))
    X, y = make_panel(lambda day, shop, x: levels[shop] + 0.2 * day, 100, 40)
    groups = X.pop("shop")
    model = Regressor().fit(X.assign(size=sizes.repeat(100)), y, groups=groups)
    assert model.time_column_ == "day"
    assert 3.5 < np.sqrt(model.future_loss_) < 10


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_it_is_one_model(fitted, workflow, tmp_path):
    model, X, _, X_late, _ = fitted
    assert model.params_["forecast"]["trend"] == "multiplicative"
    assert model.params_["forecast"]["series"] == ["shop"]
    odd = X_late[:3].assign(
        shop="new", day=[pd.NaT, pd.Timestamp("2200-01-01"), START - pd.Timedelta(days=9)]
    )
    workflow(model, X[::9], pd.concat([X[::40], X_late[::15], odd], ignore_index=True), tmp_path)


def test_it_leads_with_the_future_loss(fitted, tmp_path):
    model, _, _, X_late, y_late = fitted
    first = model.summary().splitlines()[0]
    assert first.startswith(f"Expected loss on later rows: {model.future_loss_:.4g} (RMSE")
    assert "Time column: 'day', from 2021-01-01 to 2021-08-13." in model.summary()
    write_report(model, X_late, y_late, tmp_path / "report.html")
    assert f"<ul><li>{first}</li>" in (tmp_path / "report.html").read_text()
    assert model.relative_influence()["day"] > 5
    model.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert (loaded.time_column_, loaded.summary()) == ("day", model.summary())
    assert_array_equal(loaded.predict_interval(X_late), model.predict_interval(X_late))


def test_curves_are_those_of_the_model(fitted):
    model, X, y, *_ = fitted
    losses = [np.mean((scores - y) ** 2) for scores in model.staged_predict(X)]
    assert_allclose(model.train_loss_[: len(losses)], losses)
    best = model.cv_loss_[model.best_iteration_ - 1]
    assert np.mean((model.oof_prediction_ - y) ** 2) == pytest.approx(best)


def test_threads_change_nothing(fitted):
    model, X, y, *_ = fitted
    other = Regressor(learning_rate=0.3, n_jobs=1).fit(X, y)
    assert_same_trees(other, model)
    assert other.future_loss_ == model.future_loss_


def test_a_fit_that_is_stopped_early_has_its_trend():
    X, y, X_late, y_late = split(*make_panel(rising))
    model = Regressor(learning_rate=0.3).fit(X, y, callbacks=lambda progress: progress.round > 20)
    assert max(rmse(model, X, y), rmse(model, X_late, y_late)) < 1.5
    assert Regressor(time_limit=1e-3).fit(X, y).params_["cut_short"]


def test_calibrating_on_later_rows_sizes_later_intervals(fitted, tmp_path):
    model, X, y, X_late, y_late = fitted
    model.save(tmp_path / "model.json")
    model, noise = (
        load(tmp_path / "model.json"),
        np.random.default_rng(0).normal(0, 30, len(y_late)),
    )
    before = model.predict_interval(X_late)
    assert_array_equal(model.calibrate(X, y).predict_interval(X_late), before)
    model.calibrate(X_late[::2], (y_late + noise)[::2])
    assert 0.82 < coverage(model, X_late[1::2], (y_late + noise)[1::2]) < 0.97


@pytest.mark.parametrize(
    "damage", [{"column": 0}, {"column": 9}, {"start": 1e300}, {"growth": -1}, {"loss": "x"}]
)
def test_a_damaged_future_is_refused(fitted, damage, tmp_path):
    fitted[0].save(path := tmp_path / "model.json")
    content, _ = read_file(path)
    write_file(path, content | {"future": content["future"] | damage})
    with pytest.raises(ValueError, match="not a valid model"):
        load(path)
