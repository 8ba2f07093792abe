"""The loop of any command that writes a line for each row."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise.cli.flags import (
    OUTPUT_FILE,
    data_argument,
    known_part_flags,
    model_argument,
    n_trees_flag,
    text_flags,
    together,
)
from stagewise.cli.matching import Predictors, expected_names
from stagewise.cli.outputs import open_output
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import Roles
from stagewise.data.schema import Schema
from stagewise.threads import blocks

row_flags = together(
    model_argument,
    data_argument,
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
    n_trees_flag,
    known_part_flags,
    text_flags,
)
"""The arguments and flags that `write_rows` reads, and `--n-trees`."""


def write_rows(
    schema: Schema,
    answer: Callable[[Any, dict[str, Any]], list[pl.Series]],
    data: Path,
    out: Path | None,
    flags: dict[str, Any],
    most_rows: int = sys.maxsize,
) -> None:
    """Write `answer(predictors, offset and exposure)` for up to `most_rows` rows at a time."""
    ids, roles = flags.pop("ids"), Roles.take(flags)
    separator = "\t" if out and out.suffix.lower() == ".tsv" else ","
    expected = [*expected_names(schema), *ids, *roles.names]
    with open_data(data, expected, TextOptions.take(flags)) as file, open_output(out) as stream:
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
