"""`stagewise predict`, and the columns that it writes for each kind of model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import load
from stagewise.cli.flags import SHARE
from stagewise.cli.io.outputs import require_table_output
from stagewise.cli.writing import row_flags, write_rows
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs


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
    request = PredictionRequest(
        model,
        n_trees=flags.pop("n_trees"),
        coverage=flags.pop("coverage"),
        times=flags.pop("times"),
    )
    write_rows(model._model, request.columns, data, out, flags)


@dataclass(frozen=True)
class PredictionRequest:
    """A model, and what is asked of it."""

    model: Any
    n_trees: int | None
    coverage: float | None
    times: tuple[float, ...]

    def __post_init__(self) -> None:
        task = self.model._task
        if self.coverage is not None and task not in ("regression", "classification"):
            raise ValueError(f"--coverage is for regression and classification, not {task}.")
        if self.times and task != "survival":
            raise ValueError(f"--time is for survival, not {task}.")
        if self.n_trees is not None and (self.times or self.coverage is not None):
            raise ValueError("--coverage and --time use the best round, so leave --n-trees out.")

    def columns(self, rows: Any, offsets: dict[str, Any]) -> list[pl.Series]:
        """Return the columns for `rows`. `offsets` holds their offset and exposure, by name."""
        model, (kind, outputs) = self.model, name_outputs(self.model._model)
        scores = model._scores(rows, self.n_trees, offsets.get("offset"), offsets.get("exposure"))
        if hasattr(model, "classes_"):
            return self._classify(rows, offsets, scores, outputs if kind == "label" else [])
        columns = _name_each("prediction", outputs, model._to_numbers(scores))
        if self.coverage is not None:
            bounds = model.predict_interval(rows, self.coverage, **offsets)
            for side, prefix in enumerate(["lower", "upper"]):
                columns += _name_each(prefix, outputs if kind == "target" else [], bounds[:, side])
        if self.times:
            names = [f"{time:.15g}" for time in self.times]
            columns += _name_each(
                "survival", names, model.predict_survival(rows, self.times, **offsets)
            )
        return columns

    def _classify(
        self, rows: Any, offsets: dict[str, Any], scores: Array, labels: list[Any]
    ) -> list[pl.Series]:
        model, names = self.model, labels or list(self.model.classes_)
        columns = _name_each("prediction", labels, model._choose_classes(scores))
        if hasattr(model, "predict_proba"):
            columns += _name_each("probability", names, model._to_numbers(scores))
        if self.coverage is not None:
            columns += _name_each(
                "in_set", names, model.predict_set(rows, self.coverage, **offsets)
            )
        return columns


def _name_each(prefix: str, names: list[Any], values: Array) -> list[pl.Series]:
    """Return a series for each named column of the values, or one if they have no names."""
    pairs = zip((f"{prefix}_{name}" for name in names), values.T, strict=True)
    return [
        pl.Series(title, column.tolist() if column.dtype.kind in "OM" else column)
        for title, column in (pairs if names else [(prefix, values)])
    ]
