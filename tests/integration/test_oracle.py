"""The fast booster against the slow one, on tables and settings drawn from a seed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Oracle
from tables import estimator, make_table, raw

TASKS = [
    (method, loss, n_classes)
    for method in ("newton", "friedman", "line_search")
    for loss, n_classes in (("squared_error", 0), ("log_loss", 2), ("log_loss", 3))
] + [("line_search", "hinge", 2), ("line_search", "hinge", 3), ("newton", "squared_error", 3)]


def oracle_targets(y, loss, n_classes):
    if not n_classes:
        return y[:, None]
    marks = np.eye(n_classes)[y][:, 1 if n_classes == 2 else 0 :]
    return marks if loss == "log_loss" else 2 * marks - 1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("method", "loss", "n_classes"), TASKS)
def test_same_model_as_the_oracle(method, loss, n_classes, seed):
    random = np.random.default_rng([seed, n_classes, len(method)])
    n_rows, n_columns = random.choice([60, 200, 400]), random.choice([1, 4, 11])
    X, y = make_table(n_rows + 50, n_columns, n_classes, seed, missing=random.choice([0, 0.2]))
    X, y, unseen = X[:n_rows], y[:n_rows], X[n_rows:]
    unseen[::7, 0] = np.nan
    targets = oracle_targets(y, loss, n_classes)
    weights = random.uniform(1, 3, n_rows)  # Uneven weights leave no two gains tied.
    offsets = random.normal(scale=0.3, size=targets.shape) if seed % 3 == 0 else None
    params = {
        "method": method,
        "loss": loss,
        "n_estimators": 4,
        "learning_rate": random.choice([0.1, 0.4]),
        "max_depth": random.choice([1, 3, 5]),
        "max_leaf_nodes": random.choice([None, 6]),
        "min_samples_leaf": random.choice([3, 12]),
        "min_samples_split": random.choice([2, 30]),
        "min_impurity_decrease": random.choice([1e-9, 0.003]),
        "l2_regularization": random.choice([0.0, 2.0]),
    }
    expected = Oracle(**params).fit(X, targets, weights, 0.0 if offsets is None else offsets)
    offset = None if offsets is None else offsets.squeeze()
    model = estimator(n_classes, max_bins=None, **params).fit(X, y, weights, offset=offset)

    def level(scores):  # Softmax ignores a constant added to every class.
        scores = scores.reshape(len(scores), -1)
        return scores - scores.mean(1, keepdims=True) * (loss == "log_loss" and n_classes > 2)

    assert_allclose(level(raw(model, X, offset=offset)), level(expected.scores), atol=1e-6)
    zeros = None if offset is None else np.zeros_like(offset[:50])
    assert_allclose(
        level(raw(model, unseen, offset=zeros)), level(expected.predict(unseen)), atol=1e-6
    )
    assert_allclose(model.train_loss_, expected.losses, atol=1e-6)
    assert_allclose(model.feature_importances_ * expected.gains.sum(), expected.gains, atol=1e-5)


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_values", "limits"),
    [
        (20_000, 3, 20, {"max_depth": 5}),  # Several threads sum one node.
        (3_000, 70, 12, {"max_depth": 4}),  # More than one slab of features.
        (9_000, 19, 10, {"max_depth": None, "max_leaf_nodes": 14}),
        (6_000, 2, 300, {"max_depth": 4}),  # Bins wider than a byte, with subtraction.
        (700, 9, 200, {"max_depth": None, "min_samples_leaf": 2}),  # Tiny nodes, deep trees.
    ],
)
def test_every_histogram_path(n_rows, n_columns, n_values, limits, n_jobs):
    X, y = make_table(n_rows, n_columns, missing=0.05)
    X = np.round(X.clip(-3, 3) * n_values / 6)
    X[:, 0] = np.where(np.arange(n_rows) % 10, 0, X[:, 0])  # One bin fills its packed cell.
    params = {"method": "newton", "loss": "squared_error", "n_estimators": 2, **limits}
    params["l2_regularization"] = 0.5
    expected = Oracle(**params).fit(X, y[:, None], np.ones(n_rows))
    max_bins = 255 if n_values < 255 else 1000
    model = estimator(n_jobs=n_jobs, max_bins=max_bins, **params).fit(X, y)
    assert_allclose(model.predict(X), expected.scores[:, 0], atol=1e-9)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_coarse_rounding_of_many_rows_finds_the_same_trees(n_classes):
    X, y = make_table(70_000, 4, n_classes)
    X = np.round(X.clip(-2, 2) * 2)
    loss = "log_loss" if n_classes else "squared_error"
    params = {"method": "newton", "loss": loss, "n_estimators": 3, "max_depth": 3}
    expected = Oracle(**params).fit(X, oracle_targets(y, loss, n_classes), np.ones(len(y)))
    model = estimator(n_classes, l2_regularization=0, **params).fit(X, y)
    assert_allclose(raw(model, X), expected.scores[:, 0], atol=1e-9)
