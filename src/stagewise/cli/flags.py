"""A flag for each of the estimators' parameters, made from its declaration."""

import ast
import contextlib
from typing import Any

import click

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.params.declaration import parameters_of


def parameter_flags() -> list[click.Option]:
    """Return the flags. Each gives its text, or None if it was not used."""
    for_classes = parameters_of(GradientBoostingClassifier)
    flags = []
    for name, parameter in parameters_of(GradientBoostingRegressor).items():
        texts = [
            f"{one.help} Takes {one.accepted}. [default: {one.default}]"
            for one in (parameter, for_classes[name])
        ]
        text = texts[0] if texts[0] == texts[1] else "Regression: {} Classes: {}".format(*texts)
        flags.append(click.Option([f"--{name.replace('_', '-')}"], metavar="VALUE", help=text))
    return flags


def read_flags(texts: dict[str, str | None]) -> dict[str, Any]:
    """Turn the flags that were used into parameters. The estimator checks their values."""
    return {name: _read_value(text) for name, text in texts.items() if text is not None}


def _read_value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize())  # So that "none" and "true" work too.
    return text
