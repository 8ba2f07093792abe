"""What a regressor with any kind of input must do, checked against its own `predict`.

Each workflow takes the model, its training table, other rows, and an empty folder.
"""

import dask
import polars as pl
from clusters import cut
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from onnx_sessions import assert_agrees, open_session
from shap_accuracy import brute_force
from sql_engines import Engine

from stagewise import load, plot


def predict_single_rows(model, X, rows, folder):
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    assert all(model._model.row_reader.read(record) is not None for record in records)
    assert_array_equal([model.predict(record)[0] for record in records], model.predict(rows))


def predict_lazily(model, X, rows, folder):
    pl.from_pandas(rows).write_parquet(path := folder / "rows.parquet")
    assert_array_equal(model.predict(pl.scan_parquet(path)), model.predict(rows))
    with dask.config.set(scheduler="threads"):
        assert_array_equal(model.predict(cut(rows, 9, 50)).compute(), model.predict(rows))


def save_and_load(model, X, rows, folder):
    model.save(folder / "model.json")
    loaded = load(folder / "model.json")
    assert_array_equal(loaded.predict(rows), model.predict(rows))
    assert_array_equal(loaded.shap_values(rows[:9]), model.shap_values(rows[:9]))


def run_in_onnx(model, X, rows, folder):
    model.to_onnx(path := folder / "model.onnx")
    assert_agrees(open_session(path.read_bytes()), model, rows)


def run_in_sqlite(model, X, rows, folder):
    Engine("sqlite").check(model, rows)


def run_in_duckdb(model, X, rows, folder):
    Engine("duckdb").check(model, rows)


def explain(model, X, rows, folder):
    some, background = rows[:: len(rows) // 12], X[:8]
    values = model.shap_values(some)
    assert_allclose(model.expected_value() + values.sum(axis=1), model.predict(some), atol=1e-10)
    assert_allclose(model.shap_interaction_values(some).sum(axis=2), values, atol=1e-10)
    expected = brute_force(model, some, background)
    assert_allclose(model.shap_values(some, background), expected, atol=1e-10)


def find_partial_dependence(model, X, rows, folder):
    for name in X:
        grid = rows[name][:: len(rows) // 5].dropna()
        expected = [model.predict(X.assign(**{name: value})).mean() for value in grid]
        assert_allclose(model.partial_dependence(X, name, grid=grid).values, expected, atol=1e-12)


def draw_a_tree(model, X, rows, folder):
    names = model.schema_.input_names()
    for tree in range(3):
        root = names[model.forest_.column[model.forest_.tree_starts[tree]]]
        assert root in model.tree_text(tree)
    plot.tree(model, ax=Figure().add_subplot())


WORKFLOWS = [
    predict_single_rows,
    predict_lazily,
    save_and_load,
    run_in_onnx,
    run_in_sqlite,
    run_in_duckdb,
    explain,
    find_partial_dependence,
    draw_a_tree,
]
