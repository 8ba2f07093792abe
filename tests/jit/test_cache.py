"""The compile cache, seen from new processes."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tables import estimator, make_mixed

import stagewise
from stagewise.jit import cache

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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache for this process, which has not yet tidied it or marked it used."""
    folder = tmp_path / "stagewise" / ("0" * 16)
    monkeypatch.setattr(cache, "cache_folder", lambda: folder)
    cache._remove_unused.cache_clear()
    return folder


def test_damage_to_any_byte_is_a_miss(folder):
    cache.write_entry("key", b"machine code")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    assert cache.read_entry("key") == b"machine code"
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole * 2:
            path.write_bytes(damaged)
            assert cache.read_entry("key") is None


def test_another_kernels_file_is_a_miss(folder):
    for key in "first", "second":
        cache.write_entry(key, key.encode())
    shutil.copy(cache._path("first"), cache._path("second"))
    assert (cache.read_entry("first"), cache.read_entry("second")) == (b"first", None)


def test_a_damaged_kernel_is_compiled_and_stored_again(tmp_path):
    run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    for path in tmp_path.glob("*/*/*"):
        path.write_bytes(path.read_bytes()[:1024] + bytes(1024) + path.read_bytes()[2048:])
    first, second = (run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "4.0\n"
    assert "compiling" in first.stderr
    assert not second.stderr


def test_writers_that_overlap_keep_their_own_entries(folder, monkeypatch):
    def replace_after_another_writer(*paths):
        monkeypatch.setattr(os, "replace", replace)
        cache.write_entry("float32", b"single")
        replace(*paths)

    replace = os.replace
    monkeypatch.setattr(os, "replace", replace_after_another_writer)
    cache.write_entry("float64", b"double")
    assert (cache.read_entry("float32"), cache.read_entry("float64")) == (b"single", b"double")


def test_a_full_disk_stores_nothing(folder, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    cache.write_entry("key", b"code")
    assert not list(folder.iterdir())


def test_a_folder_that_vanishes_is_made_again(folder):
    cache.write_entry("key", b"code")
    shutil.rmtree(folder.parent)
    assert cache.read_entry("key") is None
    cache.write_entry("key", b"code")
    assert cache.read_entry("key") == b"code"


def test_only_folders_unused_for_a_month_are_removed(folder):
    for name, days in ("a" * 16, 31), ("b" * 16, 29), ("notes", 99), (folder.name, 99):
        (folder.parent / name).mkdir(parents=True)
        os.utime(folder.parent / name, (time.time() - days * 24 * 3600,) * 2)
    cache.write_entry("key", b"code")
    assert {path.name for path in folder.parent.iterdir()} == {"b" * 16, "notes", folder.name}
    os.utime(folder, (0, 0))
    cache.read_entry("key")
    assert folder.stat().st_mtime > 0


def test_only_entries_unused_for_a_month_are_removed(folder):
    for key in "read", "forgotten":
        cache.write_entry(key, b"code")
        os.utime(cache._path(key), (0, 0))
    cache.read_entry("read")
    cache._remove_unused.cache_clear()
    cache.write_entry("new", b"code")
    assert set(folder.iterdir()) == {cache._path("read"), cache._path("new")}


def test_nothing_is_stored_once_the_source_has_changed(folder, monkeypatch):
    monkeypatch.setattr(cache, "_source_digest", lambda: "upgraded")
    cache.write_entry("key", b"code")
    assert cache.read_entry("key") is None


@pytest.mark.parametrize("library", ["numba", "llvmlite", "numpy"])
def test_each_version_has_its_own_folder(library, monkeypatch):
    before = cache.cache_folder.__wrapped__()
    monkeypatch.setattr(f"{library}.__version__", "99.0")
    assert cache.cache_folder.__wrapped__() != before


def test_each_processor_has_its_own_entries(tmp_path):
    run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    other = run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert "compiling" in other.stderr
    assert not run("-c", _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)).stderr


def test_the_key_follows_the_code_in_a_zip(tmp_path):
    package = tmp_path / "source" / "stagewise"
    shutil.copytree(Path(stagewise.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    (package / "answer.py").write_text(
        "from stagewise.jit import kernel\n"
        "from stagewise.constant import ANSWER\n"
        "answer = kernel(lambda: ANSWER)\n"
    )
    for answer, compiles in (1, True), (2, True), (1, False):
        (package / "constant.py").write_text(f"ANSWER = {answer}")
        archive = shutil.make_archive(str(tmp_path / "package"), "zip", package.parent)
        code = "from stagewise.answer import answer; print(answer())"
        result = run("-c", code, PYTHONPATH=archive, NUMBA_CACHE_DIR=str(tmp_path))
        assert (int(result.stdout), bool(result.stderr)) == (answer, compiles)


_CALLEE = """
from typing import NamedTuple
import numpy as np
from stagewise.jit import inline
class Pair(NamedTuple):
    low: int
    high: float
TABLE, STEP, UNUSED = np.array([10, 20]), 100, 0
@inline
def gap(pair):
    return pair.high - pair.low + TABLE[1]
"""
_CALLER = """
from stagewise import callee
from stagewise.jit import kernel
answer = kernel(lambda pair: callee.gap(pair) + callee.STEP)
print(answer(callee.Pair(1, 3.0)))
"""


def test_only_a_change_that_a_kernel_can_see_compiles_it_again(tmp_path):
    package = tmp_path / "stagewise"
    shutil.copytree(Path(stagewise.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    places = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for old, new, answer, compiles in [
        ("", "", 122, True),
        ("100, 0", "100, 1  # A comment.\n", 122, False),
        ("100, 0", "200, 0", 222, True),
        ("20]", "30]", 132, True),
        ("- pair.low", "+ pair.low", 124, True),
        ("low: int\n    high: float", "high: int\n    low: float", 118, True),
    ]:
        (package / "callee.py").write_text(_CALLEE.replace(old, new))
        result = run("-Bc", _CALLER, **places)
        assert (float(result.stdout), bool(result.stderr)) == (answer, compiles)


_ASIDE = """
import sys
import numpy as np
from stagewise.jit.parallel import compiling_aside
from stagewise.jit.sums import add_values, new_accumulator
{}
arguments = new_accumulator(), np.array([1.0, 2.0])
with compiling_aside(add_values, *arguments):
    pass
add_values(*arguments)
print(arguments[0].any())
"""


@pytest.mark.parametrize(
    ("change", "compiles_here"),
    [
        ("", False),
        ("sys.frozen = True", True),
        ("sys.executable = '/no/such/python'", True),
        ("import os; os.environ['PYTHONHASHSEED'] = 'invalid'", True),
    ],
    ids=["usual", "frozen", "no interpreter", "broken interpreter"],
)
def test_a_second_process_compiles_if_it_can(change, compiles_here, tmp_path):
    result = run("-c", _ASIDE.format(change), NUMBA_CACHE_DIR=str(tmp_path))
    assert (result.stdout, "compiling" in result.stderr) == ("True\n", compiles_here)


def test_a_terminal_shows_progress_and_is_left_clean(tmp_path):
    watched = "import sys; sys.stderr.isatty = lambda: True"
    shown = run("-c", watched + _SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    *_, count, blank = shown.rstrip("\n").split("\n")  # Reading turns each return into a line.
    assert count.startswith("Compiled ")
    assert blank == " " * len(count)


def test_kernels_are_compiled_even_where_the_jit_is_disabled(tmp_path):
    code = """
import numba
from stagewise.jit import kernel
print(kernel(lambda value: min(abs(value), 3))(-2), type(numba.njit(lambda: 0)).__name__)
"""
    result = run("-c", _SMALL_KERNEL + code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT="1")
    assert result.stdout.split() == ["4.0", "2", "function"]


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
