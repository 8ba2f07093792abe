"""The methods that show what a fitted model has learnt.

Each imports its part of `inspection` when called, so that fitting and predicting never wait for it.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from stagewise.data.source import listed
from stagewise.data.table import Table
from stagewise.data.weights import read_weights
from stagewise.estimators.distributed import lazy_for_dask, map_partitions
from stagewise.estimators.fitted import FittedEstimator
from stagewise.jit import Array
from stagewise.params.declaration import suggest

if TYPE_CHECKING:
    import polars as pl

    from stagewise.drift.comparing import Drift
    from stagewise.inspection.data import InspectionData
    from stagewise.inspection.dependence import PartialDependence

_SCALES = "raw", "probability", "response"


class InspectableEstimator(FittedEstimator):
    """An estimator whose model can be examined."""

    @property
    def feature_importances_(self) -> Array:
        """Each column's `relative_influence`, in column order and as shares of one."""
        n_rounds = self._count_rounds(None)
        return self._model.influence_shares(n_rounds)

    def relative_influence(self, n_trees: int | None = None) -> dict[Hashable, float]:
        """Map each column's name to its percentage of the influence, largest first.

        A single model's influence is the gain of its first `n_trees` rounds' splits, as in gbm. The
        default model's is the rise in the held-out loss when the column is shuffled, and zero where
        chance could explain that. With fewer `n_trees` than `best_iteration_`, that rise is scaled
        by the share of the column's gain that those rounds hold.
        """
        n_rounds = self._count_rounds(n_trees)
        shares = self._model.influence_shares(n_rounds)
        names, ranked = self.schema_.labels, np.argsort(-shares, kind="stable")
        return {names[column]: 100 * float(shares[column]) for column in ranked}

    def partial_dependence(
        self,
        X: Any,
        features: Any,
        *,
        grid: Any = None,
        grid_resolution: int = 100,
        percentiles: tuple[float, float] = (0.0, 1.0),
        scale: str = "raw",
        n_trees: int | None = None,
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
        max_rows: int | str | None = "auto",
    ) -> "PartialDependence":
        """Average the predictions for all rows of `X`, with one column or two set to given values.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            The rows to average over.
        features : name or position, or a pair of them
            The columns to set.
        grid : list of values, or for two columns a pair of lists, optional
            By default a column's own values in `X`, and last a missing value if it has any.
        grid_resolution : int
            Numbers and times with more distinct values than this get that many quantiles instead.
            Text gets the levels that the model knows, then its commonest cells, up to this many.
        percentiles : pair of shares
            The first and the last of those quantiles.
        scale : "raw", "probability" or "response"
            What is averaged: raw scores, or what the link makes of them. With two classes, all
            are about the second.
        n_trees, offset, exposure
            As in `predict`.
        sample_weight : array of shape (rows,), optional
            Weights for the average.
        max_rows : int, None or "auto"
            Beyond this many rows, a fixed random sample stands in. "auto" takes all rows, unless
            each must be predicted at each point and that would take more than a few seconds.

        Returns
        -------
        grid : array, or a pair of arrays
        values : array
            An axis for each column, and a last one if there are several outputs.
        """
        from stagewise.inspection.dependence import choose_grids, partial_dependence

        table, offsets, n_rounds = self._read_rows(X, n_trees, offset, exposure)
        data = self._inspection_data(X, n_rounds, sample_weight, table)
        columns, link = data.find_columns(features), self._find_link(scale)
        grids = choose_grids(data, columns, grid, grid_resolution, percentiles)
        return partial_dependence(replace(data, offsets=offsets), columns, grids, link, max_rows)

    def interaction_strength(
        self,
        X: Any,
        features: Any,
        *,
        n_trees: int | None = None,
        sample_weight: Any = None,
        max_rows: int | str | None = "auto",
    ) -> float | Array:
        """Return Friedman's H among some columns, or between one column and all the others.

        It is 0 where their effects on the raw score add up, and near 1 where they have none apart.
        With several outputs there is one for each. If `X` has more than `max_rows` rows, a fixed
        random sample of that size stands in for it. "auto" is 20,000, or fewer with derived inputs.
        """
        from stagewise.inspection.dependence import interaction_strength

        data = self._inspection_data(X, self._count_rounds(n_trees), sample_weight)
        strengths = interaction_strength(data, data.find_columns(features), max_rows)
        return strengths if len(strengths) > 1 else float(strengths[0])

    def drift(self, X: Any) -> "Drift":
        """Compare the rows of `X` with the training rows, by column and for the prediction.

        The result prints as a table, and has each one's population stability index and shares of
        missing, unseen and out-of-range values. It needs no targets, and no training rows: the
        model keeps histograms of those. All of `X` is counted, and it may be a Polars `LazyFrame`
        or a Dask collection.
        """
        from stagewise.drift.comparing import compare
        from stagewise.drift.counting import Counts, count_source

        self._count_rounds(None)
        if self._model.training is None:
            raise ValueError(
                "This model has no summary of its training rows to compare with, as is so of any "
                "that stagewise 0.1 saved. Fit it again to measure drift."
            )

        def count(estimator: Any, rows: Any) -> Counts:
            return count_source(estimator._model, estimator._open(rows), estimator.n_jobs)

        counts = reduce(Counts.plus, map_partitions(self, count, X))
        return compare(self._model, counts)

    def tree_text(self, index: int = 0, *, max_depth: int | None = None) -> str:
        """Return a tree as indented rules. Trees count from 0, through each round's classes."""
        from stagewise.inspection.trees import read_tree, tree_text

        self._count_rounds(None)
        return tree_text(read_tree(self._model, index), max_depth)

    def tree_table(self, index: int = 0) -> "pl.DataFrame":
        """Return a tree as a Polars frame: each node's rule, rows, weight, value and split."""
        from stagewise.inspection.trees import read_tree, tree_table

        self._count_rounds(None)
        return tree_table(read_tree(self._model, index))

    @lazy_for_dask
    def apply(self, X: Any, *, n_trees: int | None = None) -> Array:
        """Return each row's leaf in each tree of the first `n_trees` rounds.

        The shape is `(rows, trees)`. Column `t` holds values of `node` in `tree_table(t)`.
        """
        from stagewise.explain.leaves import find_leaves

        n_rounds = self._count_rounds(n_trees)
        return find_leaves(self._model, self._open(X), n_rounds, self.n_jobs)

    def _inspection_data(
        self, X: Any, n_rounds: int, sample_weight: Any, table: Table | None = None
    ) -> "InspectionData":
        from stagewise.inspection.data import InspectionData

        table = self.schema_.read(self._open(X)) if table is None else table
        positive, rows = read_weights(sample_weight, table.n_rows)
        weights = None if positive is None else np.zeros(table.n_rows)
        if weights is not None:
            weights[rows] = positive
        return InspectionData(
            self._model, n_rounds, lambda: self._open(X), table, weights, self.n_jobs
        )

    def _find_link(self, scale: str) -> Callable[[Array], Array] | None:
        if scale not in _SCALES:
            hint = suggest(scale, _SCALES)
            raise ValueError(f"scale must be one of {listed(_SCALES)}, not {scale!r}.{hint}")
        loss = self._loss
        if scale == "raw":
            return None
        if scale == "response" and self._model.classes is None:
            return lambda scores: self._to_numbers(scores).reshape(scores.shape[1], -1)
        if not loss.has_probabilities:
            raise ValueError(
                f"loss={self.params_['loss']!r} gives no probabilities. Use scale='raw'."
            )
        return lambda scores: loss.probabilities(scores)[:, -loss.n_outputs :]
