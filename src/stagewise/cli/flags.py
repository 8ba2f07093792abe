"""Flags that commands share."""

import codecs
import os
from pathlib import Path
from typing import Any

import click

from stagewise.cli.parquet import SUFFIXES

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DATA = click.Path(exists=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def column_flag(flag: str, text: str, **options: Any) -> click.Option:
    """Return a flag that names a column."""
    return click.Option([flag], metavar="COLUMN", help=text, **options)


def known_part_flags() -> list[click.Option]:
    """Return the flags for the parts of a prediction that are known beforehand."""
    return [
        column_flag("--offset", "A known part of the raw score. Give it at every use, or none."),
        column_flag(
            "--exposure", "With a log link, a multiplier of the mean, such as years insured."
        ),
    ]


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


def require_other_file(out: Path | None, *inputs: Path) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    if out is None or (out.exists() and not out.is_file()):
        return
    folder = out.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: there is no folder {out.parent}.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: the folder {folder} is read-only.")
    is_part = out.suffix.lower() in SUFFIXES and any(
        map(out.resolve().is_relative_to, map(Path.resolve, inputs))
    )
    if out.is_file() and (is_part or any(map(out.samefile, inputs))):
        raise ValueError(f"Writing {out} would overwrite an input. Choose another name.")


def _check_encoding(context: click.Context, flag: click.Parameter, name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError as error:
        raise click.BadParameter(str(error)) from error
