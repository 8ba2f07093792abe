"""The client's side of a fit: it requests each tree, and recovers from lost workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.dask.actors import ActorGroup
from stagewise.backends.dask.coordinator import Coordinator, MeanLosses
from stagewise.backends.dask.halo import plan_halos
from stagewise.backends.dask.messages import TreeUpdate
from stagewise.backends.dask.partitions import DaskPartitions
from stagewise.backends.dask.shards import ShardStore, choose_workers, make_shard
from stagewise.backends.dask.worker_state import WorkerConfig
from stagewise.backends.job import TrainingJob
from stagewise.data.binned import new_bin_mapper
from stagewise.jit import Array
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec

CELLS_PER_CALL = 2**20
"""The rows times features that a thread fits a tree to during one remote call's round trip."""
_MAX_CALLS = 128
_MAX_FAILURES = 8


class _GradientStep(NamedTuple):
    """A computation of the gradients, with what a replay needs to repeat and check it."""

    n_trees: int
    sketch: Array | None
    losses: MeanLosses


class DaskBackend(Backend):
    """Remembers every tree, so that new actors can reach the same scores, bit for bit."""

    def __init__(self, job: TrainingJob, threads: Threads) -> None:
        pieces, held_out = job.pieces(), job.held_out_pieces()
        self._session = session = cast("DaskPartitions[Any]", pieces).session
        coder = new_bin_mapper(job.bins, job.config.features)
        self._stores = [
            ShardStore(session, partitions.map(partial(make_shard, coder)))
            for partitions in (pieces, held_out)
            if partitions is not None
        ]
        self._datasets = [one.dataset for one in (job.data, job.held_out) if one is not None]
        weights, self._threads = job.config.weights, threads
        weights = weights if weights.values is None else replace(weights, values=np.empty(0))
        config = replace(job.config, weights=weights)  # The shards have each row's.
        self._worker_config = WorkerConfig(config, job.training_loss)
        self._idle_rows = _count_idle_rows(config)
        # A worker with far fewer rows than that would cost more time than it saves.
        self._max_workers = max(1, 4 * config.n_rows // self._idle_rows)
        self._updates: list[TreeUpdate] = []
        self._last_step: _GradientStep | None = None
        self._group: ActorGroup | None = None
        self._workers: list[str] = []
        session.on_close(self.close)

    def compute_gradients(self, sketch: Array | None) -> float:
        step, n_trees = self._last_step, len(self._updates)
        if step is None or step.n_trees < n_trees:
            step = _GradientStep(n_trees, sketch, self._call(Coordinator.compute_losses, sketch))
        self._last_step = step
        return step.losses[0]

    def fit_tree(self, spec: TreeSpec) -> FinishedTree:
        config = self._worker_config.config
        # After a round's last tree the losses will be wanted, unless they need a new sketch.
        with_losses = spec.output == config.loss.n_outputs - 1 and not config.vector_leaves
        tree, update, losses = self._call(Coordinator.grow, spec, with_losses)
        self._updates.append(update)
        if with_losses:
            self._last_step = _GradientStep(len(self._updates), None, losses)
        return tree

    def held_out_loss(self) -> float:
        assert self._last_step is not None
        return self._last_step.losses[1]

    def held_out_scores(self) -> Array:
        return self._call(Coordinator.held_out_scores)

    def close(self) -> None:
        self._stop_actors()
        while self._stores:
            self._stores.pop().close()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call the coordinator. A call that fails changes nothing here, so it can be repeated."""
        for _ in range(_MAX_FAILURES):
            self._threads.raise_if_stopped()
            try:
                return (self._group or self._start_actors()).call(method, *arguments)
            except ConnectionError as error:
                reason = str(error)
            self._stop_actors()
        raise RuntimeError(
            f"The fit lost a worker {_MAX_FAILURES} times in a row, so it cannot go on. Workers "
            f"may be running out of memory, or unable to reach each other. Last time: {reason}"
        )

    def _start_actors(self) -> ActorGroup:
        """Balance the rows over the current workers, start actors, and replay the trees so far."""
        locations = [store.locate_rows() for store in self._stores]
        running, n_rows = self._session.await_workers(), self._worker_config.config.n_rows
        with self._session.lock:  # Folds may start side by side.
            threads = choose_workers(locations[0], running, self._max_workers, self._session.busy)
            self._set_workers([*threads])
        # The root takes more rows, since it works on while messages travel.
        extra = min(self._idle_rows * max(threads.values()), n_rows // 4)
        training = self._stores[0].rebalance(threads, running, extra)
        threads = {worker: threads[worker] for worker in training}
        held_out = self._stores[1].rebalance(threads, running) if len(self._stores) > 1 else {}
        self._group = group = ActorGroup(self._session, self._configure(), training, held_out)
        group.start({shard.worker for store in locations for shard in store if shard.worker})
        if self._last_step is not None:
            self._replay(group, self._last_step)
        return group

    def _configure(self) -> dict[str, WorkerConfig]:
        """Return what each worker is told, which differs only by any halos."""
        common, pairs = self._worker_config, zip(self._datasets, self._stores, strict=True)
        halos = [plan_halos(rows, common.config.loss, store.ranges()) for rows, store in pairs]
        training, held_out, *_ = *halos, {}
        return {
            worker: replace(common, halos=(training[worker], held_out.get(worker)))
            if training
            else common
            for worker in self._stores[0].ranges()
        }

    def _set_workers(self, workers: list[str]) -> None:
        with self._session.lock:
            self._session.busy.subtract(self._workers)
            self._session.busy.update(workers)
            self._workers = workers

    def _replay(self, group: ActorGroup, step: _GradientStep) -> None:
        # All of a round's trees are fitted to the gradients from before the first of them.
        group.call(Coordinator.replay, self._updates[: step.n_trees])
        losses = group.call(Coordinator.compute_losses, step.sketch)
        if not np.array_equal(losses, step.losses, equal_nan=True):
            raise RuntimeError(
                "A worker was lost, and its rows were not the same when Dask computed them again. "
                "Write the table to files, and read it from those."
            )
        group.call(Coordinator.replay, self._updates[step.n_trees :])

    def _stop_actors(self) -> None:
        group, self._group = self._group, None
        self._set_workers([])
        if group is not None:
            group.close()


def _count_idle_rows(config: TreeConfig) -> int:
    """Estimate how many rows a thread gets through in the time that a tree's messages take."""
    settings, n_features = config.settings, max(1, len(config.features.columns))
    steps = settings.max_leaf_nodes or settings.max_depth or _MAX_CALLS
    return max(1, min(steps + 3, _MAX_CALLS) * CELLS_PER_CALL // n_features)
