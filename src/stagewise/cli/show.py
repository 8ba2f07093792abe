"""`stagewise show`."""

from pathlib import Path
from typing import Any

import click

from stagewise import load
from stagewise.cli.flags import OUTPUT_FILE, model_argument
from stagewise.cli.io.outputs import open_table_output, require_table_output
from stagewise.data.source import listed
from stagewise.evaluation.printing import Section, count_rows
from stagewise.explain.additive import NotAdditiveError

_MOST_COLUMNS, _MOST_LINES = 30, 500


@click.command()
@model_argument
@click.option(
    "--scorecard",
    is_flag=True,
    help="Print only an additive model's points or relativities, by band and level.",
)
@click.option(
    "--out", type=OUTPUT_FILE, help="Write the scorecard to this CSV, TSV or Parquet file instead."
)
def show(model_file: Path, scorecard: bool, out: Path | None) -> None:
    """Print MODEL's summary, its columns' influence and, if it is additive, its scorecard."""
    require_table_output("Scorecards", out, model_file)
    model = load(model_file)
    if out is not None:
        with open_table_output(out) as write:
            write(model.scorecard().to_frame().get_columns())
    elif scorecard:
        click.echo(model.scorecard())
    else:
        click.echo(f"{_describe_task(model)}\n{model.summary()}\n\n{_list_columns(model)}")
        _show_any_scorecard(model)


def _describe_task(model: Any) -> str:
    fitted = model._model
    target = f" of {listed(fitted.target_names)}" * bool(fitted.target_names)
    rows = f", from {count_rows(fitted.training.n_rows, False)}" if fitted.training else ""
    lines = [f"Task: {model._task}{target}{rows}."]
    if (period := fitted.training_period()) is not None and not period.is_exact:
        lines.append(f"Period: {period}.")  # The summary gives that of a time column.
    needed = {"--offset": fitted.needs_offset, "--exposure": fitted.needs_exposure}
    return "\n".join(lines + [f"It needs {flag}." for flag, needs in needed.items() if needs])


def _list_columns(model: Any) -> str:
    kinds, shares = model.column_kinds_, list(model.relative_influence().items())
    rows = [[str(name), kinds[name], f"{share:.1f}%"] for name, share in shares[:_MOST_COLUMNS]]
    notes = [f"{len(shares) - len(rows):,} more have no more influence."] * (
        len(shares) > len(rows)
    )
    return Section("Columns", ["", "Read as", "Influence"], rows, notes).to_text()


def _show_any_scorecard(model: Any) -> None:
    try:
        text = str(model.scorecard())
    except NotAdditiveError:
        return
    if (n_lines := text.count("\n") + 1) > _MOST_LINES:
        text = f"The model is additive. --scorecard prints the {n_lines:,} lines of its points."
    click.echo(f"\n{text}")
