"""`stagewise predict`, and the loop of any command that writes a line for each row."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
import polars as pl

from stagewise import load
from stagewise.cli.answers import Answers
from stagewise.cli.flags import (
    DATA,
    INPUT_FILE,
    OUTPUT_FILE,
    known_part_flags,
    require_other_file,
    text_flags,
)
from stagewise.cli.matching import Predictors, expected_names
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import Roles
from stagewise.data.schema import Schema
from stagewise.files import replacing
from stagewise.params.limits import MAX_ROWS
from stagewise.threads import blocks

_ROW_OPTIONS = [
    click.argument("model_file", metavar="MODEL", type=INPUT_FILE),
    click.argument("data", type=DATA),
    click.option(
        "--out", type=OUTPUT_FILE, help="Write to this CSV or TSV file, not standard output."
    ),
    click.option(
        "--id",
        "--keep",
        "ids",
        multiple=True,
        metavar="COLUMN",
        help="A column to carry through. Repeatable.",
    ),
    click.option("--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds."),
]


def row_command(function: Callable[..., None]) -> click.Command:
    """Make a command with the arguments and flags that `write_rows` reads, and `--n-trees`."""
    for option in reversed(_ROW_OPTIONS):
        function = option(function)
    command = click.command()(function)
    command.params.extend([*known_part_flags(), *text_flags()])
    return command


@row_command
@click.option(
    "--coverage",
    "--interval",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Add intervals, or sets of classes, that hold this share of the true values.",
)
@click.option(
    "--time",
    "times",
    multiple=True,
    type=click.FloatRange(0),
    metavar="TIME",
    help="Add a survival model's chance of no event up to this time. Repeatable.",
)
def predict(model_file: Path, data: Path, out: Path | None, **flags: Any) -> None:
    """Write MODEL's prediction for each row of DATA, in order, with any class probabilities."""
    require_text_output("Predictions", out, model_file, data)
    model = load(model_file)
    answers = Answers(model, *map(flags.pop, ("n_trees", "coverage", "times")))
    write_rows(model.schema_, answers.columns, data, out, flags)


def require_text_output(what: str, out: Path | None, *inputs: Path) -> None:
    """Refuse, before any work, an output that cannot be written or whose name belies it."""
    require_other_file(out, *inputs)
    if out is not None and out.suffix.lower() in (".parquet", ".pq", ".xlsx", ".json"):
        raise ValueError(
            f"{what} are written as text. Name the file .csv or .tsv, not {out.suffix}."
        )


def write_rows(
    schema: Schema,
    answer: Callable[[Any, dict[str, Any]], list[pl.Series]],
    data: Path,
    out: Path | None,
    flags: dict[str, Any],
    most_rows: int = MAX_ROWS,
) -> None:
    """Write `answer(predictors, offset and exposure)` for up to `most_rows` rows at a time."""
    ids, roles = flags.pop("ids"), Roles.take(flags)
    separator = "\t" if out and out.suffix.lower() == ".tsv" else ","
    with (
        open_data(
            data, [*expected_names(schema), *ids, *roles.names], TextOptions(**flags)
        ) as file,
        _output(out) as stream,
    ):
        carried, roles = file.find(ids), roles.found_in(file)
        predictors = Predictors(schema, file, [*carried, *roles.names])
        known = predictors.known | roles.kinds
        parts = (
            (typed[rows], written[rows])
            for typed, written in file.stream(list(known), known)
            for rows in blocks(len(typed), most_rows)
        )
        for number, (typed, written) in enumerate(parts):
            columns = [
                *map(written.get_column, dict.fromkeys(carried)),
                *answer(predictors.select(typed), roles.read(typed)),
            ]
            text = _as_text_only(columns).write_csv(include_header=not number, separator=separator)
            stream.write(text.encode())


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[BinaryIO]:
    with contextlib.nullcontext(sys.stdout.buffer) if path is None else replacing(path) as stream:
        yield stream


def _as_text_only(columns: list[pl.Series]) -> pl.DataFrame:
    """Put an apostrophe before any name or cell that a spreadsheet would run as a formula."""
    names = _defuse(pl.Series([column.name for column in columns]))
    if names.is_duplicated().any():
        raise ValueError(
            f"The output would have two columns named {names.filter(names.is_duplicated())[0]!r}."
        )
    is_text = (pl.String, pl.Categorical, pl.Enum)
    cells = [_defuse(one.cast(pl.String)) if one.dtype in is_text else one for one in columns]
    return pl.DataFrame(dict(zip(names, cells, strict=True)))


def _defuse(texts: pl.Series) -> pl.Series:
    is_number = texts.str.contains(r"^[+-]\d+([.,]\d+)?([eE][+-]?\d+)?$")
    risky = texts.str.contains(r"^(\s*[=+\-@]|[\t\r])") & ~is_number
    return pl.select(pl.when(risky).then("'" + texts).otherwise(texts)).to_series()
