"""What the pictures draw, read back from their artists."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_equal
from sklearn.calibration import calibration_curve
from sklearn.exceptions import NotFittedError
from sklearn.metrics import confusion_matrix
from tables import estimator, make_table

from stagewise import confusion_report, plot
from stagewise.names import display_width, shorten

NAMES = ["$a$ \\frac{$", "年齢", "_é<b>", "two\nlines\0", "x" * 200]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def texts(labels):
    return [label.get_text() for label in labels]


def test_short_names_stay_and_long_ones_stay_apart():
    assert shorten(["Größe $", 3, "a\nb"]) == ["Größe $", "3", r"a\nb"]
    middles = [f"{'a' * 40} version {number} {'z' * 40}" for number in (2, 1)]
    assert "version 2" in shorten(middles)[0]
    twins = [f"{'a' * 40}{first}{'m' * 40}{second}{'z' * 40}" for first in "12" for second in "12"]
    short = shorten([*twins, "年" * 99])
    assert len(set(short)) == 5
    assert max(map(display_width, short)) <= 32


def test_influence_shows_the_largest_first(ax):
    model = estimator().fit(*make_table(n_columns=30))
    assert plot.influence(model, top=4, n_trees=3, ax=ax) is ax
    expected = list(model.relative_influence(3).items())[:4]
    drawn = zip(texts(ax.get_yticklabels()), ax.containers[0].datavalues, strict=True)
    assert list(drawn) == expected
    assert ax.yaxis_inverted()
    assert "4 of 30" in ax.get_title("right")


def test_learning_curve_marks_a_best_round_only_if_there_is_one(ax):
    X, y = make_table()
    model = estimator(cv=3, learning_rate=0.9).fit(X, y)
    training, held_out, best = plot.learning_curve(model, ax=ax).lines
    assert_equal(training.get_data(), [range(1, 9), model.train_loss_])
    assert_equal(held_out.get_ydata(), model.cv_loss_)
    assert best.get_xdata()[0] == model.cv_loss_.argmin() + 1
    ax.clear()
    assert len(plot.learning_curve(estimator().fit(X, y), ax=ax).lines) == 1


def test_confusion_has_predictions_in_rows(ax):
    X, y = make_table(n_classes=3)
    model = estimator(3, max_depth=1).fit(X, y)
    plot.confusion(model, X, y, n_trees=2, ax=ax)
    table = confusion_matrix(y, model.predict(X, n_trees=2)).T
    assert {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts} == dict(
        np.ndenumerate(table)
    )
    assert_allclose(ax.images[0].get_array(), table / table.sum(axis=0))
    ax.clear()
    labels = [*range(500), 7, 9]
    plot.confusion(confusion_report(labels, labels), top=2, ax=ax)
    assert texts(ax.get_xticklabels()) == ["7", "9"]


def test_calibration_is_scikit_learns(ax):
    X, y = make_table(n_classes=2)
    model = estimator(2, n_estimators=30).fit(X, y)
    expected = calibration_curve(y, model.predict_proba(X)[:, 1], n_bins=5, strategy="quantile")
    assert_allclose(
        plot.calibration(model, X, y, bins=5, ax=ax).lines[0].get_data(), expected[::-1]
    )


@pytest.mark.parametrize("n_classes", [0, 3, 7])
def test_calibration_takes_weights_as_repeats(n_classes, ax):
    X, y = make_table(n_classes=n_classes)
    model, weights = estimator(n_classes).fit(X, y), np.arange(300) % 3
    weighted = plot.calibration(model, X, y, sample_weight=weights, ax=ax).lines[0].get_data()
    ax.clear()
    plot.calibration(model, X.repeat(weights, axis=0), y.repeat(weights), ax=ax)
    assert_allclose(weighted, ax.lines[0].get_data())


@pytest.mark.parametrize("name", ["influence", "confusion", "calibration"])
def test_any_name_draws_without_a_warning(name):
    X, y = make_table(n_classes=5)
    X, y = pd.DataFrame(X, columns=NAMES), np.array(NAMES, object)[y]
    ax = getattr(plot, name)(estimator(5).fit(X, y), *([] if name == "influence" else [X, y]))
    for kind in "png", "svg", "pdf":
        ax.figure.savefig(io.BytesIO(), format=kind)
    pyplot.close(ax.figure)
    shown = " ".join(texts(ax.get_legend().texts if ax.get_legend() else ax.get_yticklabels()))
    assert all(name in shown for name in NAMES[:3])


def test_a_picture_that_cannot_be_drawn_says_why():
    figures = pyplot.get_fignums()
    X, y = make_table(n_classes=2)
    with pytest.raises(ValueError, match="needs probabilities"):
        plot.calibration(estimator(2, loss="hinge").fit(X, y), X, y)
    with pytest.raises(TypeError, match="needs a classifier"):
        plot.confusion(estimator().fit(X, y), X, y)
    with pytest.raises(ValueError, match="top must be"):
        plot.influence(estimator().fit(X, y), top=0)
    with pytest.raises(NotFittedError):
        plot.learning_curve(estimator())
    assert pyplot.get_fignums() == figures
