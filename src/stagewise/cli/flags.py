"""Flags that commands share, and one for each of the estimators' parameters."""

import ast
import codecs
import contextlib
import os
from pathlib import Path
from typing import Any

import click

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.params.declaration import parameters_of

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def column_flag(flag: str, text: str, **options: Any) -> click.Option:
    """Return a flag that names a column."""
    return click.Option([flag], metavar="COLUMN", help=text, **options)


def text_flags() -> list[click.Option]:
    """Return the flags that make up `TextOptions`."""
    return [
        click.Option(
            ["--encoding"], callback=_check_encoding, help="Of a text file that is not UTF-8."
        ),
        click.Option(
            ["--decimal"],
            type=click.Choice([".", ","]),
            help="The decimal mark, where that is unclear.",
        ),
        click.Option(
            ["--date-format"], metavar="FORMAT", help="Such as %d/%m/%Y, where that is unclear."
        ),
        click.Option(
            ["--missing"],
            multiple=True,
            metavar="TEXT",
            help="More text that means missing. Repeatable.",
        ),
    ]


def parameter_flags() -> list[click.Option]:
    """Return a flag for each parameter, made from its declaration."""
    for_classes, flags = parameters_of(GradientBoostingClassifier), []
    for name, parameter in (for_classes | parameters_of(GradientBoostingRegressor)).items():
        texts = [
            f"{one.help} Takes {one.accepted}. [default: {one.default}]"
            for one in (parameter, for_classes.get(name, parameter))
        ]
        text = texts[0] if texts[0] == texts[1] else "Regression: {} Classes: {}".format(*texts)
        is_list = any(kind.accepts([]) for kind in parameter.kinds)
        flags.append(
            click.Option(
                [f"--{name.replace('_', '-')}"],
                multiple=is_list,
                is_flag=parameter.default is False,
                default=None,
                metavar="COLUMN" if is_list else "VALUE",
                help=f"{parameter.help} Repeatable." if is_list else text,
            )
        )
    return flags


def read_flags(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags that were used into parameters. The estimator checks their values."""
    return {name: _read_value(value) for name, value in given.items() if value not in (None, ())}


def require_other_file(out: Path | None, *inputs: Path) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    if out is None or (out.exists() and not out.is_file()):
        return
    folder = out.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: there is no folder {out.parent}.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: the folder {folder} is read-only.")
    if out.is_file() and any(map(out.samefile, inputs)):
        raise ValueError(f"Writing {out} would overwrite an input. Choose another name.")


def _read_value(value: Any) -> Any:
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(value.capitalize())  # So that "none" and "true" work too.
    return value


def _check_encoding(context: click.Context, flag: click.Parameter, name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError as error:
        raise click.BadParameter(str(error)) from error
