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
from stagewise.cli.io.outputs import open_table_output
from stagewise.cli.io.reading import TextOptions
from stagewise.cli.matching import Predictors, open_for
from stagewise.cli.roles import Roles
from stagewise.model.fitted import FittedModel
from stagewise.threads import blocks

row_flags = together(
    model_argument,
    data_argument,
    click.option(
        "--out",
        type=OUTPUT_FILE,
        help="Write to this CSV, TSV or Parquet file, not standard output.",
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
    model: FittedModel,
    answer: Callable[[Any, dict[str, Any]], list[pl.Series]],
    data: Path,
    out: Path | None,
    flags: dict[str, Any],
    most_rows: int = sys.maxsize,
) -> None:
    """Write `answer(predictors, offset and exposure)` for up to `most_rows` rows at a time."""
    ids, roles = flags.pop("ids"), Roles.take(flags)
    options = TextOptions.take(flags)
    with (
        open_for(model, data, [*ids, *roles.names], options) as file,
        open_table_output(out) as write,
    ):
        carried, roles = file.find(ids), roles.found_in(file)
        predictors = Predictors(model.schema, file, [*carried, *roles.names])
        names = list(dict.fromkeys([*predictors.names, *roles.names]))
        for typed, written in file.stream(names, predictors.known(roles.kinds), carried):
            for rows in blocks(len(typed), most_rows):
                answers = answer(predictors.select(typed[rows]), roles.read(typed[rows]))
                write(
                    [*(written.get_column(name)[rows] for name in dict.fromkeys(carried)), *answers]
                )
