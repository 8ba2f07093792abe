"""Shards of binned rows, and load balancing: which worker trains on which rows.

Each partition is binned where it lies. Shards are then cut and joined, to give each worker one. If
a worker is lost, only the partitions that it held rows of are binned again.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagewise.backends.dask.partitions import DaskPartitions
from stagewise.backends.dask.session import Session
from stagewise.backends.job import Piece
from stagewise.data.bin_mapper import BinMapper
from stagewise.data.binned import BinnedColumns
from stagewise.losses import ScoredTargets
from stagewise.partitions import Partitions

Assignment = dict[int, list[range]]
"""The ranges of rows that one worker takes from each `ShardLocation`, by that one's position."""


@dataclass(frozen=True)
class Shard:
    """Some binned rows, with their targets and initial scores. Nothing ever changes one."""

    ranges: list[range]
    """The rows' positions in the whole dataset."""
    codes: BinnedColumns
    sample: ScoredTargets


def make_shard(coder: BinMapper, piece: Piece) -> Shard:
    """Bin `piece`, one partition of the table."""
    table, n_rows = piece.table, piece.table.n_rows
    codes = BinnedColumns.allocate(len(coder.columns), n_rows, coder.dtype)
    coder.encode(table, coder.plan(table), slice(0, n_rows), codes.values, 0)
    return Shard([range(piece.first, piece.first + n_rows)], codes, piece.sample)


def join_ranges(ranges: Iterable[range]) -> list[range]:
    """Sort `ranges`, and join those that touch."""
    joined: list[range] = []
    for rows in sorted(ranges, key=lambda rows: rows.start):
        touches = joined and joined[-1].stop == rows.start
        joined.append(range(joined.pop().start, rows.stop) if touches else rows)
    return joined


def gather_shard(wanted: Sequence[Sequence[range]], *shards: Shard) -> Shard:
    """Return one shard of the ranges `wanted[i]` of each `shards[i]`, in dataset order."""
    if len(shards) == 1 and list(wanted[0]) == shards[0].ranges:
        return shards[0]
    cuts = sorted(
        ((rows, shard) for ranges, shard in zip(wanted, shards, strict=True) for rows in ranges),
        key=lambda cut: cut[0].start,
    )
    places = [(shard, _find_slice(shard.ranges, rows)) for rows, shard in cuts]
    weights = [values[at] for shard, at in places if (values := shard.sample.weights) is not None]
    sample = ScoredTargets(
        np.concatenate([shard.sample.targets[at] for shard, at in places]),
        np.concatenate([shard.sample.scores[:, at] for shard, at in places], axis=1),
        np.concatenate(weights) if weights else None,
    )
    parts = [shard.codes.values[:, at] for shard, at in places]
    codes = BinnedColumns.allocate(len(parts[0]), len(sample.targets), parts[0].dtype)
    np.concatenate(parts, axis=1, out=codes.values)
    return Shard(join_ranges(rows for rows, _ in cuts), codes, sample)


def _find_slice(ranges: list[range], wanted: range) -> slice:
    starts = itertools.accumulate(map(len, ranges), initial=0)
    pairs = zip(ranges, starts, strict=False)
    first = next(start + wanted.start - rows.start for rows, start in pairs if wanted.start in rows)
    return slice(first, first + len(wanted))


class ShardLocation(NamedTuple):
    """Which rows a shard has, and which worker holds it, if any does."""

    ranges: list[range]
    worker: str | None


def choose_workers(
    locations: Iterable[ShardLocation], threads: Mapping[str, int], most: int, busy: Counter[str]
) -> dict[str, int]:
    """Keep up to `most` entries of `threads`: first by their spare threads, then by rows held.

    `busy` counts the other models that each worker is training.
    """
    held = Counter[str | None]()
    for location in locations:
        held[location.worker] += sum(map(len, location.ranges))
    ranked = sorted(threads, key=lambda one: (-threads[one] / (1 + busy[one]), -held[one], one))
    return {worker: threads[worker] for worker in ranked[:most]}


def assign_rows(
    locations: Sequence[ShardLocation], threads: Mapping[str, int], extra: int
) -> dict[str, Assignment]:
    """Divide the rows among workers in proportion to `threads`, moving as few as possible.

    The first worker gets `extra` rows beyond its share. Workers that get none are left out.
    """
    n_rows = sum(len(rows) for shard in locations for rows in shard.ranges) - extra
    quota, before, n_threads = {}, 0, sum(threads.values())
    for worker, count in threads.items():
        quota[worker] = n_rows * (before + count) // n_threads - n_rows * before // n_threads
        before += count
    quota[next(iter(threads))] += extra
    assignments: dict[str, Assignment] = defaultdict(dict)

    def give(worker: str | None, number: int, rows: range) -> range:
        if worker not in quota or not (size := min(len(rows), quota[worker])):
            return rows
        assignments[worker].setdefault(number, []).append(rows[:size])
        quota[worker] -= size
        return rows[size:]

    left = [
        (at, give(shard.worker, at, rows))
        for at, shard in enumerate(locations)
        for rows in shard.ranges
    ]
    takers = list(threads)
    for number, rows in left:
        rest = rows
        while rest := give(takers[-1], number, rest):
            takers.pop()
    return {worker: assignments[worker] for worker in threads if worker in assignments}


def subtract(rows: range, others: Sequence[range]) -> list[range]:
    """Return what is left of `rows` without `others`, which ascend."""
    left, start = [], rows.start
    for other in others:
        if other.stop > start and other.start < rows.stop:
            left.append(range(start, other.start))
            start = other.stop
    return [gap for gap in (*left, range(start, rows.stop)) if gap]


class _StoredShard(NamedTuple):
    location: ShardLocation
    future: Any


class ShardStore:
    """Keeps a dataset on the workers. Actors never change a shard, so new ones can reuse it."""

    def __init__(self, session: Session, shards: Partitions[Shard]) -> None:
        self._session, self._shards = session, DaskPartitions.send(session, shards)
        self._extents: list[range] | None = None
        self._stored: list[_StoredShard] = []

    def locate_rows(self) -> list[ShardLocation]:
        """Bin the rows that no worker has, which at first are all. Say where every row is."""
        self._stored = [shard for shard in self._locate(self._stored) if shard.location.worker]
        held = join_ranges(rows for shard in self._stored for rows in shard.location.ranges)
        if self._extents is None:
            kept = self._shards.persist()
            self._extents = kept.map(_find_extent).gather()
            lacking = [[extent] for extent in self._extents]
        else:
            gaps = {at: subtract(extent, held) for at, extent in enumerate(self._extents)}
            lacking = [ranges for ranges in gaps.values() if ranges]
            kept = self._shards.only([at for at, ranges in gaps.items() if ranges]).persist()
            kept.map(_find_extent).gather()
        pairs = zip(lacking, kept.futures, strict=True)
        binned = [_StoredShard(ShardLocation(ranges, None), future) for ranges, future in pairs]
        self._stored += self._locate(binned)
        return [shard.location for shard in self._stored]

    def rebalance(
        self, threads: Mapping[str, int], running: Collection[str], extra: int = 0
    ) -> dict[str, Any]:
        """Start to gather one shard on each worker of `threads`, and return their futures.

        Call `locate_rows` first. Only `running` workers take tasks, but the others still send rows.
        """
        assigned = assign_rows([shard.location for shard in self._stored], threads, extra)
        shards = {worker: self._gather(worker, assigned[worker], running) for worker in assigned}
        self._stored = list(shards.values())
        return {worker: shard.future for worker, shard in shards.items()}

    def ranges(self) -> dict[str, list[range]]:
        """Return the rows that `rebalance` gave each worker."""
        return {worker: ranges for (ranges, worker), _ in self._stored if worker}

    def close(self) -> None:
        """Free the shards."""
        for shard in self._stored:
            shard.future.release()

    def _gather(
        self, worker: str, assignment: Assignment, running: Collection[str]
    ) -> _StoredShard:
        futures = []
        for number, ranges in assignment.items():
            location, future = self._stored[number]
            if location.worker != worker:  # Only the rows that are wanted travel.
                sender = location.worker if location.worker in running else worker
                future = self._submit([ranges], [future], sender)
            futures.append(future)
        wanted = list(assignment.values())
        location = ShardLocation(join_ranges(itertools.chain(*wanted)), worker)
        return _StoredShard(location, self._submit(wanted, futures, worker))

    def _submit(self, wanted: list[list[range]], futures: list[Any], worker: str | None) -> Any:
        return self._session.submit(partial(gather_shard, wanted), futures, worker)

    def _locate(self, stored: Sequence[_StoredShard]) -> list[_StoredShard]:
        workers = self._session.locate([shard.future for shard in stored])
        pairs = zip(stored, workers, strict=True)
        return [_StoredShard(ShardLocation(old.ranges, at), future) for (old, future), at in pairs]


def _find_extent(shard: Shard) -> range:
    return shard.ranges[0]
