"""What the host tells the GPU about each batch of nodes, in one copy."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.cuda.steps import STEP_WORDS
from stagewise.backends.records import BATCH_NODES, MOST_SEARCHES, NODE

MOST_JOBS = MOST_SEARCHES // 2
_HEAD = np.dtype([(name, "i8") for name in ("source", "output", "row_key", "nodes", "jobs")], True)


class Batch(NamedTuple):
    """The fields of a `batch_type` record, on the host or on the GPU."""

    head: Any
    """The tree's `Order`, and how many `nodes` and `jobs` follow."""
    chosen: Any
    """`Rounding.chosen`."""
    nodes: Any
    """Those whose rows are to move, each with its left child."""
    steps: Any
    starts: Any
    """Where each job's rows begin in the list of rows to sum, and then its length."""
    searched: Any
    """The node at each place in `Growth.jobs`. A slot of -1 marks a place without one."""
    usable: Any
    """`Growth.usable`. It comes last, so that only the rows in use need be sent."""


def batch_type(n_features: int) -> np.dtype:
    """Return the layout of a batch, for features that fill whole groups."""
    kinds = (
        (_HEAD, (1,)),
        ("f8", (2, 3)),
        ("i8", (BATCH_NODES, 2)),
        ("u4", (BATCH_NODES, STEP_WORDS)),
        ("i8", (MOST_JOBS + 1,)),
        (NODE, (MOST_SEARCHES,)),
        ("i1", (MOST_SEARCHES, n_features)),
    )
    return np.dtype([(name, *kind) for name, kind in zip(Batch._fields, kinds, strict=True)], True)
