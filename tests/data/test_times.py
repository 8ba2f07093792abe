"""Dates, times, durations and decimals."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tables import assert_same_trees, estimator

from stagewise.data.calendar import ALL_PARTS, calendar_parts, find_zone

SECONDS = np.random.default_rng(0).integers(-(10**8), 2 * 10**9, 1500)
MOMENTS = pd.Series(pd.to_datetime(SECONDS, unit="s"))


@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York", "Asia/Kathmandu", "UTC-03:30"])
def test_calendar_parts_agree_with_pandas(zone):
    local = (MOMENTS.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else MOMENTS).dt
    assert_array_equal(
        calendar_parts(SECONDS * 1e6, zone), [local.month, local.day_of_week, local.hour]
    )


@pytest.mark.parametrize("zone", [None, "Europe/London", "Australia/Lord_Howe", "UTC+05:45"])
def test_every_calendar_part_agrees_with_datetime(zone):
    years = np.array(["1900", "1968", "2000", "2023", "2024", "2100"], "M8[us]").view(np.int64)
    instants = (years[:, np.newaxis] + np.arange(-30, 3000) * 3 * 3600 * 10**6).ravel()
    instants = np.concatenate([instants, instants - 1, SECONDS * 10**6])
    epoch, clocks = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), find_zone(zone or "UTC")
    times = (epoch + datetime.timedelta(microseconds=one) for one in instants.tolist())
    expected = [
        (
            one.tm_mon,
            one.tm_wday,
            one.tm_hour,
            one.tm_mday,
            one.tm_yday,
            60 * one.tm_hour + one.tm_min,
        )
        for one in (time.astimezone(clocks).timetuple() for time in times)
    ]
    found = calendar_parts(np.append(instants, np.nan), zone, ALL_PARTS)
    assert_array_equal(np.transpose(found), [*expected, [np.nan] * 6])


@pytest.mark.parametrize("part", ["month", "day_of_week", "hour", "year"])
def test_order_and_calendar_parts_are_learnt(part):
    X, y = pd.DataFrame({"when": MOMENTS}), getattr(MOMENTS.dt, part)
    model = estimator(n_estimators=40).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.99
    assert model.relative_influence() == {"when": 100}


def test_periods_are_their_first_days():
    months = MOMENTS.dt.to_period("M")
    model = estimator().fit({"month": months}, SECONDS)
    assert_same_trees(model, estimator().fit({"month": months.dt.to_timestamp()}, SECONDS))


def test_hours_are_right_on_the_day_that_the_clocks_change():
    night = pd.date_range("2024-03-30", periods=400, freq="10min", tz="Europe/Paris", unit="us")
    assert_array_equal(calendar_parts(night.asi8.astype(float), "Europe/Paris")[2], night.hour)


def test_unit_and_zone_may_differ_at_predict():
    paris = MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris").mask(SECONDS % 50 == 0)
    X = pd.DataFrame({"when": paris})
    model = estimator().fit(X, paris.dt.hour.fillna(40))
    tokyo = pd.DataFrame({"when": paris.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")})
    for other in (
        tokyo,
        pl.from_pandas(tokyo),
        pa.table(tokyo),
        pl.from_pandas(tokyo).to_dict(as_series=False),
    ):
        assert_array_equal(model.predict(other), model.predict(X))
    for same in pl.from_pandas(X), pa.table(X), X.astype(object):
        assert_same_trees(estimator().fit(same, paris.dt.hour.fillna(40)), model)
    with pytest.raises(ValueError, match="has no time zone, but had the time zone Europe/Paris"):
        model.predict(pd.DataFrame({"when": MOMENTS}))
    with pytest.raises(ValueError, match="holds numbers, but held dates"):
        model.predict({"when": SECONDS})


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(1, 1, 1), datetime.date(2024, 2, 29), datetime.date(9999, 12, 31)],
        [datetime.datetime(2024, 1, 1, 0, 0, 0, micro) for micro in (1, 2, 3)],
        [datetime.timedelta(seconds=-1), datetime.timedelta(0), datetime.timedelta(days=3)],
        [datetime.time(0), datetime.time(9, 30), datetime.time(23, 59, 59)],
        [Decimal("-1.50"), Decimal("0.10"), Decimal("12.00")],
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_every_library_reads_the_type_alike(values):
    columns, y = {"x": [*values, None] * 5}, [1.0, 7.0, 3.0, 5.0] * 5
    arrow = pa.table(columns)
    frames = (
        columns,
        pd.DataFrame(columns),
        pl.DataFrame(columns),
        arrow,
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
    )
    for fitted in frames:
        model = estimator(method="friedman", n_estimators=1, learning_rate=1).fit(fitted, y)
        for frame in frames:
            assert_allclose(model.predict(frame), y)
        assert_allclose(model.predict({"x": None}), 5)
