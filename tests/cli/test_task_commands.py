"""Each task from the command line: fitted, saved, predicted, measured and reported."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from tables import assert_same_trees, estimator, make_table
from tasks import Counts, every_task, labels

from stagewise import GradientBoostingRanker, GradientBoostingSurvival, load, plot

NAMES = ["a", "b, c", "d=e"]


@pytest.fixture
def table(run):
    X, signal = make_table(300, 3)
    rows = np.arange(300)
    table = pd.DataFrame(X, columns=NAMES).assign(
        amount=signal,
        count=np.floor(np.exp(signal / 2)).astype(int),
        years=1 + rows % 3 / 2,
        time=np.exp(-signal),
        died=rows % 4 > 0,
        query=[f"q{row % 30}" for row in rows],
        good=np.where(signal > 0, "yes", "no"),
        great=np.where(signal > 1, "yes", "no"),
    )
    table = table.round(6)
    table.to_csv("all.csv", index=False)
    return table


def fit(run, table, flags, *more):
    """Fit to a file of the predictors and the columns that the flags name. Return the model."""
    table[NAMES + [name for name in table if name in flags.split()[1::2]]].to_csv(
        "t.csv", index=False
    )
    status, _, messages = run(f"fit t.csv --n-estimators 8 --out m.json {flags}", *more)
    assert status == 0, messages
    return load("m.json")


def predict(run, flags=""):
    status, text, messages = run(f"predict m.json all.csv {flags}")
    assert status == 0, messages
    return pd.read_csv(io.StringIO(text))


def test_counts_with_exposure(run, table):
    model = fit(run, table, "--target count --exposure years --loss poisson --cv 3")
    known = {"exposure": table["years"]}
    assert_same_trees(model, estimator(loss="poisson").fit(table[NAMES], table["count"], **known))
    found = predict(run, "--exposure years --coverage 0.8")
    assert_allclose(found["prediction"], model.predict(table, **known))
    assert_allclose(found[["lower", "upper"]], model.predict_interval(table, 0.8, **known))
    assert "Poisson deviance" in run("evaluate m.json all.csv --exposure years")[1]
    assert run("report m.json all.csv --exposure years --out r.html")[0] == 0
    assert "Pass --exposure" in run("predict m.json all.csv")[2]


def test_quantiles_under_constraints(run, table):
    rules = "--monotonic-cst", "d=e=-1", "--monotonic-cst", "a=+1", "--interaction-cst", 'a,"b, c"'
    model = fit(run, table, "--target amount --loss quantile --quantile 0.9,0.1", *rules)
    assert model.monotonic_cst == {"d=e": -1, "a": 1}
    assert model.interaction_cst == [["a", "b, c"]]
    assert_allclose(predict(run)[["prediction_0.9", "prediction_0.1"]], model.predict(table))
    assert "Share at or below" in run("evaluate m.json all.csv")[1]
    assert run("report m.json all.csv --out r.html")[0] == 0


def test_several_targets(run, table):
    model = fit(run, table, "--target amount --target count --test-size 0.2")
    found = predict(run, "--coverage 0.9")
    assert_allclose(found[["prediction_amount", "prediction_count"]], model.predict(table))
    assert_allclose(found[["lower_count", "upper_count"]], model.predict_interval(table)[..., 1])
    assert "Each target, on 300 rows" in run("evaluate m.json all.csv")[1]
    assert "order in training" in run("evaluate m.json all.csv --target count --target amount")[2]
    assert run("report m.json all.csv --out r.html")[0] == 0


def test_several_labels(run, table):
    model = fit(run, table, "--target good --target great --cv 3 --report r.html")
    found = predict(run, "--coverage 0.9")
    assert_array_equal(found[["prediction_good", "prediction_great"]], model.predict(table))
    assert_allclose(found[["probability_good", "probability_great"]], model.predict_proba(table))
    assert_array_equal(found[["in_set_good", "in_set_great"]], model.predict_set(table))
    assert "Each label" in run("evaluate m.json all.csv")[1]


def test_class_weights_and_sets(run, table):
    model = fit(run, table, "--target died --class-weight TRUE=0.5 --loss exponential --cv 3")
    assert model.class_weight == {True: 0.5}
    assert_array_equal(predict(run, "--coverage 0.7").iloc[:, -2:], model.predict_set(table, 0.7))
    assert fit(run, table, "--target good --class-weight balanced").class_weight == "balanced"


def test_ranking(run, table):
    model = fit(run, table, "--target count --groups query --task ranking")
    same = GradientBoostingRanker(n_estimators=8)
    assert_same_trees(model, same.fit(table[NAMES], table["count"], groups=table["query"]))
    fit(run, table, "--target count --groups query --loss ndcg --test-size 0.3 --report r.html")
    assert_allclose(predict(run)["prediction"], load("m.json").predict(table))
    assert "NDCG" in run("evaluate m.json all.csv --groups query")[1]


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival(loss, run, table):
    model = fit(run, table, f"--target time --event died --loss {loss} --report r.html")
    same = GradientBoostingSurvival(loss=loss, n_estimators=8)
    assert_same_trees(model, same.fit(table[NAMES], table[["time", "died"]]))
    found = predict(run, "--time 1 --time 2.5")
    assert_allclose(found[["survival_1", "survival_2.5"]], model.predict_survival(table, [1, 2.5]))
    assert "oncordance" in run("evaluate m.json all.csv")[1]
    assert "not survival" in run("predict m.json all.csv --coverage 0.9")[2]


def test_a_custom_loss_is_served_without_its_code(run, table):
    model = estimator(loss=Counts()).fit(table[NAMES], table["count"])
    model.save("m.json")
    assert_allclose(predict(run)["prediction"], model.predict(table))
    assert "RMSE" in run("evaluate m.json all.csv")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target amount --target amount", "another target"),
        ("--target amount --event died --task regression", "for survival"),
        ("--target amount --monotonic-cst a --monotonic-cst time=1", "COLUMN=1|-1"),
        ("--target amount --monotonic-cst A=1", "Did you mean 'a'"),
        ("--target amount --quantile 0.9", "unless --loss quantile"),
        ("--target good --class-weight yse=2", "Did you mean 'yes'"),
        ("--target count --task ranking", "groups"),
        ("--target count --loss poison", "Did you mean 'poisson'"),
    ],
)
def test_mistakes_end_in_one_line(flags, message, run, table):
    status, text, messages = run(f"fit all.csv {flags}")
    assert (status, text) == (1, "")
    assert message in messages.splitlines()[-1]


@every_task
def test_every_task_is_evaluated_and_drawn(task):
    from matplotlib.figure import Figure

    X, signal = make_table(200)
    model, y = task.fit(X, signal), task.make_y(signal)
    report = model.evaluate(X, y)
    assert "No skill" in str(report)
    assert report.to_dict()["n_rows"] == 200
    if hasattr(report, "loss"):
        assert report.loss <= model.train_loss_[-1] * (1 + 1e-9) < report.baseline["loss"]
    assert len(plot.partial_dependence(model, X, 0, ax=Figure().add_subplot()).lines)
    assert model.tree_text(-1).startswith("Tree")


def test_evaluations_of_several_outputs_agree_with_scikit_learn():
    X, signal = make_table(200)
    y, weights = labels(signal), np.arange(200) % 3
    model = estimator(2, n_estimators=20, max_depth=2).fit(X, y)
    report, options = model.evaluate(X, y, weights), {"sample_weight": weights}
    assert report.auc == pytest.approx(metrics.roc_auc_score(y, model.predict_proba(X), **options))
    assert report.f1 == pytest.approx(
        metrics.f1_score(y, model.predict(X), average="macro", **options)
    )
    model = estimator(loss="quantile", quantile=[0.9, 0.2]).fit(X, signal)
    low, said = model.evaluate(X, signal, weights).by_output[0.2], model.predict(X)[:, 1]
    assert low.loss == pytest.approx(metrics.mean_pinball_loss(signal, said, alpha=0.2, **options))
    assert low.share_below == pytest.approx(np.average(signal <= said, weights=weights))


def test_dependence_on_the_response_scale_is_the_mean_prediction():
    X, signal = make_table(200)
    known = {"exposure": 1 + np.arange(200) % 3}
    model = estimator(loss="gamma").fit(X, np.exp(signal), **known)
    found = model.partial_dependence(X, 0, grid=[0.3], scale="response", **known).values
    X[:, 0] = 0.3
    assert_allclose(found, model.predict(X, **known).mean())
