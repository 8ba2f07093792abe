"""Hides values from Dask, which would otherwise look for tasks and keys inside them."""

import dataclasses
import pickle
import sys
import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cloudpickle
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task

from stagewise.backends.dask.versions import describe_version, mismatch_error

Value = TypeVar("Value")

_KEY_PREFIX = "stagewise_"


class Box(Generic[Value]):
    """A task's result, which travels as one pickle and tells Dask how much memory it takes."""

    def __init__(self, value: Value) -> None:
        self._value, self._version = value, describe_version()

    @property
    def value(self) -> Value:
        """The contents, for the same code only. A worker may join and take tasks at any time."""
        if self._version != (here := describe_version()):
            raise mismatch_error(f"A process with {here} got work from one with {self._version}.")
        return self._value

    def __sizeof__(self) -> int:
        return _measure(self._value, 6)


def new_key(name: str) -> str:
    """Return a key that no other task has, under a name for Dask's dashboard."""
    return f"{_KEY_PREFIX}{name}-{uuid.uuid4().hex}"


def is_ours(key: Any) -> bool:
    """Say whether a key came from `new_key`, and not from the user's graph."""
    return str(key[0] if isinstance(key, tuple) else key).startswith(_KEY_PREFIX)


def constant(value: Any, key: Any = None) -> Task:
    """Return a task that gives a value in a box. The scheduler sees only its bytes."""
    return Task(key, pickle.loads, DataNode(None, cloudpickle.dumps(Box(value))))


def apply(step: Box[Callable[..., Any]], *arguments: Box[Any]) -> Box[Any]:
    """Take a step, from boxes to a box."""
    return Box(step.value(*(argument.value for argument in arguments)))


def _measure(value: Any, depth: int) -> int:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if not isinstance(value, list | tuple):
        return sizeof(value)
    some = value[:: len(value) // 100 + 1] if depth else ()
    inside = sum(_measure(own, depth - 1) for own in some)
    return sys.getsizeof(value) + inside * len(value) // max(1, len(some))
