"""Parts that are tasks of a Dask graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from dask.task_spec import Task, TaskRef

from stagewise.backends.dask.payloads import apply, constant, new_key
from stagewise.backends.dask.session import Session
from stagewise.partitions import Partitions
from stagewise.threads import blocks

Part = TypeVar("Part", covariant=True)
Result = TypeVar("Result")

_MERGED_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class DaskPartitions(Partitions[Part]):
    """A chain of steps is one task a part, so that nothing between them is stored or sent."""

    session: Session
    nodes: Sequence[Any]
    """For each part, a task or a reference to one, which gives it in a box."""
    shared: Mapping[Any, Any] = field(default_factory=dict)
    """The tasks that the nodes refer to, apart from those that the scheduler already knows."""
    futures: Sequence[Any] = ()
    """What keeps the scheduler from forgetting those. For kept parts, one for each."""

    @staticmethod
    def send(
        session: Session, values: Partitions[Result] | Sequence[Result]
    ) -> "DaskPartitions[Result]":
        """Return values that are on the client as parts on the cluster."""
        entries = values.gather() if isinstance(values, Partitions) else values
        return DaskPartitions(session, [constant(entry) for entry in entries])

    def __len__(self) -> int:
        return len(self.nodes)

    def map(self, step: Callable[..., Result], *others: Any) -> "DaskPartitions[Result]":
        given = [
            own if isinstance(own, DaskPartitions) else self.send(self.session, own)
            for own in others
        ]
        inputs = [self.send(self.session, [step])._named("step"), self]
        inputs += [own._named("shared") if len(own) == 1 else own for own in given]
        columns = [[*own.nodes] * (len(self) if len(own) == 1 else 1) for own in inputs]
        return DaskPartitions(
            self.session,
            [Task(None, apply, *nodes) for nodes in zip(*columns, strict=True)],
            {key: task for own in inputs for key, task in own.shared.items()},
            list({future.key: future for own in inputs for future in own.futures}.values()),
        )

    def only(self, numbers: Sequence[int]) -> "DaskPartitions[Part]":
        return replace(self, nodes=[self.nodes[number] for number in numbers])

    def combine(self, merge: Callable[[Any, Any], Any]) -> "DaskPartitions[Part]":
        step = self.send(self.session, [functools.partial(_merge_all, merge)])._named("step")
        parts = replace(self, shared={**self.shared, **step.shared})
        while len(parts) > 1:
            parts = parts._named("part")
            groups = [parts.nodes[group] for group in blocks(len(parts), _MERGED_AT_ONCE)]
            parts = replace(parts, nodes=[Task(None, apply, *step.nodes, *own) for own in groups])
        return parts

    def persist(self) -> "DaskPartitions[Part]":
        named = self._named("part")
        futures = self.session.follow(named.shared, [node.key for node in named.nodes])
        return DaskPartitions(self.session, named.nodes, {}, futures)

    def gather(self) -> list[Part]:
        return [box.value for box in self.session.fetch(self.persist().futures)]

    def _named(self, name: str) -> "DaskPartitions[Part]":
        """Return the same parts as tasks of their own, which run once however many need them."""
        shared, nodes, key = dict(self.shared), list(self.nodes), new_key(name)
        for number, node in enumerate(nodes):
            if isinstance(node, Task):
                shared[key, number] = Task((key, number), node.func, *node.args)
                nodes[number] = TaskRef((key, number))
        return replace(self, nodes=nodes, shared=shared)


def _merge_all(merge: Callable[[Any, Any], Any], *parts: Any) -> Any:
    return functools.reduce(merge, parts)
