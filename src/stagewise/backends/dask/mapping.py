"""Applies a function to each block of rows, lazily, with any of Dask's schedulers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from stagewise.backends.dask.blocks import Opened, count_rows, open_blocks
from stagewise.backends.dask.pairing import pair
from stagewise.backends.dask.payloads import Box, constant, new_key
from stagewise.backends.dask.row_counts import Survey, require_matching, survey
from stagewise.jit import Array

_IN_PARTITION = " in a partition (give both the same partitions)"


def map_rows(function: Callable[..., Array], arguments: Mapping[str, Any], like: Array) -> Any:
    """Return a Dask array of `function(**arguments)`, whose rows are `like` those of an array."""
    opened, name = open_blocks(arguments), new_key("predict")
    nodes = {own: [*map(TaskRef, keys)] for own, keys in opened.blocks.items()}
    lengths = {own: _known_lengths(arguments[own], len(nodes[own])) for own in nodes}
    if opened.in_memory or not all(_may_agree(own, lengths["X"]) for own in lengths.values()):
        surveys = {own: _survey_blocks(opened, own, lengths[own]) for own in nodes}
        parts, lengths["X"] = pair(opened, nodes, surveys), [own.n_rows for own in surveys["X"]]
    else:
        parts = [dict(zip(nodes, own, strict=True)) for own in zip(*nodes.values(), strict=True)]
    model = new_key("model")
    graph = opened.graph | {model: constant(partial(function, **opened.constants), model)}
    for at, part in enumerate(parts):
        key, apply = (name, at, *[0] * (like.ndim - 1)), partial(_apply, like[:0], [*part])
        graph[key] = Task(key, apply, TaskRef(model), *part.values())
    chunks = tuple(lengths["X"]), *((size,) for size in like.shape[1:])
    return da.Array(graph, name, chunks, meta=like[:0])


def _known_lengths(collection: Any, n_blocks: int) -> list[float]:
    return list(collection.chunks[0]) if isinstance(collection, da.Array) else [np.nan] * n_blocks


def _may_agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and not np.nan_to_num(np.subtract(first, second)).any()


def _survey_blocks(opened: Opened, name: str, lengths: list[float]) -> list[Survey]:
    """Count the rows now, unless Dask knows them."""
    if not math.isnan(sum(lengths)):
        return [Survey(int(length), None) for length in lengths]
    whole, keys = new_key("survey"), enumerate(opened.blocks[name])
    looks = {(whole, at): Task((whole, at), survey, TaskRef(key)) for at, key in keys}
    listing = {whole: Task(whole, list, List(*map(TaskRef, looks)))}
    return Delayed(whole, opened.graph | looks | listing).compute()


def _apply(empty: Array, names: list[str], function: Box[Any], *blocks: Any) -> Array:
    arguments = dict(zip(names, blocks, strict=True))
    if len(arguments) > 1:
        require_matching({name: [survey(own)] for name, own in arguments.items()}, _IN_PARTITION)
    return function.value(**arguments) if count_rows(arguments["X"]) else empty
