"""Wraps the values that tasks exchange, and checks that every process runs the same stagewise.

Dask would otherwise look for tasks and keys inside those values.
"""

import dataclasses
import hashlib
import importlib
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, Generic, TypeVar

import cloudpickle
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task

Value = TypeVar("Value")

_KEY_PREFIX = "stagewise_"


class Payload(Generic[Value]):
    """A task's result, which travels as one pickle and tells Dask how much memory it takes."""

    def __init__(self, value: Value) -> None:
        self._value, self._version = value, describe_version()

    @property
    def value(self) -> Value:
        """The contents, if this process runs the same code. A worker may join at any time."""
        if self._version != (here := describe_version()):
            raise mismatch_error(f"A process with {here} got work from one with {self._version}.")
        return self._value

    def __sizeof__(self) -> int:
        return _measure(self._value, 6)


def new_key(name: str) -> str:
    """Return a key that no other task has, under `name` on Dask's dashboard."""
    return f"{_KEY_PREFIX}{name}-{uuid.uuid4().hex}"


def is_our_key(key: Any) -> bool:
    """Say whether `key` came from `new_key`, and not from the user's graph."""
    return str(key[0] if isinstance(key, tuple) else key).startswith(_KEY_PREFIX)


def constant_task(value: Any, key: Any = None) -> Task:
    """Return a task that gives `value` in a `Payload`. The scheduler sees only its bytes."""
    return Task(key, pickle.loads, DataNode(None, cloudpickle.dumps(Payload(value))))


def apply_step(step: Payload[Callable[..., Any]], *arguments: Payload[Any]) -> Payload[Any]:
    """Call the function in `step` on the values in `arguments`."""
    return Payload(step.value(*(argument.value for argument in arguments)))


def _measure(value: Any, depth: int) -> int:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if not isinstance(value, list | tuple):
        return sizeof(value)
    some = value[:: len(value) // 100 + 1] if depth else ()
    inside = sum(_measure(item, depth - 1) for item in some)
    return sys.getsizeof(value) + inside * len(value) // max(1, len(some))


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
            return importlib.import_module("stagewise.backends.dask.payloads").describe_version()
        except ImportError as error:
            version = getattr(sys.modules.get("stagewise"), "__version__", None)
            return f"stagewise {version} ({error})" if version else f"no stagewise ({error})"

    return probe


def mismatch_error(difference: str) -> RuntimeError:
    """Return the error for differing versions. `difference` is a sentence that says how."""
    return RuntimeError(
        f"{difference} Install the same version of stagewise on the client and on every Dask "
        "worker, and restart them."
    )
