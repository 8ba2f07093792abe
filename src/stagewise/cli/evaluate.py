"""`stagewise evaluate` and `stagewise report`, which measure a saved model on labelled rows."""

from pathlib import Path
from typing import Any

import click

from stagewise import load, write_report
from stagewise.cli.cells import TEXT
from stagewise.cli.flags import (
    INPUT_FILE,
    OUTPUT_FILE,
    column_flag,
    require_other_file,
    text_flags,
)
from stagewise.cli.matching import Predictors, expected_names, match_classes
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import find_roles, read_roles, take_roles
from stagewise.data.columns import NUMBER, Column


def _labelled_rows() -> list[click.Parameter]:
    return [
        click.Argument(["model_file"], metavar="MODEL", type=INPUT_FILE),
        click.Argument(["data"], type=INPUT_FILE),
        column_flag("--target", "The true values. By default, the column that was fitted."),
        column_flag("--weight", "A column of sample weights."),
        column_flag("--offset", "The offsets, if the model was fitted with some."),
        *text_flags(),
    ]


@click.command(params=_labelled_rows())
@click.option("--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds.")
@click.option("--positive", metavar="CLASS", help="The class that sensitivity is about.")
def evaluate(
    model_file: Path, data: Path, n_trees: int | None, positive: str | None, **flags: Any
) -> None:
    """Print how well MODEL predicts the rows of DATA."""
    model, options = load(model_file), {"n_trees": n_trees}
    if positive is not None:
        if not hasattr(model, "classes_"):
            raise ValueError("--positive names a class, but this model predicts numbers.")
        [options["positive"]] = match_classes([positive], model.classes_.tolist())
    click.echo(model.evaluate(**_read(model, data, flags), **options))


@click.command(params=_labelled_rows())
@click.option("--out", type=OUTPUT_FILE, required=True, help="The HTML file to write.")
def report(model_file: Path, data: Path, out: Path, **flags: Any) -> None:
    """Write one HTML page about MODEL: how well it predicts the rows of DATA, with pictures."""
    require_other_file(out, model_file, data)
    model = load(model_file)
    write_report(model, path=out, note=f"Measured on {data.name}.", **_read(model, data, flags))
    click.echo(f"Report written to {out}.", err=True)


def _read(model: Any, data: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the file's columns as the arguments of `evaluate`."""
    roles: Any = {"y": next(iter(model._model.target_names), None), **take_roles(flags)}
    if roles["y"] is None:
        raise ValueError("The model does not record its target's name. Pass --target COLUMN.")
    classes = model.classes_.tolist() if hasattr(model, "classes_") else []
    expected = [*expected_names(model.schema_), *roles.values()]
    with open_data(data, expected, TextOptions(**flags)) as file:
        roles, kinds = find_roles(file, roles)
        predictors = Predictors(model.schema_, file, list(roles.values()))
        if roles["y"] in predictors.known:
            raise ValueError(f"The target {roles['y']!r} is one of the model's predictors.")
        known = {**predictors.known, **kinds, roles["y"]: _target_kind(classes)}
        [(table, _)] = file.batches(list(known), known, whole=True)
    columns: dict[str, Any] = read_roles(table, roles)
    if classes:
        columns["y"] = match_classes(columns["y"].to_list(), classes)
    return {"X": predictors.select(table), **columns}


def _target_kind(classes: list[Any]) -> Column:
    if not any(isinstance(label, str) for label in classes):
        return NUMBER
    return Column("category", ("NA",)) if "NA" in classes else TEXT
