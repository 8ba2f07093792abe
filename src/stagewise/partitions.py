"""Things that come in parts, which need not be in memory together, nor on this machine.

Whatever is learnt from a table is learnt through this interface. A table in memory is one part.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

Part = TypeVar("Part", covariant=True)
Result = TypeVar("Result")


class Partitions(ABC, Generic[Part]):
    """Values in order, each of which is worked out where it lies, and only when it is needed.

    Steps must not change what they are given. They may run more than once, and in any process.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def map(
        self, step: Callable[..., Result], *others: "Partitions[Any] | Sequence[Any]"
    ) -> "Partitions[Result]":
        """Return `step(part, *others)` for each part.

        Each of the others has an entry for every part, or else one that all the parts get. The
        step may hold large constants, and travels once.
        """

    @abstractmethod
    def only(self, numbers: Sequence[int]) -> "Partitions[Part]":
        """Return some of the parts, by their ascending numbers."""

    @abstractmethod
    def combine(self, merge: Callable[[Any, Any], Any]) -> "Partitions[Part]":
        """Return one part, made by merging neighbours in any grouping, the earlier one first."""

    @abstractmethod
    def persist(self) -> "Partitions[Part]":
        """Return the same parts, worked out once and then kept where they lie."""

    @abstractmethod
    def gather(self) -> list[Part]:
        """Bring all the parts here."""

    def reduce(self, merge: Callable[[Any, Any], Any]) -> Part:
        """Merge the parts where they lie, and bring the result here."""
        return self.combine(merge).gather()[0]


class LocalPartitions(Partitions[Part]):
    """Parts that this process goes through one at a time."""

    def __init__(self, start: Callable[[], Iterable[Part]], count: int) -> None:
        self._start, self._count = start, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Part]:
        return iter(self._start())

    def map(self, step: Callable[..., Result], *others: Any) -> "LocalPartitions[Result]":
        def start() -> Iterator[Result]:
            beside = (own if len(own) > 1 else itertools.repeat(*own) for own in others)
            return map(step, self, *beside)

        return LocalPartitions(start, self._count)

    def only(self, numbers: Sequence[int]) -> "LocalPartitions[Part]":
        chosen = set(numbers)
        marks = [number in chosen for number in range(max(chosen, default=-1) + 1)]
        return LocalPartitions(lambda: itertools.compress(self, marks), len(chosen))

    def combine(self, merge: Callable[[Any, Any], Any]) -> "LocalPartitions[Part]":
        def start() -> list[Part]:
            # Like goes with like, as in counting in binary, lest a large result be merged often.
            waiting: list[Part] = []
            for count, part in enumerate(self, 1):
                waiting.append(part)
                depth = 1 if count == self._count else count.bit_count()
                while len(waiting) > depth:
                    waiting[-2:] = [merge(*waiting[-2:])]
            return waiting

        return LocalPartitions(start, 1)

    def persist(self) -> "LocalPartitions[Part]":
        return in_memory(*self)

    def gather(self) -> list[Part]:
        return list(self)


def in_memory(*values: Result) -> LocalPartitions[Result]:
    """Return parts that are at hand already."""
    return LocalPartitions(lambda: values, len(values))
