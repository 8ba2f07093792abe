"""Reading a table's inputs: derived ones with their limits and keys, and unusual columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from derived_models import (
    FAR,
    fit_every_kind,
    fit_few_levels,
    fit_ignoring_a_number,
    fit_many_inputs,
    make_lookup,
    read_slowly,
)
from edges import edge_rows
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from tables import make_table

from stagewise import GradientBoostingRegressor, load
from stagewise.data.columns import CategoryColumn
from stagewise.data.derived import Lookup, no_limits
from stagewise.data.source import open_source
from stagewise.data.values import Levels


def rmse(model, X, y):
    return float(np.sqrt(np.mean((model.predict(X) - np.asarray(y)) ** 2)))


def read_values(values):
    return lambda column: np.asarray(values, np.float64)


def look_up(values):
    return make_lookup(pd.DataFrame({"x": np.float64(values)}), read_values(values), ["x"])


def test_far_value_predicts_as_the_columns_limit():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(2500, 6)), columns=list("abcdef"))
    y = X.sum(axis=1) + 0.5 * random.normal(size=2500)
    X["shoe"] = random.uniform(35, 47, 2500).round(1)
    model = GradientBoostingRegressor(n_jobs=1).fit(X[:1500], y[:1500])
    at_limit = rmse(model, X[1500:].assign(shoe=47.0), y[1500:])
    for far in -np.inf, -999.0, 9999.0, np.inf:
        assert rmse(model, X[1500:].assign(shoe=far), y[1500:]) < 1.1 * at_limit


def test_fit_on_float32_and_predict_from_float64():
    random = np.random.default_rng(0)
    which = random.integers(300, size=20_000)
    X = pd.DataFrame({"price": np.round(which * 0.5 + 0.99, 2), "x": random.normal(size=20_000)})
    y = (random.normal(size=300)[which] + X.x + 0.5 * random.normal(size=20_000)).to_numpy()
    model = GradientBoostingRegressor(n_jobs=1).fit(X[:19_000].astype("float32"), y[:19_000])
    same_type = rmse(model, X[19_000:].astype("float32"), y[19_000:])
    assert rmse(model, X[19_000:], y[19_000:]) < 1.02 * same_type


def test_inputs_equal_a_plain_reading_bit_for_bit():
    model, _, rows = fit_every_kind()
    schema, rows = model.schema_, pd.concat([rows] * 4)  # More than one block of the kernel.
    read, table = schema.reader(open_source(rows)), schema.read(open_source(rows))
    expected = []
    for derived in schema.derived:
        values = np.column_stack([read(column) for column in derived.columns]).tolist()
        inputs = np.array([read_slowly(derived, row) for row in values]).T
        assert_array_equal(derived.inputs(read), inputs)
        expected += list(inputs)
    found = [table.column(at) for at in range(schema.n_columns, table.n_columns)]
    assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["a", "b", "price", "code"])
def test_a_value_beyond_the_range_acts_as_its_end(name):
    model, X, _ = fit_every_kind()
    for far, end in (-np.inf, "min"), (-1e12, "min"), (1e12, "max"), (np.inf, "max"):
        expected = model.predict(X.assign(**{name: X[name].agg(end)}))
        assert_array_equal(model.predict(X.assign(**{name: far})), expected)


def test_single_rows_agree_with_batches():
    model, X, rows = fit_every_kind()
    rows = pd.concat([rows, edge_rows(model, X, most=5)])
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    assert all(model._model.row_reader.read(record) is not None for record in records)
    assert_array_equal([model.predict(record)[0] for record in records], model.predict(rows))


@pytest.mark.parametrize("name", ["a", "price", "budget"])
def test_partial_dependence_is_the_mean_prediction(name):
    model, X, _ = fit_every_kind()
    grid = [*FAR, *X[name][1:4], *np.float32(X[name][1:4]).tolist()]
    expected = [model.predict(X.assign(**{name: value})).mean() for value in grid]
    assert_allclose(model.partial_dependence(X, name, grid=grid).values, expected, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-20, 1e-3, 1, 3e5, 1e9, 1e30])
@pytest.mark.parametrize(("fitted", "given"), [("float32", "float64"), ("float64", "float32")])
def test_lookups_match_between_float32_and_float64(scale, fitted, given):
    values = (np.arange(-100, 100) + 0.99) * scale
    entries = look_up(values.astype(fitted)).find_entries(read_values(values.astype(given)))
    assert_array_equal(entries, np.arange(200))


@pytest.mark.parametrize("step", [2, 1002])
@pytest.mark.parametrize("first", [2**24 - 51, 123_456_789, -987_654_321, 10**15 + 1])
def test_large_whole_numbers_stay_apart(first, step):
    codes = first + step * np.arange(100)
    lookup = look_up(codes)
    assert_array_equal(lookup.keys, codes)
    assert_array_equal(lookup.find_entries(read_values(codes)), np.arange(100))
    # Only a number that float32 holds can be taken for a code's float32 form.
    unseen = [code for code in (codes[:-1] + 1).tolist() if float(np.float32(code)) != code]
    assert (lookup.find_entries(read_values(unseen)) == 100).all()


def test_keys_round_as_float32_does_even_at_ties():
    random = np.random.default_rng(0)
    singles = np.float32(random.normal(size=5000) * 10.0 ** random.integers(-30, 6, 5000))
    ties = (np.float64(singles) + np.nextafter(singles, np.float32(np.inf))) / 2
    values = np.concatenate([singles, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    lookup = Lookup(np.array([0]), np.ones(1), no_limits(1), np.empty(0), np.empty((0, 1)))
    assert_array_equal(lookup.read_keys(read_values(values)), np.float32(values))
    assert_array_equal(replace(lookup, rounds_keys=False).read_keys(read_values(values)), values)
    assert not lookup.find_entries(read_values(values)).any()


def test_categories_of_one_level_or_only_counts(tmp_path):
    fitted, X = fit_few_levels()
    assert (fitted.forest_.gains(fitted.n_estimators_)[1:] > 0).all()
    fitted.save(tmp_path / "model.json")
    model, expected = load(tmp_path / "model.json"), fitted.predict(X)
    assert model.summary() == fitted.summary()
    assert_array_equal(model.predict(X.assign(id=-X["id"])), expected)
    assert_array_equal([model.predict(row)[0] for row in X.to_dict("records")], expected)
    assert not model.shap_values(X)[:, 0].any()
    for name in "id", "direct", "encoded", "counted":
        grid, values = model.partial_dependence(X, name, grid_resolution=5)
        means = [model.predict(X.assign(**{name: value})).mean() for value in grid]
        assert_allclose(values, means, atol=1e-12)


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array])
def test_an_ignored_column_of_a_matrix(wrap):
    X = make_table(100, 4)[0]
    model, given = fit_ignoring_a_number(X), wrap(X.copy())
    assert not np.nan_to_num(model.schema_.read(open_source(given)).column(0, slice(None))).any()
    assert_array_equal(model.predict(given), model.predict(X * [0, 1, 1, 1]))
    assert_array_equal(model.predict(X[:1]), model.predict(given)[:1])
    assert not model.shap_values(given)[:, 0].any()
    grid, values = model.partial_dependence(given, 0)
    assert_array_equal(grid, np.sort(X[:, 0]))
    assert_allclose(values, model.predict(X).mean())


def test_a_mixed_column_may_keep_levels_of_one_sort():
    column, values = CategoryColumn((1, 2)), Levels(np.arange(3), [2, "other", None])
    assert replace(column, is_mixed=True).match_levels("x", values).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="holds text, such as 'other', but its levels were num"):
        column.match_levels("x", values)


def test_column_kinds_and_summary_say_how_columns_were_read():
    model = fit_few_levels()[0]
    categories = dict.fromkeys(["direct", "encoded", "counted"], "category")
    assert model.column_kinds_ == {"id": "ignored", **categories, "x": "number"}
    assert set(model.summary().splitlines()) >= {
        "Columns: 1 number, 3 categories, 1 ignored.",
        "Target-encoded: 'encoded'.",
        "Count-encoded: 'counted'.",
        "Ignored (id): 'id'.",
    }
    assert not hasattr(GradientBoostingRegressor(), "column_kinds_")


def test_the_summary_of_a_wide_table_is_short():
    summary = fit_many_inputs()[0].summary()
    assert "Target-encoded: 'x0', 'x1', 'x2', 'x3', 'x4' and 65 more." in summary.splitlines()
