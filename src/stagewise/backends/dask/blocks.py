"""Opens Dask collections as blocks of rows in one graph."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import dask
import dask.array as da
from dask.task_spec import Task, TaskRef

from stagewise.backends.dask.internals import concatenate, lower_frames
from stagewise.backends.dask.shuffles import find_shuffles


class Opened(NamedTuple):
    """Some arguments, each of which has an entry for every row."""

    graph: dict[Any, Any]
    blocks: dict[str, list[Any]]
    """For each Dask collection, the key of each of its blocks of whole rows."""
    in_memory: dict[str, Any]
    constants: dict[str, Any]
    """The others, which are None or one number for all the rows."""
    is_shuffled: bool
    """Whether the rows may come in another order each time that they are computed."""


def open_blocks(arguments: Mapping[str, Any]) -> Opened:
    """Open a Dask `X` and the arguments that go with it."""
    constants = {name: own for name, own in arguments.items() if isinstance(own, Number | None)}
    lazy = {name: own for name, own in arguments.items() if dask.is_dask_collection(own)}
    in_memory = {name: own for name, own in arguments.items() if name not in constants | lazy}
    for name, own in lazy.items():
        if not hasattr(type(own), "ndim") or own.ndim not in (1 + (name == "X"), 2):
            kinds = "frame or 2-D array" if name == "X" else "series, frame or array of rows"
            raise ValueError(f"{name} is a Dask collection, but not a {kinds}.")
    arrays = {name: own for name, own in lazy.items() if isinstance(own, da.Array)}
    graph: dict[Any, Any] = {}
    blocks: dict[str, list[Any]] = {}
    if frames := {name: own for name, own in lazy.items() if name not in arrays}:
        # Together, so that they share their reading, and above all any shuffle.
        graph, keys = lower_frames([*frames.values()])
        blocks |= zip(frames, keys, strict=True)
    for name, array in arrays.items():
        graph |= array.__dask_graph__()
        blocks[name] = _list_rows(array, graph)
    shuffles = {name: find_shuffles(graph, keys) for name, keys in blocks.items()}
    for name in arguments.keys() - constants.keys():
        if shuffles.get(name, set()) != shuffles["X"]:
            raise ValueError(
                f"X and {name} do not come from the same shuffle or merge, so their rows may be in "
                "different orders. Call persist() on one frame that holds both, and take them "
                "from that."
            )
    ordered = {name: blocks[name] for name in lazy}
    return Opened(graph, ordered, in_memory, constants, bool(shuffles["X"]))


def count_rows(block: Any) -> int:
    """Count the rows of a block, or of a whole argument that is in memory."""
    if isinstance(block, Mapping):
        return max(map(count_rows, block.values()), default=0)
    return block.shape[0] if getattr(block, "shape", ()) else len(block)


def take_rows(block: Any, rows: range) -> Any:
    """Return some rows of one, by position."""
    if isinstance(block, Mapping):
        return {name: take_rows(column, rows) for name, column in block.items()}
    return getattr(block, "iloc", block)[rows.start : rows.stop]


def join_blocks(axis: int, *blocks: Any) -> Any:
    """Return blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    if hasattr(blocks[0], "iloc"):
        import pandas as pd  # Arrays must do without it.

        return pd.concat(blocks)
    return concatenate(blocks, axis)


def _list_rows(array: Any, graph: dict[Any, Any]) -> list[Any]:
    """Return the keys of an array's blocks, adding tasks to join any that lie side by side."""
    keys = array.__dask_keys__()
    if array.ndim == 1 or array.numblocks[1] == 1:
        return [own if array.ndim == 1 else own[0] for own in keys]
    joined = [(f"stagewise_rows-{dask.base.tokenize(array.name)}", at) for at in range(len(keys))]
    for key, row in zip(joined, keys, strict=True):
        graph[key] = Task(key, join_blocks, 1, *map(TaskRef, row))
    return joined
