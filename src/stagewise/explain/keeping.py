"""Keeps what is worked out from a model for as long as that model lives."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from stagewise.model.fitted import FittedModel

Result = TypeVar("Result")


def once_a_model(make: Callable[[FittedModel], Result]) -> Callable[[FittedModel], Result]:
    """Remember `make(model)`, which must not refer to the model itself.

    Results are kept apart from the model, so none is ever pickled, and a refit starts afresh.
    """
    kept: WeakKeyDictionary[FittedModel, Result] = WeakKeyDictionary()

    def find(model: FittedModel) -> Result:
        if (result := kept.get(model)) is None:
            result = kept[model] = make(model)
        return result

    return find
