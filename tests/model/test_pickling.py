"""A pickle holds the model's document, so it names one class of ours and outlives a release."""

import copy
import datetime
import enum
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
)

SAVED = Path(__file__).parents[1] / "saved"
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "size": RANDOM.normal(size=400),
        "town": RANDOM.choice(["Oslo", "Rome", "Bern"], 400),
        "shop": [f"s{at}" for at in RANDOM.integers(50, size=400)],
        "day": pd.date_range("2020-01-01", periods=400),
    }
)
Y = (X["size"] + (X["town"] == "Oslo") > 0.3).to_numpy().astype(int)


class Colour(enum.IntEnum):
    RED, BLUE = 1, 2


class Tagged(GradientBoostingRegressor):
    def fit(self, X, y):
        self.tag_ = "kept"
        return super().fit(X, y)


def list_classes(content):
    found = set()

    class Lister(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Lister(io.BytesIO(content)).load()
    return {name for name in found if not name.startswith("numpy")}


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (GradientBoostingRegressor(effort="low"), Y + X["size"], {}),
        (GradientBoostingClassifier(effort="low"), np.array(["no", "yes"])[Y], {}),
        (GradientBoostingRanker(n_estimators=3), Y, {"groups": np.arange(400) // 8}),
        (GradientBoostingSurvival(n_estimators=3), np.c_[np.exp(X["size"]), Y], {}),
    ],
    ids=["regressor", "classifier", "ranker", "survival"],
)
def test_a_pickle_names_only_the_estimator_and_keeps_all_of_it(model, y, options):
    content = pickle.dumps(model.fit(X, y, **options))
    assert list_classes(content) == {f"{type(model).__module__}.{type(model).__name__}"}
    for other in pickle.loads(content), copy.deepcopy(model), copy.copy(model):
        assert vars(other).keys() == vars(model).keys()
        assert other.get_params() == model.get_params()
        assert_array_equal(other.predict_raw(X), model.predict_raw(X))
        assert str(other.summary()) == str(model.summary())


@pytest.mark.parametrize(
    "labels",
    [np.array([b"a", b"b"]), np.array([*Colour], object), pd.to_datetime(["2020", "2021"]).date],
    ids=["bytes", "members", "dates"],
)
def test_a_pickle_keeps_names_and_labels_that_no_file_holds(labels):
    rows = X.rename(columns={"size": datetime.date(2020, 1, 1)})
    model = GradientBoostingClassifier(n_estimators=3).fit(rows, labels[Y])
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), model.predict(rows))


def test_a_pickle_keeps_the_attributes_of_a_subclass():
    assert pickle.loads(pickle.dumps(Tagged(n_estimators=1).fit(X, Y))).tag_ == "kept"


def test_a_stored_pickle_keeps_its_predictions():
    model = pickle.loads((SAVED / "version4_default.pickle").read_bytes())
    rows = pl.read_csv(SAVED / "version4_default.csv")
    assert_allclose(model.decision_function(rows), rows[model.classes_.tolist()], rtol=1e-12)


def test_a_pickle_from_a_later_release_asks_for_an_upgrade():
    model = GradientBoostingRegressor(n_estimators=1).fit(X, Y)
    with pytest.raises(ValueError, match=r"This pickle has format version 99.*Upgrade"):
        GradientBoostingRegressor().__setstate__(model.__getstate__() | {"_format": 99})
