"""Hands numbered tasks to threads that stay inside compiled code.

A tree needs dozens of short phases, and waking a sleeping thread takes longer than many of them.
So threads wait for the next phase by spinning. Nobody leads: whoever finishes a phase's last task
opens the next one. A thread that arrives late, leaves early or loses its core holds up no others.
When the board closes, helpers linger for a moment, in which Python usually opens it again.

Each thread has its own run of a phase's tasks, so the same data stays in the same core's cache
from phase to phase. When that run is done, it takes tasks from the far end of the others'.
"""

import numpy as np

from stagewise.jit import Array, inline
from stagewise.jit.intrinsics import (
    atomic_add,
    atomic_read,
    atomic_replace,
    atomic_write,
    pause,
    yield_core,
)

_LINE = 16  # Counters that different threads write are two cache lines apart.
PHASE, _CLOSED, _DISMISSED, _UNFINISHED, _RUNS = 0, 1, 2, _LINE, 2 * _LINE
_FRONT = 2**32  # A run is one word: its first task times this, plus its end.
_SPINS_A_YIELD, _SPINS_TO_LINGER = 512, 16_384


def new_board(n_threads: int) -> Array:
    """Return the counters that the threads share, with no phase open."""
    board = np.zeros(_RUNS + n_threads * _LINE, np.int64)
    board[_CLOSED] = 1
    return board


def dismiss(board: Array) -> None:
    """Make every thread but the first leave after its present task."""
    board[_DISMISSED] = 1


def abort(board: Array) -> None:
    """Make every thread leave, although a task will never be finished."""
    board[_CLOSED] = board[_DISMISSED] = 1


@inline
def reopen(board: Array, phase: int, n_tasks: int) -> None:
    """Open a first phase on a board that is closed."""
    board[_CLOSED] = board[_DISMISSED] = 0
    open_phase(board, phase, n_tasks)


@inline
def claim_task(board: Array, worker: int) -> int:
    """Wait for a task of the open phase and return its number, or -1 once the board closes."""
    n_threads, owner, spins, lingered = (len(board) - _RUNS) // _LINE, worker, 0, 0
    patience = _SPINS_TO_LINGER if worker else 1
    while lingered < patience and not (worker and atomic_read(board, _DISMISSED)):
        run = atomic_read(board, _RUNS + owner * _LINE)
        first, end = run >> 32, run & (_FRONT - 1)
        if first < end:
            rest = run + _FRONT if owner == worker else run - 1
            if atomic_replace(board, _RUNS + owner * _LINE, run, rest):
                return first if owner == worker else end - 1
        # Runs are filled one by one, so a thread looks at its own again before taking another's.
        spins, lingered = spins + 1, lingered + atomic_read(board, _CLOSED)
        owner = (worker + spins // 2) % n_threads if spins % 2 else worker
        if spins % _SPINS_A_YIELD == 0:
            yield_core()
        elif spins > 2 * n_threads:
            pause()
    return -1


@inline
def finish_task(board: Array) -> bool:
    """Report a task done, and say whether it was its phase's last."""
    return atomic_add(board, _UNFINISHED, -1) == 1


@inline
def open_phase(board: Array, phase: int, n_tasks: int) -> None:
    """Offer the next phase's tasks, or close the board if there are none."""
    n_threads = (len(board) - _RUNS) // _LINE
    board[PHASE], board[_UNFINISHED] = phase, n_tasks
    for owner in range(n_threads):
        first, end = n_tasks * owner // n_threads, n_tasks * (owner + 1) // n_threads
        if first < end:  # Once the last run is filled, another thread may open the next phase.
            atomic_write(board, _RUNS + owner * _LINE, first * _FRONT + end)
    if not n_tasks:
        atomic_write(board, _CLOSED, 1)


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
