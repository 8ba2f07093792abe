"""SHAP values, reasons, the words that matter, and the scorecard of an additive model.

`explain` is imported when it is first needed, so that fitting and predicting never wait for it.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.estimators.arguments import is_distributed
from stagewise.estimators.distributed import lazy_for_dask, map_partitions
from stagewise.estimators.fitted import FittedEstimator
from stagewise.jit import Array
from stagewise.losses.links import LogLink

if TYPE_CHECKING:
    import polars as pl

    from stagewise.estimators.scorecard import Scorecard
    from stagewise.explain.explainer import Explainer
    from stagewise.explain.reasons import Question
    from stagewise.inspection.data import InspectionData


class ExplainingEstimator(FittedEstimator):
    """An estimator that can divide each prediction among the columns."""

    @property
    def expected_value_(self) -> float | Array:
        """The baseline of `shap_values`: the mean raw score in training, less any offset."""
        return self.expected_value()

    def expected_value(
        self, n_trees: int | None = None, *, background: Any = None
    ) -> float | Array:
        """Return the baseline of `shap_values` for the same `n_trees` and `background`.

        It is a number, or one for each output. With `background` rows it is their mean raw score,
        less any offset.
        """
        from stagewise.explain.baseline import expected_values

        n_rounds = self._count_rounds(n_trees)
        if background is None:
            values = expected_values(self._model, n_rounds)
        else:
            table = self._read_background(background)[0]
            values = self._model.predictor.scores(table, None, n_rounds, self.n_jobs).mean(axis=1)
        return values if len(values) > 1 else float(values[0])

    @lazy_for_dask
    def predict_raw(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """Return the raw scores that SHAP values add up to: one a row, or a column an output.

        They include any offset and the log of any exposure. They come before the link, and before
        a list of quantiles is sorted.
        """
        return _drop_single_output(self._scores(X, n_trees, offset, exposure).T)

    @lazy_for_dask
    def shap_values(self, X: Any, background: Any = None, *, n_trees: int | None = None) -> Array:
        """Return each column's part in each row's raw score.

        The shape is `(rows, columns)`, with a last axis if there are several outputs. A row's
        values, `expected_value(n_trees, background=background)`, any offset and the log of any
        exposure add up to `predict_raw`.

        Without `background`, they are those of path-dependent TreeSHAP, except that the columns of
        a derived input with several, such as a sum, get estimates of their Shapley values.

        With `background` rows, they are interventional: an unknown column takes its values from
        those rows. They are exact, unless the trees that split a linear score use more than ten
        columns, in which case those trees' part is sampled. The time grows with the rows of `X`
        times those of `background`, and 100 of the latter usually suffice.
        """
        n_rounds, rows = self._count_rounds(n_trees), self._read_columns(X)
        return _drop_single_output(self._explain(*rows, background, n_rounds))

    def explanation(self, X: Any, background: Any = None, *, n_trees: int | None = None) -> Any:
        """Return `shap_values` as a `shap.Explanation`, for that package's plots.

        It has the baseline, the names of the columns and outputs, and the cells of `X`. It needs
        the `shap` extra.
        """
        from stagewise.explain.shap_explanation import make_explanation

        n_rounds = self._count_rounds(n_trees)
        table, source = self._read_columns(X)
        values = _drop_single_output(self._explain(table, source, background, n_rounds))
        baseline = self.expected_value(n_rounds, background=background)
        return make_explanation(self._model, source, values, baseline)

    @lazy_for_dask
    def shap_interaction_values(self, X: Any, *, n_trees: int | None = None) -> Array:
        """Divide each SHAP value into a main effect and its interactions with the other columns.

        The shape is `(rows, columns, columns)`, with a last axis if there are several outputs.
        Each row's matrix is symmetric, has the main effects on its diagonal, and sums along either
        side to `shap_values` without a background. The cells of the columns of a derived input with
        several are estimates. A result above 4 GiB is refused.
        """
        n_rounds, rows = self._count_rounds(n_trees), self._read_columns(X)
        return _drop_single_output(self._explainer().interactions(*rows, n_rounds, self.n_jobs))

    def reasons(
        self,
        X: Any,
        n: int = 4,
        *,
        towards: Any = None,
        lower: bool = False,
        background: Any = None,
        n_trees: int | None = None,
        offset: Any = None,
    ) -> "pl.DataFrame":
        """Return for each row the `n` columns that raise its raw score most, or else `lower` it.

        The Polars frame has a line for each reason: the `row`, counted from 0, the `rank`, from 1,
        the `column`, its `value` as text, and its `contribution`, which is its `shap_values` with
        any `background`. A row has fewer lines if fewer columns move its score that way.

        `towards` names the class, label, target or quantile level whose score is meant, as does a
        further column. By default it is the second of two classes, the predicted one of more, for
        which any `offset` is needed, and each label, target or quantile in turn.
        """
        import polars as pl

        from stagewise.explain.reasons import Question
        from stagewise.inspection.data import require_count

        n_rounds = self._count_rounds(n_trees)
        require_count("n", n, 1)
        question = Question.of(self._model, int(n), towards, lower)
        if is_distributed(X) and offset is not None and question.follows_prediction:
            raise TypeError("With a Dask X and an offset, name the class to explain in towards=.")

        def find(estimator: Any, rows: Any) -> "tuple[pl.DataFrame, int]":
            return estimator._find_reasons(rows, question, background, n_rounds, offset)

        frames, sizes = zip(*map_partitions(self, find, X), strict=True)
        pairs = zip(frames, np.cumsum([0, *sizes]).tolist(), strict=False)
        return pl.concat(frame.with_columns(pl.col("row") + start) for frame, start in pairs)

    def scorecard(self, *, n_trees: int | None = None) -> "Scorecard":
        """Return an additive model as a base, and each column's points by band or level.

        They add up to `predict_raw`. With a log link, there are also relativities, whose product is
        the prediction. The result prints as tables, and `to_frame()` gives a Polars frame. A model
        is additive with `max_depth=1` or `interaction_cst="no_interactions"`. If it is not, the
        `ValueError` names columns that interact.
        """
        from stagewise.estimators.scorecard import make_scorecard

        n_rounds = self._count_rounds(n_trees)
        has_log_link = isinstance(self._loss.link, LogLink)
        return make_scorecard(self._model, n_rounds, self._to_numbers if has_log_link else None)

    def strongest_words(self, n: int = 10, *, n_trees: int | None = None) -> "pl.DataFrame":
        """Return each text column's `n` words that most raise the raw score, and `n` that lower it.

        The Polars frame has the `column`, the `word` or pair, its `strength`, and its `frequency`:
        the share of the distinct training cells that hold it. A strength is from -1 to 1, relative
        to the column's strongest word, and grows with both the word's effect and its frequency.
        With several outputs, each has its own words, and a further column names it.
        """
        from stagewise.explain.strongest_words import tabulate_strongest
        from stagewise.inspection.data import require_count

        n_rounds = self._count_rounds(n_trees)
        require_count("n", n, 1)
        return tabulate_strongest(self._model, int(n), n_rounds)

    def word_contributions(self, X: Any, *, n_trees: int | None = None) -> "pl.DataFrame":
        """Return how far each word of each text cell moved its row's raw score.

        The Polars frame has the `row`, counted from 0, the `column`, the `word` or pair, and its
        `contribution`, largest first within a cell. With several outputs, a further column names
        each. A cell's contributions are sampled Shapley values. They add up to the raw score, less
        the row's mean score with typical words in place of that cell's.
        """
        from stagewise.explain.word_shap import tabulate_contributions

        n_rounds = self._count_rounds(n_trees)
        if is_distributed(X):
            raise TypeError("X is a Dask collection. Pass a few rows that are in memory.")
        return tabulate_contributions(self._model, *self._read_columns(X), n_rounds)

    def _find_reasons(
        self, X: Any, question: "Question", background: Any, n_rounds: int, offset: Any
    ) -> "tuple[pl.DataFrame, int]":
        """Return the reasons of rows that are on this machine, and how many rows there are."""
        from stagewise.explain.reasons import find_reasons

        def explain(rows: Source) -> Array:
            return self._explain(self.schema_.read(rows), rows, background, n_rounds)

        source, predicted = self._open(X), None
        if question.follows_prediction:
            predicted = self._scores(X, n_rounds, offset).argmax(axis=0)
        return find_reasons(self._model, source, question, explain, predicted), source.n_rows

    def _explain_sample(self, data: "InspectionData", background: Any) -> Array:
        """Return SHAP values of shape (n_rows, n_columns, n_outputs) for a sampled `data`."""
        assert data.rows is not None
        source = data.open_source().loaded().take(data.rows)
        return self._explain(data.table, source, background, data.n_rounds)

    def _explain(self, table: Table, source: Source, background: Any, n_rounds: int) -> Array:
        if background is None:
            return self._explainer().values(table, source, n_rounds, self.n_jobs)
        rows, others = (table, source), self._read_background(background)
        return self._explainer().interventional_values(rows, others, n_rounds, self.n_jobs)

    def _read_columns(self, X: Any) -> tuple[Table, Source]:
        """Return the inputs of `X`, and its columns, which derived inputs will read again."""
        source = self._open(X).loaded()
        source = source.read_once() if self.schema_.derived else source
        return self.schema_.read(source), source

    def _read_background(self, background: Any) -> tuple[Table, Source]:
        if is_distributed(background):
            raise TypeError(
                "background is a Dask collection. Pass about 100 rows that are in memory, such as "
                "a random sample of the training rows."
            )
        try:
            return self._read_columns(background)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"background must be rows that could be passed as X. {error}") from error

    def _explainer(self) -> "Explainer":
        from stagewise.explain.explainer import find_explainer

        return find_explainer(self._model)


def _drop_single_output(values: Array) -> Array:
    return values if values.shape[-1] > 1 else values[..., 0]
