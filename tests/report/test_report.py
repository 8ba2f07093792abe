"""The HTML page."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot
from scipy import sparse
from tables import estimator, make_table

from stagewise import write_report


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
    accuracy = f"{np.mean(model.predict(X) == y):.4f}"
    for said in *names, y.name, *model.summary().splitlines(), accuracy, "learning_rate":
        assert said in page.text
    assert len(page.pictures) == 10
    assert "Contributions" in page.text
    assert all(name in page.pictures[at] for name in names for at in (0, 7, 8))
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
    assert len(page.pictures) == 4


def test_a_failure_leaves_the_earlier_page(tmp_path):
    X, y = make_table()
    (tmp_path / "page.html").write_text("earlier")
    with pytest.raises(ValueError, match="shape"):
        write_report(estimator().fit(X, y), X, y[1:], tmp_path / "page.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
