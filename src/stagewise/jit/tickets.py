"""Hands numbered tasks to threads that stay inside compiled code.

A tree needs dozens of short phases, and waking a sleeping thread takes longer than many of them.
So threads wait for the next phase by spinning. Nobody leads: whoever finishes a phase's last task
opens the next one. A thread that arrives late, leaves early or loses its core holds up no others.
"""

import numpy as np

from stagewise.jit import Array, inline
from stagewise.jit.intrinsics import atomic_add, atomic_read, atomic_replace, yield_core

PHASE, _FIRST, _END, _NEXT, _CLOSED = range(5)
_FINISHED = 16  # On a cache line of its own, since waiting threads keep reading the others.
_SPINS_BEFORE_YIELDING = 2000


def new_board(phase: int) -> Array:
    """Return the counters that the threads share, with a first phase of one task open."""
    board = np.zeros(24, np.int64)
    board[PHASE], board[_END] = phase, 1
    return board


def abandon(board: Array) -> None:
    """Make every thread leave after its present task."""
    board[_CLOSED] = 1


@inline
def claim_task(board: Array) -> int:
    """Wait for a task and return its number within the open phase, or -1 once the board closes."""
    spins = 0
    while not atomic_read(board, _CLOSED):
        ticket = atomic_read(board, _NEXT)
        if ticket < atomic_read(board, _END) and atomic_replace(board, _NEXT, ticket, ticket + 1):
            task: int = ticket - board[_FIRST]
            return task
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()
    return -1


@inline
def finish_task(board: Array) -> bool:
    """Report a task done, and say whether it was its phase's last."""
    end = board[_END]  # Read first: once this task is reported, the next phase may open.
    last: bool = atomic_add(board, _FINISHED, 1) + 1 == end
    return last


@inline
def open_phase(board: Array, phase: int, n_tasks: int) -> None:
    """Offer the next phase's tasks, or close the board if there are none."""
    board[PHASE], board[_FIRST] = phase, board[_END]
    atomic_add(board, _END, n_tasks)
    atomic_add(board, _CLOSED, n_tasks == 0)


@inline
def take_turn(locks: Array, index: int) -> int:
    """Wait for a lock, which is odd while held, and return how many have held it before."""
    state = atomic_read(locks, index) & -2
    while not atomic_replace(locks, index, state, state + 1):
        yield_core()
        state = atomic_read(locks, index) & -2
    return state // 2


@inline
def end_turn(locks: Array, index: int) -> None:
    """Release a lock."""
    atomic_add(locks, index, 1)
