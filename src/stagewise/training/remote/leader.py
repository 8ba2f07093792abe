"""Grows the trees, on the worker at which the others' sums arrive."""

import math

import numpy as np

from stagewise.backends.cpu.histograms import PASS_GROUPS
from stagewise.backends.records import Order
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.training.crew import POOL_BYTES, Crew
from stagewise.training.finishing import FinishedTree
from stagewise.training.remote import questions
from stagewise.training.remote.holder import Briefing
from stagewise.training.remote.questions import Answer, Question
from stagewise.training.remote.relay import Relay
from stagewise.training.remote.routes import Addition, write_routes, write_tree
from stagewise.training.stepping import SteppedEngine
from stagewise.training.team import SEARCH

Means = tuple[float, float]
"""The mean loss of the training rows, and of any held-out ones."""


class Leader(SteppedEngine):
    """An engine that asks all the workers for each sum, and searches the histograms itself."""

    def __init__(self, briefing: Briefing, relay: Relay) -> None:
        blueprint, holder = briefing.blueprint, relay.holder
        n_spans = math.ceil((len(blueprint.features.group_starts) - 1) / PASS_GROUPS)
        super().__init__(blueprint, n_spans, POOL_BYTES)
        layout = holder.layout._replace(spans=(PASS_GROUPS, PASS_GROUPS), most_spans=n_spans)
        rows = holder.rows.shards, holder.rows.drawing, None
        self._searchers = Crew(blueprint, *rows, self.growth, layout, holder.threads)
        self._relay, self._total_weights = relay, briefing.total_weights
        self._held_out_loss = math.nan
        self._unsent: list[Addition] = []

    def measure(self, mixture: Array | None) -> Means:
        """Compute the derivatives, and return both losses."""
        return self.differentiate(mixture), self.held_out_loss()

    def grow(self, order: Order, measures: bool) -> tuple[FinishedTree, Addition, Means | None]:
        """Fit a tree. Return it for the model and for replaying, and if asked the next losses."""
        tree = self.fit_tree(order)
        return tree, self._unsent[0], self.measure(None) if measures else None

    def replay(self, additions: list[Addition]) -> None:
        """Add trees that another leader grew."""
        self._ask(questions.Replay(additions))

    def differentiate(self, mixture: Array | None) -> float:
        ledgers, self.rounding.largest[0] = self._ask(questions.Losses(mixture))
        self._held_out_loss = total(ledgers[1]) / self._total_weights[1]
        return total(ledgers[0]) / self._total_weights[0]

    def held_out_loss(self) -> float:
        return self._held_out_loss

    def held_out_scores(self) -> Array:
        runs = dict(self._ask(questions.HeldOutScores()))
        return np.hstack([runs[first] for first in sorted(runs)])

    def plant(self, order: Order) -> None:
        self.rounding.census[:] = self._ask(questions.Census(order, self.rounding.largest[0]))

    def search(self, order: Order) -> None:
        growth, counters = self.growth, self.growth.counters[0]
        routes = write_routes(growth.tree, growth.batch[: counters["batch"]])
        nodes = growth.jobs[: 2 * counters["jobs"] : 2]
        summed = self._ask(questions.Histograms(order, self.rounding.chosen, routes, nodes))
        self._searchers.histograms[growth.tree.nodes["slot"][nodes]] = summed
        self._searchers.run_only(order, SEARCH)

    def sum_leaves(self, order: Order, size: int) -> None:
        routes, own = write_tree(self.growth.tree, size), self.finishing.sums
        sums, weights = self._ask(questions.LeafSums(order, self.rounding.chosen, routes))
        own.derivatives[:, :size], own.weights[:size] = sums, weights

    def add_tree(self, order: Order, size: int) -> None:
        # It needs no answer, so it goes with the next question.
        values = self.finishing.values[:, :size].copy()
        self._unsent = [Addition(order.output, write_tree(self.growth.tree, size), values)]

    def _ask(self, question: Question[Answer]) -> Answer:
        additions, self._unsent = self._unsent, []
        return self._relay.ask(additions, question)
