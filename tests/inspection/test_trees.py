"""A tree as text and as a table."""

import json
import operator
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from tables import estimator, make_table

FOLDER = Path(__file__).parents[1] / "reference"
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def one_tree(X, y, **params):
    options = {"method": "friedman", "n_estimators": 1, "learning_rate": 1, "max_depth": None}
    return estimator(**options | params).fit(X, y)


def test_text_of_the_ten_row_example():
    toy = pd.read_csv(FOLDER / "toy.csv")
    model = one_tree(toy.drop(columns="Outcome"), toy["Outcome"], n_classes=2, max_depth=1)
    assert model.tree_text().splitlines() == [
        "Tree 0 (round 1)",
        "all rows  [rows 10, value 0, gain 1.66667]",
        "|-- Glucose < 136 or missing  [rows 6, value -1.33333, leaf]",
        "`-- Glucose >= 136  [rows 4, value 2, leaf]",
    ]


def test_tables_agree_with_gbm():
    expected = json.loads((FOLDER / "lecture.json").read_text())["pima"]
    train = pd.read_csv(FOLDER / "pima.csv").query("split == 'train'")
    model = estimator(2, method="friedman", max_leaf_nodes=9, min_samples_leaf=10)
    model.fit(train[expected["features"]], train["Outcome"])
    for index, theirs in enumerate(expected["trees"]):
        ours, pairs = model.tree_table(index).to_dicts(), [(0, 0)]
        for number, other in pairs:
            node = ours[number]
            assert node["rows"] == node["weight"] == theirs["Weight"][other]
            if theirs["SplitVar"][other] < 0:
                assert node["value"] == pytest.approx(theirs["Prediction"][other], abs=1e-12)
                continue
            assert node["column"] == expected["features"][theirs["SplitVar"][other]]
            assert node["threshold"] == pytest.approx(theirs["SplitCodePred"][other])
            assert node["gain"] == pytest.approx(theirs["ErrorReduction"][other])
            pairs.append((node["left"], theirs["LeftNode"][other]))
            pairs.append((node["right"], theirs["RightNode"][other]))
        assert len(pairs) == len(ours)


def obeys(rule, value, parse):
    """Read a rule about column `x` as a person would."""
    if pd.isna(value):
        return bool(re.search(r" (or|is) missing", rule))
    if rule.startswith("x is"):
        return rule == "x is not missing"
    part, relation, bound = re.match(r"x(?: \((\w+)\))? (\S+) (.*?)( or \w+)*$", rule).groups()[:3]
    if relation == "in":
        return repr(value) in bound.strip("{}").split(", ")
    if part:
        value = {"month": value.month, "weekday": value.weekday(), "hour": value.hour}[part]
        days = pd.date_range("2024-01-01", periods=366)
        names = {day.day_name(): day.weekday() for day in days}
        names |= {day.month_name(): day.month for day in days}
        return COMPARISONS[relation](value, int(names.get(bound, bound)))
    return COMPARISONS[relation](value, parse(bound))


DATES = pd.date_range("2026-01-01", periods=30, freq="1000003s")
COLUMNS = {
    "decimals": ([*np.arange(30) / 10, np.nan, np.inf, -np.inf], float),
    "neighbours": (1 + np.arange(9) * 2.0**-52, float),
    "tiny": (np.arange(9) * 1e-49, float),
    "huge": (2**60 + np.arange(9), int),
    "levels": ([*"abcdé", "missing", None], None),
    "dates": ([*DATES, pd.NaT], pd.Timestamp),
    "zoned": (DATES.tz_localize("Asia/Kolkata"), pd.Timestamp),
    "durations": (DATES - DATES[0], pd.Timedelta),
    "times": (DATES.time, lambda text: pd.Timestamp(text).time()),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_following_the_rules_gives_the_prediction(kind):
    values, parse = COLUMNS[kind]
    X = pd.DataFrame({"x": [*values, *values]})
    model = one_tree(X, np.tile(np.random.default_rng(0).normal(size=len(values)), 2))
    nodes = model.tree_table().to_dicts()
    assert len(nodes) == 2 * len(values) - 1
    for value, predicted in zip(values, model.predict(X), strict=False):
        node = nodes[0]
        while node["left"]:
            children = nodes[node["left"]], nodes[node["right"]]
            (node,) = (child for child in children if obeys(child["rule"], value, parse))
        assert predicted == pytest.approx(model.forest_.intercept[0] + node["value"])


def test_classes_weights_and_a_depth_limit():
    X, y = make_table(n_classes=3)
    model = estimator(3).fit(X, np.array([*"abc"])[y], np.full(len(y), 2))
    lines = model.tree_text(4, max_depth=1).splitlines()
    assert lines[0] == "Tree 4 (round 2, class 'b')"
    assert "rows 300, weight 600" in lines[1]
    hidden = [int(re.search(r"(\d+) leaves not shown", line)[1]) for line in lines[2:]]
    assert sum(hidden) == model.tree_table(4)["left"].null_count()
    assert set(model.tree_table(-1)["class"]) == {"c"}
    for index in 24, 1.0, "0":
        with pytest.raises(ValueError, match="from 0 to 23"):
            model.tree_text(index)
    with pytest.raises(NotFittedError):
        estimator().tree_table()


def test_a_name_cannot_break_the_lines():
    name = "two\nlines \x1b[2J 年齢"
    model = one_tree({name: [0, 1]}, [0, 1])
    assert r"two\nlines \x1b[2J 年齢 < 0.5" in model.tree_text()
    assert model.tree_table()["column"][0] == name


def test_a_tree_deeper_than_the_recursion_limit():
    rows = np.arange(sys.getrecursionlimit() + 200)
    model = one_tree(rows[:, np.newaxis], rows % 2)
    assert model.tree_table()["depth"].max() > sys.getrecursionlimit()
    assert len(model.tree_text().splitlines()) == 2 * len(rows)
