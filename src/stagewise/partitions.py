"""Values in partitions, which need not be in memory together, nor on this machine.

Whatever is learnt from a table is learnt through this interface, by map and reduce. A table in
memory is one partition.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

Partition = TypeVar("Partition", covariant=True)
Result = TypeVar("Result")


class Partitions(ABC, Generic[Partition]):
    """Values in order, each worked out where it lies, and only when it is needed.

    Steps must not change what they are given. They may run more than once, and in any process.
    """

    is_remote: ClassVar[bool] = False
    """Whether they lie on other machines."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def map(
        self, step: Callable[..., Result], *others: "Partitions[Any] | Sequence[Any]"
    ) -> "Partitions[Result]":
        """Return `step(partition, *others)` for each partition.

        Each of the `others` has an entry for every partition, or else one that all get. The
        step may hold large constants, and travels once.
        """

    @abstractmethod
    def only(self, numbers: Sequence[int]) -> "Partitions[Partition]":
        """Return some of the partitions, by their ascending numbers."""

    @abstractmethod
    def combine(self, merge: Callable[[Any, Any], Any]) -> "Partitions[Partition]":
        """Return one partition, by merging neighbours in any grouping, the earlier one first."""

    @abstractmethod
    def persist(self) -> "Partitions[Partition]":
        """Return the same partitions, worked out once and then kept where they lie."""

    @abstractmethod
    def gather(self) -> list[Partition]:
        """Bring all the partitions here."""

    def beside(self, values: "Partitions[Result]") -> "Partitions[Result]":
        """Return `values` from this machine, one for each partition, where the partitions lie."""
        return values

    def reduce(self, merge: Callable[[Any, Any], Any]) -> Partition:
        """Merge the partitions where they lie, and bring the result here."""
        return self.combine(merge).gather()[0]


class LocalPartitions(Partitions[Partition]):
    """Parts that this process goes through one at a time."""

    def __init__(self, start: Callable[[], Iterable[Partition]], count: int) -> None:
        self._start, self._count = start, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Partition]:
        return iter(self._start())

    def map(self, step: Callable[..., Result], *others: Any) -> "LocalPartitions[Result]":
        def start() -> Iterator[Result]:
            beside = (other if len(other) > 1 else itertools.repeat(*other) for other in others)
            return map(step, self, *beside)

        return LocalPartitions(start, self._count)

    def only(self, numbers: Sequence[int]) -> "LocalPartitions[Partition]":
        chosen = set(numbers)
        marks = [number in chosen for number in range(max(chosen, default=-1) + 1)]
        return LocalPartitions(lambda: itertools.compress(self, marks), len(chosen))

    def combine(self, merge: Callable[[Any, Any], Any]) -> "LocalPartitions[Partition]":
        def start() -> list[Partition]:
            # Like goes with like, as in counting in binary, lest a large result be merged often.
            waiting: list[Partition] = []
            for count, partition in enumerate(self, 1):
                waiting.append(partition)
                depth = 1 if count == self._count else count.bit_count()
                while len(waiting) > depth:
                    waiting[-2:] = [merge(*waiting[-2:])]
            return waiting

        return LocalPartitions(start, 1)

    def persist(self) -> "LocalPartitions[Partition]":
        return in_memory(*self)

    def gather(self) -> list[Partition]:
        return list(self)


def in_memory(*values: Result) -> LocalPartitions[Result]:
    """Return partitions that are at hand already."""
    return LocalPartitions(lambda: values, len(values))
