"""Reasons are each row's largest SHAP values, beside its own cells."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse
from tasks import every_loss

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.data import scans
from stagewise.explain import reasons

NUMBERS = np.random.default_rng(0).normal(size=(200, 5))
SIGNAL = NUMBERS @ [1, -1, 0.5, 0.2, 0] / 2


def rank_plainly(values, n):
    """Return (row, rank, column, contribution) for SHAP values of shape (rows, columns)."""
    return [
        (row, rank, f"x{at}", cells[at])
        for row, cells in enumerate(values)
        for rank, at in enumerate(sorted(range(len(cells)), key=lambda at: -cells[at])[:n], 1)
        if cells[at] > 0
    ]


def lines(found):
    return found.select("row", "rank", "column", "contribution").rows()


@every_loss
def test_reasons_are_the_largest_shap_values(task):
    model, X = task.fit(NUMBERS, SIGNAL), NUMBERS[:20]
    values, found = model.shap_values(X), model.reasons(X, 2)
    kind = found.columns[1]
    if values.ndim == 2:
        assert lines(found) == rank_plainly(values, 2)
    elif kind == "class":
        assert lines(found) == rank_plainly(values[range(20), :, model.predict(X)], 2)
        assert found["class"].to_list() == model.predict(X)[found["row"]].tolist()
    else:
        for output, name in enumerate(task.params.get("quantile") or range(values.shape[2])):
            expected = rank_plainly(values[..., output], 2)
            assert lines(found.filter(pl.col(kind) == name)) == expected
            assert lines(model.reasons(X, 2, towards=name)) == expected
    for row, column, value in found.select("row", "column", "value").rows():
        assert float(value) == X[row, int(column[1:])]


def test_the_other_class_a_lower_score_a_background_and_fewer_rounds():
    labels, X = np.where(SIGNAL > 0, "good", "bad"), NUMBERS[:30]
    model = GradientBoostingClassifier(n_estimators=10).fit(NUMBERS, labels)
    values, bad = model.shap_values(X), model.reasons(X, towards="bad")
    assert (set(model.reasons(X)["class"]), set(bad["class"])) == ({"good"}, {"bad"})
    assert lines(bad) == rank_plainly(-values, 4)
    lowering = model.reasons(X, lower=True).with_columns(-pl.col("contribution"))
    assert lines(lowering) == lines(bad)
    expected = rank_plainly(model.shap_values(X, NUMBERS[50:60], n_trees=3), 9)
    assert lines(model.reasons(X, 9, background=NUMBERS[50:60], n_trees=3)) == expected
    assert model.reasons(X, n_trees=0).schema == bad.schema
    with pytest.raises(ValueError, match="one of 'bad', 'good', not 'poor'"):
        model.reasons(X, towards="poor")
    with pytest.raises(ValueError, match="n must be"):
        model.reasons(X, 0)


def test_an_offset_decides_which_class_is_explained():
    classes, offset = np.digitize(SIGNAL, [-0.4, 0.4]), np.zeros((200, 3))
    model = GradientBoostingClassifier(n_estimators=5).fit(NUMBERS, classes, offset=offset)
    assert set(model.reasons(NUMBERS, offset=offset + np.array([0, 0, 99]))["class"]) == {2}
    assert set(model.reasons(NUMBERS, towards=1)["class"]) == {1}
    with pytest.raises(ValueError, match="Pass offset="):
        model.reasons(NUMBERS)


def test_values_are_the_users_cells_in_any_library(monkeypatch):
    on = np.random.default_rng(0).random((300, 6)) < 0.5
    X = pd.DataFrame(
        {
            "count": np.where(on[:, 0], 2**60 + 1, 0),
            "town": np.where(on[:, 1], "Sète", "Nice"),
            "day": pd.to_datetime(np.where(on[:, 2], "2024-03-01", "2020-03-01")),
            "member": on[:, 3],
            "debt": np.where(on[:, 4], np.nan, 1),
            "rate": np.where(on[:, 5], 0.1, 3).astype(np.float32),
        }
    )
    model = GradientBoostingRegressor(n_estimators=60).fit(X, on @ np.arange(6.0, 0, -1))
    found = model.reasons(X, 6)
    cells = [str(2**60 + 1), "Sète", "2024-03-01", "True", None, "0.1"]
    assert set(found.select("column", "value").rows()) == set(zip(X, cells, strict=True))
    assert found["row"].to_list() == np.nonzero(on)[0].tolist()
    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    monkeypatch.setattr(reasons, "_BLOCK_CELLS", 700)
    for rows in X.iloc[:, ::-1], pl.from_pandas(X).lazy(), pa.table(X), X.to_dict("records"):
        other = model.reasons(rows, 6)
        assert_frame_equal(other.filter(column="town"), found.filter(column="town"))
        assert_frame_equal(other.drop("value"), found.drop("value"))


def test_a_sparse_matrix_gives_the_reasons_of_a_dense_one():
    X = NUMBERS.clip(0)
    model = GradientBoostingRegressor(n_estimators=10).fit(X, SIGNAL)
    assert_frame_equal(model.reasons(sparse.csr_matrix(X)), model.reasons(X))
    assert "0" in model.reasons(X)["value"]
    with pytest.raises(ValueError, match="one output"):
        model.reasons(X, towards=1)
