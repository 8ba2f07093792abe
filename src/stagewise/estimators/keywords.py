"""Has `fit` and the predicting methods answer a keyword of another library's with ours."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from stagewise.estimators.arguments import is_distributed
from stagewise.estimators.distributed import lazy_for_dask
from stagewise.params.declaration import parameters_of, suggest
from stagewise.params.other_libraries import answer_name, read_libraries

Method = TypeVar("Method", bound=Callable[..., Any])


def checks_keywords(method: Method) -> Method:
    """Make `fit` explain a keyword that it does not take."""

    @functools.wraps(method)
    def fit(estimator: Any, *given: Any, **options: Any) -> Any:
        _require_keywords(estimator, method, "fit", options)
        return method(estimator, *given, **options)

    return cast("Method", fit)


def predicts_rows(method: Method) -> Method:
    """Do as `lazy_for_dask` does, and explain a keyword that the `method` does not take."""
    lazy = lazy_for_dask(method)

    # One wrapper does both, and looks only after a failure, as a row takes a few microseconds.
    @functools.wraps(method)
    def predict(estimator: Any, X: Any, *more: Any, **options: Any) -> Any:
        try:
            if not is_distributed(X):
                return method(estimator, X, *more, **options)
            return lazy(estimator, X, *more, **options)
        except TypeError:
            _require_keywords(estimator, method, "predict", options)
            raise

    return cast("Method", predict)


def require_own_callbacks(callbacks: Sequence[Any]) -> None:
    """Refuse another library's callback, which would fail only once a round had been fitted."""
    libraries = {name.lower(): name for name in read_libraries()} if callbacks else {}
    for callback in callbacks:
        if library := libraries.get(type(callback).__module__.partition(".")[0]):
            raise TypeError(
                f"callbacks holds one of {library}'s, but ours are functions of one Progress. To "
                "stop early, set n_iter_no_change. To watch the fit, set verbose=True."
            )


@functools.cache
def _list_keywords(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _require_keywords(
    estimator: Any, method: Callable[..., Any], call: str, options: Mapping[str, Any]
) -> None:
    known, owner, problems = _list_keywords(method), cast("type", type(estimator)), []
    for name in (name for name in options if name not in known):
        if name in parameters_of(owner):
            hint = " Pass it to the constructor, or to set_params."
        else:
            hint = answer_name(name, options[name], call) or suggest(name, known)
        problems.append(f"{method.__name__} got an unexpected keyword argument {name!r}.{hint}")
    if problems:
        raise TypeError("\n".join(problems)) from None
