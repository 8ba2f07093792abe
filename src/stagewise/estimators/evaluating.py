"""What the estimators' `evaluate` methods share: scoring once, groups, and out-of-fold scores."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import _safe_indexing

from stagewise.data.targets import as_columns
from stagewise.data.weights import read_weights
from stagewise.estimators.arguments import FitArguments, read_groups, warn_of_reordered_index
from stagewise.estimators.distributed import Scored
from stagewise.evaluation.classification import (
    LABEL_MEASURES,
    ClassifierEvaluation,
    Offsets,
    Predictions,
)
from stagewise.evaluation.groups import GroupedReport
from stagewise.evaluation.metrics import OutputsEvaluation
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs

Result = TypeVar("Result", bound=GroupedReport)


def evaluate_rows(
    estimator: Any,
    given: FitArguments,
    n_trees: int | None,
    by: Any,
    measure: Callable[[FitArguments], Result],
) -> Result:
    """Score the rows, and `measure` them: all together, and in any groups that `by` makes."""
    scored = score_rows(estimator, given, n_trees)
    result = measure(scored)
    if by is None:
        return result
    from stagewise.estimators.grouping import divide, read_by

    n_rows = scored.X.scores.shape[1]
    kept = np.arange(n_rows)[read_weights(scored.sample_weight, n_rows)[1]]
    groups = divide(read_by(estimator, given.X, by, n_rows), kept)
    if scored.groups is not None:
        _require_whole_queries(read_groups(scored.groups, n_rows, kept), groups.codes)
    result.by, result.has_ordered_groups = groups.title, groups.is_ordered
    members = groups.members().items()
    result.by_group = {key: measure(take_rows(scored, kept[rows])) for key, rows in members}
    return result


class SplitQueriesError(ValueError):
    """The groups of `by` would part the rows of a ranker's query."""


def _require_whole_queries(queries: Array, codes: Array) -> None:
    of_query = np.empty(queries.max() + 1, codes.dtype)
    of_query[queries] = codes
    if (of_query[queries] != codes).any():
        raise SplitQueriesError(
            "by puts rows of one query in different groups, but a ranker is measured on whole "
            "queries. Split by something that all the rows of a query share."
        )


def score_rows(estimator: Any, given: FitArguments, n_trees: int | None = None) -> FitArguments:
    """Return the rows with raw scores in place of `X`, and everything else in memory."""
    estimator._count_rounds(n_trees)
    warn_of_reordered_index(given)
    given = estimator._read_named(given).collected()
    scores = estimator._scores(given.X, n_trees, given.offset, given.exposure)
    return replace(given, X=Scored(scores))


def take_rows(given: FitArguments, rows: Array) -> FitArguments:
    """Return some `rows` of each argument."""
    return FitArguments(**{name: take(values, rows) for name, values in vars(given).items()})


def take(values: Any, rows: Array) -> Any:
    """Return some `rows` of a user's table or column that is in memory, by their positions."""
    if isinstance(values, Scored):
        return Scored(values.scores.take(rows, axis=1))
    if isinstance(values, Mapping):
        return {name: take(column, rows) for name, column in values.items()}
    if values is None or np.isscalar(values):
        return values
    return _safe_indexing(values.tocsr() if hasattr(values, "tocsr") else values, rows)


def evaluate_classifier(
    estimator: Any, given: FitArguments, n_trees: int | None, positive: Any, by: Any
) -> Any:
    """Do a classifier's `evaluate`."""
    measure = partial(_measure_classes, estimator, positive)
    return evaluate_rows(estimator, given, n_trees, by, measure)


def _measure_classes(estimator: Any, positive: Any, given: FitArguments) -> GroupedReport:
    each = [
        ClassifierEvaluation(said, truth, given.sample_weight, positive, offsets)
        for said, truth, offsets in list_predictions(estimator, given)
    ]
    if not estimator._model.n_targets:
        return each[0]
    kind, names = name_outputs(estimator._model)
    return OutputsEvaluation(kind, dict(zip(names, each, strict=True)), LABEL_MEASURES)


def list_predictions(
    estimator: Any, scored: FitArguments
) -> list[tuple[Predictions, Any, Offsets | None]]:
    """Return a classifier's predictions, the truth and any offsets: for each label, if several."""
    model, loss, scores = estimator._model, estimator._loss, scored.X.scores
    classes, n_rows = np.asarray(model.classes), scores.shape[1]
    offsets = estimator._target.read_offsets(scored.offset, None, n_rows)
    if model.n_targets:
        truths = as_columns(scored.y, n_rows)
        estimator._target.require_form(truths, scored.y)
        return [
            (
                Predictions.of(part, classes, scores[at : at + 1]),
                truths[:, at],
                None if offsets is None else Offsets(offsets[at : at + 1], part),
            )
            for at, part in enumerate(loss.parts)
        ]
    said = Predictions.of(loss, classes, scores, estimator.threshold_)
    return [(said, scored.y, None if offsets is None else Offsets(offsets, loss))]


def out_of_fold_rows(estimator: Any, given: FitArguments) -> FitArguments | None:
    """Return those training rows that a fold held out, with its scores in place of `X`.

    `given` has all the rows of the fit, in its order. The result is None if it had no folds.
    """
    if (kept := estimator._model.out_of_fold) is None or not len(kept.rows):
        return None
    labels = replace(given, X=None).collected()
    if (n_rows := _count_rows(labels.y)) != kept.n_rows:
        raise ValueError(
            f"The out-of-fold scores are of a table of {kept.n_rows:,} rows, but y has {n_rows:,}."
        )
    return replace(take_rows(labels, kept.rows), X=Scored(kept.scores))


def _count_rows(y: Any) -> int:
    if isinstance(y, Mapping):
        return _count_rows(next(iter(y.values())))
    return int(y.shape[0]) if hasattr(y, "shape") else len(y)


def evaluate_out_of_fold(estimator: Any, y: Any, **arguments: Any) -> Any:
    """Return `evaluate` of the out-of-fold scores, or None if the model has none.

    `y` and the `arguments` are those of the fit, such as `sample_weight`. Any `X` is not used.
    """
    rows = out_of_fold_rows(estimator, FitArguments(**arguments | {"X": None, "y": y}))
    return None if rows is None else estimator.evaluate(**name_arguments(estimator, rows))


def name_arguments(estimator: Any, given: FitArguments) -> dict[str, Any]:
    """Return the arguments that `evaluate` takes. Only a ranker's groups are among them."""
    named = {name: values for name, values in vars(given).items() if values is not None}
    if estimator._task != "ranking":
        named.pop("groups", None)
    return named
