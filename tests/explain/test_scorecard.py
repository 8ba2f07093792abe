"""A scorecard, read line by line as a person would, gives the model's prediction."""

import calendar
import operator
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from derived_models import fit_every_kind, fit_on_schema
from numpy.testing import assert_allclose
from tasks import every_loss

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load

RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ATTRIBUTES = {"weekday": "day_of_week", "day of month": "day", "day of year": "day_of_year"}
NAMES = {
    name: at for names in (calendar.month_name, calendar.day_name) for at, name in enumerate(names)
}


def read_bound(text, part):
    if part == "date":
        return pd.Timestamp(text)
    if part == "minute of day":
        return 60 * int(text[:2]) + int(text[3:])
    return NAMES[text] if text in NAMES else int(text) if text.isdigit() else float(text)


def read_part(cells, part):
    if part in ("date", None):
        return cells
    if part == "minute of day":
        return 60 * cells.dt.hour + cells.dt.minute
    return getattr(cells.dt, ATTRIBUTES.get(part, part))


def is_in_band(cells, band, part):
    """Read a printed band, such as `3 to < 5`."""
    values, found = read_part(cells, part), cells.notna()
    for end in [] if band == "any value" else band.split(" to "):
        relation, text = re.fullmatch(r"(?:([<>]=?) )?(.*)", end).groups()
        if relation or " to " in band:
            found &= RELATIONS[relation or ">="](values, read_bound(text, part))
        else:
            found &= values.astype("f4") == np.float32(read_bound(text, part))
    return found


def look_up(table, X, field="points"):
    """Return the base, and the one line of each term that applies, as (terms, rows)."""
    terms = [np.full(len(X), table[field][0])]
    for (name, joined), term in table[1:].group_by("column", "part"):
        cells, matches = X[name], []
        parts = (joined or "date").split(" & ") if cells.dtype.kind == "M" else [None]
        for kind, band in term.select("kind", "band").rows():
            if kind == "band":
                pairs = zip(band.split(" & "), parts, strict=True)
                matches.append(np.all([is_in_band(cells, *pair) for pair in pairs], axis=0))
            elif kind == "unseen":
                matches.append(cells.notna() & ~np.any(matches, axis=0))
            else:
                matches.append(cells.isna() if kind == "missing" else cells == band)
        assert (np.sum(matches, axis=0) == 1).all()
        terms.append(term[field].to_numpy()[np.argmax(matches, axis=0)])
    return np.array(terms)


def make_policies(n_rows, seed=0):
    random, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=70)
    brokers, prices = random.integers(60 + 9 * seed, size=n_rows), random.integers(40, size=n_rows)
    days = pd.to_timedelta(random.integers(730 + 200 * seed, size=n_rows), "D")
    X = pd.DataFrame(
        {
            "age": random.normal(45, 12, n_rows),
            "power": random.uniform(1, 9, n_rows).round(1),
            "price": prices + 0.99 - seed * random.choice([0, 0.5, 30, -30], n_rows),
            "area": random.choice([*"abcd"][: 3 + seed], n_rows),
            "broker": [f"broker{number}" for number in brokers],
            "grade": pd.Categorical(random.choice([*"LMH"], n_rows), [*"LMH"], ordered=True),
            "start": pd.Timestamp("2021-01-01") + days,
        }
    )
    signal = np.sin(X["age"] / 9 + X["power"] / 3) + (X["area"] == "a") + (X["grade"] == "H")
    signal += effects[brokers] + effects[prices] + X["start"].dt.month.isin([6, 7])
    signal += (X["start"].dt.day_of_week > 4) + days.days.to_numpy() / 700
    return X.mask(random.random(X.shape) < 0.03), signal + random.normal(size=n_rows) / 3


X, SIGNAL = make_policies(2200)
NEW, NEW_SIGNAL = make_policies(500, 1)
STUMPS, GROUPS = {"max_depth": 1}, {"interaction_cst": "no_interactions", "max_leaf_nodes": 4}


def assert_adds_up(model, rows=NEW):
    table = model.scorecard().to_frame()
    assert_allclose(look_up(table, rows).sum(axis=0), model.predict_raw(rows), atol=1e-11)
    return table


@every_loss
def test_points_add_up_and_relativities_multiply(task):
    rows = X[["age", "area"]][:200]
    model = task.fit(rows, (SIGNAL[:200] - SIGNAL.mean()) / 2, **STUMPS)
    table, raw = model.scorecard().to_frame(), model.predict_raw(rows).reshape(200, -1)
    outputs = table.partition_by(table.columns[0]) if raw.shape[1] > 1 else [table]
    assert_allclose(
        np.transpose([look_up(one, rows).sum(axis=0) for one in outputs]), raw, 0, 1e-12
    )
    is_log = str(task).startswith(("poisson", "gamma", "tweedie", "Counts", "cox", "aft"))
    assert ("relativity" in table.columns) == is_log
    if is_log:
        products = [look_up(one, rows, "relativity").prod(axis=0) for one in outputs]
        assert_allclose(np.transpose(products).squeeze(), model.predict(rows))


@pytest.mark.parametrize("params", [STUMPS, GROUPS])
def test_relativities_of_every_kind_of_column_with_an_exposure(params):
    years = np.random.default_rng(0).uniform(0.2, 1, len(X))
    claims = np.random.default_rng(0).poisson(years * np.exp(SIGNAL / 2))
    model = GradientBoostingRegressor(loss="poisson", n_estimators=120, learning_rate=0.4, **params)
    card = model.fit(X, claims, exposure=years).scorecard()
    table = card.to_frame()
    assert model.schema_.target_encoded
    assert set(table["column"]) == {None, *X}
    assert any("weekday" in part for part in table["part"].drop_nulls())
    products = look_up(table, NEW, "relativity").prod(axis=0)
    assert_allclose(products * years[:500], model.predict(NEW, exposure=years[:500]))
    assert "product of the base, the exposure and" in str(card)
    for lower, upper, points in table.filter(column="age", kind="band")["lower":"points"].rows():
        ends = NEW[:2].assign(age=[lower, np.nextafter(upper, -np.inf)])
        assert_allclose(model.shap_values(ends)[:, 0], points, atol=1e-12)


def test_the_default_model_after_saving_and_updating(tmp_path):
    model = GradientBoostingRegressor(cv=2, learning_rate=0.5, n_iter_no_change=10, **STUMPS)
    table = assert_adds_up(model.fit(X, SIGNAL))
    model.save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").scorecard().to_frame().equals(table)
    assert model.update(NEW, NEW_SIGNAL + 1).last_update_.is_applied
    assert_adds_up(model)


def test_a_compact_model_stays_additive():
    rows = X.drop(columns="start")[:1000]
    model = GradientBoostingRegressor(n_estimators=400, **STUMPS).fit(rows, SIGNAL[:1000])
    small = model.compact(rows, max_bytes=15_000)
    assert len(small.forest_.list_levels()) > 1
    assert_adds_up(small, NEW[rows.columns])


def test_numbers_that_are_looked_up_get_bands_of_their_own():
    other, trained, rows = fit_every_kind()
    lookups = tuple(one for one in other.schema_.derived if len(one.columns) == 1)
    schema = replace(other.schema_, derived=lookups)
    model = fit_on_schema(schema, trained, n_estimators=200, **STUMPS)
    table = model.scorecard().to_frame()
    assert "3.99" in table.filter(column="price")["band"]
    for at, name in enumerate(trained.columns[:6]):
        bands = table.filter(column=name, kind="band")
        ends = np.concatenate([bands["lower"], np.nextafter(bands["upper"], -np.inf)])
        values = model.shap_values(rows.iloc[[0] * len(ends)].assign(**{name: ends}))
        assert_allclose(values[:, at], np.tile(bands["points"], 2), atol=1e-12)


def test_classes_that_share_trees():
    rows, classes = (
        X[["age", "area"]][:300],
        np.arange(300) % 2 + 2 * pd.qcut(SIGNAL[:300], 4).cat.codes,
    )
    model = GradientBoostingClassifier(effort="low", cv=2, **STUMPS).fit(rows, classes)
    assert model.forest_.shares_trees
    tables = model.scorecard().to_frame().partition_by("class")
    sums = [look_up(one, rows).sum(axis=0) for one in tables]
    assert_allclose(np.transpose(sums), model.decision_function(rows), atol=1e-12)


def test_large_integers_a_constant_model_and_markup():
    rows = pd.DataFrame({"<i>": 2**60 + np.arange(100) % 10})
    model = GradientBoostingRegressor(n_estimators=20, **STUMPS).fit(rows, np.arange(100) % 10)
    assert_adds_up(model, rows)
    assert "<i>" not in model.scorecard()._repr_html_()
    assert model.scorecard(n_trees=0).to_dict()["points"] == [pytest.approx(4.5)]


def test_a_model_that_is_not_additive_is_refused_by_name():
    rows = X[["age", "power", "price"]].fillna(0)
    model = GradientBoostingRegressor(n_estimators=3, max_depth=2)
    with pytest.raises(ValueError, match=r"the columns 'age', 'power' interact.*max_depth=1"):
        model.fit(rows, (rows["age"] > 45) * (rows["power"] > 5)).scorecard()
    notes = {
        "note": [f"claim {at} was {'paid' if at % 2 else 'denied'} in full" for at in range(200)]
    }
    model.set_params(max_depth=1, text_features=["note"]).fit(notes, np.arange(200) % 2)
    with pytest.raises(ValueError, match="words in 'note'"):
        model.scorecard()
