"""Makes sure that the client and its workers run the same stagewise."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable


def _read_sources(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _read_sources(entry)
        elif entry.name.endswith(".py"):
            yield entry.read_bytes().replace(b"\r\n", b"\n")  # A client may run on Windows.


# At import, since the files may be replaced while a worker goes on running the old code.
_SOURCE_HASH = hashlib.sha256(b"".join(_read_sources(resources.files("stagewise")))).hexdigest()


def describe_version() -> str:
    """Return this process's version of stagewise, with a hash that tells checkouts apart."""
    return f"stagewise {sys.modules['stagewise'].__version__} (source {_SOURCE_HASH[:12]})"


def make_version_probe() -> Callable[[], str]:
    """Return a function that describes a worker's stagewise, even if that is old or missing."""

    def probe() -> str:  # Nested, so that it travels by value.
        try:
            return importlib.import_module("stagewise.backends.dask.versions").describe_version()
        except ImportError as error:
            version = getattr(sys.modules.get("stagewise"), "__version__", None)
            return f"stagewise {version} ({error})" if version else f"no stagewise ({error})"

    return probe


def mismatch_error(difference: str) -> RuntimeError:
    """Return the error for processes whose versions differ, given a sentence that says how."""
    return RuntimeError(
        f"{difference} Install the same version of stagewise on the client and on every Dask "
        "worker, and restart them."
    )
