"""The ranking loss: one minus NDCG, lowered by LambdaMART."""

import itertools
from functools import cached_property

import numpy as np

from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total
from stagewise.losses.base import BaseLoss, Objective, Visit
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.lambdas import fill_lambdas, new_pair_buffers
from stagewise.losses.queries import GAINS, gather_queries, measure_ndcg
from stagewise.params.declaration import declares_parameters, integer, param, words
from stagewise.threads import Threads

_BLOCK_ROWS = 2**13


@declares_parameters
class NDCG(BaseLoss):
    """One minus the mean NDCG of the queries. A row's targets are its relevance and its query."""

    ndcg_cutoff: int = param(
        10,
        "How many of each query's top places count, in training and in the reported losses.",
        integer(1),
    )
    ndcg_gain: str = param(
        "exponential",
        'What a row is worth: 2**y - 1, which suits grades, or with "linear" y itself, which suits '
        "counts and amounts.",
        words(*GAINS),
    )

    names, tasks = ("ndcg",), ("ranking",)
    methods = ("newton",)
    gradient_scale = 0.0
    is_distributable = True

    def bind(self, targets: Array, weights: Array | None) -> Objective:
        return QueryObjective(self, targets, weights)

    def intercept(self, rows: PartitionedLabels) -> Array:
        return np.zeros(1)  # No constant changes an order.

    def check(self, targets: Array) -> None:
        if negative := np.count_nonzero(targets[:, 0] < 0):
            raise ValueError(
                f"y has {negative:,} negative values, but a relevance must be >= 0. Give the rows "
                "that are not relevant 0, and better rows more."
            )

    def groups(self, targets: Array) -> Array:
        return targets[:, 1].astype(np.intp)


class QueryObjective(Objective):
    """A mean over queries, whose exact sum does not depend on how they are divided.

    On a cluster, a query counts for the one worker for which its first row `is_own`.
    """

    def __init__(
        self, loss: NDCG, targets: Array, weights: Array | None, is_own: Array | None = None
    ) -> None:
        super().__init__(loss, targets, weights)
        self._queries = queries = gather_queries(targets, None, loss.ndcg_cutoff, loss.ndcg_gain)
        firsts, self._query_weights = queries.rows[queries.starts[:-1]], queries.weights
        for factors in weights, is_own:
            self._query_weights = self._query_weights * (
                1.0 if factors is None else factors[firsts]
            )
        self._counted_weight = total(self.accumulate_weights()) or 1.0  # None may be relevant.

    def accumulate_weights(self) -> Array:
        return accumulate(self._query_weights)

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        return total(self.accumulate(scores, derivatives, threads, visit)) / self._counted_weight

    def accumulate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> Array:
        """Do as `differentiate` does, but return an accumulator of the weighted losses."""
        queries, ndcgs = self._queries, np.empty(len(self._queries.weights))

        def fill(block: tuple[int, int], worker: int) -> None:
            pairs = new_pair_buffers(queries)
            fill_lambdas(queries, block, scores[0], pairs, derivatives[0], ndcgs)

        threads.map(fill, self._query_blocks)
        if visit is not None:  # Only now, since a query's rows may lie anywhere.
            visit(slice(0, len(self.targets)), 0)
        return accumulate(1.0 - ndcgs, self._query_weights)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        losses = 1.0 - measure_ndcg(self._queries, scores[0])
        return total(accumulate(losses, self._query_weights)) / self._counted_weight

    @cached_property
    def _query_blocks(self) -> list[tuple[int, int]]:
        starts = self._queries.starts
        cuts = np.unique(np.searchsorted(starts, [*range(0, starts[-1], _BLOCK_ROWS), starts[-1]]))
        return list(itertools.pairwise(cuts.tolist()))
