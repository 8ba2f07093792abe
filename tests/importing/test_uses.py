"""What users do with an imported model: commands, exports, reports and pickles."""

import contextlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from onnx_sessions import assert_agrees, open_session
from originals import LIBRARIES, Original, as_codes, assert_close, make_frame, make_numbers
from sql_engines import Engine

import stagewise
from stagewise import plot

FRAME, Y = make_frame()


@pytest.fixture(scope="module", params=LIBRARIES)
def original(request, tmp_path_factory):
    return Original(request.param, tmp_path_factory.mktemp("original"), FRAME, Y)


def open_engines():
    for engine in map(Engine, ["duckdb", "sqlite", "postgresql"]):
        with contextlib.closing(engine.connection):
            yield engine


def check_exports(model, rows, folder):
    model.to_onnx(folder / "model.onnx")
    assert_agrees(open_session((folder / "model.onnx").read_bytes()), model, rows)
    for engine in open_engines():
        engine.check(model, rows)


def test_exports_read_named_levels(original, tmp_path):
    rows = FRAME[:400].astype({"shop name": object, "town": object, "size": float, "grade": object})
    rows.loc[:30, ["shop name", "town", "size", "grade"]] = "a ", "Town 1", 2, "new"
    check_exports(original.load(feature_names=FRAME.columns), rows, tmp_path)


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"zero_as_missing": True, "objective": "cross_entropy"}),
        ("lightgbm", {}),
        ("xgboost", {}),
    ],
)
def test_exports_read_codes_and_zeros(tmp_path, library, params):
    codes, shares = as_codes(FRAME), 1 / (1 + np.exp(-Y))
    original = Original(library, tmp_path, codes, shares, categories=(1, 2), **params)
    model, rows = original.load(), original.on_thresholds(codes)[:1000]
    model.to_onnx(tmp_path / "model.onnx")
    assert_agrees(open_session((tmp_path / "model.onnx").read_bytes()), model, rows)
    for engine in open_engines():
        engine.store(rows)
        assert_close(engine.predict(model).to_numpy()[:, -1], original.predict(rows))


def test_files_and_pickles_keep_the_rules(original, tmp_path):
    model, rows = original.load(), original.on_thresholds(as_codes(FRAME))
    model.save(tmp_path / "ours.json")
    for again in stagewise.load(tmp_path / "ours.json"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(again.predict(rows), model.predict(rows))
        assert np.array_equal(again.predict(FRAME), model.predict(FRAME))
        assert again.summary() == model.summary()


def test_commands_take_the_file(original, run):
    model, rows = str(original.path), FRAME[:200]
    rows.assign(y=Y[:200]).to_csv("rows.csv", index=False)
    status, printed, _ = run("predict", model, "rows.csv")
    assert status == 0
    assert_close(pd.read_csv(io.StringIO(printed)).prediction.to_numpy(), original.predict(rows))
    assert "Imported from" in run("show", model)[1]
    assert "RMSE" in run("evaluate", model, "rows.csv", "--target", "y", "--by", "grade")[1]
    assert "town" in run("explain", model, "rows.csv")[1]
    assert "SELECT" in run("export", model, "--to", "sql")[1]
    status, _, message = run("drift", model, "rows.csv")
    assert status
    assert "no summary of its training rows" in message


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_file_is_read_as_pandas_read_it_for_training(library, run, tmp_path):
    random = np.random.default_rng(0)
    jobs, flags = random.choice(["clerk", "cook", "007"], 300), random.random(300) < 0.5
    lines = [f"{flag}, {job}, {at}" for at, (job, flag) in enumerate(zip(jobs, flags, strict=True))]
    Path("rows.csv").write_text("\n".join(["flag, job title, number", *lines]))
    frame = pd.read_csv("rows.csv").astype({" job title": "category"})
    original = Original(
        library, tmp_path, frame, (jobs == "cook") + flags / 2 + frame[" number"] / 99
    )
    status, printed, message = run("predict", str(original.path), "rows.csv")
    assert (status, message) == (0, "")
    assert_close(pd.read_csv(io.StringIO(printed)).prediction.to_numpy(), original.predict(frame))


def test_the_report_says_where_the_model_is_from(original, tmp_path):
    page = tmp_path / "report.html"
    stagewise.write_report(original.load(), FRAME[:200], Y[:200], path=page, columns=["grade"])
    text = page.read_text("utf-8").lower()
    assert f"fitted with {original.library}" in text
    assert "learning curve" not in text
    with pytest.raises(ValueError, match="no learning curve"):
        plot.learning_curve(original.load())


def test_rules_name_the_levels_that_take_each_branch(tmp_path):
    frame = FRAME[["town"]]
    original = Original("xgboost", tmp_path, frame, Y, rounds=1, max_depth=1)
    table, predictions = original.load().tree_table(), original.predict(frame)
    assert table["rows"].null_count() == 3
    for rule, value in zip(table["rule"][1:], table["value"][1:], strict=True):
        levels = [one for one in frame.town.cat.categories if repr(one) in rule]
        is_there = frame.town.isin(levels) | (frame.town.isna() & ("missing" in rule))
        assert np.array_equal(is_there, np.isclose(predictions, Y.mean() + value, atol=1e-6))


def test_dependence_is_the_same_for_codes_and_levels(original):
    model = original.load()
    by_code, by_level = (model.partial_dependence(X, "size") for X in (as_codes(FRAME), FRAME))
    assert np.array_equal(by_code[-1], by_level[-1])


def test_neither_library_is_imported(tmp_path):
    paths = [str(Original(one, tmp_path, *make_numbers(), rounds=1).path) for one in LIBRARIES]
    code = f"""
import sys
sys.modules.update(lightgbm=None, xgboost=None)
import stagewise
print([stagewise.load(path).n_estimators_ for path in {paths!r}])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[1, 1]"


def test_an_update_starts_from_the_imported_trees_and_keeps_their_file(original, run):
    FRAME.assign(y=Y + FRAME["unit price"] ** 2).to_csv("rows.csv", index=False)
    command = "update", str(original.path), "rows.csv", "--target", "y"
    assert "--out" in run(*command)[2]
    resumed = "--n-estimators", "20", "--warm-start", "--out", str(original.path)
    assert "cannot read" in run("fit", "rows.csv", "--target", "y", *resumed)[2]
    assert run(*command, "--out", "new.json")[0] == 0
    updated, codes = stagewise.load("new.json"), original.on_thresholds(as_codes(FRAME))
    assert updated.last_update_.is_applied
    assert_close(updated.predict(codes, n_trees=8), original.predict(codes))
