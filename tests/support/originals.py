"""Models trained by LightGBM and XGBoost themselves, and the rows that are hardest to agree on."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stagewise

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")

LIBRARIES = "lightgbm", "xgboost"
XGBOOST_RELEASE = tuple(map(int, xgboost.__version__.split(".")[:2]))
ACCENTED = "é" if XGBOOST_RELEASE >= (3, 4) else "e"  # Earlier releases cut such names short.
ODD_NUMBERS = [np.nan, 0.0, -0.0, 1e-36, -1e-36, 1e-30, -1e-46, 3e38, -3e38]
ODD_CODES = [*ODD_NUMBERS, -1, -0.5, -7, 0.3, 1.5, 2 - 1e-12, 31.9, 999, 2**24, 2**31, 1e12]


def make_numbers(n_rows=600, seed=0):
    """Return columns with gaps, with zeros, with both and with neither, and a signal."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 4))
    X[:, 1:3] *= random.random((n_rows, 2)) < 0.6
    X[:, 2:][random.random((n_rows, 2)) < 0.2] = np.nan
    signal = X[:, 0] + (X[:, 1] == 0) + np.nan_to_num(X[:, 2], nan=1) - 2 * np.isnan(X[:, 3])
    return X, (signal + random.normal(size=n_rows) / 3) / 2


def make_frame(n_rows=1500, seed=0):
    """Return categories of text, of many levels, of integers and with an order, and a target."""
    random = np.random.default_rng(seed)
    levels = {
        "shop name": ["a", "A", " a", ACCENTED, "it's"],
        "town": [f"town {at}" for at in range(120)],
        "size": [5, 10, 0, 1],
        "grade": ["low", "fair", "good", "high"],
    }
    X, y = pd.DataFrame({"unit price": random.normal(size=n_rows)}), np.zeros(n_rows)
    for name, values in levels.items():
        codes = random.integers(-1, len(values), n_rows)
        X[name] = pd.Categorical.from_codes(codes, values, ordered=name == "grade")
        y += random.normal(size=len(values) + 1)[codes]
    return X, (y + X["unit price"].to_numpy()) / 3


def as_codes(X):
    columns = {name: X[name].cat.codes.replace(-1, np.nan) for name in X.select_dtypes("category")}
    return X.assign(**columns).to_numpy(float)


class Original:
    """A model of either library, saved in a `folder`."""

    def __init__(self, library, folder, X, y, rounds=8, categories=(), groups=None, **params):
        self.library = library
        if library == "lightgbm":
            params = {"num_leaves": 12, "min_data_per_group": 5, "cat_smooth": 1} | params
            data = lightgbm.Dataset(X, y, group=groups, categorical_feature=[*categories] or "auto")
            params |= {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5, "learning_rate": 0.3}
            self.booster, self.path = lightgbm.train(params, data, rounds), folder / "model.txt"
        else:
            kinds = ["c" if at in categories else "q" for at in range(X.shape[1])]
            self._options = {"enable_categorical": True, "nthread": 1}
            self._options |= {"feature_types": kinds} if categories else {}
            data = xgboost.DMatrix(X, y, group=groups, **self._options)
            self.booster = xgboost.train({"max_depth": 4, "nthread": 1} | params, data, rounds)
            self.path = folder / "model.json"
        self.booster.save_model(self.path)

    def load(self, **options):
        return stagewise.load(self.path, **options)

    def predict(self, X, **options):
        if self.library == "lightgbm":
            return self.booster.predict(X, num_threads=1, **options)
        data = xgboost.DMatrix(X, **self._options)
        return self.booster.predict(data, validate_features=False, **options)

    def contributions(self, X):
        return self.predict(X, **{"pred_contrib" + "s" * (self.library == "xgboost"): True})

    def on_thresholds(self, X):
        """Return rows with cells on and beside the library's own thresholds, and odd ones."""
        splits, random = self.booster.trees_to_dataframe(), np.random.default_rng(1)
        column = splits["threshold" if self.library == "lightgbm" else "Split"]
        cuts = pd.to_numeric(column, errors="coerce").dropna().to_numpy(float).clip(-1e38, 1e38)
        single = cuts.astype(np.float32)
        below, above = (np.nextafter(single, np.float32(end)) for end in (-np.inf, np.inf))
        middles = [(single.astype(float) + other) / 2 for other in (below, above)]
        points = np.concatenate([cuts, single, below, above, *middles])
        values = np.concatenate(
            [points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)]
        )
        rows = np.resize(X, (20_000, X.shape[1]))
        for chosen, share in (values, 0.6), (ODD_CODES, 0.15):
            is_changed = random.random(rows.shape) < share * bool(len(chosen))
            rows[is_changed] = random.choice(chosen, is_changed.sum())
        return rows


def predict_numbers(model, X):
    """Return what a `Booster` would."""
    if not hasattr(model, "predict_proba"):
        return model.predict(X)
    shares = model.predict_proba(X)
    return shares[:, 1] if model.forest_.n_outputs == 1 else shares


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
