"""Finds the shuffles in a Dask graph, after which rows are in no fixed order."""

import functools
import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

from dask.optimization import cull

from stagewise.backends.dask.internals import is_shuffle_barrier, lower_frames


def find_shuffles(graph: dict[Any, Any], keys: list[Any]) -> set[Any]:
    """Return the barriers of the shuffles that lead to `keys`.

    Dask marks them only by name. Should it rename them, every task that combines partitions is
    taken for one, so that rows are refused rather than paired wrongly.
    """
    tasks = cull(graph, keys)[1]
    barriers = {key for key, needed in tasks.items() if is_shuffle_barrier(key, needed)}
    combining = {key for key, needed in tasks.items() if _has_several_partitions(needed)}
    if combining and "dask.dataframe" in sys.modules and not _are_barrier_names_known():
        return barriers | combining
    return barriers


def _has_several_partitions(keys: Collection[Any]) -> bool:
    counts = Counter(key[0] for key in keys if isinstance(key, tuple))
    return any(count > 1 for count in counts.values())


@functools.cache
def _are_barrier_names_known() -> bool:
    """Say whether a barrier is found in a tiny shuffle by each method that reorders rows."""
    import dask.dataframe as dd  # Arrays must do without it.

    frame = dd.from_dict({"a": range(4)}, npartitions=2)
    for method in "disk", "p2p":
        graph, [keys] = lower_frames([frame.shuffle("a", shuffle_method=method)])
        if not any(is_shuffle_barrier(*task) for task in cull(graph, keys)[1].items()):
            return False
    return True
