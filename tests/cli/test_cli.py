"""The command line, on files as people save them."""

import csv
import io
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from csv_files import SAVED_AS, clean, table, write
from numpy.testing import assert_allclose
from tables import assert_same_trees, estimator, make_mixed, make_table

from stagewise import GradientBoostingClassifier, load
from stagewise.cli.rows import hold_out
from stagewise.params.declaration import parameters_of

FIT = "fit data.csv --target price --out model.json --n-estimators 8"


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_model_of_its_frame(form, run):
    write(SAVED_AS[form]())
    X = table()
    expected = estimator().fit(X.drop(columns="price"), X["price"])
    status, _, messages = run(FIT)
    assert status == 0, messages
    assert_same_trees(load("model.json"), expected)
    status, output, messages = run("predict model.json data.csv")
    assert status == 0, messages
    assert_allclose(pd.read_csv(io.StringIO(output))["prediction"], expected.predict(X))


def test_parquet_and_other_encodings(run):
    table().to_parquet("data.parquet")
    run(FIT.replace("csv", "parquet"))
    expected = run("predict model.json data.parquet")[1]
    for encoding in "cp1252", "utf-16":
        write(clean(), encoding=encoding)
        assert "--encoding" in run("predict model.json data.csv")[2]
        assert run(f"predict model.json data.csv --encoding {encoding}")[1] == expected


def test_fit_says_what_it_inferred_and_can_be_overruled(run):
    write(table().assign(price=lambda X: (X["price"] > 0).astype(int)).to_csv(index=False))
    _, output, messages = run(FIT + " --test-size 0.25 --drop member")
    for said in (
        "Task: classification",
        "number: 'size'.",
        "date: 'visit'",
        "'postcode'",
        "300 rows",
    ):
        assert said in messages
    assert output.startswith("Held-out rows: 100\nHeld-out AUC: 0.")
    _, output, messages = run(FIT + " --task regression --numeric postcode --max-depth none")
    assert "'member', 'postcode'" in messages
    assert "RMSE" not in output
    assert "No rows were held out" in output
    assert load("model.json").params_["max_depth"] is None


def test_help_lists_every_parameter(run):
    output = run("fit --help")[1]
    assert all(f"--{name.replace('_', '-')}" in output for name in parameters_of(type(estimator())))


def test_the_whole_workflow_in_one_command(run):
    write(table().assign(price=lambda X: X["price"] > 0).to_csv(index=False))
    status, output, messages = run(FIT + " --cv 3 --test-size 0.2 --report report.html")
    assert status == 0, messages
    for said in (
        "Held-out rows: 80\n",
        load("model.json").summary(),
        "Kappa",
        "Positive class: True",
    ):
        assert said in output
    assert "Classification of 80 rows" in Path("report.html").read_text(encoding="utf-8")
    assert run("report model.json data.csv --out report.html")[:2] == (0, "")
    assert "Classification of 400 rows" in Path("report.html").read_text(encoding="utf-8")
    assert "overwrite an input" in run("report model.json data.csv --out model.json")[2]


def test_a_missing_extra_is_named_before_fitting(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "stagewise.plot", raising=False)
    write(clean())
    status, _, messages = run(FIT + " --report report.html")
    assert (status, messages.count("\n")) == (1, 1)
    assert 'plot extra. Run: pip install "matplotlib>=' in messages
    assert run(FIT)[0] == run("evaluate model.json data.csv")[0] == 0
    for name in "stagewise.report.contents", "stagewise.report.pictures":
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.delattr(name, raising=False)
    assert 'pip install "matplotlib>=' in run("report model.json data.csv --out report.html")[2]


def test_a_split_keeps_classes_in_proportion_and_groups_whole():
    targets = pl.Series(np.repeat(["a", "b", "c"], [300, 100, 1]))
    columns = {"X": np.arange(401), "y": targets}
    model = GradientBoostingClassifier(random_state=0)
    train, test = (side["X"] for side in hold_out(columns, 0.2, model))
    assert Counter(targets[test]) == {"a": 60, "b": 20}
    assert sorted([*train, *test]) == list(range(401))
    groups = pl.Series(np.arange(401) // 4)
    train, test = (side["X"] for side in hold_out(columns | {"groups": groups}, 0.2, model))
    assert Counter(targets[test]) == {"a": 60, "b": 20}
    assert not set(groups[train]) & set(groups[test])


def test_groups_reach_the_folds_and_are_no_predictor(run):
    write(clean())
    assert run(FIT + " --groups shop --cv 3")[0] == 0
    X = table()
    expected = estimator(cv=3).fit(X.drop(columns=["price", "shop"]), X["price"], groups=X["shop"])
    assert_allclose(load("model.json").cv_loss_, expected.cv_loss_)
    assert run(FIT + " --groups shop --test-size 0.3")[0] == 0
    assert "'colour' is missing" in run(FIT + " --groups colour --cv 3")[2]


@pytest.mark.parametrize(
    ("classes", "spelt"),
    [
        ((0, 1), ("0.0", "1.0")),
        ((0, 1), ("FALSE", "TRUE")),
        ((False, True), ("0", "1")),
        (("1", "2"), ("1.0", "2")),
        (("01", "1"), ("01", "1")),
        (("False", "True"), ("FALSE", "true")),
        (("NA", "yes"), ("NA", " Yes ")),
    ],
)
def test_evaluate_matches_labels_however_they_are_spelt(classes, spelt, run):
    X, y = make_mixed(200, 2)
    labels = pd.Series(np.array(classes)[y], name="y")
    model = estimator(2, max_depth=2).fit(X, labels)
    model.save("model.json")
    X["y"] = np.array(spelt)[y]
    X.to_csv("data.csv", index=False)
    X.to_parquet("data.parquet")
    for name in "data.csv", "data.parquet":
        assert run(f"evaluate model.json {name}")[1] == f"{model.evaluate(X, labels)}\n"
    output = run("evaluate model.json data.csv --positive", spelt[0])[1]
    assert f"Positive class: {classes[0]}" in output


def test_evaluate_takes_weights_offsets_and_rounds(run):
    X, y = make_table(100, 2)
    weights, offset = np.arange(100) % 3, np.arange(100) / 50
    model = estimator().fit(X, y, offset=offset)
    model.save("model.json")
    pl.DataFrame({"y": y, "a": X[:, 0], "w": weights, "b": X[:, 1], "o": offset}).write_csv("d.csv")
    assert "--target" in run("evaluate model.json d.csv")[2]
    assert "by position" in run("evaluate model.json d.csv --target y")[2]
    output = run("evaluate model.json d.csv --target y --weight w --offset o --n-trees 3")[1]
    assert output == f"{model.evaluate(X, y, weights, n_trees=3, offset=offset)}\n"


@pytest.mark.parametrize(
    ("text", "flags", "message", "fix"),
    [
        ("x,y\n1.5,1\n2.5,2\n?,3\n", "", "'?' on line 4", "--missing ?"),
        ("x,y\n0,1\n1,2\n1,2\nl,3\n", "", "'l' on line 5", "--categorical-features x"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "", "ambiguous", "--date-format %d/%m/%Y"),
        ("x,y\n2024-01-02,1\n2024-01-03,1\n2024-13-45,2\n", "", "line 4", "--missing 2024-13-45"),
        ("x;y\n1.234;1\n2.500;2\n", "", "1.234 or 1234", "--decimal ,"),
        ('x,y\n"1,234",1\n"2,500",2\n', "", "ambiguous", "--decimal ."),
        ("x;y\n1;1\n2.5;2\n3.5;3\n", "--decimal ,", "'2.5' on line 3", None),
        ("x,z,y\n1,1,1\n2,2\n", "", "Line 3", None),
        ("x,y\n1,1\n2,2,2\n3,3\n", "", "Line 3", None),
        ("x,x,y\n1,1,1\n", "", "more than one column named 'x'", None),
        ("x,,y\n1,1,1\n", "", "Column 2", None),
        ("x,w,y\n1,1,1\n2,NA,2\n", "--weight w", "missing in 1 rows", None),
        ("x,y\n1,\n2,NA\n", "", "no rows with a value of 'y'", None),
        ("x,z\n1,1\n", "", "no column 'y'", None),
        ("x,y\n", "", "no rows", None),
        ("", "", "empty", None),
        ("x,y\n1,1\n2,2\n", "--loss hnige", "Did you mean 'hinge'", None),
        ("x,y\n1,1\n2,2\n", "--max-dept 2", "--max-depth", None),
        ("x,y\n1,1\n2,2\n", "--out data.csv", "overwrite an input", None),
        ("x,y\n1,1\n2,2\n", "--out no/model.json", "no folder", None),
        ("x,y\n1,1\n2,2\n", "--report data.csv", "overwrite an input", None),
        ("x,y\n1,1\n2,2\n", "--report no/report.html", "no folder", None),
        ("x,y\n1,1\n2,2\n", "--report same --out ./same", "its own file", None),
        ("x,y\n1,1\n2,2\n", "--groups y --cv 2", "cannot also be", None),
    ],
)
def test_a_mistake_ends_with_one_line_that_names_its_fix(text, flags, message, fix, run):
    write(text)
    status, output, messages = run(f"fit data.csv --target y {flags}")
    assert (bool(status), output) == (True, "")
    assert message in messages.splitlines()[-1]
    assert messages.splitlines()[-1].startswith("Error: ")
    if fix:
        assert fix.split()[0] in messages
        assert run(f"fit data.csv --target y {fix}")[0] == 0


def test_predict_follows_the_model_not_the_file(run):
    write("code,country,y\n" + "01234,NA,1.5\n1234,FR,2.5\nAB1,,4.5\n" * 20)
    run("fit data.csv --target y --out model.json")
    write("country,extra,code\nNA,?,01234\n")
    assert float(run("predict model.json data.csv")[1].split()[1]) == pytest.approx(1.5, abs=0.01)
    assert load("model.json").schema_.column(1).levels == ("FR", "NA")
    write("country,code\nNA,001234\n")
    assert "leading zeros" in run("predict model.json data.csv")[2]
    write("code\n1\n")
    assert "no column 'country'" in run("predict model.json data.csv")[2]


def test_predict_streams_in_order_and_keeps_ids(run, monkeypatch):
    monkeypatch.setattr("stagewise.cli.io.text._BLOCK_BYTES", 2**14)
    X, y = make_mixed(20_000, 3)
    model = estimator(3).fit(X, np.array(["a", "b", "c"])[y])
    model.save("model.json")
    X.assign(key=[f"{row:06}" for row in range(len(X))]).to_csv("data.csv", index=False)
    assert run("predict model.json data.csv --id key --out out.csv")[:2] == (0, "")
    found = pl.read_csv("out.csv", schema_overrides={"key": pl.String})
    assert found.columns == ["key", "prediction", "probability_a", "probability_b", "probability_c"]
    assert found["key"].to_list() == [f"{row:06}" for row in range(len(X))]
    assert found["prediction"].to_list() == model.predict(X).tolist()
    assert_allclose(found[:, 2:].to_numpy(), model.predict_proba(X))
    with open("data.csv", "a") as file:
        file.write("oops,a,shop 1,True,2020-01-01,x\n")
    assert "'oops' on line 20002" in run("predict model.json data.csv --out out.csv")[2]
    assert len(pl.read_csv("out.csv")) == len(X)


def test_output_holds_no_formula(run):
    write("=id,x,y\n" + '=1+1,1,@SUM(A1)\n-5,2,+cmd\n" -2+3",1,@SUM(A1)\n' * 5)
    run("fit data.csv --target y --drop =id --out model.json")
    rows = list(csv.reader(io.StringIO(run("predict model.json data.csv --id =id")[1])))
    expected = [
        ["'=id", "prediction"],
        ["'=1+1", "'@SUM(A1)"],
        ["-5", "'+cmd"],
        ["' -2+3", "'@SUM(A1)"],
    ]
    assert [row[:2] for row in rows[:4]] == expected


def test_weights_offsets_and_warm_starts(run):
    X = table().assign(w=np.arange(400) % 4, base=np.arange(400) / 99)
    write(X.to_csv(index=False))
    command = "fit data.csv --target price --weight w --offset base --out model.json"
    assert run(command + " --n-estimators 4 --checkpoint-every 2")[0] == 0
    assert run(command + " --n-estimators 8 --warm-start")[0] == 0
    expected = estimator().fit(X.iloc[:, :-3], X["price"], X["w"], offset=X["base"])
    assert_same_trees(load("model.json"), expected)
    assert "offset" in run("predict model.json data.csv")[2]
    output = run("predict model.json data.csv --offset base")[1]
    assert_allclose(np.array(output.split()[1:], float), expected.predict(X, offset=X["base"]))


def test_a_model_fitted_on_an_array_reads_columns_by_position(run):
    model = estimator().fit([[0, 1], [1, 0]], [0.0, 1.0])
    model.save("model.json")
    write("a,b\n1,0\n")
    assert float(run("predict model.json data.csv")[1].split()[1]) == model.predict([[1, 0]])[0]
    write("1.5,0\n1,0\n")
    assert "header" in run("predict model.json data.csv")[2]


@pytest.mark.parametrize(
    ("command", "needed", "slow"),
    [
        ("--help", "click", {"numpy", "polars"}),
        # Before 1.10, scikit-learn's base imports most of these itself.
        (
            FIT,
            "sklearn.base",
            {"matplotlib", "pandas", "scipy.optimize", "scipy.special", "scipy.stats"},
        ),
    ],
)
def test_a_command_imports_nothing_slow_that_it_does_not_use(command, needed, slow, run):
    write(clean())
    code = (
        f"import sys, {needed}; slow = {slow} - sys.modules.keys(); import stagewise.__main__; "
        "sys.exit(list(slow & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", code, *command.split()], check=True)


def test_runs_as_a_program():
    ended = subprocess.run(
        [sys.executable, "-m", "stagewise", "fit", "absent.csv"], capture_output=True, check=False
    )
    assert (ended.returncode, ended.stdout, ended.stderr.count(b"\n")) == (2, b"", 1)
