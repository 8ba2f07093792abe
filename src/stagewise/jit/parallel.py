"""Compiles one kernel in a second process while this one compiles another.

Numba holds a lock and the GIL, so a thread would gain nothing. The kernel comes back through the
compile cache. If anything goes wrong, it is missing there, and this process compiles it as usual.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from stagewise.jit.cache import can_store
from stagewise.jit.compiler import Kernel, compiling


@contextlib.contextmanager
def compiling_aside(function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """Have a kernel compiled for the types of `arguments`, by the end of the block."""
    kernel = cast("Kernel", function)
    signature = tuple(map(kernel.typeof_pyval, arguments))
    if kernel.is_cached(signature) or not can_store() or (process := _start_python()) is None:
        yield
        return
    with process:
        try:
            with contextlib.suppress(OSError), cast("BinaryIO", process.stdin) as pipe:
                pickle.dump((kernel.py_func.__module__, kernel.py_func.__name__, signature), pipe)
            yield
            with compiling():
                process.wait()
        finally:
            process.kill()


def _start_python() -> "subprocess.Popen[bytes] | None":
    # In a frozen or embedded program, the executable is the application itself.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return None
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    quiet: dict[str, Any] = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **quiet)
    except OSError:
        return None


def _serve() -> None:
    module, name, signature = pickle.load(sys.stdin.buffer)
    getattr(importlib.import_module(module), name).compile(signature)
    os._exit(0)  # Freeing the compiler's objects would keep the other process waiting.
