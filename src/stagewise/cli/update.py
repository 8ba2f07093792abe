"""`stagewise update`."""

from pathlib import Path
from typing import Any

import click

from stagewise import load
from stagewise.cli.evaluate import read_labelled
from stagewise.cli.flags import OUTPUT_FILE, labelled_row_flags
from stagewise.cli.io.outputs import require_other_file
from stagewise.evaluation.printing import spell
from stagewise.importing.detection import find_library


@click.command()
@labelled_row_flags
@click.option("--out", type=OUTPUT_FILE, help="Save the model to this file, and not over MODEL.")
def update(model_file: Path, data: Path, out: Path | None, **flags: Any) -> None:
    """Bring MODEL up to date with the new rows in DATA, if held-out rows show that they help."""
    if out is None and (library := find_library(model_file)):
        raise ValueError(f"{library} could not read the updated model. Name a new file with --out.")
    out = out or model_file
    require_other_file(out, data)
    model = load(model_file)
    with read_labelled(model, data, flags, makes_folds=True) as rows:
        record = model.update(**rows).last_update_
    # A script that goes on from --out needs a model there in any case.
    is_saved = record.is_applied or not (out.exists() and out.samefile(model_file))
    if is_saved:
        model.save(out)
    click.echo(record)
    if record.is_applied and model.future_loss_ is not None:
        click.echo(f"Expected loss on later rows: {spell(model.future_loss_)}")
    click.echo(f"Saved to {out}." if is_saved else f"{out} is unchanged.", err=True)
