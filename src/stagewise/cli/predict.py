"""`stagewise predict`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
import polars as pl

from stagewise import load
from stagewise.cli.answers import Answers
from stagewise.cli.flags import (
    INPUT_FILE,
    OUTPUT_FILE,
    known_part_flags,
    require_other_file,
    text_flags,
)
from stagewise.cli.matching import Predictors, expected_names
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import Roles
from stagewise.files import replacing


@click.command()
@click.argument("model_file", metavar="MODEL", type=INPUT_FILE)
@click.argument("data", type=INPUT_FILE)
@click.option("--out", type=OUTPUT_FILE, help="Write to this CSV or TSV file, not standard output.")
@click.option(
    "--id",
    "--keep",
    "ids",
    multiple=True,
    metavar="COLUMN",
    help="A column to carry through. Repeatable.",
)
@click.option("--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds.")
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
def predict(
    model_file: Path, data: Path, out: Path | None, ids: tuple[str, ...], **flags: Any
) -> None:
    """Write MODEL's prediction for each row of DATA, in order, with any class probabilities."""
    require_other_file(out, model_file, data)
    if out is not None and out.suffix.lower() in (".parquet", ".pq", ".xlsx", ".json"):
        raise ValueError(
            f"Predictions are written as text. Name the file .csv or .tsv, not {out.suffix}."
        )
    model, separator = load(model_file), "\t" if out and out.suffix.lower() == ".tsv" else ","
    answers = Answers(model, *map(flags.pop, ("n_trees", "coverage", "times")))
    schema, roles = model.schema_, Roles.take(flags)
    with (
        open_data(
            data, [*expected_names(schema), *ids, *roles.names], TextOptions(**flags)
        ) as file,
        _output(out) as stream,
    ):
        carried, roles = file.find(ids), roles.found_in(file)
        predictors = Predictors(schema, file, [*carried, *roles.names])
        known = predictors.known | roles.kinds
        for number, (typed, written) in enumerate(file.batches(list(known), known)):
            columns = [
                *map(written.get_column, dict.fromkeys(carried)),
                *answers.columns(predictors.select(typed), roles.read(typed)),
            ]
            text = _as_text_only(columns).write_csv(include_header=not number, separator=separator)
            stream.write(text.encode())


predict.params.extend([*known_part_flags(), *text_flags()])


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
