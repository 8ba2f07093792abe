"""`Partitions` whose values are tasks of a Dask graph, and the arguments of a fit as such."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, ClassVar, TypeVar

from dask.task_spec import Task, TaskRef

from stagewise.backends.dask.inputs import (
    BlockSummary,
    align_blocks,
    fingerprint,
    open_arguments,
    require_same,
    summarize,
)
from stagewise.backends.dask.payloads import Payload, apply_step, constant_task, new_key
from stagewise.backends.dask.session import Session
from stagewise.partitions import Partitions
from stagewise.threads import blocks

Part = TypeVar("Part", covariant=True)
Result = TypeVar("Result")

_MERGED_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class DaskPartitions(Partitions[Part]):
    """A chain of steps is one task for each partition, so no intermediate is stored or sent."""

    session: Session
    nodes: Sequence[Any]
    """For each partition, a task or a reference to one, which returns a `Payload`."""
    shared: Mapping[Any, Any] = field(default_factory=dict)
    """The tasks that the nodes refer to, apart from those that the scheduler already knows."""
    futures: Sequence[Any] = ()
    """These keep the scheduler from forgetting tasks. After `persist`, one for each partition."""

    is_remote: ClassVar[bool] = True

    @staticmethod
    def send(
        session: Session, values: Partitions[Result] | Sequence[Result]
    ) -> "DaskPartitions[Result]":
        """Return `values` as partitions on the cluster, unless they are there already."""
        if isinstance(values, DaskPartitions):
            return values
        entries = values.gather() if isinstance(values, Partitions) else values
        return DaskPartitions(session, [constant_task(entry) for entry in entries])

    def __len__(self) -> int:
        return len(self.nodes)

    def map(self, step: Callable[..., Result], *others: Any) -> "DaskPartitions[Result]":
        given = [self.send(self.session, other) for other in others]
        inputs = [self.send(self.session, [step])._named("step"), self]
        inputs += [other._named("shared") if len(other) == 1 else other for other in given]
        columns = [[*other.nodes] * (len(self) if len(other) == 1 else 1) for other in inputs]
        return DaskPartitions(
            self.session,
            [Task(None, apply_step, *nodes) for nodes in zip(*columns, strict=True)],
            {key: task for other in inputs for key, task in other.shared.items()},
            list({future.key: future for other in inputs for future in other.futures}.values()),
        )

    def beside(self, values: Partitions[Result]) -> "DaskPartitions[Result]":
        return self.send(self.session, values).persist()

    def only(self, numbers: Sequence[int]) -> "DaskPartitions[Part]":
        return replace(self, nodes=[self.nodes[number] for number in numbers])

    def combine(self, merge: Callable[[Any, Any], Any]) -> "DaskPartitions[Part]":
        step = self.send(self.session, [partial(_merge_all, merge)])._named("step")
        parts = replace(self, shared={**self.shared, **step.shared})
        while len(parts) > 1:
            parts = parts._named("part")
            groups = [parts.nodes[group] for group in blocks(len(parts), _MERGED_AT_ONCE)]
            parts = replace(
                parts, nodes=[Task(None, apply_step, *step.nodes, *group) for group in groups]
            )
        return parts

    def persist(self) -> "DaskPartitions[Part]":
        named = self._named("part")
        futures = self.session.start_first(named.shared, [node.key for node in named.nodes])
        return DaskPartitions(self.session, named.nodes, {}, futures)

    def gather(self) -> list[Part]:
        return [payload.value for payload in self.session.fetch(self.persist().futures)]

    def _named(self, name: str) -> "DaskPartitions[Part]":
        """Give each partition's task a key, so that it runs once however many tasks need it."""
        shared, nodes, key = dict(self.shared), list(self.nodes), new_key(name)
        for number, node in enumerate(nodes):
            if isinstance(node, Task):
                shared[key, number] = Task((key, number), node.func, *node.args)
                nodes[number] = TaskRef((key, number))
        return replace(self, nodes=nodes, shared=shared)


def _merge_all(merge: Callable[[Any, Any], Any], *parts: Any) -> Any:
    return reduce(merge, parts)


def partition_arguments(
    session: Session, arguments: Mapping[str, Any], make: Callable[..., Result]
) -> DaskPartitions[Result]:
    """Return `make(**arguments)` for the rows of each block of `arguments["X"]`."""
    inputs, prefix = open_arguments(arguments), new_key("summary")
    keys = [key for block_keys in inputs.blocks.values() for key in block_keys]
    tasks = {
        (prefix, at): Task((prefix, at), _inspect, TaskRef(key)) for at, key in enumerate(keys)
    }
    # The scheduler keeps the graph while these futures live, so the graph is sent only once.
    futures = session.start(inputs.graph | tasks, [*tasks, *(keys if inputs.is_shuffled else ())])
    results = session.fetch(futures[: len(keys)])
    found = {key: payload.value for key, payload in zip(keys, results, strict=True)}
    summaries, checked = {}, {}
    for name, block_keys in inputs.blocks.items():
        summaries[name] = [found[key][0] for key in block_keys]
        checked[name] = [
            Task(None, partial(require_same, name, found[key][1]), TaskRef(key))
            for key in block_keys
        ]
    if not any(block.n_rows for block in summaries["X"]):
        raise ValueError("X has no rows.")
    make = partial(make, **inputs.constants)
    nodes = [
        Task(None, partial(_assemble, make, [*aligned]), *aligned.values())
        for aligned in align_blocks(inputs, checked, summaries)
    ]
    return DaskPartitions(session, nodes, {}, futures)


def _inspect(block: Any) -> Payload[tuple[BlockSummary, tuple[int, int]]]:
    return Payload((summarize(block), fingerprint(block)))


def _assemble(make: Callable[..., Result], names: list[str], *blocks: Any) -> Payload[Result]:
    return Payload(make(**dict(zip(names, blocks, strict=True))))
