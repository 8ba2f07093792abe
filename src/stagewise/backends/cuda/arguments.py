"""The arrays that GPU kernels take, and how their arguments are laid out for a launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numba.core import types


@dataclass(frozen=True)
class Shared:
    """An array in the fast memory that the threads of a block share. It starts out undefined."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class DeviceArray(Shared):
    """A contiguous array in a GPU's memory, of any type that NumPy has."""

    address: int
    owner: Any
    """What keeps the memory allocated."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Self:
        """Return an entry of the first axis, or a run of them."""
        own, rest = range(len(self))[index], self.shape[1:]
        first, shape = (own, rest) if isinstance(own, int) else (own.start, (len(own), *rest))
        address = self.address + first * math.prod(rest) * self.dtype.itemsize
        return replace(self, shape=shape, address=address)

    def view(self, dtype: Any = None, shape: tuple[int, ...] | None = None) -> Self:
        """Return the start of the same memory with another type or shape."""
        return replace(self, dtype=np.dtype(dtype or self.dtype), shape=shape or self.shape)

    def field(self, name: str) -> Self:
        """Return an array that is a field of this one's only record."""
        assert self.dtype.fields is not None
        kind, offset = self.dtype.fields[name][:2]
        return replace(self, shape=kind.shape, dtype=kind.base, address=self.address + offset)


def shared(dtype: Any, *shape: int) -> Shared:
    """Ask for an array in shared memory."""
    return Shared(shape, np.dtype(dtype))


def type_of(value: Any) -> Any:
    """Return an argument's type for Numba, which sees an ordinary array wherever that lies."""
    if isinstance(value, Shared):
        return types.Array(numba.from_dtype(value.dtype), len(value.shape), "C")
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(member) for member in value], type(value))
    return numba.typeof(value)


class Layout:
    """Some arguments as a list of 64-bit words, in the order in which Numba passes them."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.shared_bytes = 0
        self.words: list[int] = []
        self.fixed: dict[int, int] = {}
        """The words that describe shared arrays, which are compiled in. Addresses are offsets."""
        for value in _leaves(arguments):
            if isinstance(value, DeviceArray):
                self.words += _describe(value, value.address)
            elif isinstance(value, Shared):
                own = _describe(value, self.shared_bytes)
                self.fixed |= dict(enumerate(own, len(self.words)))
                self.words += own
                self.shared_bytes += -(-value.nbytes // 16) * 16
            elif isinstance(value, float):
                self.words.append(int(np.float64(value).view(np.int64)))
            else:  # A function is all in its type.
                self.words.append(0 if callable(value) else int(value))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


def _describe(array: Shared, address: int) -> list[int]:
    itemsize, shape = array.dtype.itemsize, array.shape
    strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [0, 0, array.size, itemsize, address, *shape, *strides]
