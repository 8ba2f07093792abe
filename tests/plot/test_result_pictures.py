"""Curves, residuals, groups and drift, read back from their artists."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import metrics
from tables import estimator, make_table

from stagewise import plot

WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, 300)
HOSTILE = "_$\\frac{$ <b>"


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def rare():
    X, signal = make_table()
    noisy = signal + signal.std() * np.random.default_rng(0).normal(size=300)
    y = (noisy > np.quantile(noisy, 0.9)).astype(int)
    return estimator(2, max_depth=2, threshold=0.12).fit(X, y), X, y


@pytest.fixture(scope="module")
def claims():
    random, (X, _) = np.random.default_rng(0), make_table()
    exposure = random.uniform(0.1, 1, 300)
    y = random.poisson(exposure * np.exp(X[:, 0] / 2))
    return estimator(loss="poisson", max_depth=2).fit(X, y, exposure=exposure), X, y, exposure


def test_curves_have_scikit_learns_areas_and_mark_the_threshold(rare):
    model, X, y = rare
    chances, result = model.predict_proba(X)[:, 1], model.evaluate(X, y, WEIGHTS)
    roc, precision, gains = (
        picture(model, X, y, sample_weight=WEIGHTS, ax=Figure().add_subplot()).lines
        for picture in (plot.roc, plot.precision_recall, plot.gains)
    )
    area, share = metrics.roc_auc_score(y, chances, sample_weight=WEIGHTS), result.prevalence
    assert metrics.auc(*roc[0].get_data()) == pytest.approx(area)
    assert metrics.auc(*gains[0].get_data()) == pytest.approx(share / 2 + (1 - share) * area)
    recalls, precisions = precision[0].get_data()
    mean = metrics.average_precision_score(y, chances, sample_weight=WEIGHTS)
    assert np.diff(recalls) @ precisions[1:] == pytest.approx(mean)
    assert_allclose(roc[1].get_xydata(), [[1 - result.specificity, result.recall]])
    assert_allclose(precision[1].get_xydata(), [[result.recall, result.precision]])
    assert_allclose(gains[1].get_xydata(), [[result.detection_prevalence, result.recall]])


def test_of_many_classes_the_worst_are_named(ax):
    X, y = make_table(n_classes=8)
    labels = np.array([f"{HOSTILE}{number}" for number in range(8)])
    model = estimator(8, max_depth=1).fit(X, labels[y])
    areas = metrics.roc_auc_score(y, model.predict_proba(X), multi_class="ovr", average=None)
    plot.roc(model, X, labels[y], ax=ax).figure.savefig(io.BytesIO())
    first = ax.get_legend().texts[0].get_text()
    assert (len(ax.lines), first) == (9, f"Class {labels[areas.argmin()]}: AUC {areas.min():.3f}")


def test_a_rare_class_fills_its_pictures(rare, ax):
    model, X, y = rare
    assert plot.calibration(model, X, y, ax=ax).get_xlim()[1] < 0.8
    ax.clear()
    others, members = (
        one.get_data() for one in plot.score_distribution(model, X, y, ax=ax).patches
    )
    scores = model.decision_function(X).clip(others.edges[0], others.edges[-1])
    for label, bars in enumerate([others, members]):
        middles, width = bars.edges[:-1] + np.diff(bars.edges) / 2, np.diff(bars.edges)[0]
        assert bars.values @ middles == pytest.approx(scores[y == label].mean(), abs=width / 2)


def test_pictures_of_counts_allow_for_the_exposure(claims):
    model, X, y, exposure = claims
    means, bands = (
        model.predict(X, exposure=exposure),
        model.evaluate(X, y, exposure=exposure).bands,
    )
    calibration, gains, residuals = (
        picture(model, X, y, exposure=exposure, ax=Figure().add_subplot())
        for picture in (plot.calibration, plot.gains, plot.residuals)
    )
    assert_allclose(calibration.lines[0].get_ydata(), np.divide(bands["actual"], bands["weight"]))
    top = np.interp(bands["weight"][-1] / exposure.sum(), *gains.lines[0].get_data())
    assert top == pytest.approx(bands["actual"][-1] / y.sum())
    drawn = residuals.collections[0].get_offsets()[:, 1]
    assert_allclose(np.sort(drawn), np.sort((y - means) / np.sqrt(means)))


def test_relativities_are_ratios_of_predictions(claims, ax):
    model, X, _, exposure = claims
    plot.partial_dependence(model, X, 0, grid=[-1, 1], scale="relativity", exposure=exposure, ax=ax)

    def typical(rows):
        return np.exp(np.log(model.predict(rows, exposure=exposure)).mean())

    expected = [typical(np.where(np.arange(X.shape[1]), X, at)) / typical(X) for at in (-1, 1)]
    assert_allclose(ax.lines[1].get_ydata(), expected)


def test_a_rare_code_does_not_crush_an_effect(ax):
    X = np.append(np.arange(299) % 4, 98)[:, None]
    plot.partial_dependence(estimator().fit(X, X[:, 0] % 4), X, 0, ax=ax)
    assert ax.lines[1].get_xdata().tolist() == [0, 1, 2, 3]


def test_groups_are_drawn_with_their_intervals(rare, ax):
    model, X, y = rare
    result = model.evaluate(X, y, by=pd.Series([HOSTILE, "b"] * 150, name=HOSTILE))
    plot.by_group(result, "average_precision", ax=ax).figure.savefig(io.BytesIO())
    parts = result.by_group.values()
    assert_allclose(ax.lines[0].get_ydata(), [one.average_precision for one in parts])
    bars = np.array(ax.collections[0].get_segments())[..., 1]
    assert_allclose(bars, [one.interval["average_precision"] for one in parts])
    ax.clear()
    assert_allclose(
        plot.by_group(result, "mean", ax=ax).lines[0].get_ydata(), y.reshape(-1, 2).mean(0)
    )


def test_drift_shows_the_column_that_moved(rare, ax):
    model, X, _ = rare
    moved = X + 2 * (np.arange(X.shape[1]) == 2)
    shift = model.drift(moved).columns["x2"]
    plot.drift(model, moved, ax=ax)
    assert (ax.get_yticklabels()[1].get_text(), ax.patches[1].get_width()) == ("x2", shift.psi)
    ax.clear()
    plot.drift(model.drift(moved), column="x2", ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [*shift.training_shares, *shift.shares]


def test_the_learning_curve_shows_the_score_that_chose_the_round(rare, ax):
    model = estimator(2, cv=2, scoring="roc_auc").fit(*rare[1:])
    right = plot.learning_curve(model, ax=ax).figure.axes[1]
    assert_allclose(right.lines[0].get_ydata(), model.cv_score_)


def test_a_picture_that_does_not_apply_says_why(rare):
    (model, X, y), figures = rare, pyplot.get_fignums()
    regressor = estimator().fit(X, y)
    for call, error, message in [
        (lambda: plot.roc(regressor, X, y), TypeError, "needs a classifier"),
        (lambda: plot.roc(model, X, 0 * y), ValueError, "rows that lack it"),
        (lambda: plot.roc(model, X, y, target=2), ValueError, "target=2"),
        (lambda: plot.roc(model, X, y, weights=y), TypeError, "'weights'"),
        (lambda: plot.residuals(model, X, y), TypeError, "needs a regressor"),
        (lambda: plot.gains(regressor, X, y - 1), ValueError, "counts or amounts"),
        (lambda: plot.by_group(model.evaluate(X, y)), TypeError, "by="),
        (lambda: plot.by_group(model.evaluate(X, y, by=y), "r2"), ValueError, "'auc'"),
        (lambda: plot.drift(model), TypeError, "with X"),
        (lambda: plot.drift(model, X, column="z"), ValueError, "not 'z'"),
        (lambda: plot.partial_dependence(regressor, X, 0, scale="relativity"), ValueError, "log"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pyplot.get_fignums() == figures
