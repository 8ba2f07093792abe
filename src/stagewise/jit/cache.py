"""Where compiled kernels are kept between processes.

Numba's own cache misses edits to a callee in another file and raises where no folder is writable.
This one is keyed on the whole package's source, and works from a read-only folder or with none.
"""

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import platformdirs
from numba.core import caching


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def cache_folder() -> Path:
    """Return the folder that holds this version's compiled kernels."""
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    except RuntimeError:  # There is no home folder, so nothing is kept.
        root = os.devnull
    return Path(root, "stagewise", _source_digest())


@functools.cache
def _announce_compilation() -> None:
    print("stagewise: compiling kernels for this machine, on first use only.", file=sys.stderr)


class _Locator(caching._CacheLocator):
    def __init__(self, function: Any, source: str) -> None:
        self._py_file = source
        self._line = function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, function: Any, source: str) -> "_Locator":
        return cls(function, source)

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return _source_digest()

    def get_disambiguator(self) -> str:
        return str(self._line)


class _Implementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):
    """A kernel's disk cache. A folder that cannot be used costs a compilation, nothing more."""

    _impl_class = _Implementation

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's method would first import all that its compiler needs, which loading does not.
        with contextlib.suppress(OSError):
            if (compiled := self._load_overload(signature, context)) is not None:
                return compiled
        _announce_compilation()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)
