"""`stagewise predict`."""

from pathlib import Path
from typing import Any

import click

from stagewise import load
from stagewise.cli.answers import Answers
from stagewise.cli.flags import SHARE
from stagewise.cli.io.outputs import require_table_output
from stagewise.cli.writing import row_flags, write_rows


@click.command()
@row_flags
@click.option(
    "--coverage",
    "--interval",
    type=SHARE,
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
    require_table_output("Predictions", out, model_file, data)
    model = load(model_file)
    answers = Answers(model, *map(flags.pop, ("n_trees", "coverage", "times")))
    write_rows(model._model, answers.columns, data, out, flags)
