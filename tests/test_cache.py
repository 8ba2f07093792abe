"""The compile cache, seen from new processes."""

import os
import subprocess
import sys

from tables import estimator, make_mixed

_SMALL_KERNEL = """
import numpy as np
from stagewise.losses.squared import SquaredError
print(SquaredError().evaluate(np.array([3.0]), np.array([[1.0]]))[0][0])
"""


def run(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=True,
    )


def test_compiling_is_announced_once_and_not_repeated(tmp_path):
    first, second = (run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "4.0\n"
    assert len(first.stderr.splitlines()) == 1
    assert "compiling" in first.stderr
    assert not second.stderr


def test_runs_where_nothing_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path / "file")).stdout == "4.0\n"


def test_runs_without_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    homeless = "import os; os.environ.clear(); os.getuid = lambda: 54321"
    assert run("-c", homeless + _SMALL_KERNEL).stdout == "4.0\n"
    assert not list(tmp_path.iterdir())


def test_after_warmup_nothing_compiles():
    assert "ready" in run("-m", "stagewise", "warmup").stdout
    code = """
import numpy as np
import stagewise
from stagewise import GradientBoostingClassifier
for kind in "float32", "float64", "int64":
    X = (1000 * np.random.default_rng(0).normal(size=(900, 3))).astype(kind)
    for params in {"subsample": 0.5}, {"method": "friedman", "max_depth": None}, {"loss": "hinge"}:
        for y in np.arange(900) % 2, np.arange(900) % 3:
            model = GradientBoostingClassifier(n_estimators=4, **params)
            list(model.fit(X, y, 1.5 + y).staged_predict(X))
            model.predict(X[:1]), model.shap_values(X[:1]), model.shap_values(X)
for max_bins in "auto", None:
    model = GradientBoostingClassifier(max_bins=max_bins, learning_rate=0.5)
    model.fit(X, np.digitize(X.sum(axis=1), [-500, 500])).partial_dependence(X[:9], 0)
y, weights = np.arange(900) % 4 + 1, np.arange(900) // 30 + 1.5
for loss in "absolute_error", "huber", "poisson", "gamma", "tweedie":
    model = stagewise.GradientBoostingRegressor(loss=loss, n_estimators=3, monotonic_cst={0: -1})
    model.fit(X, y, weights).calibrate(X, y).predict_interval(X)
stagewise.GradientBoostingRanker(n_estimators=3).fit(X, y, weights, groups=weights)
for loss in "cox", "aft":
    model = stagewise.GradientBoostingSurvival(loss=loss, n_estimators=3)
    model.fit(X, np.c_[y, y > 1], weights).score(X, np.c_[y, y > 1])
rows = np.arange(1800) % 900
shop, x = rows % 45, X[rows, 0] / 1000
table, y = {"shop": shop.astype(str), "x": x, "z": X[rows, 1]}, np.where(shop % 2, x, -x)
for groups in None, rows // 9:
    model = stagewise.GradientBoostingRegressor(learning_rate=1).fit(table, y, groups=groups)
    model.predict(table), model.shap_values({"shop": "1", "x": 0.5, "z": 1})
"""
    assert not run("-c", code).stderr


def test_serving_needs_no_training_kernel(tmp_path):
    X, y = make_mixed(300, n_classes=3)
    estimator(3, n_estimators="auto", learning_rate=0.5).fit(X, y).save(tmp_path / "model.json")
    X.to_parquet(tmp_path / "rows.parquet")
    code = f"""
import gc, polars, stagewise
from stagewise.jit.compiler import Kernel
model = stagewise.load({str(tmp_path / "model.json")!r})
rows = polars.read_parquet({str(tmp_path / "rows.parquet")!r})
model.predict_proba(rows), model.predict(rows[0]), model.predict_set(rows)
used = [one for one in gc.get_objects() if isinstance(one, Kernel) and one.overloads]
print(*{{one.py_func.__module__.split(".")[1] for one in used}})
"""
    assert set(run("-c", code).stdout.split()) == {"data", "losses", "model"}
