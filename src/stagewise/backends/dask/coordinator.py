"""Grows the trees, on the worker at which the others' sums arrive."""

import math

import numpy as np

from stagewise.backends.cpu.histogram import PASS_GROUPS
from stagewise.backends.cpu.tree_loop import SEARCH
from stagewise.backends.cpu.workspace import POOL_BYTES, Workspace
from stagewise.backends.dask import remote_calls as questions
from stagewise.backends.dask.remote_calls import Answer, Question
from stagewise.backends.dask.routes import Addition, write_routes, write_tree
from stagewise.backends.dask.tree_reduce import Relay
from stagewise.backends.dask.worker_state import Briefing
from stagewise.backends.stepping import SteppedBackend
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec

Means = tuple[float, float]
"""The mean loss of the training rows, and of any held-out ones."""


class Coordinator(SteppedBackend):
    """An engine that asks all the workers for each sum, and searches the histograms itself."""

    def __init__(self, briefing: Briefing, relay: Relay) -> None:
        config, holder = briefing.config, relay.holder
        n_spans = math.ceil((len(config.features.group_starts) - 1) / PASS_GROUPS)
        super().__init__(config, n_spans, POOL_BYTES)
        layout = holder.layout._replace(spans=(PASS_GROUPS, PASS_GROUPS), max_spans=n_spans)
        rows = holder.rows.blocks, holder.quantizer, None
        self._searchers = Workspace(config, *rows, self.grower, layout, holder.threads)
        self._relay, self._total_weights = relay, briefing.total_weights
        self._held_out_loss = math.nan
        self._unsent: list[Addition] = []

    def measure(self, mixture: Array | None) -> Means:
        """Compute the derivatives, and return both losses."""
        return self.compute_gradients(mixture), self.held_out_loss()

    def grow(self, order: TreeSpec, measures: bool) -> tuple[FinishedTree, Addition, Means | None]:
        """Fit a tree. Return it for the model and for replaying, and if asked the next losses."""
        tree = self.fit_tree(order)
        return tree, self._unsent[0], self.measure(None) if measures else None

    def replay(self, additions: list[Addition]) -> None:
        """Add trees that another leader grew."""
        self._ask(questions.Replay(additions))

    def compute_gradients(self, mixture: Array | None) -> float:
        accumulators, self.quantizer.max_abs[0] = self._ask(questions.Losses(mixture))
        self._held_out_loss = total(accumulators[1]) / self._total_weights[1]
        return total(accumulators[0]) / self._total_weights[0]

    def held_out_loss(self) -> float:
        return self._held_out_loss

    def held_out_scores(self) -> Array:
        runs = dict(self._ask(questions.HeldOutScores()))
        return np.hstack([runs[first] for first in sorted(runs)])

    def init_root(self, order: TreeSpec) -> None:
        self.quantizer.totals[:] = self._ask(questions.Census(order, self.quantizer.max_abs[0]))

    def search(self, order: TreeSpec) -> None:
        grower, counters = self.grower, self.grower.counters[0]
        routes = write_routes(grower.tree, grower.batch[: counters["batch"]])
        nodes = grower.requests[: 2 * counters["requests"] : 2]
        summed = self._ask(questions.Histograms(order, self.quantizer.scales, routes, nodes))
        self._searchers.histograms[grower.tree.nodes["slot"][nodes]] = summed
        self._searchers.run_phase(order, SEARCH)

    def sum_leaves(self, order: TreeSpec, size: int) -> None:
        routes, own = write_tree(self.grower.tree, size), self.leaf_buffers.sums
        sums, weights = self._ask(questions.LeafSums(order, self.quantizer.scales, routes))
        own.derivatives[:, :size], own.weights[:size] = sums, weights

    def add_tree(self, order: TreeSpec, size: int) -> None:
        # It needs no answer, so it goes with the next question.
        values = self.leaf_buffers.values[:, :size].copy()
        self._unsent = [Addition(order.output, write_tree(self.grower.tree, size), values)]

    def _ask(self, question: Question[Answer]) -> Answer:
        additions, self._unsent = self._unsent, []
        return self._relay.ask(additions, question)
