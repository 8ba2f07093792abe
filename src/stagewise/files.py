"""Writes a file so that a crash or a full disk leaves the earlier one intact.

The content goes to a hidden partial file, which is then renamed. Its writer holds a lock that ends
with its process, so a later writer can tell the files that a crash left from those still in use.
"""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]
_PARTIAL = ".stagewise-{}.partial"


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    if Path(path).exists() and not Path(path).is_file():  # A pipe or device is not to be replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    for earlier in target.parent.glob(_PARTIAL.format("?" * 16)):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(earlier)
    with _new_partial(target.parent) as (partial, stream):
        if target.exists():
            shutil.copymode(target, partial)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()
        os.replace(partial, target)


@contextlib.contextmanager
def _new_partial(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        partial = folder / _PARTIAL.format(secrets.token_hex(8))
        try:
            with open(partial, "xb") as stream, _locking(stream) as is_ours:
                if is_ours and partial.exists():  # Or another writer took it for abandoned.
                    yield partial, stream
                    return
        finally:
            partial.unlink(missing_ok=True)


if sys.platform == "win32":
    # An open file cannot be removed. Its age protects it between being closed and being renamed.

    @contextlib.contextmanager
    def _locking(stream: BinaryIO) -> Iterator[bool]:
        yield True

    def _remove_if_abandoned(partial: Path) -> None:
        if time.time() - partial.stat().st_mtime > 60:
            partial.unlink()

else:
    import fcntl

    @contextlib.contextmanager
    def _locking(stream: BinaryIO) -> Iterator[bool]:
        with open(os.dup(stream.fileno()), "wb") as duplicate:  # It outlasts the stream's closing.
            is_taken = False
            try:
                fcntl.flock(duplicate, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # On a file system without locks, nobody removes the file.
                is_taken = isinstance(error, BlockingIOError)
            yield not is_taken

    def _remove_if_abandoned(partial: Path) -> None:
        with open(partial, "rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()
