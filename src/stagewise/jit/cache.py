"""Where compiled kernels are kept between processes.

A folder serves one source of this `jit` package and one set of versions. Each entry is one file,
named by a hash of its key and written atomically, so there is no index for processes to race on. It
starts with a checksum of its key and content, so a damaged or misplaced file is a miss. A folder
that cannot be used costs a compilation, nothing more.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import shutil
import sys
import time
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

import llvmlite
import numba
import numpy as np
import platformdirs

from stagewise.files import replacing

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNUSED_SECONDS = 30 * 24 * 3600


def _modules(entry: Traversable) -> Iterator[Traversable]:
    if entry.name.endswith((".py", ".pyc")) and entry.is_file():
        yield entry
    elif entry.name != "__pycache__" and entry.is_dir():
        for child in sorted(entry.iterdir(), key=lambda child: child.name):
            yield from _modules(child)


def _source_digest() -> str:
    """Hash this package's code, in a folder or a zip. A frozen program may have none to read."""
    modules = _modules(importlib.resources.files("stagewise.jit"))
    return "".join(hashlib.sha256(module.read_bytes()).hexdigest() for module in modules)


@functools.cache
def _imported_source() -> str:
    return _source_digest()


@functools.cache
def cache_folder() -> Path:
    """Return the folder that holds the kernels of this source and these versions."""
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or Path(platformdirs.user_cache_dir()).expanduser()
    except RuntimeError:  # There is no home folder, so nothing is kept.
        root = os.devnull
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    name = hashlib.sha256(repr((_imported_source(), versions)).encode()).hexdigest()[:16]
    return Path(root, "stagewise", name)


def can_store() -> bool:
    """Say whether entries are likely to be kept."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return bool(_imported_source()) and os.access(cache_folder(), os.W_OK)


def read_entry(key: str) -> bytes | None:
    """Return what was stored under `key`, or None if it is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(_path(key))
        os.utime(cache_folder())
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def write_entry(key: str, content: bytes) -> None:
    """Store `content` under `key`, if the folder can be written to."""
    with contextlib.suppress(OSError):
        # After an edit or an upgrade, this process may have imported modules of both versions.
        if not _imported_source() or _source_digest() != _imported_source():
            return
        cache_folder().mkdir(parents=True, exist_ok=True)
        _remove_unused()
        with replacing(_path(key)) as stream:
            stream.writelines([_checksum(key, content), content])


def _path(key: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(key: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(f"{cache_folder().name} {key}".encode())
    checksum.update(content)
    return checksum.digest()


@functools.cache
def _remove_unused() -> None:
    """Remove the other folders, and this one's entries, that nothing has read for a month."""
    here = cache_folder()
    for path in *here.parent.glob("[0-9a-f]" * 16), *here.glob("*.kernel"):
        with contextlib.suppress(OSError):
            if path != here and time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                (shutil.rmtree if path.is_dir() else os.remove)(path)
