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
    with _new_partial(target.parent) as partial:
        with open(partial, "wb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, target)


@contextlib.contextmanager
def _new_partial(folder: Path) -> Iterator[Path]:
    while True:
        partial = folder / _PARTIAL.format(secrets.token_hex(8))
        try:
            with open(partial, "xb") as holder:
                if _lock(holder) and partial.exists():  # Or another writer took it for abandoned.
                    yield partial
                    return
        finally:
            partial.unlink(missing_ok=True)


if sys.platform == "win32":
    # An open file can be neither renamed nor removed. Its age protects it while it is closed.

    def _lock(holder: BinaryIO) -> bool:
        holder.close()
        return True

    def _remove_if_abandoned(partial: Path) -> None:
        if time.time() - partial.stat().st_mtime > 60:
            partial.unlink()

else:
    import fcntl

    def _lock(holder: BinaryIO) -> bool:
        try:
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # On a file system without locks, nobody removes the file either.
            return not isinstance(error, BlockingIOError)
        return True

    def _remove_if_abandoned(partial: Path) -> None:
        with open(partial, "rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()
