"""Lazy prediction: applies a function to each block of rows, with any of Dask's schedulers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from stagewise.backends.dask.inputs import (
    BlockSummary,
    LazyArguments,
    align_blocks,
    count_rows,
    open_arguments,
    require_matching,
    summarize,
)
from stagewise.backends.dask.payloads import Payload, constant_task, new_key
from stagewise.jit import Array

_IN_PARTITION = " in a partition (give both the same partitions)"


def map_rows(function: Callable[..., Array], arguments: Mapping[str, Any], like: Array) -> Any:
    """Return a Dask array of `function(**arguments)`. `like` gives its dtype and row shape."""
    inputs, prefix = open_arguments(arguments), new_key("predict")
    nodes = {name: [*map(TaskRef, keys)] for name, keys in inputs.blocks.items()}
    lengths = {name: _known_lengths(arguments[name], len(nodes[name])) for name in nodes}
    if inputs.in_memory or not all(_may_agree(lengths[name], lengths["X"]) for name in nodes):
        summaries = {name: _summarize_blocks(inputs, name, lengths[name]) for name in nodes}
        partitions = align_blocks(inputs, nodes, summaries)
        lengths["X"] = [summary.n_rows for summary in summaries["X"]]
    else:
        by_partition = zip(*nodes.values(), strict=True)
        partitions = [dict(zip(nodes, blocks, strict=True)) for blocks in by_partition]
    model = new_key("model")
    graph = inputs.graph | {model: constant_task(partial(function, **inputs.constants), model)}
    for at, blocks in enumerate(partitions):
        key, step = (prefix, at, *[0] * (like.ndim - 1)), partial(_apply, like[:0], [*blocks])
        graph[key] = Task(key, step, TaskRef(model), *blocks.values())
    chunks = tuple(lengths["X"]), *((size,) for size in like.shape[1:])
    return da.Array(graph, prefix, chunks, meta=like[:0])


def _known_lengths(collection: Any, n_blocks: int) -> list[float]:
    return list(collection.chunks[0]) if isinstance(collection, da.Array) else [np.nan] * n_blocks


def _may_agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and not np.nan_to_num(np.subtract(first, second)).any()


def _summarize_blocks(inputs: LazyArguments, name: str, lengths: list[float]) -> list[BlockSummary]:
    """Count the rows now, unless Dask knows them."""
    if not math.isnan(sum(lengths)):
        return [BlockSummary(int(length), None) for length in lengths]
    whole, keys = new_key("summary"), enumerate(inputs.blocks[name])
    tasks = {(whole, at): Task((whole, at), summarize, TaskRef(key)) for at, key in keys}
    listing = {whole: Task(whole, list, List(*map(TaskRef, tasks)))}
    return Delayed(whole, inputs.graph | tasks | listing).compute()


def _apply(empty: Array, names: list[str], function: Payload[Any], *blocks: Any) -> Array:
    arguments = dict(zip(names, blocks, strict=True))
    if len(arguments) > 1:
        summaries = {name: [summarize(block)] for name, block in arguments.items()}
        require_matching(summaries, _IN_PARTITION)
    return function.value(**arguments) if count_rows(arguments["X"]) else empty
