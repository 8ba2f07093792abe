"""What the leader asks of every worker's rows, and how two answers become one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stagewise.backends.cpu.tree_loop import REPLAY
from stagewise.backends.dask.packing import add_packed, pack
from stagewise.backends.dask.routes import Addition
from stagewise.backends.dask.worker_state import WorkerState
from stagewise.jit import Array
from stagewise.tree.nodes import TreeSpec

Answer = TypeVar("Answer")


class Question(ABC, Generic[Answer]):
    """A step that each worker takes, whose answers can be merged in any order."""

    @abstractmethod
    def put(self, holder: WorkerState) -> Answer:
        """Return one worker's answer."""

    def merge(self, answer: Answer, reply: Any) -> Answer:
        """Add another worker's reply."""
        return answer + reply

    def reply(self, answer: Answer) -> Any:
        """Return an answer in the form in which it travels."""
        return answer


@dataclass(frozen=True)
class Losses(Question[tuple[Array, Array]]):
    """`WorkerState.differentiate`."""

    mixture: Array | None

    def put(self, holder: WorkerState) -> tuple[Array, Array]:
        return holder.differentiate(self.mixture)

    def merge(self, answer: tuple[Array, Array], reply: Any) -> tuple[Array, Array]:
        return answer[0] + reply[0], np.maximum(answer[1], reply[1])


@dataclass(frozen=True)
class Census(Question[Array]):
    """`WorkerState.plant`."""

    order: TreeSpec
    largest: Array

    def put(self, holder: WorkerState) -> Array:
        return holder.plant(self.order, self.largest)


@dataclass(frozen=True)
class Histograms(Question[Array]):
    """`WorkerState.sum_nodes`."""

    order: TreeSpec
    scales: Array
    routes: bytes
    nodes: Array

    def put(self, holder: WorkerState) -> Array:
        return holder.sum_nodes(self.order, self.scales, self.routes, self.nodes)

    def merge(self, answer: Array, reply: Any) -> Array:
        add_packed(answer, reply)
        return answer

    def reply(self, answer: Array) -> Array:
        return pack(answer)


@dataclass(frozen=True)
class LeafSums(Question[tuple[Array, Array]]):
    """`WorkerState.sum_leaves`."""

    order: TreeSpec
    scales: Array
    routes: bytes

    def put(self, holder: WorkerState) -> tuple[Array, Array]:
        return holder.sum_leaves(self.order, self.scales, self.routes)

    def merge(self, answer: tuple[Array, Array], reply: Any) -> tuple[Array, Array]:
        return answer[0] + reply[0], answer[1] + reply[1]


@dataclass(frozen=True)
class Replay(Question[int]):
    """Adds trees that were grown before these members started. The answer counts the members."""

    additions: list[Addition]

    def put(self, holder: WorkerState) -> int:
        holder.add_trees(self.additions, REPLAY)
        return 1


class HeldOutScores(Question[list[tuple[int, Array]]]):
    """`WorkerState.held_out_scores`."""

    def put(self, holder: WorkerState) -> list[tuple[int, Array]]:
        return holder.held_out_scores()
