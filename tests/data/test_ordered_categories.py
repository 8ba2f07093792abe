"""A monotone ordered category gives the model of its ranks, wherever the model is used."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagewise
from stagewise import GradientBoostingRegressor, plot
from stagewise.data import scans
from stagewise.model.serialization import from_document, to_document

BANDS = ["infant", "child", "teen", "young", "middle", "old", "ancient"]


def make_tables(levels=BANDS, n_rows=400):
    """Return a table, the same with ranks, and a target. Level 0 is rare, and level 2 unused."""
    random = np.random.default_rng(0)
    codes = random.choice([-1, 1, *range(3, len(levels))], n_rows)
    codes[0] = 0
    others = {"x": random.normal(size=n_rows), "town": random.choice(["a", "b", "c"], n_rows)}
    y = np.sin(4 * codes / len(levels)) + 2 * codes / len(levels) + others["x"] / 3
    band = pd.Categorical.from_codes(codes, levels, ordered=True)
    ranks = np.where(codes < 0, np.nan, codes)
    return pd.DataFrame({"band": band, **others}), pd.DataFrame({"band": ranks, **others}), y


def fit(X, y, **params):
    params = {"n_estimators": 15, "monotonic_cst": {"band": 1}, "min_samples_leaf": 3} | params
    return GradientBoostingRegressor(n_jobs=1, random_state=0, **params).fit(X, y)


def to_polars(table):
    kind = pl.Enum(table["band"].cat.categories)
    return pl.from_pandas(table).with_columns(pl.col("band").cast(pl.String).cast(kind))


FORMS = {
    "pandas": lambda table: table,
    "polars": to_polars,
    "arrow": pa.table,
    "arrow_from_polars": lambda table: pa.table(to_polars(table)),
    "arrow_pandas": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "dict": lambda table: {name: column.array for name, column in table.items()},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("levels", [BANDS, [f"grade {n}" for n in range(700, 0, -1)]], ids=len)
def test_it_is_the_model_of_the_ranks(form, levels):
    table, ranks, y = make_tables(levels)
    model, reference = fit(FORMS[form](table), y), fit(ranks, y)
    assert_array_equal(model.predict(FORMS[form](table)), reference.predict(ranks))
    rows = {"x": [0.0] * (len(levels) + 2), "town": ["a"] * (len(levels) + 2)}
    predicted = model.predict({"band": [*levels, "new", None], **rows})
    expected = reference.predict({"band": [*range(len(levels)), None, None], **rows})
    assert_array_equal(predicted, expected)
    assert (np.diff(predicted[:-2]) >= 0).all()
    assert predicted[0] < predicted[-3]
    for place, level in (2, levels[2]), (-3, levels[-1].upper()), (-2, "new"), (-1, None):
        assert model.predict({"band": level, "x": 0.0, "town": "a"}) == expected[place]


@pytest.mark.parametrize("params", [{"cv": 3}, {"n_estimators": "auto", "cv": 2}], ids=str)
def test_folds_and_the_default_model(params):
    table, ranks, y = make_tables()
    params |= {"monotonic_cst": {"band": -1}, "learning_rate": 0.5}
    model, reference = fit(table, -y, **params), fit(ranks, -y, **params)
    assert_array_equal(model.predict(table), reference.predict(ranks))
    assert_array_equal(model.cv_loss_, reference.cv_loss_)


def test_numbers_keep_their_declared_order():
    table, ranks, y = make_tables([5, 3, 9, 1, 7])
    assert_array_equal(fit(table, y).predict(table), fit(ranks, y).predict(ranks))


@pytest.mark.parametrize("n_estimators", [15, "auto"])
def test_a_long_scan(monkeypatch, n_estimators):
    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    monkeypatch.setattr(scans, "_count_batch_rows", lambda n_columns: 150)
    table, ranks, y = make_tables()
    lazy = to_polars(table).lazy()
    params = {"n_estimators": n_estimators, "cv": 2, "learning_rate": 0.5}
    assert_array_equal(fit(lazy, y, **params).predict(lazy), fit(ranks, y, **params).predict(ranks))


def test_dask():
    import dask.dataframe as dd
    from distributed import Client

    table, ranks, y = make_tables()
    frame = dd.from_pandas(table.assign(y=y), npartitions=3)
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None):
        model = fit(frame.drop(columns="y"), frame["y"])
    assert_array_equal(model.predict(table), fit(ranks, y).predict(ranks))


def test_chunks_must_agree_on_the_order():
    table, ranks, y = make_tables()

    def in_chunks(change):
        second = table[200:].assign(band=change(table["band"][200:].cat))
        return pa.concat_tables(pa.table(part) for part in (second, table[:200]))

    moved = np.roll(np.arange(len(y)), 200)
    model = fit(in_chunks(lambda band: band.remove_unused_categories()), y[moved])
    assert_array_equal(model.predict(table), fit(ranks.iloc[moved], y[moved]).predict(ranks))
    with pytest.raises(ValueError, match=r"'band', but .* one order"):
        fit(in_chunks(lambda band: band.reorder_categories(BANDS[::-1])), y)


def test_the_order_matters_only_under_a_constraint():
    table, _, y = make_tables()
    unordered = table.assign(band=table["band"].cat.as_unordered())
    first, second = (fit(one, y, monotonic_cst={"x": 1}) for one in (table, unordered))
    assert to_document(first._model) == to_document(second._model)
    for refused in unordered, pl.from_pandas(unordered), pa.table(unordered):
        with pytest.raises(ValueError, match="'band', whose levels have no order"):
            fit(refused, y)


def test_saving_and_warm_start(tmp_path):
    table, _, y = make_tables()
    fit(table, y, n_estimators=5).save(tmp_path / "model.json")
    model = stagewise.load(tmp_path / "model.json")
    model.set_params(n_estimators=15, warm_start=True).fit(table, y)
    assert_array_equal(model.predict(table), fit(table, y).predict(table))
    document = json.loads(json.dumps(to_document(model._model)))
    document["schema"]["columns"][0] |= {"kind": "duration", "levels": []}
    with pytest.raises(ValueError, match="an ordered column is wrong"):
        from_document(document)


def test_explanations_are_those_of_the_ranks():
    table, ranks, y = make_tables()
    model, reference = fit(table, y), fit(ranks, y)
    assert_allclose(model.shap_values(table), reference.shap_values(ranks))
    found, expected = (
        one.partial_dependence(rows, "band") for one, rows in [(model, table), (reference, ranks)]
    )
    assert list(found.grid) == [*BANDS[:2], *BANDS[3:], None]
    assert_allclose(found.values, expected.values)


def test_rules_name_the_levels():
    table, _, y = make_tables()
    model = fit(table[["band"]], y, max_depth=1, subsample=1.0)
    for node in model.tree_table(0)[1:].iter_rows(named=True):
        rule, *others = node["rule"].split(" or ")
        assert others in ([], ["missing", "unseen"])
        assert node["rows"] == (table.eval(rule) | table["band"].isna() & bool(others)).sum()


def test_the_plot_keeps_the_order():
    table, _, y = make_tables()
    ax = plot.partial_dependence(fit(table, y), table, "band")
    labels = [label.get_text().split()[0] for label in ax.get_yticklabels()]
    assert labels[:-1] == [*BANDS[:2], *BANDS[3:]]


def test_the_summary_plot_colours_by_rank():
    table, ranks, y = make_tables()
    found, expected = (plot.shap_summary(fit(one, y), one) for one in (table, ranks))
    assert_array_equal(found.collections[0].get_array(), expected.collections[0].get_array())
