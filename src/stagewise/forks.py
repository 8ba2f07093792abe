"""Makes a fork wait until no other thread holds a lock that the child would need.

A child has only the thread that forked, so a lock that another held would never be released.
Those are the compiler's locks, and the lock of each module that stagewise is importing.
"""

import _imp
import concurrent.futures.thread  # noqa: F401 - see the end of this file
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from stagewise.interrupts import deferring_ctrl_c

LOCKS: list[Any] = []
"""Reentrant locks to hold across a fork, in the order in which threads take them."""
_IMPORT_WAIT_SECONDS = 60  # The import may itself be waiting for the thread that forks.
_releases: list[Callable[[], None]] = []


def _acquire_locks() -> None:
    with deferring_ctrl_c():
        deadline = time.monotonic() + _IMPORT_WAIT_SECONDS
        while True:
            locks = list(LOCKS)
            for lock in locks:
                lock.acquire()
            _imp.acquire_lock()  # No import can start while this is held.
            _releases[:] = [_imp.release_lock, *(lock.release for lock in locks)]
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            if not any(map(_is_importing, frames.values())) or time.monotonic() > deadline:
                return
            _release_locks()
            time.sleep(0.01)


def _release_locks() -> None:
    releases, _releases[:] = list(_releases), []
    for release in releases:
        release()


def _is_importing(frame: FrameType | None) -> bool:
    """Say whether a thread's stack has stagewise's code somewhere below an import."""
    is_in_import = False
    while frame is not None:
        if is_in_import and str(frame.f_globals.get("__name__")).split(".")[0] == "stagewise":
            return True
        is_in_import |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _renew_property_locks() -> None:
    """Python 3.11 has one lock for a `cached_property`, which all instances share."""
    modules = [module for name, module in sys.modules.items() if name.startswith("stagewise.")]
    for owner in (value for module in modules for value in vars(module).values()):
        for member in vars(owner).values() if isinstance(owner, type) else ():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


# Hooks run last-registered first. Those of `logging` and `concurrent.futures`, which the import
# above has registered, must not hold their locks while this one waits for a thread that needs them.
if sys.platform != "win32":
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
