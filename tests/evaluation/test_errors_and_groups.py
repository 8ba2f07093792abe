"""Ranking metrics, sampling error, bands and groups, against independent calculations."""

import datetime
import json
import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn import metrics
from tables import estimator, make_table

from stagewise import GradientBoostingRanker, GradientBoostingSurvival
from stagewise.estimators.evaluating import evaluate_out_of_fold

N = 300
WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, N)


@pytest.fixture(scope="module")
def rare():
    """A model with many tied scores, of a class that a fifth of the rows have."""
    X, signal = make_table()
    noisy = signal + signal.std() * np.random.default_rng(0).normal(size=N)
    y = np.where(noisy > np.quantile(noisy, 0.8), "late", "fine")
    return estimator(2, max_depth=2, n_estimators=4, threshold=0.22, cv=3).fit(X, y), X, y


@pytest.fixture(scope="module")
def claims():
    random, (X, _) = np.random.default_rng(0), make_table()
    exposure = random.uniform(0.1, 1, N)
    y = random.poisson(exposure * np.exp(X[:, 0] / 2))
    model = estimator(loss="poisson", max_depth=2, cv=3).fit(X, y, WEIGHTS, exposure=exposure)
    return model, X, y, exposure


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("positive", ["late", "fine"])
def test_two_classes_agree_with_scikit_learn(rare, weights, positive):
    model, X, y = rare
    result, hits = model.evaluate(X, y, weights, positive=positive), y == positive
    chances = model.predict_proba(X)[:, int(positive == "late")]
    false, true, _ = metrics.roc_curve(hits, chances, sample_weight=weights)
    flagged = (model.predict_proba(X)[:, 1] >= 0.22) == (positive == "late")
    expected = {
        "auc": metrics.auc(false, true),
        "average_precision": metrics.average_precision_score(hits, chances, sample_weight=weights),
        "ks": (true - false).max(),
        "recall": metrics.recall_score(hits, flagged, sample_weight=weights),
        "precision": metrics.precision_score(hits, flagged, sample_weight=weights),
    }
    assert {name: result.to_dict()[name] for name in expected} == pytest.approx(expected)
    assert result.baseline["average_precision"] == pytest.approx(np.average(hits, weights=weights))
    assert list(result.headline)[:2] == ["AUC", "average precision"]
    assert "Threshold: 0.22" in str(result)
    gains, weights = result.gains, np.ones(N) if weights is None else weights
    for lowest, share, captured in zip(
        *map(gains.get, ["lowest", "flagged", "captured"]), strict=True
    ):
        above = chances >= lowest
        assert share == pytest.approx(np.average(above, weights=weights))
        assert captured == pytest.approx(np.average(above[hits], weights=weights[hits]))


def test_the_error_of_the_auc_is_delongs(rare):
    model, X, y = rare
    scores = model.decision_function(X)
    wins = (np.sign(scores[y == "late", None] - scores[y == "fine"]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    result = model.evaluate(X, y)
    assert result.standard_error["auc"] == pytest.approx(variance**0.5)
    assert result.ks == pytest.approx(stats.ks_2samp(scores[y == "late"], scores[y == "fine"])[0])


def assert_errors_are_the_jackknifes(measure, names, n_rows=60):
    """Nudge each row's weight, which gives the infinitesimal jackknife without any formula."""
    weights = WEIGHTS[:n_rows]
    result = measure(slice(n_rows), weights)
    nudged = [measure(slice(n_rows), weights * (1 + 1e-6 * row)) for row in np.eye(n_rows)]
    for name in names:
        slopes = [(getattr(one, name) - getattr(result, name)) / 1e-6 for one in nudged]
        # Ours has the correction for small samples.
        assert 1 <= result.standard_error[name] / np.linalg.norm(slopes) < 1.06, name
        low, high = result.interval[name]
        assert low < getattr(result, name) < high


def test_errors_of_two_classes(rare):
    model, X, y = rare
    names = "auc", "average_precision", "ks", "log_loss", "brier", "recall", "precision", "accuracy"
    assert_errors_are_the_jackknifes(lambda rows, w: model.evaluate(X[rows], y[rows], w), names)


def test_errors_of_many_classes():
    X, y = make_table(n_classes=3)
    model, names = estimator(3, max_depth=1).fit(X, y), ["auc", "mean_recall"]
    assert_errors_are_the_jackknifes(lambda rows, w: model.evaluate(X[rows], y[rows], w), names)
    expected = metrics.balanced_accuracy_score(y, model.predict(X))
    assert model.evaluate(X, y).mean_recall == pytest.approx(expected)


def test_errors_of_counts(claims):
    model, X, y, exposure = claims
    assert_errors_are_the_jackknifes(
        lambda rows, w: model.evaluate(X[rows], y[rows], w, exposure=exposure[rows]),
        ["loss", "rmse", "mae", "actual_to_expected"],
    )
    model = estimator(max_depth=1).fit(X, y)
    assert_errors_are_the_jackknifes(lambda rows, w: model.evaluate(X[rows], y[rows], w), ["r2"])


def test_the_error_of_concordance_with_tied_times():
    random, (X, _) = np.random.default_rng(0), make_table()
    y = np.column_stack([np.ceil(random.exponential(3 * np.exp(X[:, 0]))), random.random(N) < 0.7])
    model = GradientBoostingSurvival(n_estimators=3, max_depth=2).fit(X, y)
    assert_errors_are_the_jackknifes(
        lambda rows, w: model.evaluate(X[rows], y[rows], w), ["concordance"]
    )
    by_event = model.evaluate(X, y, by=y[:, 1]).by_group
    assert math.isnan(by_event[0].concordance)
    assert by_event[1].concordance == model.score(X[y[:, 1] > 0], y[y[:, 1] > 0])


def test_small_whole_weights_are_copies_and_others_have_no_scale(rare):
    model, X, y = rare
    copies = np.arange(N) % 4
    repeated = model.evaluate(X.repeat(copies, axis=0), y.repeat(copies)).standard_error
    assert model.evaluate(X, y, copies).standard_error == pytest.approx(repeated)
    amounts = model.evaluate(X, y, np.rint(1e7 * WEIGHTS))
    assert amounts.interval["accuracy"] == pytest.approx(
        model.evaluate(X, y, WEIGHTS).interval["accuracy"], rel=1e-5
    )


def test_too_few_rows_give_no_interval(rare):
    model, X, y = rare
    rows = [*np.flatnonzero(y == "fine")[:20], np.flatnonzero(y == "late")[0]]
    result = model.evaluate(X[rows], y[rows])
    assert not math.isnan(result.auc)
    assert np.isnan([*result.interval["auc"], *result.interval["recall"]]).all()


def test_bands_are_of_the_rate_and_add_up(claims):
    model, X, y, exposure = claims
    result = model.evaluate(X, y, WEIGHTS, exposure=exposure)
    rates, bands = model.predict(X, exposure=1.0), pd.DataFrame(result.bands)
    for band in bands.itertuples():
        rows = (rates > band.lowest - 1e-9) & (rates < band.highest + 1e-9)
        totals = [WEIGHTS[rows] @ one[rows] for one in (exposure, y, rates * exposure)]
        assert [band.weight, band.actual, band.expected] == pytest.approx(totals)
    assert (bands["rows"].sum(), len(bands) > 2) == (N, True)
    assert result.actual_to_expected == pytest.approx(
        bands["actual"].sum() / bands["expected"].sum()
    )
    assert "Actual against expected" in str(result)
    assert "expected" not in str(estimator().fit(X, y - 1).evaluate(X, y - 1))


def test_each_group_is_an_evaluation_of_its_rows(claims):
    model, X, y, exposure = claims
    regions = np.array(["north", "<south>", None, "unused"], object)[np.arange(N) % 4]
    weights = WEIGHTS * (regions != "unused")
    result = model.evaluate(X, y, weights, exposure=exposure, n_trees=3, by=regions)
    assert list(result.by_group) == ["<south>", "north", "(missing)"]
    for key, level in zip(result.by_group, ["<south>", "north", None], strict=True):
        rows = regions == level
        alone = model.evaluate(X[rows], y[rows], WEIGHTS[rows], exposure=exposure[rows], n_trees=3)
        assert str(result.by_group[key]) == str(alone)
    assert "&lt;south&gt;" in pickle.loads(pickle.dumps(result))._repr_html_()
    assert json.loads(json.dumps(result.to_dict()))["by_group"]["north"]["n_rows"] == 75


DAYS = np.datetime64("2021-01-01") + np.arange(N)
NEW_YEAR = pd.date_range("2020-12-31 23:00", periods=N, freq="D", tz="America/New_York")


@pytest.mark.parametrize(
    ("values", "title", "first", "size"),
    [
        (DAYS, "month of by", "2021-01", 31),
        (DAYS.astype(str), "month of by", "2021-01", 31),
        (DAYS[0] + 5 * np.arange(N), "quarter of by", "2021 Q1", 18),
        (DAYS[np.arange(N) // 3], "week of by", "2020-12-28", 9),
        (NEW_YEAR, "month of by", "2020-12", 1),
        (pd.Categorical(["lo", "hi"] * 150, ["lo", "hi"], ordered=True), "by", "lo", 150),
        (np.arange(N) % 3, "by", 0, 100),
        (np.arange(N) % 3 > 0, "by", False, 100),
        (np.arange(N) * 10, "by", "< 300", 30),
        (np.append(np.arange(N - 2).clip(199) - 199, [np.inf, np.nan]), "by", "< 1", 200),
        ([datetime.timedelta(days=1)] * N, "by", "1 day, 0:00:00", N),
    ],
)
def test_columns_are_split_by_level_band_or_period(rare, values, title, first, size):
    model, X, y = rare
    result = model.evaluate(X, y, by=pd.Series(values, name="by"))
    key, group = next(iter(result.by_group.items()))
    assert (result.by, key, group.n_rows) == (title, first, size)
    assert sum(one.n_rows for one in result.by_group.values()) == N


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_by_names_any_column_of_the_table(convert, monkeypatch):
    for name in "_MOST_CELLS_HELD", "_BATCH_CELLS", "_LEAST_BATCH_ROWS":  # Read in batches.
        monkeypatch.setattr(f"stagewise.data.scans.{name}", 70)
    X, y = make_table(n_columns=1)
    table = {"x": X[:, 0], "zip": np.arange(N) % 40}
    model = estimator(categorical_features=["zip"]).fit(table, y)
    wider = convert(table | {"shop": ["a", "b", "b"] * 100})
    assert model.evaluate(wider, y, by="shop").by_group["b"].n_rows == 200
    assert list(model.evaluate(wider, y, by="zip").by_group) == list(range(40))
    with pytest.raises(ValueError, match=r"by names 'shops'.*shop"):
        model.evaluate(wider, y, by="shops")
    with pytest.raises(ValueError, match="one value for each of the 300 rows"):
        model.evaluate(wider, y, by=["zip", "shop"])


def test_by_a_position_in_a_sparse_matrix(rare):
    model, X, y = rare
    assert str(model.evaluate(sparse.csr_array(X), y, by=1)) == str(model.evaluate(X, y, by="x1"))


def test_a_ranker_is_split_by_whole_queries():
    (X, y), queries = make_table(n_classes=3), np.arange(N) // 10
    model = GradientBoostingRanker(n_estimators=2).fit(X, y, groups=queries)
    result = model.evaluate(X, y, groups=queries, by=queries)
    each = [one.ndcg[result.cutoff] for one in result.by_group.values()]
    assert result.standard_error[result.cutoff] == pytest.approx(stats.sem(each))
    with pytest.raises(ValueError, match="rows of one query"):
        model.evaluate(X, y, groups=queries, by=0)


def test_out_of_fold_scores_are_evaluated(rare, claims):
    model, X, y = rare
    expected = metrics.roc_auc_score(y, model.oof_prediction_[:, 1])
    assert evaluate_out_of_fold(model, y).auc == pytest.approx(expected)
    assert evaluate_out_of_fold(estimator(2).fit(X, y), y) is None
    with pytest.raises(ValueError, match="300 rows, but y has 299"):
        evaluate_out_of_fold(model, y[1:])
    model, _, y, exposure = claims
    result = evaluate_out_of_fold(model, y, sample_weight=WEIGHTS, exposure=exposure)
    assert result.loss == pytest.approx(model.cv_loss_[model.best_iteration_ - 1])


def test_the_command_splits_by_any_column(run):
    X, y = make_table(n_columns=1, n_classes=2)
    table = pl.DataFrame({"x": X[:, 0], "day": DAYS, "y": y})
    table.write_csv("rows.csv")
    for name, predictors in ("named", table[["x"]]), ("plain", X):
        (model := estimator(2).fit(predictors, y)).save(f"{name}.json")
        printed = run(f"evaluate {name}.json rows.csv --target y --by day")[1]
        assert printed.strip() == str(model.evaluate(predictors, y, by=table["day"]))
    assert "By x" in run("evaluate named.json rows.csv --target y --by x")[1]
    assert "'dya'" in run("evaluate named.json rows.csv --target y --by dya")[2]
