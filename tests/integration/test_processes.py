"""Forks, Ctrl-C and kills, each at its worst moment, and limits on threads."""

import os
import signal
import subprocess
import sys

import pytest
from threadpoolctl import threadpool_limits

from stagewise.files import replacing
from stagewise.threads import usable_threads

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")

_START = """
import os, signal, sys, threading, time
import numpy as np
from stagewise.jit import address_of, compiler, kernel, routine
from stagewise.threads import Threads
signal.signal(signal.SIGINT, signal.default_int_handler)

@routine
def double(value):
    return 2 * value

@kernel
def quadruple(value):
    return double(double(value))

def before(owner, name, action):
    "Have the next call of a method start with `action`."
    method = getattr(owner, name)
    def once(*arguments):
        setattr(owner, name, method)
        action()
        return method(*arguments)
    setattr(owner, name, once)

def ctrl_c(*arguments):
    signal.raise_signal(signal.SIGINT)
"""


@pytest.fixture
def run(tmp_path):
    """Run code in a new process with an empty cache, and return the words that it prints."""

    def run(code, **variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        environment.pop("OMP_NUM_THREADS", None)
        result = subprocess.run(
            [sys.executable, "-c", code],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        assert "Exception ignored" not in result.stderr
        return result.stdout.split()

    return run


@posix
@pytest.mark.parametrize(
    "busy",
    [
        "before(compiler._Library, 'finalize', pause); quadruple(1)",
        "with llvmlite.binding.ffi.lib._lock: pause()",
        "stagewise._HOMES['slow'] = 'slow'; stagewise.slow",
    ],
    ids=["compiling", "in LLVM", "importing"],
)
def test_fork_while_another_thread_holds_a_lock(run, tmp_path, busy):
    (tmp_path / "slow.py").write_text("import __main__; __main__.pause(); slow = 1")
    code = f"""
import llvmlite, stagewise
stagewise.__path__.append(".")
paused = threading.Event()
def pause():
    paused.set()
    time.sleep(0.5)
def work():
    {busy}
threading.Thread(target=work).start()
paused.wait()
if os.fork() == 0:
    signal.alarm(120)
    import stagewise.slow
    with Threads(2) as threads:
        print(*threads.map(lambda item, worker: quadruple(item), [1, 2.0]), flush=True)
    os._exit(0)
print(os.wait()[1], quadruple(3))
"""
    assert run(_START + code) == ["4", "8.0", "0", "12"]


@posix
def test_fork_while_another_thread_fills_a_cached_property(run):
    code = """
import functools, stagewise.partitions
class Slow:
    @functools.cached_property
    def value(self):
        paused.set()
        return os.getpid() != parent or forked.wait()
stagewise.partitions.Slow, parent = Slow, os.getpid()
paused, forked = threading.Event(), threading.Event()
threading.Thread(target=lambda: Slow().value).start()
paused.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if Slow().value else 1)
forked.set()
print(os.wait()[1])
"""
    assert run(_START + code) == ["0"]


@pytest.mark.parametrize(
    "moment",
    [
        "before(compiler._RoutineCompiler, 'define_pipelines', ctrl_c)",
        "before(compiler._Library, '_optimize_final_module', ctrl_c)",
        "before(compiler._DiskCache, 'save_overload', ctrl_c)",
        "before(quadruple.targetctx.codegen()._engine._ee, '_find_module_ptr', ctrl_c)",
        "before(llvmlite.binding.ffi._LLVMLock, '__exit__', ctrl_c)",
    ],
    ids=["typing", "optimising", "saving", "emitting", "unlocking"],
)
def test_ctrl_c_while_compiling(run, moment):
    code = f"""
import llvmlite
kernel(lambda: 0)()
{moment}
try:
    quadruple(1)
except KeyboardInterrupt:
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
with Threads(2) as threads:
    print(*threads.map(lambda item, worker: quadruple(item), [1, 2.0]))
"""
    assert run(_START + code) == ["interrupted", "True", "4", "8.0"]


def test_an_interrupted_compiler_leaves_no_finaliser_to_drop_the_next_ctrl_c(run):
    code = """
import gc, llvmlite
before(compiler._RoutineCompiler, "define_pipelines", ctrl_c)
try:
    quadruple(1)
except KeyboardInterrupt:
    print("interrupted")
finalised = []
before(llvmlite.binding.ffi.ObjectRef, "__del__", lambda: finalised.append(1))
gc.collect()
print(len(finalised))
"""
    assert run(_START + code) == ["interrupted", "0"]


def test_a_handler_that_does_not_raise_lets_compiling_finish(run):
    code = """
signal.signal(signal.SIGINT, lambda *_: print("noted"))
before(compiler._RoutineCompiler, "define_pipelines", ctrl_c)
print(quadruple(1))
"""
    assert run(_START + code) == ["noted", "4"]


def test_ctrl_c_stops_a_helper_that_is_compiling(run):
    code = """
started = threading.Event()
def pause():
    started.set()
    threads._stopped.wait()
before(compiler._RoutineCompiler, "define_pipelines", pause)
def job(item, worker):
    quadruple(1) if worker else (started.wait(), ctrl_c())
try:
    with Threads(2) as threads:
        threads.map(job, range(2))
except KeyboardInterrupt:
    print(len(quadruple.overloads), threading.active_count(), quadruple(1))
"""
    assert run(_START + code) == ["0", "1", "4"]


@posix
def test_compiling_keeps_the_native_handler_of_polars(run):
    code = """
import ctypes, polars
native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
polars.select(1)
earlier = native_handler(signal.SIGINT)
print(quadruple(1), native_handler(signal.SIGINT) == earlier)
"""
    assert run(_START + code) == ["4", "True"]


@posix
def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    path = tmp_path / "model.json"
    code = f"""
import os, signal
from stagewise.files import replacing
with replacing({str(path)!r}):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    assert [left.suffix for left in tmp_path.iterdir()] == [".partial"]
    with replacing(path) as stream:
        stream.write(b"whole")
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_leaves_one_in_progress_alone(tmp_path):
    path = tmp_path / "model.json"
    with replacing(path) as slow:
        slow.write(b"slow")
        with replacing(path) as quick:
            quick.write(b"quick")
        assert path.read_bytes() == b"quick"
    assert {left: left.read_bytes() for left in tmp_path.iterdir()} == {path: b"slow"}


@pytest.mark.parametrize(("user_api", "expected"), [(None, 3), ("openmp", 3), ("blas", 8)])
def test_threadpool_limits(monkeypatch, user_api, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with threadpool_limits(3, user_api):
        with threadpool_limits(1):
            assert [usable_threads(None), usable_threads(5)] == [1, 5]
        assert usable_threads(None) == expected
    assert usable_threads(None) == 8


@pytest.mark.parametrize(
    ("first", "variables", "expected"),
    [("distributed", {"MKL_NUM_THREADS": "4"}, "8"), ("stagewise", {"OMP_NUM_THREADS": "1"}, "1")],
)
def test_a_local_cluster_limits_only_its_workers(run, first, variables, expected):
    code = f"""
import {first}, distributed, joblib, numpy, threadpoolctl
def count():
    import joblib
    from stagewise.threads import usable_threads
    joblib.cpu_count = lambda: 8
    return usable_threads(None)
with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
    print(client.submit(count).result())
print(count())
with threadpoolctl.threadpool_limits(1):
    print(count())
"""
    assert run(code, **variables) == ["1", expected, "1"]


def test_joblib_workers_keep_to_their_share(run):
    code = """
import joblib
def count():
    import joblib
    from stagewise.threads import usable_threads
    joblib.cpu_count = lambda: 8
    return usable_threads(None)
with joblib.parallel_config("loky", inner_max_num_threads=3):
    print(*joblib.Parallel(2)(joblib.delayed(count)() for _ in range(2)))
"""
    assert run(code) == ["3", "3"]
