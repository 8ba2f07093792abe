"""Finding and naming the time column, and the folds and splits that it makes."""

import numpy as np
import pandas as pd
import pytest
from dated import START, make_panel, rising, rmse, split
from numpy.testing import assert_array_equal
from tables import assert_same_trees

from stagewise import GradientBoostingRanker, load
from stagewise import GradientBoostingRegressor as Regressor
from stagewise.folds import split_by_time

QUICK = {"learning_rate": 0.3}


def days(values):
    return START + pd.to_timedelta(values, "D")


@pytest.mark.parametrize("kind", ["named", "bell", "decades", "gaps", "noise"])
def test_a_date_that_is_no_clock_changes_nothing(kind):
    random = np.random.default_rng(0)
    spread = {"bell": random.normal(0, 900, 1500), "decades": random.uniform(0, 20_000, 1500)}
    age = spread.get(kind, random.uniform(0, 3000, 1500)).round()
    dates = pd.Series(days(-age)).mask((kind == "gaps") & (random.random(1500) < 0.3))
    X = pd.DataFrame(
        {"DateOfBirth" if kind == "named" else "when": dates, "x": random.random(1500)}
    )
    y = X["x"] + (kind != "noise") * age / age.std() + random.normal(0, 0.2, 1500)
    model = Regressor(**QUICK).fit(X, y)
    assert (model.time_column_, model.future_loss_) == (None, None)
    assert_same_trees(model, Regressor(time_column=None, **QUICK).fit(X, y))


def test_the_clock_is_found_among_other_dates():
    X, y = make_panel(rising, 200)
    random = np.random.default_rng(1)
    X.insert(0, "joined", X["day"] - pd.to_timedelta(random.integers(0, 900, len(X)), "D"))
    X.insert(0, "campaign", days(random.integers(0, 20, len(X))))
    assert Regressor(**QUICK).fit(X, y).time_column_ == "day"


def test_wild_and_missing_dates_do_not_stretch_the_period():
    X, y, X_late, y_late = split(*make_panel(rising))
    X = X.astype({"day": "M8[us]"})
    X.iloc[[5, 400, 900, 1300], 1] = np.array(["9999-12-31", "1900-01-01", "NaT", "NaT"], "M8[us]")
    assert rmse(Regressor().fit(X, y), X_late, y_late) < 1.5


@pytest.mark.parametrize("unit", [1, 0.25, 10**17 // 400])
@pytest.mark.parametrize("form", ["frame", "array"])
def test_numbers_can_be_the_time(unit, form, tmp_path):
    X, y = make_panel(rising, n_series=1)
    X = pd.DataFrame({"x": X["x"], "row_number": (X["day"] - START).dt.days * unit})
    X, y, X_late, y_late = split(X, y, "row_number")
    if form == "array":
        X, X_late = X.to_numpy(), X_late.to_numpy()
    name = "row_number" if form == "frame" else 1
    Regressor(time_column=name).fit(X, y).save(tmp_path / "model.json")
    assert (model := load(tmp_path / "model.json")).time_column_ == name
    assert rmse(model, X_late, y_late) < 1.6


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"time_column": "dya"}, "neither a column"),
        ({"time_column": "shop"}, "'shop' holds text"),
        ({"time_column": "half"}, "at least 4 different times"),
        ({"time_column": ["day"]}, "time_column must be"),
        ({"time_column": "day", "cv": 12}, "only 9 forward folds"),
    ],
)
def test_what_cannot_order_the_rows_is_refused(params, message):
    X, y = make_panel(rising, 10)
    with pytest.raises(ValueError, match=message):
        Regressor(**params).fit(X.assign(half=X["x"] > 0), y)


@pytest.mark.parametrize("n_estimators", [30, "auto"])
def test_a_count_makes_forward_folds(n_estimators):
    X, y = make_panel(rising, 200)
    model = Regressor(n_estimators=n_estimators, time_column="day", cv=4, **QUICK).fit(X, y)
    assert_array_equal(np.isnan(model.oof_prediction_), X["day"] < days(40))
    assert np.nanmean(y - model.oof_prediction_) > 1  # Each fold's future is higher.
    widths = np.diff(model.predict_interval(X.iloc[[0, 0]].assign(day=days([203, 2002]))))
    assert widths[0] < widths[1]
    if n_estimators == 30:
        assert model.future_loss_ == model.cv_loss_.min()
        shuffled = model.set_params(time_column="auto").fit(X, y)
        assert not np.isnan(shuffled.oof_prediction_).any()
        assert shuffled.time_column_ is None


def test_a_ranker_validates_on_later_queries():
    X, _ = make_panel(rising, 60)
    model = GradientBoostingRanker(n_estimators=5, time_column="day", cv=2)
    model.fit(X, (X["x"] > 0).astype(int), groups=X["day"])
    assert_array_equal(np.isnan(model.oof_prediction_), X["day"] < days(20))
    assert model.future_loss_ == model.cv_loss_.min()


@pytest.mark.parametrize("seed", range(20))
def test_forward_folds_never_see_the_future_or_a_held_out_unit(seed):
    random = np.random.default_rng(seed)
    times = random.integers(0, random.integers(1, 30), 200).astype(float)
    times[random.random(200) < 0.05] = np.nan
    units = [None, random.integers(0, 9, 200), np.nan_to_num(times // 2).astype(int)][seed % 3]
    folds = split_by_time(times, units, [(0.4, 0.7), (0.7, 1.0)])
    assert folds or len(np.unique(times)) < 6
    for train, test in folds:
        assert times[train].max() < times[test].min()
        assert units is None or not np.isin(units[test], units[train]).any()


@pytest.mark.parametrize("flags", ["", "--n-estimators 20", "--time-column DAY --groups shop"])
def test_the_command_holds_out_the_latest_rows(run, flags):
    X, y = make_panel(rising, 100, 8)
    X.assign(y=y).sample(frac=1, random_state=0).to_csv("data.csv", index=False)
    command = (
        f"fit data.csv --target y --test-size 0.2 --out model.json --learning-rate 0.3 {flags}"
    )
    status, output, messages = run(command)
    assert status == 0, messages
    assert "Held out the latest rows, from day = 2021-03-22 on" in messages
    assert f"Held-out rows: {40 if 'groups' in flags else 160}\n" in output
    if "n-estimators" not in flags:
        assert output.startswith("Expected loss on later rows: ")
        assert "to 2021-03-21." in output
    assert "latest" not in "".join(run(command + " --time-column none")[1:])


def test_a_class_that_is_only_late_stays_in_training(run):
    X, _ = make_panel(rising, 100)
    X.assign(y=np.where(X["day"] > days(97), "new", np.where(X["x"] > 0, "a", "b"))).to_csv(
        "data.csv", index=False
    )
    status, output, messages = run("fit data.csv --target y --test-size 0.2 --n-estimators 5")
    assert status == 0, messages
    assert "Held-out rows: 108\n" in output
