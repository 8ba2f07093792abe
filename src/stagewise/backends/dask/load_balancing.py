"""Decides which worker trains on which rows: a share for each thread, moving as few as it can."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Hand = dict[int, list[range]]
"""The runs of positions that one worker takes from each stock, by the stock's number."""


class Stock(NamedTuple):
    """Rows that lie together on a worker."""

    runs: list[range]
    worker: str | None


def choose_workers(
    stocks: Iterable[Stock], threads: Mapping[str, int], most: int
) -> dict[str, int]:
    """Keep at most so many workers: first those with most threads, and then with most rows."""
    held = Counter[str | None]()
    for stock in stocks:
        held[stock.worker] += sum(map(len, stock.runs))
    ranked = sorted(threads, key=lambda worker: (-threads[worker], -held[worker], worker))
    return {worker: threads[worker] for worker in ranked[:most]}


def deal(stocks: Sequence[Stock], threads: Mapping[str, int], extra: int) -> dict[str, Hand]:
    """Share the rows by threads, after some `extra` for the first worker. Some may get none."""
    n_rows, n_threads = sum(len(run) for own in stocks for run in own.runs), sum(threads.values())
    room, before, n_rows = {}, 0, n_rows - extra
    for worker, count in threads.items():
        room[worker] = n_rows * (before + count) // n_threads - n_rows * before // n_threads
        before += count
    room[next(iter(threads))] += extra
    hands: dict[str, Hand] = defaultdict(dict)

    def give(worker: str | None, number: int, run: range) -> range:
        if worker not in room or not (size := min(len(run), room[worker])):
            return run
        hands[worker].setdefault(number, []).append(run[:size])
        room[worker] -= size
        return run[size:]

    left = [(at, give(own.worker, at, run)) for at, own in enumerate(stocks) for run in own.runs]
    takers = list(threads)
    for number, run in left:
        rest = run
        while rest := give(takers[-1], number, rest):
            takers.pop()
    return {worker: hands[worker] for worker in threads if worker in hands}


def subtract(run: range, others: Sequence[range]) -> list[range]:
    """Return what is left of a run without some others, which ascend."""
    left, start = [], run.start
    for other in others:
        if other.stop > start and other.start < run.stop:
            left.append(range(start, other.start))
            start = other.stop
    return [own for own in (*left, range(start, run.stop)) if own]
