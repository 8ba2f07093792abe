"""`stagewise export`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from stagewise import load
from stagewise.cli.flags import OUTPUT_FILE, column_flag, id_flag, model_argument, n_trees_flag
from stagewise.cli.io.outputs import open_output, require_other_file
from stagewise.export.sql import DIALECTS


@click.command()
@model_argument
@click.option(
    "--to",
    "form",
    required=True,
    type=click.Choice(["lightgbm", "onnx", "sql"], case_sensitive=False),
    help="The format.",
)
@click.option("--out", type=OUTPUT_FILE, help="Write to this file. Without it, SQL is printed.")
@n_trees_flag
@click.option(
    "--table",
    default="data",
    show_default=True,
    metavar="NAME",
    help="SQL: the table or view to read, with any schema.",
)
@click.option(
    "--dialect",
    default="duckdb",
    show_default=True,
    type=click.Choice(list(DIALECTS), case_sensitive=False),
    help="SQL: the engine.",
)
@id_flag("SQL: a column to carry through. Repeatable.")
@column_flag(
    "--offset",
    "SQL: a known part of the raw score. Repeat it to give one for each score.",
    multiple=True,
)
@column_flag("--exposure", "SQL: with a log link, a multiplier of the mean.")
def export(model_file: Path, form: str, out: Path | None, n_trees: int | None, **sql: Any) -> None:
    """Write MODEL as a LightGBM text model, an ONNX file or an SQL query."""
    require_other_file(out, model_file)
    if form != "sql":
        context = click.get_current_context()
        for flag in (flag for flag in context.command.params if flag.name in sql):
            if context.get_parameter_source(str(flag.name)) != ParameterSource.DEFAULT:
                raise click.UsageError(f"{flag.opts[0]} is for --to sql, not {form}.")
        if out is None:
            raise click.UsageError(f"--to {form} writes a file. Name one with --out.")
        model = load(model_file)
        (model.to_onnx if form == "onnx" else model.to_lightgbm)(out, n_trees=n_trees)
        return
    content = f"{load(model_file).to_sql(n_trees=n_trees, **sql)};\n".encode()
    with open_output(out) as stream:
        stream.write(content)
