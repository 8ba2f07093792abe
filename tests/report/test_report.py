"""The HTML page."""

import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot
from scipy import sparse
from sklearn.metrics import roc_auc_score
from tables import estimator, make_table

from stagewise import __version__, load, write_report
from stagewise.estimators.arguments import FitArguments
from stagewise.report.rows import Origin, read_rows


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.pictures = set(), set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        if tag == "img":
            kind, drawing = dict(attributes)["src"].split(",")
            assert kind == "data:image/svg+xml;base64"
            self.pictures.append("".join(ElementTree.XML(base64.b64decode(drawing)).itertext()))

    def handle_data(self, text):
        self.text += text


def test_the_page_is_whole_and_names_are_only_text(tmp_path):
    names = ["<script>alert(1)</script>", '" onload="x', "$年齢$ {0} &amp;"]
    X, y = make_table(n_columns=3, n_classes=3)
    X, y = pd.DataFrame(X, columns=names), pd.Series(np.array(names)[y], name="</title><a href=x>")
    model, figures = estimator(3, cv=2).fit(X, y), pyplot.get_fignums()
    write_report(model, X, y, tmp_path / "page.html", note="<iframe>\0")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "a", "iframe", "link"}
    assert not page.attributes & {"onload", "href"}
    accuracy = f"{np.mean(model.classes_[model.oof_prediction_.argmax(axis=1)] == y):.4f}"
    for said in *names, y.name, *model.summary().splitlines(), accuracy, "learning_rate":
        assert said in page.text
    assert len(page.pictures) == 13
    assert "Contributions" in page.text
    assert all(name in page.pictures[at] for name in names for at in (0, 5, 9, 10))
    assert pyplot.get_fignums() == figures


@pytest.mark.parametrize(
    "convert",
    [np.asarray, sparse.coo_array, dict, pd.DataFrame, pl.DataFrame, pa.table],
    ids=["array", "sparse", "dict", "pandas", "polars", "arrow"],
)
def test_many_rows_are_sampled_and_it_says_so(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("stagewise.report.pictures._MOST_ROWS", 50)
    X, y = make_table(n_columns=1)
    X = convert(X if convert in (np.asarray, sparse.coo_array) else {"x": X[:, 0]})
    options = {"sample_weight": [0, 1, 2] * 100, "offset": pd.Series(y / 2, range(900, 600, -1))}
    write_report(estimator().fit(X, y, **options), X, y, tmp_path / "page.html", **options)
    text = Page(tmp_path / "page.html").text
    assert "Regression on 200 weighted rows" in text
    assert "a random 50 of the 200 rows" in text
    assert "raw score of row 1," in text


def test_a_model_without_probabilities_or_splits_still_gets_a_page(tmp_path):
    X, y = np.zeros((4, 1)), [0, 1, 1, 1]
    write_report(estimator(2, loss="hinge").fit(X, y), X, y, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "Calibration" not in page.text
    assert len(page.pictures) == 8


def test_a_failure_leaves_the_earlier_page(tmp_path):
    X, y = make_table()
    (tmp_path / "page.html").write_text("earlier")
    with pytest.raises(ValueError, match="shape"):
        write_report(estimator().fit(X, y), X, y[1:], tmp_path / "page.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def make_loans(n_rows):
    random = np.random.default_rng(0)
    debt, days = random.normal(size=n_rows), np.datetime64("2021-01-01") + np.arange(n_rows) // 2
    table = pl.DataFrame({"debt": debt, "noise": random.normal(size=n_rows), "issued": days})
    return table, pl.Series("bad", debt + random.logistic(size=n_rows) > 2)


def test_the_page_opens_with_what_a_reviewer_asks(run):
    X, y = make_loans(900)
    costs = {"false_positive": 1, "false_negative": 4}
    model = estimator(2, max_depth=1, monotonic_cst={"debt": 1}, threshold=costs, cv=2)
    model.fit(X[:600], y[:600]).save("model.json")
    later = X[700:].with_columns(pl.col("noise") + 3)
    later.with_columns(y[700:], shop=pl.Series(["a", "b"] * 100)).write_csv("later.csv")
    assert run("report model.json later.csv --out page.html --column noise --by shop")[0] == 0
    page, result = Page(Path("page.html")), model.evaluate(later, y[700:])
    opening = page.text.partition("How each column is read")[0]
    for said in (
        "The probability that 'bad' is True",
        "600 rows, with 'issued' from about 202",
        "2 numbers, 1 date",
        "Raising 'debt' can never lower the score",
        "0.2. From that probability",
        "200 rows, with 'issued' from 2021-12-17 to 2022-03-26. They are held-out rows",
        f"AUC {result.auc:.3f}, 95% interval {result.interval['auc'][0]:.3f}",
        "drifted from the training rows: 'noise'",
        f"stagewise {__version__}",
    ):
        assert said in opening
    shown, _, folded = Path("page.html").read_text("utf-8").partition("<details>")
    assert all(said in shown for said in ("Results by week of issued", "Results by shop", "ROC"))
    assert all(said in folded and said not in shown for said in ("learning_rate", "Scorecard"))
    assert ["noise" in one for one in page.pictures if "Mean probability" in one] == [True]


@pytest.mark.parametrize("n_rows", [400, 6400])
def test_training_rows_are_never_taken_for_held_out_ones(n_rows):
    X, y = make_loans(n_rows + 400)
    (X, new), (y, new_y) = ((one[:n_rows], one[n_rows:]) for one in (X.drop("issued"), y))
    options = {"n_estimators": 12, "learning_rate": 0.5, "max_depth": 12, "min_samples_leaf": 1}
    folded = estimator(2, cv=2, class_weight="balanced", **options).fit(X, y)
    plain = estimator(2, **options).fit(X, y)
    watched = estimator(2, **options).fit(X, y, X_val=new, y_val=new_y)

    def origin(model, X, y, held_out=None):
        return read_rows(model, FitArguments(X, y), held_out).origin

    assert origin(folded, X, y) is origin(folded, X.lazy(), y, True) is Origin.OUT_OF_FOLD
    assert origin(plain, X, y) is origin(plain, X, y, True) is Origin.TRAINING
    assert origin(folded, X[::-1], y[::-1]) is Origin.TRAINING
    assert origin(folded, X[:350], y[:350]) is Origin.SUSPECT
    assert origin(folded, X[:350], y[:350], False) is Origin.TRAINING
    assert origin(watched, new, new_y) is Origin.VALIDATION
    assert origin(folded, new, new_y) is Origin.UNKNOWN
    assert origin(folded, new, new_y, True) is Origin.HELD_OUT


def test_choices_that_cannot_be_met_are_refused(tmp_path):
    X, y = make_table()
    model = estimator().fit(X, y)
    for name, value in ("columns", ["z"]), ("by", "z"), ("positive", 1):
        with pytest.raises(ValueError, match=f"{name} names"):
            write_report(model, X, y, tmp_path / "page.html", **{name: value})


def test_the_last_training_rows_are_not_later_ones():
    X, y = make_loans(400)
    X = X.with_columns(pl.col("issued") + pl.duration(days=100 * (pl.int_range(400) > 396)))
    rows = read_rows(estimator(2).fit(X, y), FitArguments(X[-3:], y[-3:]), None)
    assert rows.origin is Origin.UNKNOWN


def test_a_long_file_is_measured_whole_and_out_of_fold(run, monkeypatch):
    X, y = make_loans(2400)
    X.with_columns(y).write_parquet("loans.parquet")
    monkeypatch.setattr("stagewise.data.scans._MOST_CELLS_HELD", 100)
    monkeypatch.setattr("stagewise.data.scans._BATCH_CELLS", 100)
    flags = "--target bad --n-estimators 3 --max-depth 1 --cv 2 --out model.json"
    assert run(f"fit loans.parquet {flags} --report page.html")[0] == 0
    area = roc_auc_score(y, load("model.json").oof_prediction_[:, 1])
    text = Page(Path("page.html")).text
    assert all(one in text for one in ("Out-of-fold results", f"AUC {area:.3f}", "2021 Q1"))
