"""Every way of predicting gives what the model file describes, to the last bit."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from tables import estimator, make_mixed, make_table, raw


def follow_the_format(model, X):
    """Score rows as docs/model-format.md says, a tree at a time."""
    forest, table = model.forest_, model.schema_.read(model._open(X))
    inputs = np.column_stack([table.column(at) for at in range(table.n_columns)]).astype(float)
    scores = np.tile(forest.intercept, (len(inputs), 1))
    for tree, root in enumerate(forest.tree_starts[: forest.count_trees(model.best_iteration_)]):
        waiting = [(root, np.arange(len(inputs)))]
        while waiting:
            node, rows = waiting.pop()
            if not forest.left[node]:
                outputs = slice(None) if forest.shares_trees else tree % forest.n_outputs
                scores[rows, outputs] += forest.value[node]
                continue
            values = inputs[rows, forest.column[node]]
            if levels := int(forest.left_levels[node]):
                left = levels >> np.nan_to_num(values + 1).astype(int) & 1 > 0
            else:
                left = values < [-np.inf, *forest.thresholds[forest.column[node]]][forest.cut[node]]
            left = np.where(np.isnan(values), forest.missing_left[node], left)
            children = (
                (root + forest.left[node], rows[left]),
                (root + forest.left[node] + 1, rows[~left]),
            )
            waiting += [child for child in children if len(child[1])]
    return np.squeeze(scores)


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 1, "n_estimators": 19},
        {"n_classes": 3, "n_estimators": 9},
        {"min_samples_leaf": 5000},
        {"max_bins": None, "n_estimators": 60},
        *({"max_leaf_nodes": size, "n_estimators": 2} for size in (2, 3, 5, 24, 150, 257, 1500)),
        *(
            {"method": "friedman", "max_leaf_nodes": size, "n_estimators": 2}
            for size in (3500, 7000)
        ),
    ],
    ids=str,
)
def test_trees_of_every_size(params):
    X, y = make_table(8000, 3, params.get("n_classes", 0), missing=0.1)
    model = estimator(**params).fit(X, y)
    rows = np.vstack([X[:1030], [[np.inf, -np.inf, 0]]])
    expected = follow_the_format(model, rows)
    for n_rows in 1, 12, 13, 512, 513, 1031:
        assert_array_equal(raw(model, rows[-n_rows:]), expected[-n_rows:])


@pytest.fixture(scope="module", params=[(0, 30), (0, "auto"), (3, "auto")], ids=str)
def mixed(request):
    n_classes, rounds = request.param
    X, y = make_mixed(1200, n_classes)
    X["area"] = np.random.default_rng(0).integers(30, size=len(X))
    X["height"], X["id"] = X["size"] + X["area"] / 9, [f"row {row}" for row in range(len(X))]
    X["visit"] = X["visit"].dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    params = {"n_estimators": rounds, "learning_rate": 0.3, "categorical_features": ["area"]}
    model = estimator(n_classes, **params).fit(X, y + (X["area"] % 3 if not n_classes else 0))
    rows = X[:60].mask(np.random.default_rng(0).random((60, X.shape[1])) < 0.15)
    rows["member"] = rows["member"].astype(float)
    rows.loc[:3, "colour"], rows.loc[2:6, "shop"] = ["new", "e\u0301", "", "nan"], "new"
    return model, rows


def test_one_row_in_any_form_is_as_in_a_batch(mixed):
    model, rows = mixed
    expected, polars = raw(model, rows), pl.from_pandas(rows)
    assert_array_equal(expected, follow_the_format(model, rows))
    backwards = rows[rows.columns[::-1]].assign(extra=1).astype({"colour": "category"})
    for at in range(len(rows)):
        forms = [rows[at : at + 1], backwards[at : at + 1], polars[at], polars.row(at, named=True)]
        for row in *forms, rows.iloc[at].to_dict(), rows[at : at + 1].to_numpy(object):
            assert_array_equal(raw(model, row), expected[at : at + 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": "1.5 m"}, "'size' holds numbers, but '1.5 m'"),
        ({"size": datetime.date(2020, 1, 1)}, "'size' holds dates"),
        ({"colour": 3}, "'colour' holds numbers"),
        ({"area": "three"}, "'area' holds numbers, but 'three'"),
        ({"visit": 5}, "'visit' holds numbers"),
        ({"visit": datetime.datetime(2020, 1, 1)}, "no time zone"),
    ],
)
def test_one_wrong_row_is_refused_as_a_batch_is(mixed, change, message):
    model, rows = mixed
    row = rows.iloc[0].to_dict() | change
    for given in row, pd.DataFrame([row]):
        with pytest.raises(ValueError, match=message):
            model.predict(given)
    with pytest.raises(ValueError, match=r"lacks columns.*'shop'"):
        model.predict(rows[:1].drop(columns="shop"))
    with pytest.raises(ValueError, match="more than one column named 'size'"):
        model.predict(rows[:1].rename(columns={"id": "size"}))


def test_blocks_change_nothing(mixed, monkeypatch):
    model, rows = mixed
    expected = raw(model, rows)
    X, y = make_table(100)
    offset = np.arange(100.0)
    blend = estimator(n_estimators="auto", learning_rate=0.5).fit(X, y, offset=offset)
    whole = blend.predict(X, offset=offset)
    monkeypatch.setattr("stagewise.model.fitted._PART_CELLS", 0)
    monkeypatch.setattr("stagewise.model.fitted._LEAST_PART_ROWS", 7)
    frames = rows, pl.from_pandas(rows), pa.Table.from_pandas(rows)
    for table in *frames, rows.to_numpy(object), {name: rows[name] for name in rows}:
        assert_array_equal(raw(model, table), expected)
    for table in X, sparse.csr_array(X):
        assert_array_equal(blend.predict(table, offset=offset), whole)


def test_many_threads_may_share_a_model(mixed):
    model, rows = mixed
    expected = raw(model, rows)
    parts = [slice(at % 50, at % 50 + 1 + 9 * (at % 2)) for at in range(100)]
    with ThreadPoolExecutor(8) as pool:
        for part, found in zip(
            parts, pool.map(lambda part: raw(model, rows[part]), parts), strict=True
        ):
            assert_array_equal(found, expected[part])


@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_are_accurate_at_any_score(n_classes):
    X, y = make_table(n_classes=n_classes)
    offset = (
        np.squeeze(
            np.random.default_rng(0).standard_cauchy((len(X), n_classes if n_classes > 2 else 1))
        )
        * 20
    )
    model = estimator(n_classes).fit(X, y)
    scores = model.decision_function(X, offset=offset)
    expected = special.softmax(
        scores if n_classes > 2 else np.column_stack([0 * scores, scores]), 1
    )
    assert_allclose(model.predict_proba(X, offset=offset), expected, rtol=1e-14, atol=1e-300)
