"""Halo exchange, for a loss that compares the rows of a query, some of which other workers hold.

A worker is given the labels of those rows once, and their scores in each round. It then computes
each of its queries whole, and keeps the gradients of its own rows. In a table sorted by query,
only the few rows around each cut between workers are exchanged.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.base import Objective, Visit
from stagewise.losses.ndcg import NDCG, QueryObjective
from stagewise.threads import Threads


class Halo(NamedTuple):
    """The rows of a worker's queries that other workers hold too."""

    n_shared: int
    """The rows of all the queries that span workers, whose scores are exchanged as one vector."""
    slots: Array
    """The places in that vector of this worker's queries' rows, its own and the others'."""
    positions: Array
    """Those rows' positions in the dataset."""
    targets: Array
    weights: Array | None


def plan_halos(
    dataset: Dataset, loss: BaseLoss, ranges: Mapping[str, Sequence[range]]
) -> dict[str, Halo]:
    """Return the halo of each worker that holds these `ranges` of a `dataset`, if any is needed."""
    if loss.is_rowwise:
        return {}
    queries, owners = loss.groups(dataset.targets), np.empty(len(dataset), np.int32)
    assert queries is not None
    for owner, held in enumerate(ranges.values()):
        for rows in held:
            owners[rows.start : rows.stop] = owner
    any_owner, is_shared = np.empty(queries.max() + 1, np.int32), np.zeros(queries.max() + 1, bool)
    any_owner[queries] = owners
    is_shared[queries[owners != any_owner[queries]]] = True
    shared, weights, halos = np.flatnonzero(is_shared[queries]), dataset.weights.values, {}
    for owner, worker in enumerate(ranges):
        slots = np.flatnonzero(np.isin(queries[shared], queries[shared[owners[shared] == owner]]))
        at = shared[slots]
        given = None if weights is None else weights[at]
        halos[worker] = Halo(len(shared), slots, at, dataset.targets[at], given)
    return halos


class HaloObjective(Objective):
    """The loss of one worker's rows, which lie at some `ranges` of the dataset."""

    def __init__(
        self, loss: BaseLoss, sample: ScoredTargets, ranges: Sequence[range], halo: Halo
    ) -> None:
        assert isinstance(loss, NDCG)
        super().__init__(loss, sample.targets, sample.weights)
        own = np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges])
        positions = np.union1d(own, halo.positions)
        self._own, self._shared = (
            positions.searchsorted(own),
            positions.searchsorted(halo.positions),
        )
        is_own = np.zeros(len(positions), bool)
        is_own[self._own] = True
        self._halo, self._is_exported = halo, is_own[self._shared]
        self._scores = np.zeros((1, len(positions)))
        self._derivatives = loss.new_derivatives(len(positions))
        weights = None if sample.weights is None else self._join(sample.weights, halo.weights)
        targets = self._join(sample.targets, halo.targets)
        self._whole = QueryObjective(loss, targets, weights, is_own)

    def export_scores(self, scores: Array) -> Array:
        """Return the exchanged vector, with this worker's `scores` in it and zeros elsewhere."""
        self._scores[:, self._own], exported = scores, self._is_exported
        vector = np.zeros(self._halo.n_shared)
        vector[self._halo.slots[exported]] = self._scores[0, self._shared[exported]]
        return vector

    def import_scores(self, vector: Array) -> None:
        """Take the sum of all the workers' results of `export_scores`."""
        self._scores[0, self._shared] = vector[self._halo.slots]

    def accumulate_weights(self) -> Array:
        return self._whole.accumulate_weights()

    def accumulate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> Array:
        """Do as `RowObjective` does, for the `scores` that were last exported."""
        losses = self._whole.accumulate(self._scores, self._derivatives, threads)
        self._derivatives.take(self._own, axis=1, out=derivatives, mode="clip")
        if visit is not None:
            visit(slice(0, len(self._own)), 0)
        return losses

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        raise NotImplementedError("One worker's rows have no mean loss.")

    def _join(self, own: Array, shared: Array | None) -> Array:
        joined = np.empty((self._scores.shape[1], *own.shape[1:]))
        joined[self._own], joined[self._shared] = own, shared
        return joined
