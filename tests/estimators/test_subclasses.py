"""A user's subclass of an estimator saves a file that `load` opens."""

import dataclasses

import pytest
from numpy.testing import assert_array_equal
from tables import make_table

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load


class Named(GradientBoostingRegressor):
    def __init__(self, note=len, n_estimators=3):
        super().__init__(n_estimators=n_estimators, max_depth=2)
        self.note = note


class Forwarding(GradientBoostingClassifier):
    def __init__(self, note="text", **params):
        super().__init__(**{"n_estimators": 3, "max_depth": 2, **params})
        self.note = note


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class WithField(GradientBoostingRegressor):
    note: str = "text"
    n_estimators: int = 3
    max_depth: int = 2


@pytest.mark.parametrize("kind", [Named, Forwarding, WithField])
def test_a_subclass_loads_as_its_built_in_estimator(kind, tmp_path):
    X, y = make_table(n_classes=2)
    model = kind().fit(X, y)
    model.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert type(loaded) is kind.__base__
    assert (loaded.n_estimators, loaded.max_depth) == (3, 2)
    assert_array_equal(loaded.predict(X), model.predict(X))
