"""Opens a table that can be read again and again in batches, such as a Polars `LazyFrame`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.partitioned import open_partitions
from stagewise.data.source import Source, choose_names, empty_source, open_source
from stagewise.jit import Array
from stagewise.partitions import LocalPartitions
from stagewise.threads import blocks

_MOST_CELLS_HELD = 2**24
_BATCH_CELLS, _LEAST_BATCH_ROWS = 2**23, 1000
_ROWS_MARKED = 64
_TRIAL_LENGTH = 987_654_321
"""The length of a slice that is easy to find in a query plan."""


@dataclass(frozen=True)
class Scan:
    """A table as a stream of Polars frames."""

    names: Sequence[Hashable]
    n_rows: int
    read: Callable[[list[Any]], Iterable[Any]]
    """Yields some columns of all the rows, in batches of any sizes."""

    @property
    def is_small(self) -> bool:
        return is_small(self.n_rows, len(self.names))

    def select(self, names: Sequence[Hashable]) -> Self:
        """Return some of its columns."""
        return replace(self, names=names)

    def __getitem__(self, rows: Array) -> Self:
        """Return some of its rows, which must be ascending."""
        kept, read_all = np.zeros(self.n_rows, bool), self.read
        kept[rows] = True

        def read(names: list[Any]) -> Iterator[Any]:
            first = 0
            for frame in read_all(names):
                yield frame.filter(kept[first : first + len(frame)])
                first += len(frame)

        return replace(self, n_rows=len(rows), read=read)

    def collect(self) -> Any:
        """Return it as one frame."""
        import polars as pl

        return pl.concat(self.read(list(self.names)), rechunk=True)


def is_small(n_rows: int, n_columns: int) -> bool:
    """Say whether a table is small enough to be simply read into memory."""
    return n_rows * n_columns <= _MOST_CELLS_HELD


def _count_batch_rows(n_columns: int) -> int:
    """Return how many rows to read at a time."""
    return max(_LEAST_BATCH_ROWS, _BATCH_CELLS // max(1, n_columns))


def open_scan(data: Any, wanted: Sequence[Hashable] | None = None) -> Source:
    """Do as `open_source` does for a `Scan` or `LazyFrame`, but leave a long one unread."""
    if not isinstance(data, Scan) and not nw.dependencies.is_polars_lazyframe(data):
        return open_source(data, wanted)
    scan = data if isinstance(data, Scan) else _scan_lazy_frame(data)
    names = choose_names(scan.names, wanted)
    shape = empty_source(scan.n_rows, len(names), names)
    if scan.select(names).is_small:
        return open_source(scan.select(names).collect())
    batches = blocks(scan.n_rows, _count_batch_rows(len(names)))
    sizes, marks = [rows.stop - rows.start for rows in batches], dict[int, int]()

    def start() -> Iterator[Source]:
        for number, batch in enumerate(_cut(scan.read(list(names)), sizes)):
            mark = batch[:: 1 + len(batch) // _ROWS_MARKED].hash_rows().implode().hash().item()
            if marks.setdefault(number, mark) != mark:
                raise _changed()
            yield open_source(batch)

    return open_partitions(LocalPartitions(start, len(sizes)), sizes, shape)


def _scan_lazy_frame(frame: Any) -> Scan:
    import polars as pl

    n_rows = frame.select(pl.len()).collect(engine="streaming").item()
    positions = {name: at for at, name in enumerate(frame.collect_schema().names())}

    def read(names: list[Any]) -> Iterable[Any]:
        # By position, since Polars takes a name such as `^c$` or `*` for a pattern.
        chosen = frame.select(pl.nth([positions[name] for name in names]))
        size = _count_batch_rows(len(names))
        # A stream holds several whole row groups at once, so it serves only where slices cannot.
        if _slices_in_parquet(chosen.slice(1, _TRIAL_LENGTH).explain()):
            return (chosen.slice(first, size).collect() for first in range(0, n_rows, size))
        return chosen.collect_batches(chunk_size=size)

    return Scan(list(positions), n_rows, read)


def _slices_in_parquet(plan: str) -> bool:
    """Say whether `plan` leaves the trial slice wholly to Parquet readers, which skip to its rows.

    Polars tells that only in this text. Any wording that is not known gives False, and so a stream,
    which has the same rows and takes one pass whatever the plan.
    """
    lines = [line.strip() for line in plan.splitlines()]
    n_readers = sum(line.startswith("Parquet SCAN") for line in lines)
    slices = [line for line in lines if str(_TRIAL_LENGTH) in line]
    return 0 < n_readers == len(slices) and all(line.startswith("SLICE: ") for line in slices)


def _cut(stream: Iterable[Any], sizes: list[int]) -> Iterator[Any]:
    """Return a stream's rows in batches of just these sizes."""
    import polars as pl

    frames, waiting = iter(stream), list[Any]()
    for size in sizes:
        while sum(map(len, waiting)) < size:
            if (frame := next(frames, None)) is None:
                raise _changed()
            waiting.append(frame)
        joined = pl.concat(waiting)
        waiting = [joined[size:]] if len(joined) > size else []
        yield joined[:size]
    if waiting or any(map(len, frames)):
        raise _changed()


def _changed() -> ValueError:
    return ValueError(
        "X is read several times, but gave other rows or another order the second time. Write it "
        "to a file with sink_parquet, and scan that."
    )
