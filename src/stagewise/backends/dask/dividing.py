"""Turns the arguments of a fit into parts on the cluster."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from dask.task_spec import Task, TaskRef

from stagewise.backends.dask.blocks import open_blocks
from stagewise.backends.dask.pairing import pair
from stagewise.backends.dask.partitions import DaskPartitions
from stagewise.backends.dask.payloads import Box, new_key
from stagewise.backends.dask.row_counts import Survey, fingerprint, require_same, survey
from stagewise.backends.dask.session import Session

Part = TypeVar("Part")


def divide(
    session: Session, arguments: Mapping[str, Any], make: Callable[..., Part]
) -> DaskPartitions[Part]:
    """Return `make(**arguments)` for the rows of each block of X."""
    opened, name = open_blocks(arguments), new_key("survey")
    keys = [key for own in opened.blocks.values() for key in own]
    looks = {(name, at): Task((name, at), _look, TaskRef(key)) for at, key in enumerate(keys)}
    # The scheduler keeps the graph while these futures live, so the graph is sent only once.
    futures = session.start(opened.graph | looks, [*looks, *(keys if opened.is_shuffled else ())])
    found = dict(zip(keys, (box.value for box in session.fetch(futures[: len(keys)])), strict=True))
    surveys = {own: [found[key][0] for key in blocks] for own, blocks in opened.blocks.items()}
    if not any(block.n_rows for block in surveys["X"]):
        raise ValueError("X has no rows.")
    checked = {
        own: [Task(None, partial(require_same, own, found[key][1]), TaskRef(key)) for key in blocks]
        for own, blocks in opened.blocks.items()
    }
    parts = [
        Task(None, partial(_assemble, partial(make, **opened.constants), [*own]), *own.values())
        for own in pair(opened, checked, surveys)
    ]
    return DaskPartitions(session, parts, {}, futures)


def _look(block: Any) -> Box[tuple[Survey, tuple[int, int]]]:
    return Box((survey(block), fingerprint(block)))


def _assemble(make: Callable[..., Part], names: list[str], *blocks: Any) -> Box[Part]:
    return Box(make(**dict(zip(names, blocks, strict=True))))
