"""A lock-free task queue with work stealing, for threads that stay inside compiled code.

Work comes in *phases* of numbered tasks. A tree needs dozens of short phases, and waking a sleeping
thread takes longer than many of them, so threads wait by spinning. The thread that finishes a
phase's last task opens the next phase. No thread waits for one that is late or has lost its core.
When the queue closes, helper threads spin for a moment, since Python usually opens it again.

Each thread is given a range of a phase's tasks, so the same data stays in the same core's cache
from phase to phase. When that range is done, the thread steals from the far end of the others'.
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
PHASE, _CLOSED, _DISMISSED, _UNFINISHED, _RANGES = 0, 1, 2, _LINE, 2 * _LINE
_FRONT = 2**32  # A range of tasks is one word: its start times this, plus its end.
_SPINS_PER_YIELD, _SPINS_TO_LINGER = 512, 16_384


def new_task_queue(n_threads: int) -> Array:
    """Return a closed queue for `n_threads` threads: an array of the counters that they share."""
    queue = np.zeros(_RANGES + n_threads * _LINE, np.int64)
    queue[_CLOSED] = 1
    return queue


def dismiss(queue: Array) -> None:
    """Make every thread but the first leave after its present task."""
    queue[_DISMISSED] = 1


def abort(queue: Array) -> None:
    """Make every thread leave, although a task will never be finished."""
    queue[_CLOSED] = queue[_DISMISSED] = 1


@inline
def reopen(queue: Array, phase: int, n_tasks: int) -> None:
    """Open a first phase on a queue that is closed."""
    queue[_CLOSED] = queue[_DISMISSED] = 0
    open_phase(queue, phase, n_tasks)


@inline
def claim_task(queue: Array, worker: int) -> int:
    """Wait for a task of the open phase and return its number, or -1 once the queue closes."""
    n_threads, owner, spins, lingered = (len(queue) - _RANGES) // _LINE, worker, 0, 0
    patience = _SPINS_TO_LINGER if worker else 1
    while lingered < patience and not (worker and atomic_read(queue, _DISMISSED)):
        task_range = atomic_read(queue, _RANGES + owner * _LINE)
        first, end = task_range >> 32, task_range & (_FRONT - 1)
        if first < end:
            rest = task_range + _FRONT if owner == worker else task_range - 1
            if atomic_replace(queue, _RANGES + owner * _LINE, task_range, rest):
                return first if owner == worker else end - 1
        # Ranges are filled one by one, so a thread checks its range again before each steal.
        spins, lingered = spins + 1, lingered + atomic_read(queue, _CLOSED)
        owner = (worker + spins // 2) % n_threads if spins % 2 else worker
        if spins % _SPINS_PER_YIELD == 0:
            yield_core()
        elif spins > 2 * n_threads:
            pause()
    return -1


@inline
def finish_task(queue: Array) -> bool:
    """Report a task done, and say whether it was its phase's last."""
    return atomic_add(queue, _UNFINISHED, -1) == 1


@inline
def open_phase(queue: Array, phase: int, n_tasks: int) -> None:
    """Offer the next phase's tasks, or close the queue if there are none."""
    n_threads = (len(queue) - _RANGES) // _LINE
    queue[PHASE], queue[_UNFINISHED] = phase, n_tasks
    for owner in range(n_threads):
        first, end = n_tasks * owner // n_threads, n_tasks * (owner + 1) // n_threads
        if first < end:  # Once the last range is filled, another thread may open the next phase.
            atomic_write(queue, _RANGES + owner * _LINE, first * _FRONT + end)
    if not n_tasks:
        atomic_write(queue, _CLOSED, 1)


@inline
def acquire_lock(locks: Array, index: int) -> int:
    """Take the spin lock `locks[index]`, odd while held. Return how often it was held before."""
    state = atomic_read(locks, index) & -2
    while not atomic_replace(locks, index, state, state + 1):
        yield_core()
        state = atomic_read(locks, index) & -2
    return state // 2


@inline
def release_lock(locks: Array, index: int) -> None:
    """Release the spin lock `locks[index]`."""
    atomic_add(locks, index, 1)
