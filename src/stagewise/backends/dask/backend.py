"""The client's side of a fit: it asks for each tree, and replaces the members that are lost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.dask.actor_group import ActorGroup
from stagewise.backends.dask.coordinator import Coordinator, Means
from stagewise.backends.dask.load_balancing import choose_workers
from stagewise.backends.dask.partitions import DaskPartitions
from stagewise.backends.dask.routes import Addition
from stagewise.backends.dask.shard_store import Store
from stagewise.backends.dask.shards import make_bale
from stagewise.backends.dask.worker_state import Briefing
from stagewise.backends.job import TrainingJob
from stagewise.data.binned import new_bin_mapper
from stagewise.jit import Array
from stagewise.tree.config import TreeConfig
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec

CELLS_PER_QUESTION = 2**20
"""The rows times features that a thread fits a tree to while one question travels and returns."""
_MOST_QUESTIONS = 128
_MOST_FAILURES = 8


class _Measurement(NamedTuple):
    """The last time that derivatives were computed."""

    n_trees: int
    mixture: Array | None
    means: Means


class DaskBackend(Backend):
    """Remembers every tree, so that new members can reach the same scores, bit for bit."""

    def __init__(self, job: TrainingJob) -> None:
        pieces, held_out = job.pieces(), job.held_out_pieces()
        self._session = session = cast("DaskPartitions[Any]", pieces).session
        coder = new_bin_mapper(job.bins, job.config.features)
        bale = partial(make_bale, coder)
        self._stores = [Store(session, own, bale) for own in (pieces, held_out) if own is not None]
        judged = job.held_out.dataset.scaled_total if job.held_out else 1.0
        totals = job.data.dataset.scaled_total, judged
        config = job.config
        self._briefing = Briefing(config, job.training_loss, totals)
        self._rows_while_waiting = _count_idle_rows(config)
        # A worker with far fewer rows than that would cost more time than it saves.
        self._most_workers = max(1, 4 * config.n_rows // self._rows_while_waiting)
        self._additions: list[Addition] = []
        self._measured: _Measurement | None = None
        self._roster: ActorGroup | None = None
        session.on_close(self.close)

    def compute_gradients(self, mixture: Array | None) -> float:
        measured, n_trees = self._measured, len(self._additions)
        if measured is None or measured.n_trees < n_trees:
            measured = _Measurement(n_trees, mixture, self._call(Coordinator.measure, mixture))
        self._measured = measured
        return measured.means[0]

    def fit_tree(self, order: TreeSpec) -> FinishedTree:
        config = self._briefing.config
        # After a round's last tree the losses will be wanted, unless they need a new mixture.
        measures = order.output == config.loss.n_outputs - 1 and not config.vector_leaves
        tree, addition, means = self._call(Coordinator.grow, order, measures)
        self._additions.append(addition)
        if measures:
            self._measured = _Measurement(len(self._additions), None, means)
        return tree

    def held_out_loss(self) -> float:
        assert self._measured is not None
        return self._measured.means[1]

    def held_out_scores(self) -> Array:
        return self._call(Coordinator.held_out_scores)

    def close(self) -> None:
        self._dismiss()
        while self._stores:
            self._stores.pop().close()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call the leader. A call that fails has changed nothing here, so it can be repeated."""
        for _ in range(_MOST_FAILURES):
            try:
                return (self._roster or self._regroup()).call(method, *arguments)
            except ConnectionError as error:
                reason = str(error)
            self._dismiss()
        raise RuntimeError(
            f"The fit lost a worker {_MOST_FAILURES} times in a row, so it cannot go on. Workers "
            f"may be running out of memory, or unable to reach each other. Last time: {reason}"
        )

    def _regroup(self) -> ActorGroup:
        """Share the rows among the workers that there are now, and bring their scores up."""
        stocks = [store.restock() for store in self._stores]
        running, n_rows = self._session.await_workers(), self._briefing.config.n_rows
        threads = choose_workers(stocks[0], running, self._most_workers)
        extra = min(self._rows_while_waiting * max(threads.values()), n_rows // 4)
        training = self._stores[0].share_out(threads, running, extra)
        threads = {worker: threads[worker] for worker in training}
        held_out = self._stores[1].share_out(threads, running) if len(self._stores) > 1 else {}
        self._roster = roster = ActorGroup(self._session, self._briefing, training, held_out)
        roster.start({stock.worker for own in stocks for stock in own if stock.worker})
        if self._measured is not None:
            self._replay(roster, self._measured)
        return roster

    def _replay(self, roster: ActorGroup, measured: _Measurement) -> None:
        # All of a round's trees are fitted to the derivatives from before the first of them.
        roster.call(Coordinator.replay, self._additions[: measured.n_trees])
        means = roster.call(Coordinator.measure, measured.mixture)
        if not np.array_equal(means, measured.means, equal_nan=True):
            raise RuntimeError(
                "A worker was lost, and its rows were not the same when Dask computed them again. "
                "Write the table to files, and read it from those."
            )
        roster.call(Coordinator.replay, self._additions[measured.n_trees :])

    def _dismiss(self) -> None:
        roster, self._roster = self._roster, None
        if roster is not None:
            roster.close()


def _count_idle_rows(config: TreeConfig) -> int:
    """Estimate how many rows a thread gets through in the time that a tree's messages take."""
    settings, n_features = config.settings, max(1, len(config.features.columns))
    steps = settings.max_leaf_nodes or settings.max_depth or _MOST_QUESTIONS
    return max(1, min(steps + 3, _MOST_QUESTIONS) * CELLS_PER_QUESTION // n_features)
