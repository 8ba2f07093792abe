"""The coordinator: grows each tree, on the worker at the root of the tree reduce."""

import math
from functools import partial

import numpy as np

from stagewise.backends.cpu.histogram import PASS_GROUPS
from stagewise.backends.cpu.tree_loop import REPLAY, SEARCH
from stagewise.backends.cpu.workspace import POOL_BYTES, Workspace
from stagewise.backends.dask import messages
from stagewise.backends.dask.messages import TreeUpdate, encode_splits, encode_tree
from stagewise.backends.dask.tree_reduce import RemoteCall, Result, TreeReduce
from stagewise.backends.dask.worker_state import WorkerConfig, WorkerState
from stagewise.backends.stepping import SteppedBackend
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.losses.groups import SpreadGroups
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec

MeanLosses = tuple[float, float]
"""The mean loss of the training rows, and of any held-out ones."""


class Coordinator(SteppedBackend):
    """A back end that gets each sum from all the workers, and finds the splits itself."""

    def __init__(self, worker_config: WorkerConfig, reducer: TreeReduce) -> None:
        config, state = worker_config.config, reducer.state
        n_spans = math.ceil((len(config.features.group_starts) - 1) / PASS_GROUPS)
        super().__init__(config, n_spans, POOL_BYTES)
        layout = state.layout._replace(spans=(PASS_GROUPS, PASS_GROUPS), max_spans=n_spans)
        self._workspace = Workspace(
            config, state.rows.blocks, state.quantizer, None, self.grower, layout, state.threads
        )
        self._reducer, self._total_weights = reducer, list[float]()
        self._held_out_loss = math.nan
        self._unsent: list[TreeUpdate] = []

    def compute_losses(self, sketch: Array | None) -> MeanLosses:
        """Compute the gradients, and return both mean losses."""
        return self.compute_gradients(sketch), self.held_out_loss()

    def grow(
        self, spec: TreeSpec, with_losses: bool
    ) -> tuple[FinishedTree, TreeUpdate, MeanLosses | None]:
        """Fit a tree. Return it for the model and for replay, and then any losses after it."""
        tree = self.fit_tree(spec)
        return tree, self._unsent[0], self.compute_losses(None) if with_losses else None

    def replay(self, updates: list[TreeUpdate]) -> None:
        """Add trees that an earlier coordinator grew."""
        step = partial(WorkerState.add_trees, updates=updates, phase=REPLAY)
        self._call(RemoteCall(step, _merge_nothing))

    def compute_gradients(self, sketch: Array | None) -> float:
        if not self._total_weights:
            weights = self._call(RemoteCall(WorkerState.sum_weights))
            self._total_weights = [total(one) or 1.0 for one in weights]
        exchange = RemoteCall(WorkerState.export_scores, _add_by_key)
        shared = {} if self._config.loss.is_rowwise else self._call(exchange)
        step = partial(WorkerState.compute_gradients, sketch=sketch, shared=shared)
        accumulators, self.quantizer.max_abs[0] = self._call(RemoteCall(step, _merge_losses))
        self._held_out_loss = total(accumulators[1]) / self._total_weights[1]
        return total(accumulators[0]) / self._total_weights[0]

    def held_out_loss(self) -> float:
        return self._held_out_loss

    def held_out_scores(self) -> Array:
        ranges = dict(self._call(RemoteCall(WorkerState.held_out_scores)))
        return np.hstack([ranges[first] for first in sorted(ranges)])

    def init_root(self, spec: TreeSpec) -> None:
        step = partial(WorkerState.init_root, spec=spec, max_abs=self.quantizer.max_abs[0])
        self.quantizer.totals[:] = self._call(RemoteCall(step))

    def search(self, spec: TreeSpec) -> None:
        grower, counters = self.grower, self.grower.counters[0]
        splits = encode_splits(grower.tree, grower.batch[: counters["batch"]])
        nodes = grower.requests[: 2 * counters["requests"] : 2]
        scales = self.quantizer.scales
        step = partial(
            WorkerState.build_histograms, spec=spec, scales=scales, splits=splits, nodes=nodes
        )
        summed = self._call(RemoteCall(step, merge=messages.add_packed, encode=messages.pack))
        self._workspace.histograms[grower.tree.nodes["slot"][nodes]] = summed
        self._workspace.run_phase(spec, SEARCH)

    def sum_leaves(self, spec: TreeSpec, size: int) -> None:
        splits, buffers = encode_tree(self.grower.tree, size), self.leaf_buffers.sums
        scales = self.quantizer.scales
        step = partial(WorkerState.sum_leaves, spec=spec, scales=scales, splits=splits)
        sums, weights = self._call(RemoteCall(step, _add_pairs))
        buffers.derivatives[:, :size], buffers.weights[:size] = sums, weights

    def group_residuals(self, output: int, n_nodes: int) -> SpreadGroups:
        read = partial(WorkerState.read_residuals, output=output, n_nodes=n_nodes)
        return SpreadGroups(
            n_nodes, lambda step, merge: self._call(RemoteCall(partial(read, step=step), merge))
        )

    def add_tree(self, spec: TreeSpec, size: int) -> None:
        # It needs no reply, so it travels with the next call.
        values = self.leaf_buffers.values[:, :size].copy()
        self._unsent = [TreeUpdate(spec.output, encode_tree(self.grower.tree, size), values)]

    def _call(self, call: RemoteCall[Result]) -> Result:
        updates, self._unsent = self._unsent, []
        return self._reducer.call(updates, call)


def _merge_losses(result: tuple[Array, Array], reply: tuple[Array, Array]) -> tuple[Array, Array]:
    return result[0] + reply[0], np.maximum(result[1], reply[1])


def _add_pairs(result: tuple[Array, Array], reply: tuple[Array, Array]) -> tuple[Array, Array]:
    return result[0] + reply[0], result[1] + reply[1]


def _add_by_key(result: dict[int, Array], reply: dict[int, Array]) -> dict[int, Array]:
    return result | reply | {key: result[key] + reply[key] for key in result.keys() & reply.keys()}


def _merge_nothing(result: None, reply: None) -> None:
    return None
