"""Tells the user that kernels are being compiled, and on a terminal that this is still going on."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from stagewise.terminal import is_watched


@dataclass
class _Line:
    """The line of progress. Only the thread that holds the compiler's lock touches it."""

    n_functions: int = 0
    width: int = 0


_line = _Line()


@functools.cache
def announce() -> None:
    """Say, once in a process, that a kernel was not in the cache."""
    _write("stagewise: compiling kernels for this machine, on first use only.\n")


def count_function() -> None:
    """Show that one more function is being compiled."""
    _line.n_functions += 1
    if is_watched():
        _line.width = len(text := f"Compiled {_line.n_functions} functions so far")
        _write(f"\r{text}")


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """Erase the line of progress when a kernel is done, since other output may follow."""
    try:
        yield
    finally:
        if _line.width:
            _write(f"\r{' ' * _line.width}\r")
            _line.width = 0


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be a file on a full disk.
        print(text, end="", file=sys.stderr, flush=True)
