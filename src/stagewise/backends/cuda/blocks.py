"""What a GPU kernel knows of its place among the threads, and how it works with the others.

A kernel is a `routine` whose first argument is a `Place`. Its loops stride by the numbers of
threads and blocks, so it is right for any count of blocks and any power of two of threads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from stagewise.jit import Array, inline
from stagewise.jit.intrinsics import Call, operation

BARRIER = "stagewise_barrier"
THREADS = 256


class Place(NamedTuple):
    """A thread's number within its block, and that block's."""

    thread: int
    n_threads: int
    block: int
    n_blocks: int


@inline
def own_items(at: Place, count: int) -> range:
    """Return this thread's share of some items that all the blocks divide."""
    return range(at.block * at.n_threads + at.thread, count, at.n_blocks * at.n_threads)


@inline
def in_block(at: Place, count: int) -> range:
    """Return this thread's share of some items that its block divides."""
    return range(at.thread, count, at.n_threads)


@operation(lambda: types.void)
def meet(call: Call) -> None:
    """Wait for the block's other threads, and see what they wrote."""
    call.external(BARRIER, ir.VoidType())


def _update(on_integers: str, on_floats: str) -> Callable[..., Any]:
    def update(call: Call) -> Any:
        value = call.context.cast(call.builder, call.values[2], call.types[2], call.result_type)
        name = on_floats if isinstance(call.result_type, types.Float) else on_integers
        return call.builder.atomic_rmw(name, call.address(), value, "monotonic")

    return operation(lambda array, index, value: array.dtype)(update)


add_to = _update("add", "fadd")
"""Add to `array[index]` in one step, and return its earlier value."""
raise_to = _update("max", "fmax")


@inline
def add_wide(cells: Array, low: int, high: int, value: int) -> None:
    """Add to a 64-bit sum in two int32 cells, since shared memory adds only those in one step.

    Both halves have a sign, so small values seldom touch the high one.
    """
    rest = value << 32 >> 32
    reached = add_to(cells, low, rest) + rest
    carried = (value - rest >> 32) + (reached + (1 << 31) >> 32)
    if carried:
        add_to(cells, high, carried)


@inline
def take_wide(cells: Array, low: int, high: int) -> int:
    """Return the sum that `add_wide` has made, and clear it."""
    total = (cells[high] << 32) + cells[low]
    cells[low] = cells[high] = 0
    return total


@inline
def _pool(at: Place, room: Array, value: int, keeps_largest: bool) -> int:
    room[at.thread], half = value, at.n_threads >> 1
    while half:
        meet()
        if at.thread < half:
            other = room[at.thread + half]
            room[at.thread] = value = max(value, other) if keeps_largest else value + other
        half >>= 1
    meet()
    return value


@inline
def pool_sum(at: Place, room: Array, totals: Array, index: int, value: int) -> None:
    """Add every thread's value to `totals[index]`. `room` is shared, with a place for each."""
    total = _pool(at, room, value, False)
    if not at.thread:
        add_to(totals, index, total)


@inline
def pool_largest(at: Place, room: Array, largest: Array, index: int, value: int) -> None:
    """Raise `largest[index]` to every thread's value."""
    found = _pool(at, room, value, True)
    if not at.thread:
        raise_to(largest, index, found)
