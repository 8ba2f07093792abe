"""`confusion_report` and `evaluate`, against caret, scikit-learn and sums done by hand."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import optimize, special, stats
from sklearn import metrics
from tables import estimator, make_table

from stagewise import GradientBoostingRanker, GradientBoostingSurvival, Loss, confusion_report, load
from stagewise.evaluation.classification import ClassifierEvaluation, Predictions
from stagewise.evaluation.confusion import exact_interval, p_value_above

FOLDER = Path(__file__).parents[1] / "reference"
CARET_NAMES = {
    "Pos Pred Value": "positive_predictive_value",
    "Neg Pred Value": "negative_predictive_value",
    "AccuracyNull": "no_information_rate",
    "AccuracyPValue": "accuracy_p_value",
    "McnemarPValue": "mcnemar_p_value",
}


def from_table(table, **options):
    predicted, actual = np.divmod(np.repeat(np.arange(np.size(table)), np.ravel(table)), len(table))
    return confusion_report(actual, predicted, **options)


@pytest.mark.parametrize("run", ["test_21", "test_200"])
def test_every_statistic_is_carets(run):
    caret = json.loads((FOLDER / "lecture.json").read_text())["pima"][run]
    table = np.reshape(list(caret["table"].values()), (2, 2))
    report, expected = from_table(table, positive=0), caret["overall"] | caret["by_class"]
    assert_equal(report.table, table)
    assert report.table.dtype.kind == "i"
    interval = expected.pop("AccuracyLower"), expected.pop("AccuracyUpper")
    assert_allclose(report.accuracy_interval, interval, atol=1e-8, rtol=0)
    for name, value in expected.items():
        found = getattr(report, CARET_NAMES.get(name, name.lower().replace(" ", "_")))
        assert found == pytest.approx(value, abs=1e-8), name
    assert "Positive class: 0" in str(report)
    assert from_table(table).sensitivity == report.specificity


@pytest.mark.parametrize("weighted", [False, True])
def test_many_classes_agree_with_scikit_learn(weighted):
    random = np.random.default_rng(0)
    actual, predicted = random.choice(list("abcd"), (2, 300))
    options = {"sample_weight": random.random(300) if weighted else None}
    report = confusion_report(pl.Series(actual), pd.Series(predicted, dtype="category"), **options)
    assert_allclose(report.table.T, metrics.confusion_matrix(actual, predicted, **options))
    assert report.kappa == pytest.approx(metrics.cohen_kappa_score(actual, predicted, **options))
    expected = metrics.precision_recall_fscore_support(actual, predicted, average=None, **options)
    assert_allclose([report.precision, report.recall, report.f1], expected[:3])
    rest = confusion_report(actual == "c", predicted == "c", **options)
    chosen = confusion_report(actual, predicted, "c", **options)
    for name, values in report.by_class.items():
        assert values[2] == getattr(chosen, name) == pytest.approx(getattr(rest, name))
    assert math.isnan(report.accuracy_p_value) == weighted


def test_mcnemar_is_corrected_only_for_two_unequal_cells():
    assert from_table([[5, 3], [3, 5]]).mcnemar_p_value == 1
    bowker = stats.chi2.sf(3**2 / 5 + 2**2 / 2 + 0, 3)
    assert from_table([[9, 4, 2], [1, 9, 3], [0, 3, 9]]).mcnemar_p_value == pytest.approx(bowker)
    assert math.isnan(from_table([[9, 4, 0], [1, 9, 3], [0, 3, 9]]).mcnemar_p_value)


def test_undefined_statistics_say_so():
    never = confusion_report([0, 1, 1], [0, 0, 0])
    assert np.isnan([never.precision, never.f1]).all()
    assert (never.sensitivity, never.kappa) == (0, 0)
    alone = confusion_report(["no"] * 3, ["no"] * 3, "yes")
    assert np.isnan([alone.kappa, alone.sensitivity, alone.mcnemar_p_value]).all()
    for report in never, alone, confusion_report([1], [1]):
        for text in str(report), report._repr_html_():
            assert "undefined" in text
            assert "nan" not in text


def test_whole_weights_are_repeated_rows():
    actual, predicted, weights = [0, 1, 1, 0, 7], [0, 1, 0, 1, 7], [3, 5, 1, 4, 0]
    weighted = confusion_report(actual, predicted, sample_weight=weights).to_dict()
    repeated = confusion_report(np.repeat(actual, weights), np.repeat(predicted, weights)).to_dict()
    assert weighted == repeated | {"n_rows": 4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], ["0", "1"]), "different types"),
        (([0, "1"], [0, 1]), "different types"),
        (([0, 1], [0, 1], "1"), "the classes are 0, 1"),
        (([0, 1], [0.2, 0.9]), "y_pred must hold"),
        ((["a", None], ["a", "b"]), "y_true .* missing"),
        (([0, 1], [0]), "same number"),
        (([], []), "at least one"),
    ],
)
def test_bad_labels_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        confusion_report(*arguments)


def test_equal_labels_of_different_types_are_one_class():
    assert confusion_report([True, False], [1.0, 0.0]).accuracy == 1
    assert confusion_report([2**60, 2**60 + 1], [2**60 + 1, 2**60]).accuracy == 0


def test_names_are_escaped():
    labels = ["<script>", "a\nb\x1b[0m", "年齢"]
    report = confusion_report(labels, labels, "<script>")
    assert "<script>" not in report._repr_html_()
    assert r"a\nb\x1b[0m" in str(report)


def best_probabilities(y, weights, offset):
    """Scale each class's odds until its predicted total is its true one."""
    odds = np.exp(offset if offset.ndim == 2 else np.column_stack([0 * offset, offset]))
    for _ in range(500):
        odds /= odds.sum(axis=1, keepdims=True)
        odds *= np.bincount(y, weights) / (weights @ odds)
    return odds


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_classifier_agrees_with_scikit_learn(n_classes, weighted):
    X, y = make_table(n_classes=n_classes)
    random = np.random.default_rng(0)
    weights = random.random(300) * (np.arange(300) % 7 > 0) if weighted else None
    offset = random.normal(size=300 if n_classes == 2 else (300, 4)) if weighted else None
    model = estimator(n_classes, max_depth=2).fit(X, y, offset=offset)
    report = model.evaluate(X, y, weights, n_trees=3, offset=offset)
    shares = np.tile(np.bincount(y, weights) / np.bincount(y, weights).sum(), (300, 1))
    if offset is not None:
        shares = best_probabilities(y, weights, offset)
    fitted = model.predict_proba(X, n_trees=3, offset=offset)
    for found, said in (report.to_dict(), fitted), (report.baseline, shares):
        ranking = said[:, 1] if n_classes == 2 else said
        expected = {
            "accuracy": metrics.accuracy_score(y, said.argmax(axis=1), sample_weight=weights),
            "log_loss": metrics.log_loss(y, said, sample_weight=weights),
            "auc": metrics.roc_auc_score(y, ranking, sample_weight=weights, multi_class="ovr"),
            "brier": metrics.brier_score_loss(y, ranking, sample_weight=weights),
        }
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    json.dumps(report.to_dict())


def test_hinge_has_an_auc_but_no_log_loss():
    X, y = make_table(n_classes=2)
    model = estimator(2, loss="hinge").fit(X, y)
    report = model.evaluate(X, y)
    assert report.auc == pytest.approx(metrics.roc_auc_score(y, model.decision_function(X)))
    assert np.isnan([report.log_loss, report.brier]).all()
    assert "need probabilities" in str(report)


def test_rows_may_lack_a_class_or_bring_a_new_one():
    X, y = make_table(n_classes=2)
    y = np.array(["no", "yes"])[y]
    model = estimator(2).fit(X, y)
    lacking = model.evaluate(X[y == "no"], y[y == "no"])
    assert (lacking.positive, lacking.table.shape) == ("yes", (2, 2))
    assert math.isnan(lacking.auc)
    assert lacking.log_loss == pytest.approx(
        -np.log(model.predict_proba(X[y == "no"])[:, 0]).mean()
    )
    more = np.where(np.arange(300) < 10, "maybe", y)
    report = model.evaluate(X, more)
    assert report.accuracy == np.mean(model.predict(X) == more)
    assert (report.unseen_classes, report.log_loss) == (["maybe"], math.inf)
    assert "never saw 'maybe'" in str(report)
    with pytest.raises(ValueError, match="different types"):
        model.evaluate(X, y == "yes")


def test_ten_thousand_classes_print_briefly():
    y, classes = np.arange(200) * 50, np.arange(10_000)
    scores = np.random.default_rng(0).random((10_000, 200))
    said = Predictions(classes, scores.argmax(axis=0), scores, (scores / scores.sum(axis=0)).T)
    report = ClassifierEvaluation(said, y, None, None)
    assert report.auc == pytest.approx(0.5, abs=0.1)
    assert len(str(report).splitlines()) < 100
    assert len(report.to_dict()["f1"]) == 10_000


def test_a_regressor_is_measured_beside_the_best_constant():
    X, y = make_table()
    weights, offset = np.arange(300) % 4, X[:, 0]
    model = estimator().fit(X, y, offset=offset)
    report = model.evaluate(X, y, weights, n_trees=5, offset=offset)
    errors = np.repeat(y - model.predict(X, n_trees=5, offset=offset), weights)
    y = np.repeat(y - offset, weights)
    expected = np.mean(errors**2) ** 0.5, np.abs(errors).mean(), 1 - np.mean(errors**2) / y.var()
    assert (report.rmse, report.mae, report.r2) == pytest.approx(expected)
    baseline = {"rmse": y.std(), "mae": np.abs(y - np.median(y)).mean(), "r2": 0}
    assert {name: report.to_dict()["baseline"][name] for name in baseline} == pytest.approx(
        baseline
    )
    assert "undefined" in str(model.evaluate(X[:1], [1.0], offset=[0.0]))


def noise_and_offsets(n_rows=2000):
    random = np.random.default_rng(0)
    return random, random.normal(size=(n_rows, 2)), random.normal(size=n_rows)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_no_skill_forecast_is_one_rate_times_the_exposure(loss):
    random, X, logs = noise_and_offsets()
    exposure, weights = np.exp(logs), random.uniform(0.5, 2, 2000)
    y = random.poisson(3 * exposure)
    model = estimator(loss=loss, max_depth=1).fit(X, y, exposure=exposure)
    report = model.evaluate(X, y, weights, exposure=exposure)
    forecast = exposure * (weights @ y) / (weights @ exposure)
    squares = metrics.mean_squared_error(y, forecast, sample_weight=weights)
    least = min(np.average(abs(y - rate * exposure), weights=weights) for rate in y / exposure)
    assert (report.baseline["rmse"], report.baseline["mae"]) == pytest.approx((squares**0.5, least))
    assert report.r2 == pytest.approx(1 - report.rmse**2 / squares)
    assert report.r2 == pytest.approx(0, abs=0.02)
    assert model.score(X, y, weights, exposure=exposure) == report.r2
    assert "with the offset or exposure" in str(report)


class Softplus(Loss):
    def inverse_link(self, raw):
        return np.logaddexp(0, raw)

    def value(self, y, raw):
        return (self.inverse_link(raw) - y) ** 2

    def gradient(self, y, raw):
        return 2 * (self.inverse_link(raw) - y) * special.expit(raw)


def test_no_skill_forecast_goes_through_a_custom_link():
    random, X, offset = noise_and_offsets(300)
    y = np.logaddexp(0, 1 + 2 * offset) + random.normal(size=300)
    report = (
        estimator(loss=Softplus()).fit(X, y, offset=2 * offset).evaluate(X, y, offset=2 * offset)
    )
    best = optimize.minimize_scalar(lambda shift: Softplus().value(y, shift + 2 * offset).mean())
    assert report.baseline["rmse"] == pytest.approx(best.fun**0.5)


def test_several_targets_earn_nothing_for_their_offsets():
    random, X, _ = noise_and_offsets()
    offset = 3 * random.normal(size=(2000, 2))
    y = offset + random.normal(size=(2000, 2))
    model = estimator(max_depth=1).fit(X, y, offset=offset)
    expected = metrics.r2_score(y - offset, model.predict(X, offset=offset) - offset)
    assert model.score(X, y, offset=offset) == pytest.approx(expected)
    assert model.evaluate(X, y, offset=offset).r2 == pytest.approx(expected)
    assert math.isnan(model.score(X, offset + 0.1, offset=offset))


@pytest.mark.parametrize("loss", ["log_loss", "exponential", "squared_error", "hinge"])
@pytest.mark.parametrize("n_labels", [1, 2])
def test_a_classifier_earns_nothing_for_its_offset(loss, n_labels):
    random, X, _ = noise_and_offsets()
    offset = 2 * random.normal(size=(2000, n_labels)).squeeze()
    y = offset + random.logistic(size=offset.shape) > 0
    model = estimator(2, loss=loss, max_depth=1).fit(X, y, offset=offset)
    report = model.evaluate(X, y, offset=offset)
    assert report.baseline["auc"] == pytest.approx(metrics.roc_auc_score(y, offset))
    assert report.baseline["accuracy"] == pytest.approx(report.accuracy, abs=0.01)
    assert n_labels > 1 or report.accuracy_p_value > 0.1


class Logistic(Loss):
    def value(self, y, raw):
        return np.logaddexp(0, raw) - y * raw

    def gradient(self, y, raw):
        return special.expit(raw) - y


def test_no_skill_offsets_with_odd_classes_or_a_loss_that_was_not_loaded(tmp_path):
    random, X, offset = noise_and_offsets(300)
    y = (offset + random.logistic(size=300) > 0).astype(int)
    model = estimator(2, loss=Logistic()).fit(X, y, offset=offset)
    model.save(tmp_path / "model.json")
    expected = metrics.log_loss(y, best_probabilities(y, np.ones(300), offset))
    for each in model, load(tmp_path / "model.json"):
        assert each.evaluate(X, y, offset=offset).baseline["log_loss"] == pytest.approx(expected)
        assert each.evaluate(X, 0 * y, offset=offset).baseline["accuracy"] == 1
        for unseen in y + 1, y + 2:
            assert each.evaluate(X, unseen, offset=offset).baseline["log_loss"] == math.inf


def test_a_ranker_is_measured_beside_the_order_of_its_offsets():
    random, X, offset = noise_and_offsets(300)
    y, queries = np.digitize(offset + random.normal(size=300), [-1, 0, 1]), np.arange(300) // 30
    model = GradientBoostingRanker(n_estimators=2, ndcg_gain="linear")
    report = model.fit(X, y, groups=queries, offset=offset).evaluate(
        X, y, groups=queries, offset=offset
    )
    expected = metrics.ndcg_score(y.reshape(10, 30), offset.reshape(10, 30), k=5)
    assert report.baseline[5] == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "sign"), [("cox", 1), ("aft", -1)])
def test_a_survival_model_is_measured_beside_its_offsets(loss, sign):
    random, X, risks = noise_and_offsets(300)
    y, offset = np.column_stack([random.exponential(np.exp(-risks)), np.ones(300)]), sign * risks
    model = GradientBoostingSurvival(loss=loss, n_estimators=2).fit(X, y, offset=offset)
    report = model.evaluate(X, y, offset=offset)
    tau = stats.kendalltau(-risks, y[:, 0]).statistic
    assert report.baseline["concordance"] == pytest.approx((1 + tau) / 2)


def test_commands_and_report_give_no_credit_for_the_exposure(run):
    random, X, logs = noise_and_offsets()
    table = pd.DataFrame({"x": X[:, 0], "years": np.exp(logs)})
    table.assign(claims=random.poisson(3 * table["years"])).to_csv("rows.csv", index=False)
    flags = "--target claims --exposure years --loss poisson --n-estimators 2 --max-depth 1"
    flags += " --cv 2"
    status, fitted, _ = run(f"fit rows.csv {flags} --out model.json --report page.html")
    assert status == 0
    assert float(re.search(r"Out-of-fold R²: (\S+)", fitted)[1]) == pytest.approx(0, abs=0.02)
    evaluated = run("evaluate model.json rows.csv --exposure years")[1]
    for text in fitted, evaluated, Path("page.html").read_text("utf-8"):
        assert "best constant with the offset or exposure" in text


@pytest.mark.parametrize(("hits", "trials"), [(0, 9), (9, 9), (1, 1), (7, 20), (70_100, 100_000)])
@pytest.mark.parametrize("rate", [0.0, 0.7, 1.0])
def test_interval_and_p_value_are_the_binomial_tests(hits, trials, rate):
    assert exact_interval(hits, trials) == pytest.approx(
        tuple(stats.binomtest(hits, trials).proportion_ci(0.95, "exact"))
    )
    expected = stats.binomtest(hits, trials, rate, "greater").pvalue
    assert p_value_above(hits, trials, rate) == pytest.approx(expected)


def test_importing_the_package_loads_nothing_slow():
    slow = {"matplotlib", "jinja2", "sklearn.metrics"}
    code = f"import sys, stagewise.cli.fit; assert not {slow} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
