"""Opens Dask collections as blocks of rows, and matches the arguments' rows by position.

Rows that may not belong together are refused: after different shuffles, with the same index in
another order, or when a block changes on being computed again.
"""

import bisect
import itertools
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from scipy import sparse

from stagewise.backends.dask.internals import concatenate, find_shuffles, lower_frames

_SAMPLED_ROWS, _WORDS = 1024, 2**64


class LazyArguments(NamedTuple):
    """`X` and the other per-row arguments of a call, as blocks of rows in one graph."""

    graph: dict[Any, Any]
    blocks: dict[str, list[Any]]
    """For each Dask collection, the key of each of its blocks of whole rows."""
    in_memory: dict[str, Any]
    constants: dict[str, Any]
    """The others, which are None or one number for all the rows."""
    is_shuffled: bool
    """Whether the rows may come in another order each time that they are computed."""


def open_arguments(arguments: Mapping[str, Any]) -> LazyArguments:
    """Open a Dask `X` and the arguments that go with it."""
    items = arguments.items()
    constants = {name: value for name, value in items if isinstance(value, Number | None)}
    lazy = {name: value for name, value in items if dask.is_dask_collection(value)}
    in_memory = {name: arguments[name] for name in arguments if name not in constants | lazy}
    for name, value in lazy.items():
        if not hasattr(type(value), "ndim") or value.ndim not in (1 + (name == "X"), 2):
            kinds = "frame or 2-D array" if name == "X" else "series, frame or array of rows"
            raise ValueError(f"{name} is a Dask collection, but not a {kinds}.")
    arrays = {name: value for name, value in lazy.items() if isinstance(value, da.Array)}
    graph: dict[Any, Any] = {}
    blocks: dict[str, list[Any]] = {}
    if frames := {name: value for name, value in lazy.items() if name not in arrays}:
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
    return LazyArguments(graph, ordered, in_memory, constants, bool(shuffles["X"]))


def count_rows(block: Any) -> int:
    """Count the rows of a block, or of a whole argument that is in memory."""
    if isinstance(block, Mapping):
        return max(map(count_rows, block.values()), default=0)
    return block.shape[0] if getattr(block, "shape", ()) else len(block)


def take_rows(block: Any, rows: range) -> Any:
    """Return `rows` of `block`, by position."""
    if isinstance(block, Mapping):
        return {name: take_rows(column, rows) for name, column in block.items()}
    return getattr(block, "iloc", block)[rows.start : rows.stop]


def join_blocks(axis: int, *blocks: Any) -> Any:
    """Concatenate `blocks` along `axis`."""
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
        return [row if array.ndim == 1 else row[0] for row in keys]
    joined = [(f"stagewise_rows-{dask.base.tokenize(array.name)}", at) for at in range(len(keys))]
    for key, row in zip(joined, keys, strict=True):
        graph[key] = Task(key, join_blocks, 1, *map(TaskRef, row))
    return joined


class BlockSummary(NamedTuple):
    """What is needed to match a block's rows with those of another argument."""

    n_rows: int
    index_hash: tuple[int, int] | None
    """If it has an index: the sum of the labels' hashes, and that of each times its position."""


def summarize(block: Any) -> BlockSummary:
    """Summarize a block, or a whole argument that is in memory."""
    if not hasattr(block, "iloc"):
        return BlockSummary(count_rows(block), None)
    hashes = _hash_rows(block.index)
    moment = hashes @ np.arange(len(hashes), dtype=np.uint64)
    return BlockSummary(len(hashes), (int(hashes.sum()), int(moment)))


def fingerprint(block: Any) -> tuple[int, int]:
    """Return a block's length, and a checksum of rows from all over it."""
    n_rows = count_rows(block)
    sample = getattr(block, "iloc", block.tocsr() if sparse.issparse(block) else block)
    sample = sample[:: n_rows // _SAMPLED_ROWS + 1]
    if sparse.issparse(sample):
        sample = sample.data
    elif hasattr(sample, "iloc"):
        sample = _hash_rows(sample)
    written = repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes()
    return n_rows, zlib.crc32(written)


def require_same(name: str, expected: tuple[int, int], block: Any) -> Any:
    """Return the recomputed `block` of argument `name`, if its fingerprint is `expected`."""
    if fingerprint(block) != expected:
        raise ValueError(
            f"{name} had other rows when Dask computed it again, as happens after a random step or "
            "a shuffle. Call persist() on it first, or, to outlast a lost worker too, write it to "
            "files and read it from those."
        )
    return block


def require_matching(summaries: Mapping[str, Sequence[BlockSummary]], where: str = "") -> None:
    """Refuse arguments that have more or fewer rows than X, or its index in another order."""
    wholes = {name: _add_up(blocks) for name, blocks in summaries.items()}
    n_rows, index_hash = wholes["X"]
    for name, summary in wholes.items():
        if summary.n_rows != n_rows:
            raise ValueError(f"{name} has {summary.n_rows:,} rows{where}, but X has {n_rows:,}.")
        other = summary.index_hash
        if index_hash and other and index_hash[0] == other[0] and index_hash != other:
            raise ValueError(
                f"{name} has the index of X in another order, and rows are matched by position. "
                "Take both from one Dask frame. Note that dask.dataframe.from_pandas sorts rows."
            )


def _add_up(summaries: Sequence[BlockSummary]) -> BlockSummary:
    n_rows = total = moment = 0
    for summary in summaries:
        if summary.index_hash:
            total += summary.index_hash[0]
            moment += summary.index_hash[1] + n_rows * summary.index_hash[0]
        n_rows += summary.n_rows
    index_hash = total % _WORDS, moment % _WORDS
    return BlockSummary(n_rows, index_hash if summaries[0].index_hash else None)


def _hash_rows(values: Any) -> Any:
    import pandas as pd  # Arrays must do without it.

    return pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()


def align_blocks(
    inputs: LazyArguments,
    nodes: Mapping[str, Sequence[Any]],
    summaries: Mapping[str, Sequence[BlockSummary]],
) -> list[dict[str, Any]]:
    """Cut every argument where `X` is cut. Return for each block of `X` a graph node by argument.

    `nodes` and `summaries` have an entry for each block of each Dask argument.
    """
    in_memory = inputs.in_memory.items()
    require_matching({**summaries, **{name: [summarize(value)] for name, value in in_memory}})
    starts = {
        name: list(itertools.accumulate((block.n_rows for block in blocks), initial=0))
        for name, blocks in summaries.items()
    }
    partitions = []
    for at, rows in enumerate(itertools.starmap(range, itertools.pairwise(starts["X"]))):
        aligned = {name: DataNode(None, take_rows(value, rows)) for name, value in in_memory}
        for name, blocks in nodes.items():
            is_aligned = starts[name] == starts["X"]
            aligned[name] = blocks[at] if is_aligned else _cut(blocks, starts[name], rows)
        partitions.append(aligned)
    return partitions


def _cut(nodes: Sequence[Any], starts: list[int], rows: range) -> Task:
    first = min(bisect.bisect_right(starts, rows.start), len(nodes)) - 1
    cuts = []
    for at in range(first, max(first + 1, bisect.bisect_left(starts, rows.stop))):
        within = range(max(rows.start - starts[at], 0), rows.stop - starts[at])
        if starts[at + 1] > starts[at] or at == first:  # An empty block may have another type.
            cuts.append(Task(None, partial(take_rows, rows=within), nodes[at]))
    return Task(None, join_blocks, 0, *cuts)
