"""Keeps a set of examples on the workers, a bale on each, and moves or rebuilds those."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from stagewise.backends.dask.load_balancing import Hand, Stock, deal, subtract
from stagewise.backends.dask.partitions import DaskPartitions
from stagewise.backends.dask.session import Session
from stagewise.backends.dask.shards import Bale, gather_bale, join_runs
from stagewise.backends.job import Piece
from stagewise.partitions import Partitions


class _Stored(NamedTuple):
    stock: Stock
    future: Any


class Store:
    """Bales that no member changes, so that new members can always start from them."""

    def __init__(self, session: Session, pieces: Partitions[Piece], bale: Callable[[Piece], Bale]):
        self._session, bales = session, pieces.map(bale)
        self._bales = (
            bales if isinstance(bales, DaskPartitions) else DaskPartitions.send(session, bales)
        )
        self._extents: list[range] | None = None
        self._stored: list[_Stored] = []

    def restock(self) -> list[Stock]:
        """Bin the rows that no worker has, which at first are all. Say where every row is."""
        self._stored = [own for own in self._locate(self._stored) if own.stock.worker]
        held = join_runs(run for own in self._stored for run in own.stock.runs)
        if self._extents is None:
            kept = self._bales.persist()
            self._extents = kept.map(_find_extent).gather()
            lacking = [[extent] for extent in self._extents]
        else:
            gaps = {at: subtract(extent, held) for at, extent in enumerate(self._extents)}
            lacking = [runs for runs in gaps.values() if runs]
            kept = self._bales.only([at for at, runs in gaps.items() if runs]).persist()
            kept.map(_find_extent).gather()
        pairs = zip(lacking, kept.futures, strict=True)
        self._stored += self._locate([_Stored(Stock(runs, None), own) for runs, own in pairs])
        return [own.stock for own in self._stored]

    def share_out(
        self, threads: Mapping[str, int], running: Collection[str], extra: int = 0
    ) -> dict[str, Any]:
        """Start to gather the restocked rows on these workers, and return each one's bale.

        Only the `running` workers take tasks, but the others still send the rows that they have.
        """
        hands = deal([own.stock for own in self._stored], threads, extra)
        self._stored = [self._gather(worker, hand, running) for worker, hand in hands.items()]
        return {worker: own.future for worker, own in zip(hands, self._stored, strict=True)}

    def close(self) -> None:
        """Free the bales."""
        for own in self._stored:
            own.future.release()

    def _gather(self, worker: str, hand: Hand, running: Collection[str]) -> _Stored:
        futures = []
        for number, runs in hand.items():
            stock, future = self._stored[number]
            if stock.worker != worker:  # Only the rows that are wanted travel.
                cutter = stock.worker if stock.worker in running else worker
                future = self._submit([runs], [future], cutter)
            futures.append(future)
        stock = Stock(join_runs(run for runs in hand.values() for run in runs), worker)
        return _Stored(stock, self._submit([*hand.values()], futures, worker))

    def _submit(self, wanted: list[list[range]], futures: list[Any], worker: str | None) -> Any:
        return self._session.submit(partial(gather_bale, wanted), futures, worker)

    def _locate(self, stored: Sequence[_Stored]) -> list[_Stored]:
        workers = self._session.locate([own.future for own in stored])
        pairs = zip(stored, workers, strict=True)
        return [_Stored(Stock(own.stock.runs, worker), own.future) for own, worker in pairs]


def _find_extent(bale: Bale) -> range:
    return bale.runs[0]
