"""`stagewise drift`."""

import sys
from pathlib import Path
from typing import Any

import click

from stagewise import load
from stagewise.cli.flags import data_argument, model_argument, text_flags
from stagewise.cli.io.reading import TextOptions
from stagewise.cli.matching import read_predictors

_DRIFTED = 3
"""The exit status of `--check`. 1 and 2 are those of mistakes."""


@click.command()
@model_argument
@data_argument
@click.option(
    "--check",
    is_flag=True,
    help=f"End with status {_DRIFTED} if a column or the prediction has drifted.",
)
@text_flags
def drift(model_file: Path, data: Path, check: bool, **flags: Any) -> None:
    """Print how far the rows of DATA are from MODEL's training rows. No target is needed."""
    model = load(model_file)
    with read_predictors(model._model, data, TextOptions.take(flags)) as X:
        report = model.drift(X)
    click.echo(report)
    if check and (report.drifted or report.prediction.has_drifted):
        sys.exit(_DRIFTED)
