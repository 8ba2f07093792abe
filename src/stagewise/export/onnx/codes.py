"""Finds the numbers that a model takes for missing, such as -999."""

import functools
from collections.abc import Sequence

import numpy as np

from stagewise.export.onnx.graph import Graph, Operand, Tensor


def replace_codes(
    graph: Graph,
    given: Tensor,
    kind: np.dtype,
    codes: Sequence[float],
    missing: Operand,
    results: Tensor,
) -> Tensor:
    """Return `results`, but `missing` wherever `given`, of type `kind`, is one of the `codes`."""
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        held = [int(code) for code in codes if limits.min <= code <= limits.max and not code % 1]
        # Both casts wrap the largest unsigned integers around alike.
        keys = np.array(held, kind).astype(np.int64)
    else:  # As in `predict`, a code is rounded to the precision of the values.
        with np.errstate(over="ignore"):
            keys = np.array(codes, kind if kind.kind == "f" else np.float64).astype(np.float64)
    if not len(keys):
        return results
    values = graph.cast(given, keys.dtype)
    tests = (graph.apply("Equal", values, key) for key in keys)
    is_code = functools.reduce(functools.partial(graph.apply, "Or"), tests)
    return graph.apply("Where", is_code, missing, results)
