"""The client's side of a fit: it asks for each tree, and replaces the members that are lost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from stagewise.backends.records import Order
from stagewise.cluster.parts import DaskParts
from stagewise.data.binned import new_coder
from stagewise.jit import Array
from stagewise.training.engine import Assignment, Blueprint, Engine
from stagewise.training.finishing import FinishedTree
from stagewise.training.remote.bales import make_bale
from stagewise.training.remote.dealing import choose_workers
from stagewise.training.remote.holder import Briefing
from stagewise.training.remote.leader import Leader, Means
from stagewise.training.remote.roster import Roster
from stagewise.training.remote.routes import Addition
from stagewise.training.remote.stores import Store

CELLS_PER_QUESTION = 2**20
"""The rows times features that a thread fits a tree to while one question travels and returns."""
_MOST_QUESTIONS = 128
_MOST_FAILURES = 8


class _Measurement(NamedTuple):
    """The last time that derivatives were computed."""

    n_trees: int
    mixture: Array | None
    means: Means


class ClusterEngine(Engine):
    """Remembers every tree, so that new members can reach the same scores, bit for bit."""

    def __init__(self, assignment: Assignment) -> None:
        pieces, held_out = assignment.pieces(), assignment.held_out_pieces()
        self._session = session = cast("DaskParts[Any]", pieces).session
        coder = new_coder(assignment.bins, assignment.features)
        bale = partial(make_bale, coder)
        self._stores = [Store(session, own, bale) for own in (pieces, held_out) if own is not None]
        judged = assignment.held_out.examples.scaled_total if assignment.held_out else 1.0
        totals = assignment.data.examples.scaled_total, judged
        blueprint = assignment.without_rows()
        self._briefing = Briefing(blueprint, assignment.training_loss, totals)
        self._rows_while_waiting = _count_idle_rows(blueprint)
        # A worker with far fewer rows than that would cost more time than it saves.
        self._most_workers = max(1, 4 * blueprint.n_rows // self._rows_while_waiting)
        self._additions: list[Addition] = []
        self._measured: _Measurement | None = None
        self._roster: Roster | None = None
        session.on_close(self.close)

    def differentiate(self, mixture: Array | None) -> float:
        measured, n_trees = self._measured, len(self._additions)
        if measured is None or measured.n_trees < n_trees:
            measured = _Measurement(n_trees, mixture, self._call(Leader.measure, mixture))
        self._measured = measured
        return measured.means[0]

    def fit_tree(self, order: Order) -> FinishedTree:
        blueprint = self._briefing.blueprint
        # After a round's last tree the losses will be wanted, unless they need a new mixture.
        measures = order.output == blueprint.loss.n_outputs - 1 and not blueprint.shares_trees
        tree, addition, means = self._call(Leader.grow, order, measures)
        self._additions.append(addition)
        if measures:
            self._measured = _Measurement(len(self._additions), None, means)
        return tree

    def held_out_loss(self) -> float:
        assert self._measured is not None
        return self._measured.means[1]

    def held_out_scores(self) -> Array:
        return self._call(Leader.held_out_scores)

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

    def _regroup(self) -> Roster:
        """Share the rows among the workers that there are now, and bring their scores up."""
        stocks = [store.restock() for store in self._stores]
        running, n_rows = self._session.await_workers(), self._briefing.blueprint.n_rows
        threads = choose_workers(stocks[0], running, self._most_workers)
        extra = min(self._rows_while_waiting * max(threads.values()), n_rows // 4)
        training = self._stores[0].share_out(threads, running, extra)
        threads = {worker: threads[worker] for worker in training}
        held_out = self._stores[1].share_out(threads, running) if len(self._stores) > 1 else {}
        self._roster = roster = Roster(self._session, self._briefing, training, held_out)
        roster.start({stock.worker for own in stocks for stock in own if stock.worker})
        if self._measured is not None:
            self._replay(roster, self._measured)
        return roster

    def _replay(self, roster: Roster, measured: _Measurement) -> None:
        # All of a round's trees are fitted to the derivatives from before the first of them.
        roster.call(Leader.replay, self._additions[: measured.n_trees])
        means = roster.call(Leader.measure, measured.mixture)
        if not np.array_equal(means, measured.means, equal_nan=True):
            raise RuntimeError(
                "A worker was lost, and its rows were not the same when Dask computed them again. "
                "Write the table to files, and read it from those."
            )
        roster.call(Leader.replay, self._additions[measured.n_trees :])

    def _dismiss(self) -> None:
        roster, self._roster = self._roster, None
        if roster is not None:
            roster.close()


def _count_idle_rows(blueprint: Blueprint) -> int:
    """Estimate how many rows a thread gets through in the time that a tree's messages take."""
    settings, n_features = blueprint.settings, max(1, len(blueprint.features.columns))
    steps = settings.max_leaf_nodes or settings.max_depth or _MOST_QUESTIONS
    return max(1, min(steps + 3, _MOST_QUESTIONS) * CELLS_PER_QUESTION // n_features)
