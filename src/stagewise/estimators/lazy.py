"""Dask collections as arguments. Dask is imported only once one has been given."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from numbers import Number
from typing import Any, TypeVar, cast

import numpy as np

from stagewise.estimators.arguments import FitArguments
from stagewise.jit import Array
from stagewise.partitions import Partitions

Method = TypeVar("Method", bound=Callable[..., Any])

_BY_ROW = "X", "offset", "exposure"


@dataclass(frozen=True)
class Scored:
    """Stands for an `X` whose raw scores were worked out elsewhere."""

    scores: Array


def is_distributed(X: Any) -> bool:
    """Say whether this is a Dask collection."""
    return hasattr(type(X), "__dask_graph__") and sys.modules["dask"].is_dask_collection(X)


@contextlib.contextmanager
def divide(given: FitArguments) -> Iterator[Partitions[FitArguments]]:
    """Open a Dask `X`, and what goes with it, as parts on the current cluster."""
    from stagewise.backends.dask.partitions import partition_arguments
    from stagewise.backends.dask.session import Session

    with Session() as session:
        yield partition_arguments(session, vars(given), FitArguments)


def lazy_for_dask(method: Method) -> Method:
    """Make a method that answers for each row of `X` return a Dask array for a Dask `X`."""

    @functools.wraps(method)
    def answer(estimator: Any, X: Any, *more: Any, **options: Any) -> Any:
        if not is_distributed(X):
            return method(estimator, X, *more, **options)
        arguments = _name_arguments(method, estimator, X, *more, **options)
        return _map_rows(estimator, method.__name__, arguments)

    return cast("Method", answer)


def scores_where_they_lie(method: Method) -> Method:
    """Make a method that measures the model gather a Dask `X`'s scores and targets, but not it."""

    @functools.wraps(method)
    def measure(estimator: Any, X: Any, *more: Any, **options: Any) -> Any:
        if not is_distributed(X):
            return method(estimator, X, *more, **options)
        arguments = _name_arguments(method, estimator, X, *more, **options)
        return method(estimator, **arguments | _gather_scores(estimator, arguments))

    return cast("Method", measure)


def _name_arguments(method: Callable[..., Any], *given: Any, **options: Any) -> dict[str, Any]:
    _, *arguments = inspect.signature(method).bind(*given, **options).arguments.items()
    return dict(arguments)


def _for_workers(estimator: Any) -> Any:
    """Return a copy, which keeps this model whatever is fitted later. A task has one thread."""
    own = copy.copy(estimator)
    own.n_jobs = 1
    return own


def _gather_scores(estimator: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    from stagewise.backends.dask.inputs import join_blocks

    by_row = {field.name: arguments.get(field.name) for field in fields(FitArguments)}
    own, n_trees = _for_workers(estimator), estimator._count_rounds(arguments.get("n_trees"))

    def score(part: FitArguments) -> FitArguments | None:
        if not part.X.shape[0]:
            return None
        return replace(part, X=own._scores(part.X, n_trees, part.offset, part.exposure))

    with divide(FitArguments(**by_row)) as parts:
        scored = [part for part in parts.map(score).gather() if part is not None]
    joined = {
        name: join_blocks(int(name == "X"), *(getattr(part, name) for part in scored))
        for name, value in by_row.items()
        if is_distributed(value)
    }
    return joined | {"X": Scored(joined["X"])}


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
