"""`stagewise export`."""

import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from stagewise import load
from stagewise.cli.flags import INPUT_FILE, OUTPUT_FILE, require_other_file
from stagewise.export.sql import DIALECTS
from stagewise.files import replacing


@click.command()
@click.argument("model_file", metavar="MODEL", type=INPUT_FILE)
@click.option(
    "--to",
    "form",
    required=True,
    type=click.Choice(["onnx", "sql"], case_sensitive=False),
    help="The format.",
)
@click.option("--out", type=OUTPUT_FILE, help="Write to this file. Without it, SQL is printed.")
@click.option("--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds.")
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
@click.option(
    "--id",
    "--keep",
    "keep",
    multiple=True,
    metavar="COLUMN",
    help="SQL: a column to carry through. Repeatable.",
)
@click.option(
    "--offset",
    multiple=True,
    metavar="COLUMN",
    help="SQL: a known part of the raw score. Repeat it to give one for each score.",
)
@click.option(
    "--exposure", metavar="COLUMN", help="SQL: with a log link, a multiplier of the mean."
)
def export(model_file: Path, form: str, out: Path | None, n_trees: int | None, **sql: Any) -> None:
    """Write MODEL as an ONNX file or an SQL query."""
    require_other_file(out, model_file)
    if form == "onnx":
        _refuse_flags(sql)
        if out is None:
            raise click.UsageError("An ONNX file is not text. Name one with --out.")
        load(model_file).to_onnx(out, n_trees=n_trees)
        return
    content = f"{load(model_file).to_sql(n_trees=n_trees, **sql)};\n".encode()
    if out is None:
        sys.stdout.buffer.write(content)
        return
    with replacing(out) as stream:
        stream.write(content)


def _refuse_flags(sql: dict[str, Any]) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        if flag.name in sql and context.get_parameter_source(flag.name) != ParameterSource.DEFAULT:
            raise click.UsageError(f"{flag.opts[0]} is for --to sql, not onnx.")
