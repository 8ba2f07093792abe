"""Chooses how each part of a model's SHAP values is found, and puts the parts together."""

import functools
from collections.abc import Iterator

import numpy as np

from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.explain.baseline import cache_per_model, expected_values
from stagewise.explain.derived_shap import DerivedShap
from stagewise.explain.interventional import Interventional
from stagewise.explain.marginals import Marginals
from stagewise.explain.path_dependent import PathDependent
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.hybrids import CodedRows, HybridScorer
from stagewise.threads import Threads, blocks, usable_threads

_MOST_INTERACTION_BYTES = 2**32
_BLOCK_ROWS = 2**12


class Explainer:
    """A model, prepared for SHAP. Results have the rows first and the outputs last.

    Its methods take the inputs of some rows as a `table`, and their columns as a `source`.
    """

    def __init__(self, model: FittedModel) -> None:
        self._model = model.changed()  # A copy, since `cache_per_model` lets the original die.
        self._scorer = HybridScorer(model.schema, model.forest, model.predictor)
        self._last_derived: tuple[int, DerivedShap] | None = None

    def values(self, table: Table, source: Source, n_rounds: int, n_jobs: int | None) -> Array:
        """Return each column's SHAP value, without a background."""
        if (derived := self._find_derived(n_rounds)) is None:
            return self._path_dependent.values(table, n_rounds, n_jobs)
        if derived.has_other_columns:
            values = self._path_dependent.values(table, n_rounds, n_jobs)
            totals = functools.reduce(np.add, (values[:, column] for column in derived.columns))
        else:
            values = self._new_result(table.n_rows, 1)
            scores = self._scorer.predictor.scores(table, None, n_rounds, n_jobs)
            totals = scores.T - expected_values(self._model, n_rounds)
        with Threads(usable_threads(n_jobs)) as threads:
            for block, rows in self._encode_blocks(table, source):
                values[block, derived.columns] = derived.values(rows, totals[block], threads)
        return values

    def interactions(
        self, table: Table, source: Source, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return each pair of columns' SHAP interaction value."""
        self._require_memory(table.n_rows)
        if (derived := self._find_derived(n_rounds)) is None:
            return self._path_dependent.interactions(table, n_rounds, n_jobs)
        if derived.has_other_columns:
            pairs = self._path_dependent.interactions(table, n_rounds, n_jobs)
        else:
            pairs = self._new_result(table.n_rows, 2)
        columns, values = derived.columns, self.values(table, source, n_rounds, n_jobs)
        with Threads(usable_threads(n_jobs)) as threads:
            for block, rows in self._encode_blocks(table, source):
                pairs[block, columns[:, np.newaxis], columns] = derived.interactions(rows, threads)
        for column in columns:  # The main effect is what the interactions leave of a value.
            pairs[:, column, column] = values[:, column] - sum(pairs[:, column].swapaxes(0, 1))
        return pairs

    def interventional_values(
        self,
        rows: tuple[Table, Source],
        background: tuple[Table, Source],
        n_rounds: int,
        n_jobs: int | None,
    ) -> Array:
        """Return each column's Shapley value for `rows`, against the `background` rows."""
        game = Interventional(self._scorer, self._scorer.encode(*background), n_rounds)
        values = self._new_result(rows[0].n_rows, 1)
        with Threads(usable_threads(n_jobs)) as threads:
            for block, coded in self._encode_blocks(*rows):
                values[block] = game.values(coded, threads)
        return values

    @functools.cached_property
    def _path_dependent(self) -> PathDependent:
        return PathDependent(self._scorer.schema, self._scorer.forest, self._scorer.predictor)

    @functools.cached_property
    def _marginals(self) -> Marginals:
        return Marginals(self._scorer)

    def _find_derived(self, n_rounds: int) -> DerivedShap | None:
        """Return the estimator for inputs made from several columns, if `n_rounds` split any."""
        if not self._scorer.combined:
            return None
        if (last := self._last_derived) is None or last[0] != n_rounds:
            last = n_rounds, DerivedShap(self._scorer, self._marginals, n_rounds)
            self._last_derived = last
        return last[1] if len(last[1].columns) else None

    def _encode_blocks(self, table: Table, source: Source) -> Iterator[tuple[slice, CodedRows]]:
        if table.n_rows <= _BLOCK_ROWS:
            yield slice(None), self._scorer.encode(table, source)
            return
        for block in blocks(table.n_rows, _BLOCK_ROWS):
            yield block, self._scorer.encode(table.select(np.r_[block]), source.take(block))

    def _new_result(self, n_rows: int, n_column_axes: int) -> Array:
        model = self._model
        return np.zeros((n_rows, *[model.schema.n_columns] * n_column_axes, model.forest.n_outputs))

    def _require_memory(self, n_rows: int) -> None:
        n_columns, most = self._model.schema.n_columns, _MOST_INTERACTION_BYTES
        row_bytes = 8 * n_columns**2 * self._model.forest.n_outputs
        if (size := n_rows * row_bytes) > most:
            advice = f"Pass at most {most // row_bytes:,} rows at a time."
            raise ValueError(
                f"The interactions of a table of shape {n_rows, n_columns} would take "
                f"{size / 2**30:,.1f} GiB, and the limit is {most // 2**30} GiB. "
                + (advice if row_bytes <= most else "Use shap_values, or fit on fewer columns.")
            )


find_explainer = cache_per_model(Explainer)
