"""Dask collections are answered lazily, with the results that rows in memory get."""

import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from clusters import cut, make_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.backends.dask import internals
from stagewise.backends.dask.inputs import open_arguments

FRAME, SIGNAL = make_table(600)
NUMBERS = FRAME.iloc[:, :10].to_numpy()


@pytest.fixture(autouse=True)
def without_a_cluster():
    with dask.config.set(scheduler="threads"):
        yield


@pytest.fixture(scope="module")
def classifier():
    labels = np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-1, 1])]
    return GradientBoostingClassifier(n_estimators=5).fit(FRAME, labels).calibrate(FRAME, labels)


@pytest.fixture(scope="module")
def counter():
    model = GradientBoostingRegressor(loss="poisson", n_estimators=5)
    return model.fit(FRAME, SIGNAL.abs(), exposure=np.exp(FRAME.b))


@pytest.mark.parametrize(
    "method",
    [
        "predict",
        "predict_proba",
        "decision_function",
        "predict_raw",
        "predict_set",
        "shap_values",
        "shap_interaction_values",
    ],
)
def test_each_method_equals_its_local_result(classifier, method):
    answer = getattr(classifier, method)
    lazy, local = answer(cut(FRAME[FRAME.columns[::-1]], 0, 1, 250, 250)), answer(FRAME)
    assert isinstance(lazy, da.Array)
    assert (lazy.dtype, lazy.shape[1:]) == (local.dtype, local.shape[1:])
    if method.startswith("shap"):  # A lone row's terms are added in another order.
        assert_allclose(lazy.compute(), local, rtol=0, atol=1e-15)
    else:
        assert_array_equal(lazy.compute(), local)


def test_arrays_may_be_cut_along_columns_or_sparse_or_of_unknown_length():
    model = GradientBoostingRegressor(n_estimators=5).fit(NUMBERS, SIGNAL)
    rows, local = da.from_array(NUMBERS, (170, 3)), model.predict(NUMBERS, n_trees=3)
    lazy = model.predict(rows, n_trees=3)
    assert lazy.chunks == rows.chunks[:1]
    assert_array_equal(lazy.compute(), local)
    assert_array_equal(model.predict(rows.map_blocks(sparse.csr_array), n_trees=3).compute(), local)
    some = model.predict(rows[rows[:, 1] > 0], n_trees=3)
    assert_array_equal(some.compute(), local[NUMBERS[:, 1] > 0])
    model.calibrate(NUMBERS, SIGNAL)
    bounds = model.predict_interval(rows, 0.8).compute()
    assert_array_equal(bounds, model.predict_interval(NUMBERS, 0.8))


def test_nothing_is_read_until_asked_and_a_later_fit_changes_nothing():
    reads = []
    rows = cut(FRAME, 300).map_partitions(lambda part: reads.append(1) or part, meta=FRAME[:0])
    model = GradientBoostingRegressor(n_estimators=5).fit(FRAME, SIGNAL, offset=FRAME.b)
    lazy, local = model.predict(rows, offset=rows.b), model.predict(FRAME, offset=FRAME.b)
    assert not reads
    model.fit(FRAME, -SIGNAL)
    assert_array_equal(lazy.compute(), local)


def test_predictions_become_a_column_of_a_frame_that_is_read_from_files(classifier, tmp_path):
    dd.from_pandas(FRAME.assign(other=1), 12).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    scored = frame.assign(chance=classifier.predict_proba(frame[[*FRAME]])[:, 1]).compute()
    assert_array_equal(scored.chance, classifier.predict_proba(FRAME)[:, 1])


@pytest.mark.parametrize(
    "form",
    [
        lambda values: cut(values, 100, 400),
        lambda values: cut(values, 0, 7, 7, 590),
        lambda values: cut(values.to_numpy(), 300),
        lambda values: values,
        lambda values: values.tolist(),
    ],
)
def test_exposures_stay_with_their_rows(counter, form):
    exposure = np.exp(FRAME.c)
    lazy = counter.predict(cut(FRAME, 100, 400), exposure=form(exposure))
    assert_array_equal(lazy.compute(), counter.predict(FRAME, exposure=exposure))


def test_rows_that_do_not_match_are_refused(counter):
    rows, exposure = cut(FRAME, 100), np.exp(FRAME.c)
    assert counter.predict(rows, exposure=2).compute()[7] == counter.predict(FRAME, exposure=2)[7]
    with pytest.raises(ValueError, match="give both the same partitions"):
        counter.predict(rows, exposure=cut(exposure, 200)).compute()
    with pytest.raises(ValueError, match="exposure has 599 rows, but X has 600"):
        counter.predict(rows, exposure=exposure[1:])
    with pytest.raises(ValueError, match="the index of X in another order"):
        counter.predict(rows, exposure=exposure[::-1])


def test_mistakes_are_reported_before_anything_is_computed(classifier, counter):
    rows = cut(FRAME, 100)
    with pytest.raises(ValueError, match=r"lacks columns.*'town'"):
        classifier.predict(rows.drop(columns="town"))
    with pytest.raises(ValueError, match="n_trees must be"):
        classifier.predict(rows, n_trees=6)
    with pytest.raises(ValueError, match="Pass exposure="):
        counter.predict(rows)
    with pytest.raises(NotFittedError):
        GradientBoostingRegressor().predict(rows)
    for refused in classifier.staged_predict, lambda X: classifier.partial_dependence(X, "a"):
        with pytest.raises(TypeError, match="Pass a sample that is in memory"):
            refused(rows)


def test_dates_and_levels_are_predicted():
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=600), "id": FRAME.town + "s"})
    frame["kind"] = pd.Categorical(np.arange(600) % 70)
    model = GradientBoostingRegressor(n_estimators=3).fit(frame, SIGNAL)
    assert_array_equal(model.predict(dd.from_pandas(frame, 3)).compute(), model.predict(frame))


def test_local_use_does_not_import_dask():
    code = "import sys, stagewise.estimators.distributed; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("method", ["disk", "p2p"])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_shuffles_are_found_even_if_dask_renames_their_tasks(method, is_renamed, monkeypatch):
    are_known = internals._are_barrier_names_known.__wrapped__
    monkeypatch.setattr(internals, "_are_barrier_names_known", are_known)
    if is_renamed:
        monkeypatch.setattr(internals, "_BARRIER_NAMES", ())
    assert are_known() != is_renamed
    frame = cut(make_table(20)[0], 9)
    with pytest.raises(ValueError, match="X and y do not come from the same shuffle"):
        open_arguments({"X": frame.shuffle("town", shuffle_method=method), "y": frame.b})
    assert not open_arguments({"X": frame, "y": frame.b}).is_shuffled
