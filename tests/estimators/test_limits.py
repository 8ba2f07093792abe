"""Input past a limit is refused by name, and a vast value that binds nothing costs nothing."""

import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import LeaveOneOut
from tables import assert_same_trees, estimator, make_table

import stagewise
from stagewise.model.packing import count_unpacked_bytes
from stagewise.params import limits

X, y = make_table()


def column(n_rows):
    """Return a table that takes no memory."""
    return np.broadcast_to(np.float32(0), (n_rows, 1))


def one_entry(*shape):
    return sparse.csr_array(([1.0], ([0], [0])), shape=shape)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((name, 2**31 - 1) for name in ("max_depth", "max_leaf_nodes", "max_bins", "cv")),
        *((name, 2**31 - 1) for name in ("min_samples_leaf", "min_samples_split", "max_features")),
        ("n_estimators", 2**63 - 1),
        ("n_jobs", 4096),
    ],
)
def test_a_count_past_its_limit_is_refused_before_any_row_is_read(name, limit):
    with pytest.raises(ValueError, match=f"{name} is {limit + 1:,}; the limit is {limit:,}"):
        estimator(**{name: limit + 1}).fit(None, None)


def test_a_saved_model_opens_whatever_it_asked_for(tmp_path):
    estimator().fit(X, y).set_params(max_depth=sys.maxsize).save(tmp_path / "model.json")
    assert stagewise.load(tmp_path / "model.json").max_depth == sys.maxsize


def test_a_number_beyond_floats_is_refused():
    with pytest.raises(ValueError, match="learning_rate must be a number"):
        estimator(learning_rate=10**400).fit(X, y)


@pytest.mark.parametrize("name", ["max_depth", "max_leaf_nodes"])
def test_a_size_that_no_tree_reaches_is_no_limit(name):
    vast = estimator(**{"max_depth": None, name: 2**31 - 1}).fit(X, y)
    assert_same_trees(vast, estimator(max_depth=None).fit(X, y))


def test_more_bins_or_rows_in_a_leaf_than_there_are_rows():
    vast, enough = (estimator(max_bins=count).fit(X, y) for count in (2**31 - 1, len(X)))
    assert_same_trees(vast, enough)
    assert np.ptp(estimator(min_samples_leaf=2**31 - 1).fit(X, y).predict(X)) == 0


def test_a_tiny_learning_rate_has_a_patience():
    model = estimator(learning_rate=1e-320).fit(X, y, X_val=X, y_val=y)
    assert model.n_estimators_ == 8


@pytest.mark.parametrize(
    ("n_classes", "table", "targets", "message"),
    [
        (0, column(2**31), y, "2,147,483,648 rows; the limit is 2,147,483,647"),
        (0, one_entry(300, 10**9), y, "1,000,000,000 columns; the limit is 16,777,216"),
        (0, X, np.zeros((300, 1001)), "y has 1,001 columns; the limit is 1,000"),
        (2, X, one_entry(300, 10**9), "y has 1,000,000,000 columns; the limit is 1,000"),
        (2, column(30_000), np.arange(30_000) // 2, "15,000 classes; the limit is 10,000"),
        (2, X, np.arange(300.0), "300 classes in 300 rows, so it looks like an id"),
        (2, column(300_000), np.arange(300_000) % 9000, "2,700,000,000 scores; the limit is"),
    ],
    ids=["rows", "columns", "targets", "labels", "classes", "ids", "scores"],
)
def test_a_table_past_a_limit_is_refused(n_classes, table, targets, message):
    with pytest.raises(ValueError, match=message):
        estimator(n_classes).fit(table, targets)


def test_a_confusion_report_takes_any_number_of_classes():
    assert stagewise.confusion_report(np.arange(10_001), np.arange(10_001)).accuracy == 1


def test_a_validation_set_may_have_one_row_a_class():
    labels = np.arange(300) % 150
    model = estimator(2, n_estimators=1).fit(X, labels, X_val=X[:150], y_val=labels[:150])
    assert len(model.classes_) == 150


def test_levels_are_limited_but_ids_are_not(monkeypatch):
    monkeypatch.setattr("stagewise.data.schema_inference.MAX_LEVELS", 100)
    table = pd.DataFrame({"id": np.arange(300).astype(str), "a{}": np.arange(300) % 101})
    assert estimator().fit(table, y).feature_importances_[0] == 0
    with pytest.raises(ValueError, match=re.escape("'a{}' has 101 levels; the limit is 100")):
        estimator(categorical_features=["a{}"]).fit(table, y)


@pytest.mark.parametrize(
    ("n_rows", "cv", "limit"),
    [
        (200_000, 501, "500"),
        (200_000, LeaveOneOut(), "500"),
        (2_000_000, 101, "100"),
        (2, itertools.repeat(([0], [1])), "10,000"),
    ],
)
def test_too_many_folds_are_refused(n_rows, cv, limit):
    with pytest.raises(ValueError, match=f"folds of {n_rows:,} rows; the limit is {limit}\\."):
        estimator(cv=cv).fit(column(n_rows), np.zeros(n_rows))


@pytest.mark.parametrize(
    ("n_classes", "params", "more"),
    [
        (0, {"n_estimators": 10**12}, {}),
        (5, {"n_estimators": 2_000_001}, {}),
        (0, {"n_estimators": 10**12, "n_iter_no_change": None}, {"X_val": X, "y_val": y}),
        (0, {"n_estimators": 10**12, "cv": 2}, {"X_val": X, "y_val": y}),
    ],
)
def test_too_many_trees_are_refused_where_nothing_ends_the_fit(n_classes, params, more):
    with pytest.raises(ValueError, match="trees; the limit is 10,000,000"):
        estimator(n_classes, **params).fit(*make_table(n_classes=n_classes), **more)


@pytest.mark.parametrize(
    ("params", "more"),
    [
        ({"time_limit": 1e-9, "cv": 2, "verbose": True}, {}),
        ({}, {"X_val": X, "y_val": -y}),
        ({}, {"callbacks": lambda progress: progress.round == 20}),
    ],
)
def test_a_fit_that_ends_early_may_ask_for_any_number_of_rounds(params, more, tmp_path):
    estimator(n_estimators=sys.maxsize, **params).fit(X, y, **more).save(tmp_path / "model.json")
    assert stagewise.load(tmp_path / "model.json").n_estimators_ < 100


@pytest.mark.parametrize("cv", [None, 2])
def test_a_model_that_will_pass_the_limit_is_refused_from_its_first_rounds(cv):
    model = estimator(n_estimators=10**7, max_depth=None, learning_rate=1e-6, cv=cv)
    with pytest.raises(ValueError, match=r"By round 10,000,000 .* nodes; the limit is 100,000,000"):
        model.fit(X, y)
    assert not hasattr(model, "forest_")


def test_a_fit_that_may_end_early_is_refused_only_at_the_limit(monkeypatch):
    monkeypatch.setattr("stagewise.boosting.train.MAX_NODES", 60)
    stumps = estimator(n_estimators=10**9, max_depth=1, warm_start=True)
    assert stumps.fit(X, y, callbacks=lambda progress: progress.round == 20).n_estimators_ == 20
    with pytest.raises(ValueError, match="By round 21 the trees would have about 63 nodes"):
        stumps.fit(X, y, callbacks=lambda progress: False)
    with pytest.raises(ValueError, match="nodes; the limit is 60"):
        estimator(n_estimators="auto").fit(X, y)


def test_a_file_past_the_limit_is_neither_written_nor_read(tmp_path, monkeypatch):
    model, path = estimator().fit(X, y), tmp_path / "model.json"
    model.save(path)
    saved = path.read_bytes()
    size = count_unpacked_bytes(json.loads(saved)["content"])
    assert size > len(saved)
    monkeypatch.setattr("stagewise.model.file.MAX_FILE_BYTES", size)
    stagewise.load(path).save(path)
    monkeypatch.setattr("stagewise.model.file.MAX_FILE_BYTES", size - 1)
    for action in model.save, stagewise.load:
        with pytest.raises(ValueError, match=f"{size:,} bytes; the limit is {size - 1:,}"):
            action(path)
    monkeypatch.setattr("stagewise.model.file.MAX_FILE_BYTES", len(saved) - 1)
    with pytest.raises(ValueError, match=f"has {len(saved):,} bytes"):
        stagewise.load(path)
    assert path.read_bytes() == saved


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    page = page.replace("sys.maxsize", f"{sys.maxsize:,}").replace("1e140", "1e+140")
    assert [
        name for name, one in vars(limits).items() if name.isupper() and f"{one:,}" not in page
    ] == []
