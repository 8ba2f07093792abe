"""A GPU gives the CPU's model. Where there is none, its kernels run on `emulator`."""

import re
import sys
from importlib.util import find_spec

import emulator
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from tables import make_table

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.backends.cuda.ptx import find_ptx

HAS_GPU = bool(find_spec("cupy")) and __import__("cupy").is_available()
ROWS = 300_000 if HAS_GPU else 1500
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and CuPy")


@pytest.fixture
def same(monkeypatch, tmp_path):
    """Fit on both devices, and require the same file and the same predictions."""
    if not HAS_GPU:
        emulator.emulate(monkeypatch)

    def same(kind, X, y, fit=None, **params):
        params = {"n_estimators": 12 if HAS_GPU else 3, "max_depth": 4} | params
        models = [kind(device=one, **params).fit(X, y, **fit or {}) for one in ("cpu", "cuda")]
        for model in models:
            model.save(tmp_path / model.device)
        assert_array_equal(models[1].forest_.cut, models[0].forest_.cut)
        assert_array_equal(models[1].forest_.value, models[0].forest_.value)
        assert (tmp_path / "cuda").read_bytes() == (tmp_path / "cpu").read_bytes()
        known = {name: fit[name] for name in ("offset", "exposure") if name in (fit or {})}
        assert_array_equal(*(model.predict_raw(X, **known) for model in models))
        return models[1]

    return same


def kind_for(n_classes):
    return GradientBoostingClassifier if n_classes else GradientBoostingRegressor


def with_categories(X, y):
    random = np.random.default_rng(1)
    effect = np.argsort(np.argsort(y)) / len(y) + random.normal(scale=0.2, size=len(y))
    few = pd.Series((effect * 7 % 9).astype(int)).map(lambda code: f"k{code * 5 % 9}")
    many = pd.Series((effect * 40).astype(int)).astype(str)
    frame = pd.DataFrame(X).add_prefix("x")
    return frame.assign(few=few.mask(random.random(len(y)) < 0.1), many=many)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("weights", ["none", "whole", "fractional"])
def test_missing_values_weights_categories_and_sampling(same, n_classes, weights):
    X, y = make_table(ROWS, 18, n_classes, missing=0.1)
    draws = np.random.default_rng(2).random(ROWS)
    given = {"none": None, "whole": np.floor(200 * draws), "fractional": draws}[weights]
    params = {"subsample": 0.7, "max_features": 0.6}
    same(kind_for(n_classes), with_categories(X, y), y, {"sample_weight": given}, **params)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_enough_rows_for_coarse_rounding_in_two_slabs(same, n_classes):
    X, y = make_table(max(ROWS, 66_000), 35, n_classes)
    same(kind_for(n_classes), X, y, n_estimators=20 if HAS_GPU else 1)


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": None, "max_leaf_nodes": 9},
        {"max_depth": None, "n_estimators": 1},
        {"max_depth": 1, "min_samples_leaf": 300, "max_bins": 7},
        {"min_samples_split": 10**7},
        {"monotonic_cst": {0: 1, 2: -1}, "interaction_cst": [[0, 1], [2, 19]]},
        {"method": "friedman", "max_bins": 255, "cv": 2},
    ],
    ids=str,
)
def test_shapes_of_trees(same, params):
    X, y = make_table(ROWS // (1 if HAS_GPU else 2), 20, missing=0.05)
    same(GradientBoostingRegressor, X[:20_000], y[:20_000], **params)


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_losses_with_a_log_link(same, loss):
    X, y = make_table(ROWS, 20)
    same(GradientBoostingRegressor, X, np.exp(y), {"exposure": 1 + abs(X[:, 0])}, loss=loss)


def test_several_outputs(same):
    X, y = make_table(ROWS, 20, 3)
    same(GradientBoostingClassifier, X, y, loss="exponential", class_weight="balanced")
    same(GradientBoostingRegressor, X, X[:, :2] + y[:, np.newaxis])


def test_early_stopping_on_values_that_training_never_had(same):
    X, y = make_table(ROWS, 20, 3)
    X_val, y_val = make_table(500, 20, 3, seed=1, missing=0.3)
    held = {"X_val": X_val, "y_val": y_val}
    model = same(GradientBoostingClassifier, X, y, held, n_estimators=50, n_iter_no_change=2)
    assert model.n_estimators_ < 50


def test_the_default_model(same):
    X, y = make_table(5000 if HAS_GPU else 400, 20, 3, missing=0.05)
    stop = {} if HAS_GPU else {"callbacks": lambda progress: True}
    same(GradientBoostingClassifier, X, y, stop, n_estimators="auto", max_depth=2, cv=2)


def test_awkward_columns(same):
    X, y = make_table(ROWS, 20)
    same(GradientBoostingRegressor, np.asfortranarray(X)[::-2], y[::-2])
    large = pd.DataFrame(X).assign(id=2**60 + np.argsort(np.argsort(y)) // 9).rename(columns=str)
    assert same(GradientBoostingRegressor, large, y).feature_importances_.argmax() == 20


@pytest.mark.skipif(not find_spec("polars"), reason="needs Polars")
def test_a_file_that_is_read_in_batches(same, tmp_path, monkeypatch):
    import polars

    X, y = make_table(ROWS, 20, missing=0.1)
    with_categories(X, y).to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(stagewise.data.scans, "MOST_CELLS_HELD", 0)
    monkeypatch.setattr(stagewise.data.scans, "_BATCH_CELLS", 5 * ROWS)
    same(GradientBoostingRegressor, polars.scan_parquet(tmp_path / "rows.parquet"), y)


def test_a_warm_start_on_the_other_device_and_a_saved_model(same, tmp_path):
    X, y = make_table(ROWS, 20)
    whole = same(GradientBoostingRegressor, X, y, n_estimators=4)
    model = GradientBoostingRegressor(n_estimators=2, max_depth=4, warm_start=True).fit(X, y)
    model.set_params(n_estimators=4, device="cuda").fit(X, y).save(tmp_path / "model.json")
    assert_array_equal(model.predict(X, n_trees=3), whole.predict(X, n_trees=3))
    assert stagewise.load(tmp_path / "model.json").device == "cpu"


@pytest.mark.skipif(HAS_GPU, reason="the other tests have run the code itself")
def test_every_kernel_compiles_for_a_gpu_without_fused_rounding(same):
    same(GradientBoostingClassifier, *make_table(300, 20, 3))
    assert len({form[0] for form in emulator.BOUND}) > 10
    for function, kinds, fixed, threads, n_words in emulator.BOUND:
        code = find_ptx(function, kinds, dict(fixed), threads)
        assert f"{function.__name__}_param_0[{8 * n_words}]" in code
        assert ".extern .func" not in code
        assert not re.search(r"\s(add|sub|mul)\.f64", code)  # The driver may fuse only these.


class Absolute(stagewise.Loss):
    def value(self, y, score):
        return abs(score - y)

    def gradient(self, y, score):
        return np.sign(score - y)

    def hessian(self, y, score):
        return np.ones_like(score)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"loss": "huber"}, "loss='huber' cannot"),
        ({"loss": Absolute()}, "custom loss"),
        ({"method": "line_search", "max_bins": 9}, "method='line_search' cannot"),
        ({"method": "friedman"}, "max_bins of at most 255"),
        ({"max_bins": 256}, "max_bins of at most 255"),
        ({}, "sparse"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(params, message):
    X, y = make_table()
    X = X if params else sparse.csr_array(X)
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(device="cuda", **params).fit(X, y)


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[cuda\]"'):
        GradientBoostingRegressor(device="cuda").fit(*make_table())


@needs_gpu
@pytest.mark.parametrize("n_columns", [1, 7, 12, 300])
def test_any_number_of_columns(same, n_columns):
    same(GradientBoostingClassifier, *make_table(80_000, n_columns, 2), max_depth=9)
    same(GradientBoostingRegressor, np.ones((50, n_columns)), np.arange(50.0))


@pytest.mark.parametrize("library", ["cupy", "torch"] if HAS_GPU else ["cupy"])
@pytest.mark.parametrize("precision", ["float32", "float64", "float16", "int64"])
def test_arrays_on_the_gpu_stay_there(same, library, precision, monkeypatch):
    module, fetched = pytest.importorskip(library), []
    move = module.asarray if library == "cupy" else lambda own: module.as_tensor(own).cuda()
    X, y = make_table(1_000_000 if HAS_GPU else ROWS, 20, 2)
    X, weights = (X * 30).astype(precision), np.arange(len(y)) % 3
    expected = GradientBoostingClassifier(n_estimators=5).fit(X, y, weights)
    fetch = stagewise.data.on_gpu.GpuArray.__getitem__

    def count(array, index):
        fetched.append((part := fetch(array, index)).size * (len(array.shape) == 2))
        return part

    monkeypatch.setattr(stagewise.data.on_gpu.GpuArray, "__getitem__", count)
    for moved in move(X), move(X.T.copy()).T:
        model = GradientBoostingClassifier(n_estimators=5, device="cuda")
        model.fit(moved, move(y), move(weights))
        assert_array_equal(model.predict_proba(moved[::2]), expected.predict_proba(X[::2]))
    assert sum(fetched) <= 2 * 2**15 * X.shape[1]
    assert_array_equal(model.shap_values(moved[:50]), expected.shap_values(X[:50]))
    assert model.score(moved, move(y)) == expected.score(X, y)
    assert model.evaluate(moved, move(y)).accuracy == expected.score(X, y)
    with pytest.raises(ValueError, match="X is on a GPU"):
        expected.fit(moved, y)


def test_the_default_model_from_an_array_on_the_gpu(same):
    X, y = make_table(5000 if HAS_GPU else 400, 20)
    X[:, 1] = np.round(X[:, 1] + y)
    params = {"max_depth": 2, "cv": 2, "categorical_features": [1]}
    stop = {} if HAS_GPU else {"callbacks": lambda progress: True}
    expected = GradientBoostingRegressor(**params).fit(X, y, **stop)
    moved = pytest.importorskip("cupy").asarray(X)
    model = GradientBoostingRegressor(device="cuda", **params).fit(moved, y, **stop)
    assert_array_equal(model.predict_interval(moved), expected.predict_interval(X))
    assert_array_equal(model.partial_dependence(moved, 0)[1], expected.partial_dependence(X, 0)[1])


@needs_gpu
def test_too_little_memory_is_an_error_that_frees_what_it_took():
    import cupy

    X, y = make_table(4_000_000, 20)
    GradientBoostingRegressor(n_estimators=1, device="cuda").fit(X[:999], y[:999])
    hoard = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - 250 * 10**6)
    free = cupy.cuda.runtime.memGetInfo()[0]
    with pytest.raises(MemoryError, match="The GPU has too little memory"):
        GradientBoostingRegressor(n_estimators=1, device="cuda").fit(X, y)
    GradientBoostingRegressor(n_estimators=1, device="cuda").fit(X[:500_000], y[:500_000])
    assert cupy.cuda.runtime.memGetInfo()[0] >= free - 10**7
    del hoard
