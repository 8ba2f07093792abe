"""A flag for each of the estimators' parameters, and how its text is read."""

import ast
import contextlib
import csv
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click

from stagewise.cli.flags import Decorator, together
from stagewise.estimators.loading import ESTIMATORS
from stagewise.params.declaration import Parameter, parameters_of


def parameter_flags() -> Decorator:
    """Return the flags, made from the parameters' declarations."""
    variants: dict[str, dict[Parameter, list[str]]] = defaultdict(lambda: defaultdict(list))
    for task, kind in ESTIMATORS.items():
        for name, parameter in parameters_of(kind).items():
            variants[name][parameter].append(task)
    return together(*(_make_flag(name, declared) for name, declared in variants.items()))


def read_parameters(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags that were used into parameters. The estimator checks their values."""
    return {
        name: _REPEATABLE[name][1](name, value) if name in _REPEATABLE else _read_value(value)
        for name, value in given.items()
        if value not in (None, ())
    }


def _make_flag(name: str, variants: dict[Parameter, list[str]]) -> Decorator:
    texts = []
    for one, tasks in variants.items():
        scope = f"For {' and '.join(tasks)}: " if len(tasks) < len(ESTIMATORS) else ""
        takes = f"Takes {one.accepted}. [default: {one.default}]"
        texts.append(f"{scope}{one.help} {'Repeatable.' if name in _REPEATABLE else takes}")
    return click.option(
        f"--{name.replace('_', '-')}",
        multiple=name in _REPEATABLE,
        is_flag=next(iter(variants)).default is False,
        default=None,
        metavar=_REPEATABLE[name][0] if name in _REPEATABLE else "VALUE",
        help=" ".join(texts),
    )


def _read_value(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            # Capitals, so that "none" and "true" work too.
            return ast.literal_eval(value.capitalize() if value.isalpha() else value)
    return value


def _read_levels(name: str, texts: tuple[str, ...]) -> Any:
    levels = _read_value(",".join(texts))
    return list(levels) if isinstance(levels, tuple) else levels


def _read_pairs(name: str, texts: tuple[str, ...]) -> Any:
    """Read `key=value` entries, or else one word or Python literal."""
    if len(texts) == 1 and "=" not in texts[0]:
        return _read_value(texts[0])
    pairs = {key: _read_value(value) for key, _, value in (text.rpartition("=") for text in texts)}
    if len(pairs) < len(texts) or "" in pairs:
        flag = name.replace("_", "-")
        raise ValueError(f"Each --{flag} must be {_REPEATABLE[name][0]}, for a different name.")
    return pairs


def _read_columns(name: str, texts: tuple[str, ...]) -> Any:
    """Read the names of columns, or else "auto" or "none"."""
    is_word = len(texts) == 1 and texts[0].lower() in ("auto", "none")
    return _read_value(texts[0].lower()) if is_word else list(texts)


def _read_scorers(name: str, texts: tuple[str, ...]) -> Any:
    """Read the names of scorers, or else "none"."""
    if len(names := [one.strip() for one in ",".join(texts).split(",")]) > 1:
        return names
    return None if names[0].lower() == "none" else names[0]


def _read_groups(name: str, texts: tuple[str, ...]) -> Any:
    """Read lists of columns, or else one word or Python literal."""
    if len(texts) == 1 and (texts[0] in ("pairwise", "no_interactions") or texts[0][:2] == "[["):
        return _read_value(texts[0])
    return list(csv.reader(texts, skipinitialspace=True))


_REPEATABLE: dict[str, tuple[str, Callable[[str, tuple[str, ...]], Any]]] = {
    "categorical_features": ("COLUMN", lambda name, texts: list(texts)),
    "text_features": ("COLUMN|none", _read_columns),
    "monotonic_cst": ("COLUMN=1|-1", _read_pairs),
    "interaction_cst": ("COLUMN,COLUMN...|pairwise|no_interactions", _read_groups),
    "class_weight": ("CLASS=WEIGHT|balanced", _read_pairs),
    "scoring": ("SCORER", _read_scorers),
    "threshold": ("PROBABILITY|SCORER|false_positive=COST|false_negative=COST", _read_pairs),
    "quantile": ("LEVEL,LEVEL...", _read_levels),
}
