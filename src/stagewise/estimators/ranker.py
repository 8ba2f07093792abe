"""Gradient boosting for ranking."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import Tags

from stagewise.data.targets import as_numbers
from stagewise.data.weights import read_weights
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, read_groups
from stagewise.estimators.distributed import scored_on_cluster
from stagewise.estimators.evaluating import evaluate_rows
from stagewise.estimators.keywords import predicts_rows
from stagewise.estimators.updating import UpdatingEstimator
from stagewise.evaluation.ranking import RankerEvaluation
from stagewise.jit import Array
from stagewise.losses import ScoredTargets
from stagewise.losses.choosing import losses_for
from stagewise.params.declaration import (
    borrows_parameters,
    declares_parameters,
    param,
    words,
)

_LOSSES = losses_for("ranking")


@declares_parameters
@borrows_parameters(*_LOSSES.values())
class GradientBoostingRanker(UpdatingEstimator):
    """Gradient-boosted trees that order the rows of each query, by LambdaMART.

    `y` is each row's relevance, from 0 up, and `groups` is its query. Rows may come in any order.
    """

    loss: str = param("ndcg", "The loss to minimise: one minus the mean NDCG.", words(*_LOSSES))
    if TYPE_CHECKING:  # The losses declare these, where type checkers cannot see them.
        ndcg_cutoff: Any = ...
        ndcg_gain: Any = ...

    _task, _losses = "ranking", _LOSSES
    __metadata_request__score = MappingProxyType({"groups": True})

    @predicts_rows
    def predict(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Score each row, from the first `n_trees` rounds if that is given.

        Within a query, a higher score ranks first. Scores mean nothing across queries.
        """
        return self._to_numbers(self._scores(X, n_trees, offset))

    def staged_predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict` gives after each round."""
        return map(self._to_numbers, self._staged_scores(X, n_trees, offset))

    @scored_on_cluster
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        n_trees: int | None = None,
        offset: Any = None,
        by: Any = None,
    ) -> RankerEvaluation:
        """Measure the model on the queries in `groups`: their mean NDCG at several cut-offs.

        The result prints as a table, and holds each number as an attribute.
        `by` is a column's name or values. It adds `by_group`: the same for each of its levels,
        bands or periods.
        """
        given = FitArguments(X, y, sample_weight, offset, groups=groups)
        return evaluate_rows(self, given, n_trees, by, self._measure)

    def _measure(self, scored: FitArguments) -> RankerEvaluation:
        dataset, scores = self._read_labelled(scored, None)
        cutoff, gain = self.params_["ndcg_cutoff"], self.params_["ndcg_gain"]
        sample = ScoredTargets(dataset.targets, scores, dataset.given_weights)
        return RankerEvaluation(sample, dataset.offsets, cutoff, gain)

    @scored_on_cluster
    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> float:
        """Return the mean NDCG at `ndcg_cutoff` of the queries in `groups`."""
        report = self.evaluate(X, y, sample_weight, groups=groups, offset=offset)
        return report.ndcg[report.cutoff]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags

    def _uses_groups(self, has_validation: bool = False) -> bool:
        return True

    def _read_target(
        self, given: FitArguments, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, None]:
        relevances = as_numbers("y", given.y, (n_rows,))[rows]
        if given.groups is None:
            raise ValueError(
                "A ranker needs each row's query. Pass their ids as groups=, or for a validation "
                "set as groups_val=."
            )
        numbers = read_groups(given.groups, n_rows, rows)
        weights, _ = read_weights(given.sample_weight, n_rows)
        if weights is not None and (n_uneven := _count_varied(weights, numbers)):
            raise ValueError(
                f"sample_weight varies within {n_uneven:,} of the queries, but a ranker weighs "
                "whole queries. Give each row its query's weight, or 0 to leave the row out."
            )
        return np.column_stack([relevances, numbers]).astype(np.float64), None

    def _require_signal(self, dataset: Dataset, y: str, groups: str) -> None:
        relevances, numbers = dataset.targets.T
        if not _count_varied(relevances, numbers.astype(np.intp)):
            raise ValueError(
                f"{y} does not vary within any query, so no order is better than another. Check "
                f"that {groups} gives the same id to all the rows of a query."
            )


def _count_varied(values: Array, numbers: Array) -> int:
    """Count the queries whose rows do not all have the same value."""
    one_of_each = np.empty(numbers.max() + 1)
    one_of_each[numbers] = values
    return int(np.count_nonzero(np.bincount(numbers[values != one_of_each[numbers]])))
