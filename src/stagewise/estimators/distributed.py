"""Dask collections as arguments: checked, scored and predicted where they lie.

Dask is imported only once one has been given.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral, Number
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from scipy import sparse

from stagewise.backends.stepping import require_steppable
from stagewise.context import Target, count_targets, name_targets
from stagewise.data.partitioned import PartitionedSource, open_partitions
from stagewise.data.source import Source, empty_source, find_columns, listed, open_source
from stagewise.data.targets import encode_labels, find_classes
from stagewise.data.weights import keep_positive, require_weight
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, is_distributed, to_dataset
from stagewise.jit import Array
from stagewise.losses.choosing import name_loss
from stagewise.params.settings import resolve
from stagewise.partitions import Partitions

Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")

_BY_ROW = "X", "offset", "exposure"


@dataclass(frozen=True)
class Scored:
    """Stands for an `X` whose raw scores were worked out elsewhere."""

    scores: Array


@dataclass(frozen=True)
class _MeasuredRows(FitArguments):
    """With the values that `evaluate` splits them by, which must stay in step with the rows."""

    by: Any = None


@contextlib.contextmanager
def open_on_cluster(given: FitArguments) -> Iterator[Partitions[FitArguments]]:
    """Open a Dask `X`, and what goes with it, as partitions on the current cluster."""
    from stagewise.backends.dask.partitions import partition_arguments
    from stagewise.backends.dask.session import Session

    with Session() as session:
        yield partition_arguments(session, vars(given), type(given))


def lazy_for_dask(method: Method) -> Method:
    """Make a method that answers for each row of `X` return a Dask array for a Dask `X`."""

    @functools.wraps(method)
    def answer(estimator: Any, X: Any, *more: Any, **options: Any) -> Any:
        if not is_distributed(X):
            return method(estimator, X, *more, **options)
        arguments = _name_arguments(method, estimator, X, *more, **options)
        return _map_rows(estimator, method.__name__, arguments)

    return cast("Method", answer)


def scored_on_cluster(method: Method) -> Method:
    """Make a method that measures the model gather a Dask `X`'s scores and targets, but not it."""

    @functools.wraps(method)
    def measure(estimator: Any, X: Any, *more: Any, **options: Any) -> Any:
        if not is_distributed(X):
            return method(estimator, X, *more, **options)
        arguments = _name_arguments(method, estimator, X, *more, **options)
        return method(estimator, **arguments | _gather_scores(estimator, arguments))

    return cast("Method", measure)


def map_partitions(estimator: Any, step: Callable[[Any, Any], Result], X: Any) -> list[Result]:
    """Return `step(estimator, rows)` for each filled partition of `X`, which may have one."""
    if not is_distributed(X):
        return [step(estimator, X)]
    copied = _for_workers(estimator)
    with open_on_cluster(FitArguments(X, None)) as partitions:
        found = partitions.map(lambda one: step(copied, one.X) if one.X.shape[0] else None).gather()
    if not (results := [one for one in found if one is not None]):
        raise ValueError("X has no rows.")
    return results


def _name_arguments(method: Callable[..., Any], *given: Any, **options: Any) -> dict[str, Any]:
    _, *arguments = inspect.signature(method).bind(*given, **options).arguments.items()
    return dict(arguments)


def _for_workers(estimator: Any) -> Any:
    """Return a copy, which keeps this model whatever is fitted later. A task has one thread."""
    copied = copy.copy(estimator)
    copied.n_jobs = 1
    return copied


def _gather_scores(estimator: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    by_row = {field.name: arguments.get(field.name) for field in fields(FitArguments)}
    if (by := _find_by(estimator, arguments["X"], arguments.get("by"))) is not None:
        by_row["by"] = by
    copied, n_trees = _for_workers(estimator), estimator._count_rounds(arguments.get("n_trees"))

    def score(partition: FitArguments) -> FitArguments | None:
        if not partition.X.shape[0]:
            return None
        scores = copied._scores(partition.X, n_trees, partition.offset, partition.exposure)
        return replace(partition, X=scores)

    with open_on_cluster(_MeasuredRows(**by_row)) as partitions:
        scored = [one for one in partitions.map(score).gather() if one is not None]
    scores = np.hstack([partition.X for partition in scored])
    return _join_vectors(by_row, scored) | {"X": Scored(scores)}


def _join_vectors(given: dict[str, Any], partitions: Sequence[FitArguments]) -> dict[str, Any]:
    """Return those of the `given` arguments, but X, that are lazy, from their `partitions`."""
    from stagewise.backends.dask.inputs import join_blocks

    return {
        name: join_blocks(0, *(getattr(partition, name) for partition in partitions))
        for name, value in given.items()
        if name != "X" and is_distributed(value)
    }


def _find_by(estimator: Any, X: Any, by: Any) -> Any:
    """Return the Dask collection that `by` is, or the column of `X` that it names."""
    if not isinstance(by, str | Integral):
        return by if is_distributed(by) else None
    labels = estimator.schema_.labels
    if not hasattr(X, "columns"):
        return X[:, find_columns("by", [by], labels)[0]]
    known = list(dict.fromkeys([*labels, *X.columns]))
    name = known[find_columns("by", [by], known)[0]]
    return X[name if name in X.columns else X.columns[known.index(name)]]


def _map_rows(estimator: Any, method: str, arguments: dict[str, Any]) -> Any:
    from stagewise.backends.dask.prediction import map_rows

    by_row = {name: arguments.pop(name) for name in _BY_ROW if name in arguments}
    function = functools.partial(_call, _for_workers(estimator), method, **arguments)
    # One made-up row shows the result's shape and type, and meets most errors at once.
    like = function(**{name: _make_up_row(name, value) for name, value in by_row.items()})
    return map_rows(function, by_row, like)


def _call(estimator: Any, method: str, /, **arguments: Any) -> Array:
    return getattr(estimator, method)(**arguments)


def _make_up_row(name: str, value: Any) -> Any:
    if value is None or isinstance(value, Number):
        return value
    if name == "X" and hasattr(value, "columns"):
        return {column: [np.nan] for column in value.columns}
    return np.full((1, *np.shape(value)[1:]), np.nan if name == "X" else 1.0)


class _Labelled(NamedTuple):
    """A partition without its inputs."""

    arguments: FitArguments
    """Their `X` has a shape but no values."""
    array_types: list[str | None]

    @property
    def shape(self) -> Source:
        return self.arguments.X


class _Summary(NamedTuple):
    shape: Source
    array_types: list[str | None]
    n_positive: int
    n_targets: int
    target_names: tuple[str, ...]
    labels: Array | None


class DistributedRows:
    """A user's rows in partitions. The `estimator`, which is not fitted, knows how to read `y`."""

    def __init__(
        self, partitions: Partitions[FitArguments], names: Sequence[Hashable] | None, estimator: Any
    ) -> None:
        labelled = partitions.map(partial(_drop_inputs, names)).persist()
        found = labelled.map(_skipping_empty(partial(_summarise, estimator))).gather()
        numbers = [number for number, summary in enumerate(found) if summary is not None]
        self._summaries = summaries = [summary for summary in found if summary is not None]
        self.source = _open_inputs(partitions, found)
        require_weight(sum(summary.n_positive for summary in summaries), self.source.n_rows)
        self.n_targets, self.target_names = summaries[0].n_targets, summaries[0].target_names
        self._labelled, self._estimator = labelled.only(numbers), estimator

    def find_classes(self) -> Array | None:
        """Return the classes of all the partitions, if the targets are classes."""
        labels = [summary.labels for summary in self._summaries if summary.labels is not None]
        return encode_labels(np.concatenate(labels))[0] if labels else None

    def read(self, target: Target) -> Dataset:
        """Return the rows that have weight, with their targets as the loss takes them."""
        estimator = self._estimator

        def read(labelled: _Labelled) -> Dataset:
            given, n_rows = labelled.arguments, labelled.arguments.X.n_rows
            kept = keep_positive(given.sample_weight, n_rows)
            values, _ = estimator._read_target(given, n_rows, kept[1], target.classes)
            return to_dataset(given.X, given, target, values, kept)

        datasets = self._labelled.map(_skipping_empty(read)).persist()
        return Dataset.from_partitions(self.source, datasets)


def gather_labels(
    given: FitArguments, names: Sequence[Hashable] | None, cleanup: contextlib.ExitStack
) -> FitArguments:
    """Bring all but a Dask `X` to this machine, and open that as a source, until `cleanup`."""
    if not is_distributed(given.X):
        return given
    partitions = cleanup.enter_context(open_on_cluster(given))
    found = partitions.map(partial(_drop_inputs, names)).gather()
    source = _open_inputs(partitions, found)
    vectors = _join_vectors(vars(given), [one.arguments for one in found if one is not None])
    return replace(given, X=source, **vectors)


def _open_inputs(
    partitions: Partitions[FitArguments], found: Sequence[_Labelled | _Summary | None]
) -> PartitionedSource:
    """Return the `X` of the `partitions` as one source, given what was `found` in each."""
    filled = {number: one for number, one in enumerate(found) if one is not None}
    shapes = [one.shape for one in filled.values()]
    first = shapes[0] if shapes else empty_source(0, 1, None)  # That is an error.
    for shape in shapes:
        _require_same_columns(first, shape)
    sources = partitions.only([*filled]).map(lambda given: open_source(given.X, first.names))
    types = [kind for one in filled.values() for kind in one.array_types]
    return open_partitions(sources, [shape.n_rows for shape in shapes], first, types)


def _drop_inputs(names: Sequence[Hashable] | None, given: FitArguments) -> _Labelled | None:
    if not given.X.shape[0]:
        return None
    if sparse.issparse(given.X):
        raise ValueError("X has sparse blocks, which cannot be trained on a cluster.")
    source = open_source(given.X, names)
    # A column that is a view would keep its whole table alive.
    labelled = replace(copy.deepcopy(replace(given, X=None)), X=source.without_values())
    return _Labelled(labelled, [source.array_type] if source.is_matrix else [])


def _summarise(estimator: Any, labelled: _Labelled) -> _Summary:
    given, n_rows, labels = labelled.arguments, labelled.arguments.X.n_rows, None
    weights, rows = keep_positive(given.sample_weight, n_rows)
    if estimator._task == "classification":
        values = estimator._read_labels(given, n_rows)[rows]
        labels = find_classes(values.ravel())
    else:
        values, _ = estimator._read_target(given, n_rows, rows, None)
    about_y = count_targets(values), name_targets(given.y), labels
    n_positive = n_rows if weights is None else len(weights)
    return _Summary(given.X, labelled.array_types, n_positive, *about_y)


def _skipping_empty(step: Callable[[_Labelled], Result]) -> Callable[[_Labelled | None], Any]:
    """Skip empty partitions, and say that an error counts only one partition's rows."""

    def run(labelled: _Labelled | None) -> Result | None:
        if labelled is None:
            return None
        try:
            return step(labelled)
        except ValueError as error:
            raise ValueError(f"In one partition: {error}") from error

    return run


def _require_same_columns(first: Source, other: Source) -> None:
    if differ := set(first.labels) ^ set(other.labels):
        raise ValueError(
            "The partitions of X have other columns than each other: only some have "
            f"{listed(sorted(differ, key=str))}."
        )


def require_distributable(estimator: Any) -> None:
    """Refuse, before any row is read, what an `estimator` cannot do on a cluster."""
    n_classes = 2 if estimator._task == "classification" else 0
    loss = estimator._make_loss(estimator.loss, vars(estimator), n_classes, 0)
    seeded = copy.copy(estimator).set_params(random_state=0)
    settings = resolve(seeded, estimator._choose_method(), 1, {})
    require_steppable(loss, name_loss(estimator.loss), settings, "on a cluster")
    if settings.max_bins is None:
        raise ValueError(
            "Exact splits (max_bins=None) cannot be used on a cluster. Set max_bins=255."
        )
