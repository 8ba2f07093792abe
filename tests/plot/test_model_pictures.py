"""Pictures of trees and of partial dependence."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from tables import estimator, make_mixed, make_table

from stagewise.plot.canvas import FittingFigure
from stagewise.plot.dependence import partial_dependence
from stagewise.plot.trees import tree

HOSTILE = "$\\bad{$ <b>\n年齢 é"


def new_axes(kind=FittingFigure):
    return kind(layout="constrained").add_subplot()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png")
    return ax


@pytest.fixture(scope="module")
def table():
    X, y = make_mixed(1500)
    X.loc[::17, "size"], X.loc[::19, "visit"] = np.nan, pd.NaT
    X["colour"] = X["colour"].replace({"a": HOSTILE, "b": "long " * 30})
    X["zoned"], X["wait"] = X["visit"].dt.tz_localize("Asia/Tokyo"), X["visit"].diff()
    X["clock"], X["key"] = X["visit"].dt.time, 2**60 + np.arange(1500) % 5
    X["empty"], X["same"], X["edge"] = np.nan, 3, np.where(X["member"], np.inf, X["size"])
    return X.rename(columns={"size": HOSTILE}), y


@pytest.fixture(scope="module")
def model(table):
    return estimator(max_leaf_nodes=32).fit(*table)


def assert_texts_are_apart(ax):
    boxes = [text.get_window_extent() for text in render(ax).texts]
    assert all(ax.figure.bbox.padded(1).contains(*box.max) for box in boxes)
    assert not any(a.padded(-1).overlaps(b.padded(-1)) for a, b in itertools.combinations(boxes, 2))


def test_a_tree_shows_every_leaf_without_overlap(model):
    ax = tree(model, ax=new_axes())
    assert_texts_are_apart(ax)
    texts = [text.get_text() for text in ax.texts]
    for leaf in model.tree_table().filter(model.tree_table()["left"].is_null()).to_dicts():
        assert f"{leaf['value']:+#.3g}".replace("-", "−") in texts
    assert any("$\\bad{$" in text for text in texts)
    assert "cut" not in ax.get_title("left")


def test_a_tree_is_cut_to_fit_given_axes_and_follows_their_size(model):
    ax = new_axes(Figure)
    assert tree(model, ax=ax) is ax
    assert "cut at depth" in ax.get_title("left")
    assert_texts_are_apart(ax)
    assert min(text.get_fontsize() for text in ax.texts) > 5
    ax.figure.set_size_inches(5, 3)
    assert_texts_are_apart(ax)


def test_huge_and_empty_trees():
    X, y = make_table(2000)
    model = estimator(n_estimators=1, max_depth=None).fit(X, y)
    assert "cut at depth 6" in tree(model, ax=new_axes()).get_title("left")
    assert "cut at depth 1" in tree(model, ax=new_axes(), max_depth=1).get_title("left")
    assert_texts_are_apart(tree(estimator().fit(0 * X, y), ax=new_axes()))


@pytest.mark.parametrize("features", [*range(12), (0, 1), (1, 4), (3, 2), (9, 10)], ids=str)
def test_every_kind_of_column_is_drawn(model, table, features):
    ax = new_axes()
    assert render(partial_dependence(model, table[0], features, ax=ax)) is ax


def test_marks_lie_at_the_models_values(model, table):
    X = table[0]
    ax = partial_dependence(model, X, HOSTILE, ax=new_axes(), grid=[1, None, -1, 0])
    values = model.partial_dependence(X, HOSTILE, grid=[-1, 0, 1, None]).values
    missing, curve = ax.lines
    assert_allclose(curve.get_xydata(), np.transpose([[-1, 0, 1], values[:3]]))
    assert missing.get_ydata() == values[3]

    ax = partial_dependence(model, X, "colour", ax=new_axes())
    expected = dict(zip(*model.partial_dependence(X, "colour"), strict=True))
    labels = [label.get_text() for label in ax.get_yticklabels()]
    drawn = dict(zip(labels, ax.lines[0].get_xdata(), strict=True))
    assert drawn[f"é ({(X['colour'] == 'é').mean():.0%})"] == expected["é"]

    grid = [0, 1, 2], [False, True]
    ax = partial_dependence(model, X, [0, "member"], ax=new_axes(), grid=grid)
    values = model.partial_dependence(X, [0, "member"], grid=grid).values
    assert_allclose(ax.collections[0].get_array(), values.T)


@pytest.mark.parametrize("n_classes", [3, 26])
def test_classes(n_classes):
    X, y = make_mixed(600, n_classes)
    labels = np.array([f"_${number}" for number in range(n_classes)])
    model = estimator(n_classes, n_estimators=2).fit(X, labels[y])
    for column in "size", "colour":
        ax = render(partial_dependence(model, X, column, ax=new_axes(), scale="probability"))
        texts = ax.get_legend().get_texts() if n_classes == 3 else ax.get_yticklabels()
        assert [text.get_text() for text in texts] == model.classes_.tolist()
    ax = partial_dependence(model, X, "size", ax=new_axes(), target="_$1")
    assert ax.get_ylabel() == "Mean score of class _$1"
    assert "class '_$1'" in tree(model, 1, ax=new_axes()).get_title("left")
    with pytest.raises(ValueError, match="target='other'"):
        partial_dependence(model, X, "size", target="other")
