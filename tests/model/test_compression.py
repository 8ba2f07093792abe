"""Compressed arrays, derived nodes and the rounding of large default models."""

import base64
import json
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tables import assert_same_trees, estimator, make_table, raw

from stagewise import load
from stagewise.auto import assembly
from stagewise.model.file import read_file, write_file
from stagewise.model.forest import MOST_LEVELS, NODE_FIELDS
from stagewise.model.packing import pack, unpack
from stagewise.model.rounding import round_forest

RANDOM = np.random.default_rng(0)
ODD = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 5e-324, 1e308]
ARRAYS = {
    "empty": np.empty(0),
    "short": np.array(ODD),
    "noise": RANDOM.normal(size=999),
    "repeats": RANDOM.choice(ODD, 999),
    "sorted": np.sort(RANDOM.normal(size=999)),
    "flags": RANDOM.random(999) < 0.5,
    "sorted flags": np.arange(999) > 5,
    "extremes": RANDOM.choice([-(2**63), 2**63 - 1, 0], 99),
    "large": np.sort(RANDOM.integers(2**64, size=99, dtype=np.uint64)),
    "strided": RANDOM.integers(-5, 5, (40, 30), np.int32).T[::2],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def read_as_documented(entry):
    """Follow docs/model-format.md, in plain Python."""
    if "base64" in entry:
        return np.frombuffer(base64.b64decode(entry["base64"]), entry["type"])
    data, length = zlib.decompress(base64.b64decode(entry["zlib"])), entry["length"]
    words, width = (
        [int.from_bytes(data[at::length], "little") for at in range(length)],
        len(data) // length,
    )
    for at in range(1, length if entry.get("delta") else 0):
        words[at] = (words[at - 1] + words[at]) % 256**width
    if "dictionary" in entry:
        return read_as_documented(entry["dictionary"])[words]
    return np.frombuffer(b"".join(word.to_bytes(width, "little") for word in words), entry["type"])


@pytest.mark.parametrize("name", ARRAYS)
def test_every_bit_of_an_array_comes_back(name):
    entry = json.loads(json.dumps(pack(array := ARRAYS[name])))
    for copy in unpack(entry), read_as_documented(entry):
        assert (copy.dtype, copy.tobytes()) == (array.dtype, array.tobytes())


def test_a_damaged_stream_is_refused():
    entry = pack(ARRAYS["noise"])
    data = base64.b64decode(entry["zlib"])
    streams = data[:-1], data[:50], data[:50] + bytes([data[50] ^ 1]) + data[51:], b""
    changes = [{"zlib": base64.b64encode(one).decode()} for one in streams]
    for change in *changes, *({"length": one} for one in (998, 1000, -1, 0, 999.0, 10**30)):
        with pytest.raises(ValueError, match="an array"):
            unpack(entry | change)


def test_no_more_is_inflated_than_a_file_declares_and_the_limit_allows(path):
    stream = base64.b64encode(zlib.compress(bytes(2**24))).decode()
    tracemalloc.start()
    with pytest.raises(ValueError, match="length is wrong"):
        unpack({"type": "float64", "length": 99, "zlib": stream})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    estimator().fit(*make_table()).save(path)
    content = read_file(path)[0]
    content["forest"]["gain"]["length"] = 2 * 10**9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagewise.model.file.MAX_FILE_BYTES", 10**12)
        write_file(path, content)
    with pytest.raises(ValueError, match=r"would take 16,000,.* the limit"):
        load(path)


def test_a_tree_that_is_deep_or_not_in_level_order_comes_back(path):
    X = np.arange(MOST_LEVELS + 50.0)[:, np.newaxis]
    model = estimator(n_estimators=1, method="friedman", max_depth=None)
    model.fit(X, np.arange(len(X)) % 2, 1 + X[:, 0] / 7).save(path)
    assert len(model.forest_.list_levels()) == MOST_LEVELS
    assert_same_trees(load(path), model)

    X, y = make_table()
    model = estimator(n_estimators=1, max_depth=2).fit(X, y)
    expected, order = model.predict(X), [0, 1, 2, 5, 6, 3, 4]
    nodes = {name: getattr(model.forest_, name)[order] for name in NODE_FIELDS}
    nodes["left"][1:3] = 5, 3
    model._adopt(replace(model._model, forest=replace(model.forest_, **nodes))).save(path)
    assert_same_trees(load(path), model)
    assert_array_equal(load(path).predict(X), expected)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_large_default_model_is_short_and_as_good_as_unrounded(n_classes, path, monkeypatch):
    (X, y), weights = make_table(1500, n_classes=n_classes), RANDOM.uniform(1, 2, 1000)
    model = estimator(
        n_classes, n_estimators="auto", cv=3, learning_rate=0.1, n_jobs=1, random_state=0
    )
    model.fit(X[:1000], y[:1000], weights).save(path)
    forest, scores = model.forest_, raw(model, X[1000:])
    assert path.stat().st_size < 7 * len(forest.left) + 2 * forest.value.size
    assert_same_trees(load(path), model)
    assert_array_equal(raw(load(path), X[1000:]), scores)
    monkeypatch.setattr(assembly, "_MOST_EXACT_VALUES", np.inf)
    exact = raw(model.fit(X[:1000], y[:1000], weights), X[1000:])
    assert 0 < np.abs(scores - exact).max() < 2e-3 * exact.std()


def test_rounding_keeps_constraints_and_follows_each_targets_unit():
    X, y = make_table()
    units, model = np.array([1e-9, 1e9]), estimator(n_estimators=50, monotonic_cst=[1, 0, 0, 0, 0])
    exact = model.fit(X, y[:, np.newaxis] * units).predict(X) / units
    model._adopt(replace(model._model, forest=round_forest(model.forest_)))
    rounded = model.predict(X) / units
    assert_allclose(rounded, exact, atol=2e-3)
    assert_allclose(rounded[:, 0], rounded[:, 1], atol=1e-4)
    assert (model.predict(X + np.array([0.1, 0, 0, 0, 0])) / units >= rounded).all()
