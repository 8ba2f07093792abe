"""The values of `scoring` and `threshold`, and what a model file keeps of them."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from stagewise.params.declaration import Kind, number

COSTS = "false_positive", "false_negative"
DESCRIBED = "make_scorer("
"""How the description of a scorer begins. A file holds that, since it can hold no code."""


def is_scorer(value: Any) -> bool:
    """Say whether a `value` is a name, or an object that `make_scorer` made."""
    is_made = type(value).__module__.startswith("sklearn.metrics") and callable(value)
    return isinstance(value, str) or (is_made and not inspect.isroutine(value))


def _are_costs(value: Any) -> bool:
    has_keys = isinstance(value, Mapping) and value.keys() == set(COSTS)
    return has_keys and all(map(number(allow_zero=False).accepts, value.values()))


SCORER = Kind("a scikit-learn scorer's name or make_scorer(f)", is_scorer)
SCORERS = Kind(
    "a list of those",
    lambda value: isinstance(value, list | tuple) and bool(value) and all(map(is_scorer, value)),
)
ERROR_COSTS = Kind('{"false_positive": cost > 0, "false_negative": cost > 0}', _are_costs)


def name_scorer(scorer: Any) -> str:
    """Return a `scorer`'s name, or that of its function."""
    if isinstance(scorer, str):
        return scorer
    found = re.match(r"make_scorer\(([^,()]+)", repr(scorer))
    return found[1] if found else type(scorer).__name__


def describe_scorers(value: Any) -> Any:
    """Return a parameter's `value` with a description in place of each scorer that is code."""
    if isinstance(value, list | tuple):
        return list(map(describe_scorers, value))
    is_code = is_scorer(value) and not isinstance(value, str)
    return f"{DESCRIBED}{name_scorer(value)})" if is_code else value
