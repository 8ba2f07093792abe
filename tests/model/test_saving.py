"""Saving, loading, pickling, warm starts and checkpoints."""

import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from derived_models import fit_every_kind
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from tables import METHODS, assert_same_trees, estimator, make_mixed, make_table, raw

import stagewise
from stagewise import Checkpoint, load
from stagewise.model.file import VERSION, read_file, write_file
from stagewise.model.packing import pack, unpack

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@pytest.fixture
def saved(path):
    estimator(3, n_estimators=2).fit(*make_mixed(n_classes=3)).save(path)
    return path


def read_default_rows(version=3):
    # Some versions of pandas' own parser miss the last bit.
    return pd.read_csv(SAVED / f"version{version}_default.csv", engine="pyarrow")


def follow(content, trail):
    return functools.reduce(lambda holder, key: holder[key], trail, content)


def change_array(entry, index, value):
    array = unpack(entry)
    array[index] = value
    entry.clear()
    entry.update(pack(array))


def spoil_each_field(original, path, start=()):
    """Write the model again and again, each time with nonsense in one field below `start`."""

    def places(value, trail):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(min(len(value), 3)):
                yield (*trail, key)
                yield from places(value[key], (*trail, key))

    content = read_file(original)[0]
    for *trail, last in list(places(follow(content, start), start)):
        holder = follow(content, trail)
        right = holder[last]
        for nonsense in None, -7, "":
            holder[last] = nonsense
            yield write_file(path, content)
        holder[last] = right


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_the_whole_estimator_comes_back(n_classes, method, path):
    X, y = make_mixed(n_classes=n_classes)
    X = X.rename(columns={"size": 'a "b"\n<$日本>'}).assign(edge=[-np.inf, np.nan, np.inf] * 1000)
    X["big"] = 2**60 + (y > 0)
    model = estimator(
        n_classes, method=method, categorical_features=["edge"], max_features=0.8
    ).fit(X, y)
    model.save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    joblib.dump(model, path.with_suffix(".joblib"))
    for copy in (
        load(path),
        pickle.loads(pickle.dumps(model)),
        joblib.load(path.with_suffix(".joblib"), "r"),
    ):
        assert type(copy) is type(model)
        assert copy.get_params() == model.get_params()
        assert_same_trees(copy, model)
        assert_array_equal(raw(copy, X), raw(model, X))
        assert copy.relative_influence() == model.relative_influence()
        assert vars(copy).keys() == vars(model).keys()
        for name in "params_", "train_loss_", "feature_names_in_", "best_iteration_":
            assert_equal(getattr(copy, name), getattr(model, name))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é", "longer"]),
        np.array(["1", "NA"], object),
        np.array([False, True]),
        np.array([3, 200], np.uint8),
        np.array([2**60, 2**60 + 1]),
        np.array([-1.0, 1.0], np.float32),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_keep_their_type(labels, path):
    estimator(2).fit([[0], [1]] * 5, np.tile(labels, 5)).save(path)
    assert_array_equal(load(path).predict([[0], [1]]), labels, strict=True)


def test_numbered_names_offsets_and_random_states_survive(path):
    X, y = make_table()
    X = pd.DataFrame(X, columns=[3, ("a", 1), 2.5, "b", 0])
    model = estimator(random_state=np.random.RandomState(0)).fit(X, y, offset=y / 2)
    model.save(path)
    assert_array_equal(load(path).predict(X.iloc[:, ::-1], offset=y), model.predict(X, offset=y))
    with pytest.raises(ValueError, match="fitted with an offset"):
        load(path).predict(X)


def test_an_arrays_type_is_kept_and_checked(path):
    X, y = make_table()
    estimator().fit(X.astype(np.float32), y).save(path)
    assert load(path).schema_.array_type == "float32"
    content = read_file(path)[0]
    del content["schema"]["array_type"]
    write_file(path, content)
    assert load(path).schema_.array_type is None
    content["schema"]["array_type"] = "complex128"
    write_file(path, content)
    with pytest.raises(ValueError, match="array type"):
        load(path)


@pytest.mark.parametrize("version", [1, 2])
def test_formats_from_before_the_first_release_are_refused(version, saved):
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"version": version}))
    with pytest.raises(ValueError, match=f"version {version}, from before the first release"):
        load(saved)


@pytest.mark.parametrize("version", range(3, VERSION + 1))
def test_a_default_model_of_each_format_keeps_its_predictions(version, path):
    rows, model = read_default_rows(version), load(SAVED / f"version{version}_default.json")
    assert read_file(SAVED / f"version{version}_default.json")[1] == version
    assert {one.kind for one in model.schema_.derived} == {"sum", "ratio", "lookup"}
    model.save(path)
    for copy in model, load(path):
        expected = rows[copy.classes_]
        assert_array_equal(copy.decision_function(rows), expected)
        singly = [copy.decision_function(row)[0] for row in rows.to_dict("records")]
        assert_array_equal(singly, expected)


def test_limits_and_rounded_keys_are_saved(path):
    model, _, rows = fit_every_kind()
    model.save(path)
    expected = model.predict(rows)
    for copy in load(path), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(rows), expected)


@pytest.mark.parametrize(
    ("number", "field", "value"),
    [(0, "limits", np.nan), (0, "limits", 1e9), (-1, "limits", 0), (-1, "keys", 1e300)],
)
def test_broken_derived_inputs_are_refused(number, field, value, path):
    fit_every_kind()[0].save(path)
    content = read_file(path)[0]
    change_array(content["schema"]["derived"][number][field], 0, value)
    write_file(path, content)
    with pytest.raises(ValueError, match=f"not a valid model.*{field}"):
        load(path)


def test_format_version_3_still_opens():
    rows = pd.read_csv(SAVED / "version3.csv")
    model, exposure = load(SAVED / "version3.json"), rows["exposure"]
    assert_allclose(model.predict(rows, exposure=exposure), rows["mean"], rtol=1e-12)
    bounds = model.predict_interval(rows, 0.8, exposure=exposure)
    assert_allclose(bounds, rows[["low", "high"]], rtol=1e-12)


def test_an_earlier_version_can_be_calibrated(path):
    rows, model = read_default_rows(), load(SAVED / "version3_default.json")
    model.calibrate(rows, np.roll(model.predict(rows), 1)).save(path)
    assert_array_equal(load(path).predict_set(rows, 0.8), model.predict_set(rows, 0.8))


def test_other_line_ends_and_layouts_load(saved):
    expected, text = load(saved), saved.read_text()
    for variant in text, json.dumps(json.loads(text), indent=2, ensure_ascii=False):
        saved.write_bytes(variant.replace("\n", "\r\n").encode("utf-8-sig"))
        assert_same_trees(load(saved), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "not a stagewise model"),
        (lambda text: "[1]", "not a stagewise model"),
        (lambda text: '{"trees": 1}', "not a stagewise model"),
        (lambda text: '{"learner": 1}', "not a valid XGBoost model"),
        (lambda text: '{"a":' * 100_000, "damaged"),
        (lambda text: text.replace('"shop 1"', '"shop X"'), "checksum"),
        (lambda text: text.replace('"version": ', '"version": 9'), "version 9.*Upgrade"),
    ],
)
def test_damaged_files_are_refused(damage, message, saved):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(ValueError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("left", 0, 10**6),
        ("left", 0, -2),
        ("is_split", 0, False),
        ("is_split", -1, True),
        ("left", 1, 1),
        ("left", 0, 3),
        ("column", 0, 99),
        ("column", 0, -1),
        ("cut", 0, 10**6),
        ("value", -1, np.nan),
        ("tree_starts", 1, 0),
        ("tree_starts", 1, -(10**15)),
        ("tree_starts", -1, 10**9),
    ],
)
def test_broken_trees_are_refused_even_with_a_right_checksum(field, index, value, saved):
    content = read_file(saved)[0]
    change_array(content["forest"][field], index, value)
    write_file(saved, content)
    with pytest.raises(ValueError, match="not a valid model"):
        load(saved)


@pytest.mark.parametrize(
    ("trail", "index", "value"),
    [
        (("spread", "forest", "left"), 0, 10**6),
        (("spread", "forest", "column"), 0, 99),
        (("spread", "forest", "cut"), 0, 10**6),
        (("spread", "inputs"), 0, 99),
        (("spread", "inputs"), -1, 0),
        (("edges",), 0, np.nan),
        (("bands", 0, "values"), 0, np.inf),
        (("bands", 0, "values"), 3, np.nan),
        (("bands", 0, "weights"), 0, 0),
    ],
)
def test_broken_calibrations_are_refused(trail, index, value, path):
    load(SAVED / "version3.json").save(path)
    content = read_file(path)[0]
    change_array(follow(content["calibration"]["errors"][0], trail), index, value)
    write_file(path, content)
    with pytest.raises(ValueError, match="not a valid model"):
        load(path)


def test_no_wrong_field_of_a_calibration_gets_past_loading(path):
    rows, refused = pd.read_csv(SAVED / "version3.csv"), 0
    load(SAVED / "version3.json").save(path)
    for _ in spoil_each_field(path, path, ("calibration",)):
        try:
            model = load(path)
        except ValueError:
            refused += 1
        else:
            assert np.isfinite(model.predict_interval(rows, exposure=rows["exposure"])).all()
    assert refused > 150


@pytest.mark.parametrize("is_blend", [False, True])
def test_no_wrong_field_gets_past_loading(saved, is_blend):
    """Each field in turn is replaced by nonsense: the file is refused, or the model still works."""
    X, refused = make_mixed(40)[0], 0
    if is_blend:
        X = read_default_rows()
        load(SAVED / "version3_default.json").save(saved)
    for _ in spoil_each_field(saved, saved):
        try:
            assert np.isfinite(load(saved).predict_proba(X)).all()
        except ValueError:
            refused += 1
    assert refused > 150


def test_a_file_that_claims_too_many_classes_is_refused(saved):
    content, _ = read_file(saved)
    write_file(saved, content | {"classes": {"type": "int64", "labels": [*range(10_001)]}})
    with pytest.raises(ValueError, match="from 2 to 10,000 classes"):
        load(saved)


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    before = saved.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        estimator().fit(*make_table()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_warm_start_resumes_exactly(n_classes, method, path):
    X, y = make_mixed(n_classes=n_classes)
    weights = np.arange(len(y)) % 4 / 2
    params = {"method": method, "subsample": 0.6, "max_features": 0.5}
    estimator(n_classes, n_estimators=5, **params).fit(X, y, weights).save(path)
    resumed = (
        load(path).set_params(warm_start=True, n_estimators=10).fit(X.iloc[:, ::-1], y, weights)
    )
    unbroken = estimator(n_classes, n_estimators=10, **params).fit(X, y, weights)
    assert_same_trees(resumed, unbroken)
    assert_array_equal(resumed.train_loss_, unbroken.train_loss_)


def test_a_warm_start_takes_new_rows_unless_statistics_would_leak():
    (X, y), (new, new_y) = make_mixed(), make_mixed(seed=1)
    with pytest.raises(ValueError, match=r"same rows.*'shop'"):
        estimator(warm_start=True).fit(X, y).set_params(n_estimators=9).fit(new, new_y)
    model = estimator(warm_start=True).fit(X.drop(columns="shop"), y)
    before = model.predict(new)
    model.set_params(n_estimators=20).fit(new, new_y)
    assert_array_equal(model.predict(new, n_trees=8), before)
    assert model.train_loss_[-1] == pytest.approx(np.mean((model.predict(new) - new_y) ** 2))


@pytest.mark.parametrize(
    ("change", "labels", "message"),
    [
        ({"n_estimators": 3}, 0, "at least the 8"),
        ({"loss": "hinge"}, 0, "same loss"),
        ({}, 1, "same classes"),
    ],
)
def test_a_warm_start_needs_the_same_task(change, labels, message):
    X, y = make_table(n_classes=2)
    with pytest.raises(ValueError, match=message):
        estimator(2, warm_start=True).fit(X, y).set_params(**change).fit(X, y + labels)


def test_callbacks_see_each_round_and_can_stop():
    seen = []

    def watch(progress):
        seen.append((progress.round, progress.train_loss, progress.snapshot().n_estimators_))
        return progress.round == 3

    model = estimator().fit(*make_table(), callbacks=[watch])
    assert seen == [(number, loss, number) for number, loss in enumerate(model.train_loss_, 1)]
    assert model.n_estimators_ == 3


def test_a_killed_fit_goes_on_from_its_checkpoint(path):
    code = f"""
import os, stagewise, tables
die = lambda progress: progress.round == 8 and os._exit(9)
model = tables.estimator(n_estimators=12, subsample=0.5, random_state=None)
model.fit(*tables.make_mixed(), callbacks=[stagewise.Checkpoint({str(path)!r}, every=3), die])
"""
    assert (
        subprocess.run(
            [sys.executable, "-c", code], cwd=SAVED.parent / "support", check=False
        ).returncode
        == 9
    )
    model = stagewise.load(path)
    assert model.n_estimators_ == 6
    model.set_params(warm_start=True).fit(*make_mixed(), callbacks=[Checkpoint(path)])
    seed = model.params_["random_state"]
    assert_same_trees(
        load(path), estimator(n_estimators=12, subsample=0.5, random_state=seed).fit(*make_mixed())
    )
