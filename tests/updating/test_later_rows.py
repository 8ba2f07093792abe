"""Updates of a model that has a time column."""

import copy

import numpy as np
import pandas as pd
import pytest
from dated import START, coverage, make_panel, rising, rmse
from numpy.testing import assert_allclose, assert_array_equal
from shops import QUICK

from stagewise import GradientBoostingRegressor

X, Y = make_panel(lambda day, *rest: rising(day, *rest) + 0.15 * np.maximum(day - 150, 0), 300)
DAYS = (X["day"] - START).dt.days.to_numpy()


def days(first, last):
    is_kept = (first <= DAYS) & (last > DAYS)
    return X[is_kept], Y[is_kept]


@pytest.fixture(scope="module")
def fitted():
    return GradientBoostingRegressor(**QUICK).fit(*days(0, 150))


def test_repeated_updates_follow_a_new_trend_and_leave_the_past(fitted):
    model = copy.copy(fitted)
    for first in 150, 210:
        past, future = days(0, first)[0], days(first + 60, first + 80)
        before, error = model.predict(past), rmse(model, *future)
        record = model.update(*days(first, first + 60)).last_update_
        assert (record.is_applied, record.is_forward) == (True, True)
        assert rmse(model, *future) < min(2.0, error / 2)
        assert 0.5 < model.future_loss_ / rmse(model, *future) ** 2 < 2
        assert coverage(model, *future) > 0.8
        assert_array_equal(model.predict(past), before)
    assert "from 2021-01-01 to 2021-09-27" in model.summary()
    assert "Earlier updates: 1, with 360 rows" in model.summary()


def test_a_pattern_that_does_not_carry_forward_is_not_learnt(fitted):
    """`x` tells the day, and each day has its own error, which random folds would learn."""
    rows, y = make_panel(rising, 190, seed=1)
    is_later = (day := (rows["day"] - START).dt.days.to_numpy()) >= 150
    x, shocks = np.random.default_rng(0).normal(size=(2, 190))
    y += 2 * (x[day] - rows["x"].to_numpy()) + 5 * shocks[day]
    model = copy.copy(fitted).update(rows.assign(x=x[day])[is_later], y[is_later])
    assert model._model is fitted._model


def test_rows_of_one_instant_are_judged_on_random_folds(fitted):
    rows, y = days(0, 20)
    rows, y = rows.assign(day=START + pd.Timedelta(days=160)), y + 25 - 0.1 * (DAYS[DAYS < 20])
    model = copy.copy(fitted).update(rows, y)
    assert rmse(model, rows, y) < 1.3
    assert not model.last_update_.is_forward
    assert model.future_loss_ == pytest.approx(rmse(fitted, rows, y) ** 2, rel=1e-9)


def test_rows_inside_the_period_leave_no_stale_forecast_of_the_loss(fitted):
    rows, y = days(100, 130)
    model = copy.copy(fitted).update(rows, y + 3 * rows["x"])
    assert (model.last_update_.is_applied, model.future_loss_) == (True, None)


def test_an_additive_model_stays_additive():
    model = GradientBoostingRegressor(n_estimators=30, max_depth=1, time_column="day", **QUICK)
    rows, y = days(150, 210)
    model.fit(*days(0, 150)).update(rows, y + 3 * rows["x"])
    assert model.last_update_.is_applied
    changes = model.predict(X.assign(x=1.0)) - model.predict(X.assign(x=0.0))
    assert_allclose(changes, changes[0])
