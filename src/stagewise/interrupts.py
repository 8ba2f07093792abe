"""Defers Ctrl-C through code that would lose it or be left broken by it.

Python raises `KeyboardInterrupt` between any two instructions. In a callback from LLVM or in a
finaliser it is dropped, and in a lock that is written in Python it leaves the lock held.
"""

import contextlib
import ctypes
import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TypeVar

Result = TypeVar("Result")


class _ThreadState(threading.local):
    is_deferring = False
    is_interrupted = False
    stopped: threading.Event | None = None


class _Unwind(BaseException):
    """Not an `Exception`, which Numba would remember as a failure to compile."""


_state = _ThreadState()


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Run the handler of any Ctrl-C only when the outermost such block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if _state.is_deferring or not is_main or not callable(handler):
        yield
        return
    try:
        with _keeping_native_handler():
            try:
                signal.signal(signal.SIGINT, lambda *_: setattr(_state, "is_interrupted", True))
                _state.is_deferring = True
                yield
            finally:
                _state.is_deferring = False
                signal.signal(signal.SIGINT, handler)
    finally:
        was_interrupted, _state.is_interrupted = _state.is_interrupted, False
        if was_interrupted:
            handler(signal.SIGINT, sys._getframe())


if sys.platform == "win32":
    _keeping_native_handler = contextlib.nullcontext
else:
    _sigaction = ctypes.CDLL(None).sigaction

    @contextlib.contextmanager
    def _keeping_native_handler() -> Iterator[None]:
        """Polars stops its queries by a handler in front of Python's, which `signal` removes."""
        action = ctypes.create_string_buffer(512)  # Larger than any system's `struct sigaction`.
        _sigaction(signal.SIGINT, None, action)
        try:
            yield
        finally:
            _sigaction(signal.SIGINT, action, None)


def cancel_when(stopped: threading.Event) -> None:
    """Have this helper thread treat `stopped` as the main thread treats Ctrl-C."""
    _state.stopped = stopped


def cancellation_point() -> None:
    """Inside `run_cancellable`, abandon the job if it has been interrupted."""
    if _state.is_interrupted or _is_stopped():
        raise _Unwind


def run_cancellable(job: Callable[[], Result]) -> Result:
    """Return `job()`, which Ctrl-C can stop only at a `cancellation_point`.

    If the program's own handler raises nothing, the job starts again.
    """
    while True:
        with deferring_ctrl_c():
            with contextlib.suppress(_Unwind):
                return job()
            gc.collect()  # The finalisers of what the job left would drop a later Ctrl-C.
        if _is_stopped():
            raise CancelledError
        cancellation_point()  # Only an enclosing job's interrupt can still be waiting.


def _is_stopped() -> bool:
    return _state.stopped is not None and _state.stopped.is_set()
