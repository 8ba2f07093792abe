"""Flags that commands share."""

import codecs
import itertools
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from stagewise.params.other_libraries import Row, answer_name

Decorator = Callable[[Any], Any]

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)

model_argument = click.argument(
    "model_file", metavar="MODEL", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
data_argument = click.argument("data", type=click.Path(exists=True, path_type=Path))
n_trees_flag = click.option(
    "--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds."
)


class Command(click.Command):
    """A command that answers a flag of another library's with ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [word for argument in args for word in argument.split("=", 1)]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            flag, call = error.option_name, "" if self.name == "fit" else "predict"
            value = dict(itertools.pairwise(words)).get(flag)
            name = flag.removeprefix("--").replace("-", "_")
            if answer := answer_name(name, value, call, _spell_as_flag):
                raise click.UsageError(f"No such option {flag!r}.{answer}") from error
            raise


def _spell_as_flag(row: Row) -> str:
    code = re.sub(r"GradientBoosting\w+\((.*)\)", r"\1", row.ours)
    if row.flag or "(" in code:
        return row.flag or f"{code} in Python"
    flags = (f"--{one}".partition("=") for one in code.split(" or "))
    return " or ".join(
        f"{flag.replace('_', '-')} {value}".strip().replace('"', "") for flag, _, value in flags
    )


def together(*decorators: Decorator) -> Decorator:
    """Return one decorator that gives a command several flags, in this order."""
    return lambda command: reduce(lambda inner, add: add(inner), reversed(decorators), command)


def column_flag(flag: str, text: str, **options: Any) -> Decorator:
    """Return a flag that names a column."""
    return click.option(flag, metavar="COLUMN", help=text, **options)


def id_flag(text: str) -> Decorator:
    """Return the flag for columns that are copied to the output."""
    return click.option("--id", "--keep", "keep", multiple=True, metavar="COLUMN", help=text)


def _check_encoding(context: click.Context, flag: click.Parameter, name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError as error:
        raise click.BadParameter(str(error)) from error


weight_flag = column_flag("--weight", "A column of sample weights.")
known_part_flags = together(
    column_flag("--offset", "A known part of the raw score. Give it at every use, or none."),
    column_flag("--exposure", "With a log link, a multiplier of the mean, such as years insured."),
)
text_flags = together(
    click.option(
        "--encoding",
        callback=_check_encoding,
        metavar="NAME",
        help="The encoding of a text file that is not UTF-8, such as cp1252.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where that is unclear."
    ),
    click.option(
        "--date-format",
        metavar="FORMAT",
        help="How dates are spelt, where that is unclear, such as %d/%m/%Y.",
    ),
    click.option(
        "--missing", multiple=True, metavar="TEXT", help="More text that means missing. Repeatable."
    ),
    click.option(
        "--header/--no-header",
        "has_header",
        default=None,
        help="Without a header, the columns are named 1, 2 and so on. A model remembers this.",
    ),
)
"""Those that make up `TextOptions`."""
row_flags = together(
    model_argument,
    data_argument,
    click.option(
        "--out",
        type=OUTPUT_FILE,
        help="Write to this CSV, TSV or Parquet file, not standard output.",
    ),
    id_flag("A column to carry through. Repeatable."),
    n_trees_flag,
    known_part_flags,
    text_flags,
)
"""The arguments and flags that `write_rows` reads, and `--n-trees`."""
labelled_row_flags = together(
    model_argument,
    data_argument,
    column_flag("--target", "The true values. By default, what was fitted.", multiple=True),
    weight_flag,
    column_flag("--groups", "A ranker's queries, or in an update other rows to keep in one fold."),
    known_part_flags,
    text_flags,
)
