"""`compact`: small models that imitate large ones."""

import contextlib
import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import workflows
from dated import coverage, growing, make_panel, rmse, split
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from tables import estimator, make_mixed, make_table, raw
from tasks import every_loss, outputs
from texts import make_messages

from stagewise import GradientBoostingRegressor as Regressor
from stagewise import load
from stagewise.data.derived import Lookup
from stagewise.data.source import open_source
from stagewise.distillation import distil, student
from stagewise.distillation.pruning import shrink_schema

QUICK = {"n_estimators": "auto", "learning_rate": 0.2, "cv": 3, "n_jobs": 1, "random_state": 0}
misses_much = pytest.mark.filterwarnings("ignore:Within max_bytes")


@pytest.fixture(autouse=True)
def always_distil(monkeypatch):
    """Take no model for fast, and make up few rows, so that small teachers will do."""
    monkeypatch.setattr(student.StudentTrainer, "is_teacher_fast", False)
    monkeypatch.setattr(distil, "_MOST_ROWS", 8000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "small.json"


@functools.cache
def fit_mixed(n_classes=0):
    X, y = make_mixed(6000, n_classes)
    model = estimator(n_classes, **QUICK, max_leaf_nodes=8).fit(X[:2000], y[:2000])
    return model, X[:2000], X[2000:], y[2000:]


@functools.cache
def compact_mixed():
    model, X, *_ = fit_mixed()
    return model.compact(X)


@functools.cache
def count_fewest_bytes(n_classes=0):
    model, X, *_ = fit_mixed(n_classes)
    with pytest.raises(ValueError, match="max_bytes=900 is too few") as refusal:
        model.compact(X, max_bytes=900)
    return int(re.search(r"takes ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def distance(first, second):
    """Return the root mean squared difference, in standard deviations of the second."""
    return float(np.max(np.sqrt(np.mean((first - second) ** 2, 0)) / np.std(second, 0)))


def test_it_is_a_new_smaller_model_of_about_the_same_loss(path):
    model, X, rows, y = fit_mixed()
    before, small = pickle.dumps(model._model.forest), model.compact(X)
    assert pickle.dumps(model._model.forest) == before
    assert (type(small), small.get_params()) == (type(model), model.get_params())
    assert small.column_kinds_ == model.column_kinds_
    assert len(small.forest_.tree_starts) < len(model.forest_.tree_starts) / 2
    assert rmse(small, rows, y) < 1.05 * rmse(model, rows, y)
    assert_array_equal(small.predict(rows), compact_mixed().predict(rows))
    assert_array_equal(small.compact(X).predict(rows), small.predict(rows))
    assert "Compact copy" in small.summary()
    with pytest.raises(ValueError, match="compact model"):
        small.set_params(warm_start=True, n_estimators=999).fit(rows, y)


@pytest.mark.parametrize(
    "name", ["predict_single_rows", "save_and_load", "run_in_onnx", "run_in_sqlite", "explain"]
)
def test_it_is_an_ordinary_model(name, tmp_path):
    _, X, rows, _ = fit_mixed()
    getattr(workflows, name)(compact_mixed(), X, rows[:24], tmp_path)


@every_loss
def test_every_loss_is_imitated(task, path, monkeypatch):
    monkeypatch.setattr(distil, "_MOST_ROWS", 2000)
    X, y = make_table(400, 3)
    model = task.fit(X[:300], y[:300], max_depth=2, n_jobs=1)
    (small := model.compact(X[:300])).save(path)
    assert distance(outputs(small, X[300:]), outputs(model, X[300:])) < 0.2
    assert_array_equal(outputs(load(path), X), outputs(small, X))


@pytest.mark.parametrize(("n_classes", "name"), [(0, "exposure"), (0, "offset"), (2, "offset")])
def test_offsets_are_needed_only_to_predict(n_classes, name):
    X, y = make_table(n_classes=n_classes)
    known, params = {name: np.linspace(1, 5, len(y))}, {} if n_classes else {"loss": "poisson"}
    model = estimator(n_classes, cv=2, max_depth=3, **params).fit(X, np.abs(y), **known)
    small = model.compact(X)
    assert distance(raw(small, X, **known), raw(model, X, **known)) < 0.1
    with pytest.raises(ValueError, match=f"fitted with an {name}"):
        small.predict(X)


@misses_much
@pytest.mark.parametrize("n_classes", [0, 3])
def test_the_file_fits_and_a_worse_model_still_covers(n_classes, path):
    model, X, rows, y = fit_mixed(n_classes)
    for n_bytes in 60_000, count_fewest_bytes(n_classes) + 600:
        model.compact(X, max_bytes=n_bytes).save(path)
        assert path.stat().st_size <= n_bytes
        small = load(path)
        if n_classes:
            assert 0.88 < small.predict_set(rows, 0.9)[np.arange(len(y)), y].mean() < 0.96
            ratio = log_loss(y, small.predict_proba(rows)) / log_loss(y, model.predict_proba(rows))
        else:
            assert 0.88 < coverage(small, rows, y) < 0.96
            ratio = rmse(small, rows, y) / rmse(model, rows, y)
        assert ratio < 1.06 if n_bytes == 60_000 else ratio > 1.1


def test_too_few_bytes_warn_or_name_their_cause():
    X, y = make_table(n_columns=8)
    model = estimator(n_estimators=40).fit(X, y)
    with pytest.warns(UserWarning, match=r"max_bytes=4,500.*misses \d+%"):
        model.compact(X, max_bytes=4500)
    named = pd.DataFrame(X).add_prefix("long name " * 200)
    with pytest.raises(ValueError, match="are for its columns"):
        model.fit(named, y).compact(named, max_bytes=9000)


def test_constraints_hold():
    X, y = make_table(600, 4)
    constraints = {"monotonic_cst": [1, 0, 0, 0], "interaction_cst": [[0, 1], [2, 3]]}
    small = Regressor(**QUICK, **constraints).fit(X, y).compact(X)
    assert (small.predict(X + np.array([0.05, 0, 0, 0])) >= small.predict(X)).all()
    crossed = np.hstack([X[:, :2], X[::-1, 2:]])
    sums = (small.predict(one) + small.predict(one[::-1]) for one in (X, crossed))
    assert_allclose(*sums, atol=1e-12)


def test_stumps_stay_additive_and_an_unused_column_stays_unused():
    X, y = make_table(n_columns=3)
    model = estimator(n_estimators=60, max_depth=1).fit(np.c_[X, 0 * y], y)
    small = model.compact(rows := np.c_[X, y])
    assert 3 not in small.forest_.column
    interactions = small.shap_interaction_values(rows[:20])
    assert_allclose(interactions * (1 - np.eye(4)), 0, atol=1e-12)


def test_a_forecast_goes_on_past_the_rows_given():
    X, y, later, y_later = split(*make_panel(growing, n_days=300, n_series=4))
    model = Regressor(**QUICK).fit(X, y)
    small = model.compact(X)
    assert small.time_column_ == "day"
    for days in 0, 300:
        rows = later.assign(day=later["day"] + pd.Timedelta(days=days))
        assert distance(small.predict(rows), model.predict(rows)) < 0.1
    assert coverage(small, later, y_later) >= coverage(model, later, y_later) - 0.03


@misses_much
def test_words_give_way_to_the_limit_but_the_telling_ones_stay(path):
    words = [f"{a}{b}{c}o" for a in "bcdfghjk" for b in "aeiou" for c in "lmnpqrs"]
    X, y = make_messages(1500, words=words)
    model = estimator(n_estimators=20, text_features=["message"]).fit(X[:1000], y[:1000])
    model.compact(X[:1000], max_bytes=9000).save(path)
    before, after = (one.schema_.column(0).vocabulary for one in (model, load(path)))
    assert path.stat().st_size <= 9000
    assert 0 < len(after) < len(before)
    assert (np.sign(load(path).predict(X[1000:])) == y[1000:]).mean() > 0.98


def test_a_level_that_is_pruned_is_unseen_and_the_others_keep_their_inputs():
    random = np.random.default_rng(0)
    a, b = (random.zipf(1.3, 3000) % 90 for _ in range(2))
    X = pd.DataFrame({"a": a, "b": b}).astype(str).radd("level ")
    model = Regressor(**QUICK).fit(X, np.sin(a * b + a) + random.normal(0, 0.1, 3000))
    whole, pruned = model.schema_, shrink_schema(model.schema_, 20_000)[0]
    [lookup, *_] = pruned.derived
    assert isinstance(lookup, Lookup)
    assert len(pruned.column(0).levels) < len(whole.column(0).levels)
    known = X.where(X.isin({name: pruned.column(at).levels for at, name in enumerate(X)}), "new")
    ours, theirs = pruned.read(open_source(X)), whole.read(open_source(known))
    has_key = lookup.find_entries(pruned.reader(open_source(X))) < len(lookup.keys)
    assert has_key.mean() > 0.2
    for at in range(len(pruned.input_columns()) + lookup.n_inputs):
        rows = has_key if at >= len(pruned.input_columns()) else slice(None)
        assert_array_equal(ours.column(at, rows), theirs.column(at, rows))


@pytest.mark.parametrize("kind", ["one row", "unlike", "empty cells", "lazy"])
def test_other_rows_will_do(kind):
    model, X, rows, _ = fit_mixed()
    given = {
        "one row": X[:1],
        "unlike": X[:30].assign(size=1e6, shop="new"),
        "empty cells": X[:5].assign(size=None, colour=None, shop=None, visit=None),
        "lazy": pl.from_pandas(X).lazy(),
    }[kind]
    with contextlib.nullcontext() if kind == "lazy" else pytest.warns(match="X has only"):
        small = model.compact(given)
    assert distance(small.predict(rows), model.predict(rows)) < 0.25


def test_a_sparse_table_is_imitated():
    X = sparse.random_array((900, 30), density=0.2, format="csr", random_state=0)
    model = estimator(n_estimators=30, max_depth=2).fit(X[:600], X[:600, :3].sum(axis=1))
    assert distance(model.compact(X[:600]).predict(X[600:]), model.predict(X[600:])) < 0.1


def test_a_small_fast_model_keeps_its_trees_and_intervals(monkeypatch):
    monkeypatch.undo()
    X, y = make_table()
    model = estimator(n_estimators=100, cv=2).fit(X, y)
    small = model.compact(X[:9])
    assert small is not model
    assert_array_equal(small.predict(X), model.predict(X))
    assert_array_equal(small.predict_interval(X), model.predict_interval(X))


def test_mistakes_are_named():
    model, X, *_ = fit_mixed()
    with pytest.raises(NotFittedError):
        Regressor().compact(X)
    for rows, message in (X[:0], "no rows"), (X[["size"]], "lacks"), (X.assign(size="a"), "'size'"):
        with pytest.raises(ValueError, match=message):
            model.compact(rows)
    for max_bytes in 0, "1MB", None, True, np.nan:
        with pytest.raises(ValueError, match="max_bytes must be"):
            model.compact(X, max_bytes=max_bytes)


def test_the_command_replaces_no_file_unless_told_to(run):
    model, X, rows, _ = fit_mixed()
    model.save("model.json")
    X.assign(other=1).to_csv("rows.csv", index=False)
    before = Path("model.json").read_bytes()
    assert run("compact model.json rows.csv")[:2] == (0, "")
    assert distance(load("model.compact.json").predict(rows), model.predict(rows)) < 0.15
    for flags, message in [
        ("", "exists already"),
        ("--out rows.csv", "overwrite an input"),
        ("--out model.json --max-bytes 99", "too few"),
    ]:
        status, _, complaint = run(f"compact model.json rows.csv {flags}")
        assert (status, message in complaint) == (1, True)
    assert Path("model.json").read_bytes() == before
    n_bytes = count_fewest_bytes() + 600
    complaint = run(f"compact model.json rows.csv --out model.json --max-bytes {n_bytes}")[2]
    assert "Warning: Within" in complaint
    assert Path("model.json").stat().st_size <= n_bytes
