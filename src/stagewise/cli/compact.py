"""`stagewise compact`."""

import warnings
from pathlib import Path
from typing import Any

import click

from stagewise import load
from stagewise.cli.flags import OUTPUT_FILE, data_argument, model_argument, text_flags
from stagewise.cli.io.outputs import require_other_file
from stagewise.cli.io.reading import TextOptions
from stagewise.cli.matching import read_predictors


@click.command()
@model_argument
@data_argument
@click.option(
    "--out",
    type=OUTPUT_FILE,
    help="Write to this file. By default, MODEL's name with .compact before its suffix.",
)
@click.option(
    "--max-bytes",
    type=click.IntRange(1),
    default=1_000_000,
    show_default=True,
    metavar="BYTES",
    help="The most that the file may take.",
)
@text_flags
def compact(model_file: Path, data: Path, out: Path | None, max_bytes: int, **flags: Any) -> None:
    """Write a small, fast model that imitates MODEL on rows like DATA's. No target is needed."""
    if out is None:
        out = model_file.with_suffix(f".compact{model_file.suffix}")
        if out.exists():
            raise ValueError(f"{out} exists already. Name it with --out to replace it.")
    require_other_file(out, data)
    model, n_before = load(model_file), model_file.stat().st_size
    with (
        read_predictors(model._model, data, TextOptions.take(flags)) as X,
        warnings.catch_warnings(action="always", category=UserWarning),
    ):
        small = model.compact(X, max_bytes=max_bytes)
    small.save(out)
    sizes = f"{out.stat().st_size:,} bytes, from {n_before:,}"
    click.echo(f"Compact model written to {out}: {sizes}.", err=True)
