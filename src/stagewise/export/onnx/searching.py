"""Finds values in constant arrays, exactly."""

import numpy as np

from stagewise.export.onnx.graph import Graph, Tensor
from stagewise.jit import Array


def look_up(graph: Graph, values: Tensor, keys: Array, entries: Array, default: int) -> Tensor:
    """Return the entry of each value's key. Both are text, int64 or double."""
    return graph.apply(
        "LabelEncoder",
        values,
        keys_tensor=keys,
        values_tensor=entries.astype(np.int64),
        default_tensor=np.array([default], np.int64),
    )


def count_reached(graph: Graph, values: Tensor, ascending: Array) -> Tensor:
    """Return how many of some integers each value reaches, by bisection."""
    if ascending.dtype == np.uint64:  # Not every runtime compares these.
        sign = np.int64(-(2**63))  # Flipping this bit keeps their order.
        values = graph.apply("BitwiseXor", graph.cast(values, np.int64), int(sign))
        ascending = ascending.view(np.int64) ^ sign
    pivots, count, left = graph.constant(ascending), graph.constant(0), len(ascending)
    while left:  # The answer lies between `count` and `count + left`.
        step = (left + 1) // 2
        pivot = graph.apply("Gather", pivots, graph.apply("Add", count, step - 1))
        is_short = graph.apply("Less", values, pivot)
        count = graph.apply("Where", is_short, count, graph.apply("Add", count, step))
        left -= step
    return count
