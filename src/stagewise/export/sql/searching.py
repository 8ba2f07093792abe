"""Finds a value's place among many edges, in few comparisons."""

from collections.abc import Sequence

_WAYS = 4


def search(value: str, edges: Sequence[str], results: Sequence[object]) -> str:
    """Return SQL for the result whose position is the number of edges that a value reaches."""
    if not edges:
        return str(results[0])
    size = -(-len(results) // _WAYS)
    starts = range(0, len(results), size)
    *firsts, last = (
        search(value, edges[at : at + size - 1], results[at : at + size]) for at in starts
    )
    pairs = zip(edges[size - 1 :: size], firsts, strict=True)
    tests = " ".join(f"WHEN {value} < {edge} THEN {result}" for edge, result in pairs)
    return f"CASE {tests} ELSE {last} END"
