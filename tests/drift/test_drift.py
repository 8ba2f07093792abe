"""Drift: its index against a plain calculation, what the summary keeps, and where rows may be."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load
from stagewise.data import scans


def make_loans(n_rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "income": random.lognormal(10, 0.5, n_rows),
            "arrears": random.poisson(0.3, n_rows),
            "town": random.choice(["Oslo", "Rome", "Bern"], n_rows, p=[0.6, 0.3, 0.1]),
            "age": np.where(random.random(n_rows) < 0.1, np.nan, random.normal(40, 9, n_rows)),
            "opened": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.random(n_rows) * 700, "D"),
        }
    )
    return X, X["arrears"] - np.log(X["income"]) + random.normal(size=n_rows) / 2


def fit(X, y, **params):
    return GradientBoostingRegressor(**{"n_estimators": 20, "max_depth": 3} | params).fit(X, y)


def shift(X):
    towns = X["town"].where(np.arange(len(X)) % 4 > 0, "Riga")
    return X.assign(income=X["income"] * 1.5, town=towns, age=X["age"].where(X["arrears"] == 0))


def plain_psi(before, now):
    expected, actual = (pd.Series(one).value_counts(True, dropna=False) for one in (before, now))
    return float(((actual - expected) * np.log(actual / expected)).sum(skipna=False))


def decile_psi(before, now):
    edges = np.nanquantile(before, np.arange(1, 10) / 10)
    return plain_psi(
        *(pd.cut(one, [-np.inf, *edges, np.inf], labels=False) for one in (before, now))
    )


@pytest.fixture(scope="module")
def loans():
    X, y = make_loans(2500)
    return X, y, fit(X, y, n_estimators=60)


def test_the_index_is_that_of_deciles_and_levels(loans):
    X, _, model = loans
    new = shift(make_loans(3000, 1)[0])
    new["town"] = np.random.default_rng(0).choice(["Oslo", "Rome", "Bern"], len(new))
    report = model.drift(new)
    assert report.psi["town"] == pytest.approx(plain_psi(X["town"], new["town"]))
    for name in "income", "age":  # The edges are round numbers near the deciles.
        assert report.psi[name] == pytest.approx(decile_psi(X[name], new[name]), rel=0.05)
    expected = decile_psi(model.predict(X), model.predict(new))
    assert report.prediction.psi == pytest.approx(expected, rel=0.1)
    assert set(report.drifted) == {"income", "town", "age"}
    assert (report.n_rows, report.n_training_rows) == (3000, 2500)


def test_shares_of_missing_unseen_and_out_of_range_values(loans):
    X, _, model = loans
    new = shift(X).assign(arrears=np.where(X.index < 250, 99, 0))
    columns = model.drift(new).columns
    assert columns["town"].unseen == 0.25
    assert columns["age"].missing == pytest.approx(new["age"].isna().mean())
    assert columns["age"].training_missing == pytest.approx(X["age"].isna().mean())
    assert columns["arrears"].out_of_range == 0.1


def test_like_rows_do_not_drift_however_few(loans):
    X, _, model = loans
    assert set(model.drift(X).psi.values()) == {0.0}
    for n_rows in 1, 20, 100, 3000:
        report = model.drift(make_loans(n_rows, n_rows)[0])
        assert report.drifted == []
        assert not report.prediction.has_drifted


def test_later_dates_are_not_called_drift(loans):
    X, _, model = loans
    report = model.drift(X.assign(opened=X["opened"] + pd.Timedelta(days=900)))
    assert report.columns["opened"].out_of_range == 1
    period = model._model.training_period()
    assert "2019-12-20" < period.start <= "2020-01-03" < "2021-11-29" <= period.end < "2021-12-13"
    assert report.drifted == []


def test_the_report_prints_and_keeps_text_as_text(loans):
    X, y, _ = loans
    X = X.rename(columns={"income": "<b>pay"})
    report = fit(X, y).drift(X.assign(**{"<b>pay": 1.0}))
    assert "Drifted: '<b>pay'." in str(report)
    assert "<b>" not in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["columns"]["<b>pay"]["size"] == "large"


@pytest.mark.parametrize("n_rows", [3, 12, 15, 60, 2500])
def test_the_saved_summary_has_no_value_of_one_row(n_rows, tmp_path):
    X, y = make_loans(n_rows)
    X.loc[:1, "town"], X.loc[0, "income"] = "Hamlet", 987_654_321.125
    (model := fit(X, y, min_samples_leaf=1)).save(tmp_path / "model.json")
    content = json.loads((tmp_path / "model.json").read_text())["content"]
    assert "Hamlet" not in json.dumps(content["training"])
    histograms = load(tmp_path / "model.json")._model.training.histograms
    kept = np.hstack([histograms.edges, histograms.limits])
    times = X["opened"].to_numpy().astype("M8[us]").astype(float)
    assert not np.isin(kept, [*X["income"], *X["age"], *times]).any()
    assert not (np.isfinite(kept[0]) & (kept[0] > 1e7)).any()
    assert model.drift(X).drifted == []


def test_saving_and_pickling_keep_the_report(loans, tmp_path):
    X, _, model = loans
    model.save(tmp_path / "model.json")
    expected = model.drift(shift(X)).to_dict()
    for copy in load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert copy.drift(shift(X)).to_dict() == expected


def test_a_released_file_says_that_it_has_no_summary():
    path = Path(__file__).parents[1] / "saved" / "version3.json"
    with pytest.raises(ValueError, match="no summary of its training rows"):
        load(path).drift([[0.0]])


def test_every_library_and_a_file_in_batches_give_the_same_report(tmp_path, monkeypatch):
    X, y = make_loans(5000)  # More than are sampled.
    expected = fit(X, y).drift(new := shift(X)).to_dict()
    pl.from_pandas(X).write_parquet(tmp_path / "loans.parquet")
    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    monkeypatch.setattr(scans, "_BATCH_CELLS", 7000)
    model = fit(pl.scan_parquet(tmp_path / "loans.parquet"), y)
    for rows in new, pl.from_pandas(new), pl.from_pandas(new).lazy(), dict(new.items()):
        assert model.drift(rows).to_dict() == expected


def test_sparse_dense_and_float32_rows_agree():
    X = sparse.random_array((600, 8), density=0.3, format="csr", random_state=0)
    y, new = X.sum(axis=1), X * 2
    expected = fit(X.toarray(), y).drift(new.toarray())
    assert fit(X, y).drift(new).psi == expected.psi
    assert fit(X, y).drift(new.astype(np.float32)).psi == expected.psi
    assert min(expected.psi.values()) > 0.05


def test_each_class_has_an_index_from_out_of_fold_scores():
    X, y = make_loans(600)
    labels = pd.qcut(y, 3, labels=["low", "mid", "high"]).astype(str)
    model = GradientBoostingClassifier(n_estimators=30, learning_rate=0.3, cv=3).fit(X, labels)
    assert not model.drift(make_loans(600, 1)[0]).prediction.has_drifted
    report = model.drift(X.assign(arrears=3))
    assert set(report.by_output) == {"class low", "class mid", "class high"}
    assert report.prediction.size == "large"


def test_a_warm_start_and_an_update_move_the_reference(loans):
    X, y, _ = loans
    new, new_y = make_loans(800, 1)
    new, new_y = shift(new), new_y + 2
    continued = fit(X, y, warm_start=True).set_params(n_estimators=30).fit(new, new_y)
    updated = fit(X, y).update(new, new_y)
    for model in continued, updated:
        assert model.drift(new).drifted == []
        assert not model.drift(new).prediction.has_drifted
        assert "income" in model.drift(X).drifted
    assert updated.drift(new).n_training_rows == 3300
    assert updated.drift(new).columns["town"].unseen == 0
    assert updated.drift(X).columns["income"].out_of_range < 0.005


def test_a_compact_model_keeps_the_summary(loans):
    X, y, _ = loans
    full = fit(X, y, n_estimators=100, max_depth=5)
    small = full.compact(X, max_bytes=25_000)
    assert small.forest_.left.size < full.forest_.left.size
    assert small.drift(shift(X)).psi == full.drift(shift(X)).psi
    assert not small.drift(X).prediction.has_drifted
