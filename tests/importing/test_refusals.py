"""What cannot be imported is refused by name, and damage gets an ordinary error."""

import json
import re

import numpy as np
import pytest
from originals import LIBRARIES, Original, as_codes, make_frame, make_numbers

import stagewise

X, Y = make_numbers(200)
REPLACEMENTS = (
    "",
    "-1",
    "0",
    "1",
    "7",
    "-9",
    "0.5",
    "99999999999",
    "1e999",
    "NaN",
    "null",
    "[]",
    "x",
)


@pytest.mark.parametrize(
    ("library", "params", "name"),
    [
        ("lightgbm", {"linear_tree": True}, "linear leaves"),
        ("lightgbm", {"reg_sqrt": True}, "reg_sqrt"),
        ("lightgbm", {"objective": "cross_entropy_lambda"}, "cross_entropy_lambda"),
        ("xgboost", {"booster": "gblinear", "max_depth": None}, "gblinear"),
        ("xgboost", {"objective": "survival:cox"}, "survival:cox"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_what_cannot_be_represented_is_named(tmp_path, library, params, name):
    original = Original(library, tmp_path, X, 1 / (1 + np.exp(Y)), rounds=2, **params)
    with pytest.raises(ValueError, match=f"cannot represent .*{name}"):
        original.load()


def test_other_formats_are_named(tmp_path):
    first, second = (Original(library, tmp_path, X, Y, rounds=1).booster for library in LIBRARIES)
    path = tmp_path / "model"
    for content, name in [
        (json.dumps(first.dump_model()).encode(), "LightGBM's JSON dump"),
        (second.save_raw("ubj"), "UBJSON"),
        (f"[{second.get_dump(dump_format='json')[0]}]".encode(), "a dump of XGBoost's trees"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            stagewise.load(path)


@pytest.fixture(params=LIBRARIES)
def small(request, tmp_path):
    frame, y = make_frame(300)
    frame = frame.drop(columns="town")
    return Original(request.param, tmp_path, frame, y, rounds=2, max_depth=3), as_codes(frame)


def test_a_file_that_is_cut_short_is_refused(small):
    path = small[0].path
    content = path.read_bytes().rstrip()
    for size in {*range(0, len(content), 37), *range(len(content) - 130, len(content))}:
        # It could be a whole file from another program, which names no levels.
        if not content[:size].rstrip().endswith((b"end of trees", b"end of parameters")):
            path.write_bytes(content[:size])
            with pytest.raises(ValueError, match=re.escape(str(path))):
                stagewise.load(path)


def test_damage_is_refused_or_leaves_a_sound_model(small):
    (original, rows), random, n_refused = small, np.random.default_rng(0), 0
    text = original.path.read_text()
    numbers = list(re.finditer(r"-?\d[\d.Ee+-]*", text.partition("parameters:")[0]))
    for _ in range(200):
        start, stop = numbers[random.integers(len(numbers))].span()
        original.path.write_text(text[:start] + random.choice(REPLACEMENTS) + text[stop:])
        try:
            model = original.load()
        except ValueError as error:
            n_refused += str(original.path) in str(error) or pytest.fail(str(error))
            continue
        if model.n_features_in_ == rows.shape[1]:
            assert np.isfinite(model.predict(rows)).all()
    assert 50 < n_refused < 200


def test_a_cycle_of_nodes_is_refused(tmp_path):
    original = Original("xgboost", tmp_path, X, Y, rounds=1)
    content = json.loads(original.path.read_text())
    content["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 1
    original.path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="several parents"):
        original.load()
