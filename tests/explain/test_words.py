"""The words that matter, and everything else that looks at a model with a text column."""

import base64
import functools
import io
import itertools
import re

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from tasks import TASKS_OF_EVERY_LOSS

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    load,
    plot,
    write_report,
)

FILLER = [*map("".join, itertools.product("bcdfg", "aeiou", ["x", "lm", "nk"]))]
EFFECTS = {"superb": 1.0, "lovely": 1.0, "awful": -1.0, "shoddy": -1.0}
GOOD, BAD = {"superb", "lovely"}, {"awful", "shoddy"}
every_form = pytest.mark.parametrize("form", ["prose", "levels", "hashed", "measures", "default"])


def make_reviews(n_cells=600, copies=1, length=4):
    """Return cells in which two words raise the signal and two lower it, and that signal."""
    random = np.random.default_rng(0)
    cells, holds = [], random.random((n_cells, len(EFFECTS))) < 0.3
    for held in holds:
        words = [*random.choice(FILLER, length), *itertools.compress(EFFECTS, held)]
        cells.append(" ".join(random.permutation(words)))
    x = random.normal(size=n_cells * copies)
    signal = np.repeat(holds @ [*EFFECTS.values()], copies) + 0.3 * x
    return pl.DataFrame({"x": x, "review": np.repeat(cells, copies)}), signal


@functools.cache
def fit(form):
    sizes = {"levels": (150, 6), "hashed": (400, 2), "default": (400, 2)}
    X, y = make_reviews(*sizes.get(form, (600, 1, 20)))
    if form == "measures":
        amounts = np.random.default_rng(1).random(len(X))
        X, y = (
            X.with_columns(X["review"] + pl.Series([f" {one:.3f}" for one in amounts])),
            y + 3 * amounts,
        )
    params = {"learning_rate": 0.5, "cv": 2} if form == "default" else {"n_estimators": 30}
    return GradientBoostingRegressor(text_features=["review"], **params).fit(X, y), X, y


def fit_cells(cells, y, kind=GradientBoostingRegressor, name="review"):
    return kind(n_estimators=20, text_features=[name]).fit({name: cells}, y)


def contributions(model, cell):
    found = model.word_contributions({"x": 0.0, "review": cell})
    return dict(found.select("word", "contribution").iter_rows())


def read_page(path):
    page = path.read_text()
    pictures = re.findall('base64,([^"]+)"', page)
    return page + "".join(base64.b64decode(one).decode() for one in pictures)


@every_form
def test_a_loaded_model_names_the_words_that_made_the_target(form, tmp_path):
    fit(form)[0].save(tmp_path / "model.json")
    model = load(tmp_path / "model.json")
    found = model.strongest_words(2)
    assert found.columns == ["column", "word", "strength", "frequency"]
    assert (set(found["word"][:2]), set(found["word"][2:])) == (GOOD, BAD)
    assert found["strength"].is_sorted(descending=True)
    assert found["strength"].abs().max() == 1
    assert_allclose(found["frequency"], 0.3, atol=0.08)
    first, last = found["word"][0], found["word"][-1]
    assert f"Words in 'review' raising the prediction: {first!r}" in model.summary()
    assert f"lowering it: {last!r}" in model.summary()
    weak = model.strongest_words(5).filter(pl.col("strength").abs() < 0.1)["word"]
    assert not any(repr(word) in model.summary() for word in weak)


def test_fragments_are_never_shown_but_count_for_a_misspelt_word():
    model = fit("hashed")[0]
    assert model.schema_.column(1).vocabulary.has_ngrams
    shown = " ".join(model.strongest_words(10_000)["word"]).split()
    assert set(shown) <= {*FILLER, *EFFECTS}
    assert contributions(model, "SUPERBB, bax")["superbb"] > 0.3


@pytest.mark.parametrize("task", TASKS_OF_EVERY_LOSS, ids=str)
def test_every_task_has_words_whose_contributions_add_up(task):
    X, signal = make_reviews(length=20)
    model = task.fit(X, signal, text_features=["review"])
    rows = pl.DataFrame({"x": [0.0] * 5, "review": X["review"][:5].str.slice(0, 70) + "."})
    strongest, found = model.strongest_words(1), model.word_contributions(rows, n_trees=6)
    outputs = [name for name in found.columns if name in ("class", "label", "target", "quantile")]
    last = strongest.partition_by(outputs)[-1] if outputs else strongest
    rising, falling = (BAD, GOOD) if task.loss == "cox" else (GOOD, BAD)
    assert last["word"][0] in rising
    assert last["word"][-1] in falling
    assert "Words in 'review'" in model.summary()
    scores = model.predict_raw(rows, n_trees=6)
    sums = found.group_by("row", *outputs, maintain_order=True).agg(pl.sum("contribution"))
    # The rows differ only in their words, so they have one baseline.
    baselines = scores - sums["contribution"].to_numpy().reshape(scores.shape)
    assert_allclose(np.ptp(baselines, axis=0), 0, atol=1e-9)


@pytest.mark.parametrize("params", [{"n_estimators": 10}, {"learning_rate": 0.5, "cv": 2}])
def test_each_class_has_its_own_words(params):
    random = np.random.default_rng(0)
    y = random.choice([*"abcdefg"], 700)
    X = {"review": [" ".join([*random.choice(FILLER, 20), 3 * label]) for label in y]}
    model = GradientBoostingClassifier(**params).fit(X, y)
    raising = model.strongest_words(1).filter(pl.col("strength") > 0)
    assert raising.select("class", "word").rows() == [(one, 3 * one) for one in "abcdefg"]
    assert re.search("raising class 'b': 'bbb'.*and 2 more", model.summary())


def test_two_classes_are_named_in_the_summary():
    X, signal = make_reviews()
    model = fit_cells(X["review"], np.where(signal > 0, "yes", "no"), GradientBoostingClassifier)
    pattern = "towards class 'yes': '(superb|lovely)'.*towards class 'no': '(awful|shoddy)'"
    assert re.search(pattern, model.summary())


def test_words_that_say_the_same_share_the_credit():
    X, _ = make_reviews(length=20)
    model = fit_cells(X["review"], X["review"].str.contains("superb|lovely").cast(float))
    both = model.word_contributions({"review": " ".join([*FILLER[::4], "superb", "lovely"])})
    assert set(both["word"][:2]) == GOOD
    assert_allclose(both["contribution"][0], both["contribution"][1], rtol=0.3)
    assert both["contribution"][1] > 0.1


def test_words_that_cancel_are_both_shown():
    found = contributions(fit("prose")[0], "superb " + " ".join(FILLER[::4]) + " awful")
    assert set([*found][:2]) == {"superb", "awful"}
    assert found["superb"] > 0.5 > -0.5 > found["awful"]


def test_unspaced_scripts_are_spelt_without_spaces():
    random = np.random.default_rng(0)
    y = random.integers(2, size=500)
    filler = ["".join(random.choice([*"山川日月火水木金土田"], 6)) for _ in y]
    model = fit_cells([one + ["难看", "漂亮"][at] for one, at in zip(filler, y, strict=True)], y)
    assert "漂亮" in model.strongest_words(3)["word"]
    assert "漂亮" in model.word_contributions({"review": "山漂亮"})["word"]


def test_a_long_cell_has_a_bounded_list_that_still_adds_up():
    model = fit("prose")[0]
    cell = " ".join([*np.random.default_rng(0).choice(FILLER, 250_000), "superb"])
    found = contributions(model, cell)
    assert len(found) == 101
    assert "(other words)" in found
    other = "bax" + "." * len(cell)
    scores = model.predict_raw({"x": [0.0, 0.0], "review": [cell, other]})
    gap = sum(found.values()) - contributions(model, other)["bax"]
    assert_allclose(gap, scores[0] - scores[1], atol=1e-9)


def test_contributions_come_near_the_shap_value_of_prose():
    model, X, _ = fit("prose")
    sums = model.word_contributions(X[:30]).group_by("row").agg(pl.sum("contribution")).sort("row")
    values = model.shap_values(X[:30])[:, 1]
    assert np.abs(sums["contribution"].to_numpy() - values).mean() < 0.2 * values.std()


@every_form
def test_a_row_is_explained_alike_alone_and_among_others(form):
    model, X, _ = fit(form)
    rows = pl.concat([pl.DataFrame({"x": [0.0] * 3, "review": [None, "", "zzzz"]}), X[7]])
    found = model.word_contributions(rows)
    assert set(found["row"]) == {3}
    assert found.drop("row").equals(model.word_contributions(X.row(7, named=True)).drop("row"))


def test_without_words_the_tables_are_empty():
    model, X, y = fit("prose")
    assert model.strongest_words(n_trees=0).is_empty()
    assert model.word_contributions(X[:2], n_trees=0).is_empty()
    plain = GradientBoostingRegressor(n_estimators=2).fit(X[["x"]], y)
    assert plain.strongest_words().schema == model.strongest_words().schema
    assert plain.word_contributions(X[["x"]]).schema == model.word_contributions(X[0]).schema
    with pytest.raises(ValueError, match="n must be an integer of at least 1"):
        model.strongest_words(0)


@every_form
def test_influence_and_shap_values_credit_the_column(form):
    model, X, _ = fit(form)
    assert [*model.relative_influence()] == ["review", "x"]
    rows, others, scores = X[:9], X[20:40], model.predict_raw(X[:9])
    values = model.shap_values(rows)
    assert_allclose(model.expected_value_ + values.sum(axis=1), scores, atol=1e-9)
    assert_allclose(model.shap_interaction_values(rows).sum(axis=2), values, atol=1e-9)
    against = model.shap_values(rows, others).sum(axis=1)
    assert_allclose(model.expected_value(background=others) + against, scores, atol=1e-9)
    assert 0 <= model.interaction_strength(X, ["x", "review"]) < 0.5
    assert "review (word score" in model.tree_text(0)


@every_form
def test_partial_dependence_takes_a_bounded_number_of_cells(form):
    model, X, _ = fit(form)
    cells, means = model.partial_dependence(X, "review", grid_resolution=5)
    assert len(cells) == (150 if form == "levels" else 5)
    expected = model.predict_raw(X.with_columns(review=pl.lit(cells[2]))).mean()
    assert_allclose(means[2], expected, atol=1e-9)


@every_form
def test_pictures_show_levels_or_words_and_never_hashes(form):
    model, X, _ = fit(form)
    ax = plot.partial_dependence(model, X, "review", ax=Figure().add_subplot())
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert ("words alone" in ax.get_ylabel()) == (form != "levels")
    assert form == "levels" or any(label.startswith("superb (") for label in labels)
    assert not any("sha256" in label or len(label) > 40 for label in labels)
    for rows in X, X.with_columns(review=pl.lit(None, pl.String)):
        plot.partial_dependence(model, rows, ["x", "review"], ax=Figure().add_subplot())
    ax = plot.waterfall(model, {"x": 0.0, "review": "superb " * 999}, ax=Figure().add_subplot())
    assert max(len(label.get_text()) for label in ax.get_yticklabels()) < 40


def test_the_report_escapes_its_words_and_shows_no_cell(tmp_path):
    X, y = make_reviews(400, 2)
    model = fit_cells(X["review"], y, name="<b>")
    write_report(model, {"<b>": X["review"]}, y, tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    assert re.search("Strongest words.*&lt;b&gt;.*<td>(superb|lovely), ", page, re.DOTALL)
    assert not any(text in page for text in ["<b>", "sha256", X["review"][0][:11]])


def test_a_column_with_only_a_length_is_drawn_but_not_in_the_report(tmp_path):
    y = np.arange(300.0)
    X = {"review": ["q" * (3 + size) for size in range(300)]}
    model = fit_cells(X["review"], y)
    assert model.strongest_words().is_empty()
    ax = plot.partial_dependence(model, X, "review", ax=Figure().add_subplot())
    assert "24 of 300" in ax.get_ylabel()
    write_report(model, X, y, tmp_path / "page.html")
    assert "qqqq" not in read_page(tmp_path / "page.html")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_commands_show_words(run, n_classes):
    X, signal = make_reviews()
    y = np.digitize(signal, [0.5, -0.5][: n_classes - 1][::-1])
    GradientBoostingClassifier(n_estimators=10).fit(X, y).save("model.json")
    pl.DataFrame({"x": [0.0, 0.0], "review": [None, "bax superb"]}).write_csv("rows.csv")
    status, printed, _ = run("explain model.json rows.csv --words")
    assert status == 0
    words = pl.read_csv(io.StringIO(printed))["words_review" + "_2" * (n_classes > 2)]
    assert words[0] is None
    assert words[1].startswith("superb (+")
    X.with_columns(y=y).write_csv("all.csv")
    assert run("report model.json all.csv --target y --out page.html")[0] == 0
    GradientBoostingClassifier(n_estimators=1).fit(X[["x"]], y).save("plain.json")
    assert "--words is for" in run("explain plain.json rows.csv --words")[2]
