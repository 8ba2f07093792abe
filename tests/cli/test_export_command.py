"""`stagewise export`, apart from what its queries and graphs compute."""

from pathlib import Path

import pytest
from tables import estimator, make_table


def test_command_writes_onnx_too(run):
    (model := estimator().fit(*make_table(60, 2))).save("model.json")
    model.to_onnx("expected.onnx", n_trees=3)
    assert run("export model.json --to onnx --out model.onnx --n-trees 3")[:2] == (0, "")
    assert Path("model.onnx").read_bytes() == Path("expected.onnx").read_bytes()


def test_command_writes_a_lightgbm_model(run):
    (model := estimator().fit(*make_table(60, 2))).save("model.json")
    model.to_lightgbm("expected.txt", n_trees=3)
    assert run("export model.json --to lightgbm --out model.txt --n-trees 3")[:2] == (0, "")
    assert Path("model.txt").read_bytes() == Path("expected.txt").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--to"),
        ("--to sql --out model.json", "overwrite an input"),
        ("--to sql --out absent/old.sql", "no folder"),
        ("--to sql --out old.sql --n-trees 9", "--n-trees must be"),
        ("--to sql --dialect oracle", "'oracle' is not one of"),
        ("--to onnx", "--out"),
        ("--to lightgbm", "--out"),
        ("--to lightgbm --out model.json", "overwrite an input"),
        ("--to lightgbm --out old.sql --id x", "--id is for --to sql, not lightgbm"),
        ("--to onnx --out old.sql --table data", "--table is for --to sql"),
    ],
)
def test_command_ends_a_mistake_with_one_line(run, flags, message):
    estimator(n_estimators=1).fit({"x": [1, 2]}, [0, 1]).save("model.json")
    Path("old.sql").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, printed, complaint = run(f"export model.json {flags}")
    assert (bool(status), printed, complaint.count("\n")) == (True, "", 1)
    assert message in complaint
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
