"""Cuts the other arguments where X is cut, so that each part has the same rows of all of them."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from dask.task_spec import DataNode, Task

from stagewise.backends.dask.blocks import Opened, join_blocks, take_rows
from stagewise.backends.dask.row_counts import Survey, require_matching, survey


def pair(
    opened: Opened, nodes: Mapping[str, Sequence[Any]], surveys: Mapping[str, Sequence[Survey]]
) -> list[dict[str, Any]]:
    """Return for each block of X a node for each argument, given the nodes of their own blocks."""
    require_matching({**surveys, **{name: [survey(own)] for name, own in opened.in_memory.items()}})
    starts = {
        name: list(itertools.accumulate((block.n_rows for block in own), initial=0))
        for name, own in surveys.items()
    }
    parts = []
    for at, rows in enumerate(itertools.starmap(range, itertools.pairwise(starts["X"]))):
        part = {
            name: DataNode(None, take_rows(own, rows)) for name, own in opened.in_memory.items()
        }
        for name, own in nodes.items():
            part[name] = own[at] if starts[name] == starts["X"] else _cut(own, starts[name], rows)
        parts.append(part)
    return parts


def _cut(nodes: Sequence[Any], starts: list[int], rows: range) -> Task:
    first = min(bisect.bisect_right(starts, rows.start), len(nodes)) - 1
    cuts = []
    for at in range(first, max(first + 1, bisect.bisect_left(starts, rows.stop))):
        own = range(max(rows.start - starts[at], 0), rows.stop - starts[at])
        if starts[at + 1] > starts[at] or at == first:  # An empty block may have another type.
            cuts.append(Task(None, partial(take_rows, rows=own), nodes[at]))
    return Task(None, join_blocks, 0, *cuts)
