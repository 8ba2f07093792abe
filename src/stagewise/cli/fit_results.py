"""What `stagewise fit` prints: results on rows that the trees were not grown on, or none."""

from pathlib import Path
from typing import Any

import click

from stagewise.cli.evaluate import report_on
from stagewise.cli.rows import Arguments, TrainTestSplit
from stagewise.estimators.arguments import is_distributed
from stagewise.estimators.evaluating import evaluate_out_of_fold
from stagewise.evaluation.printing import spell

_NOTES = {
    "Held-out": "Measured on held-out rows, which the model has not seen.",
    "Validation": "Measured on the validation rows, which the trees were not grown on.",
    "Out-of-fold": "Measured out of fold: each row by a model that was fitted without it.",
}
_NO_RESULTS = (
    "No rows were held out, so the model is not measured. Add --cv 5, --test-size 0.2 or "
    "--validation FILE."
)


def show_results(
    model: Any,
    split: TrainTestSplit,
    has_test: bool,
    validation: Arguments | None,
    report: Path | None,
) -> None:
    """Measure a `model` on the test rows, or else the `validation` rows, or else out of fold."""
    rows, remarks = without_groups(model, split.test), ""
    if has_test:
        label, evaluation = "Held-out", model.evaluate(**rows)
        remarks = " These are the latest in time." * (split.by_time is not None)
        remarks += " These are a sample of them." * split.is_sample
    elif validation is not None:
        label, evaluation, rows = "Validation", model.evaluate(**validation), validation
    else:
        label, evaluation = "Out-of-fold", _measure_out_of_fold(model, split.train)
        is_forecast = "forecast" in model.params_
        remarks = (
            " These rows lie within the training period, and later ones may do worse." * is_forecast
        )
    if model.future_loss_ is not None:
        click.echo(f"Expected loss on later rows: {spell(model.future_loss_)}")
    if evaluation is None:
        click.echo(f"{model.summary()}\n{_NO_RESULTS}")
    else:
        click.echo(f"{label} rows: {evaluation.n_rows:,}")
        for name, value in evaluation.headline.items():
            click.echo(f"{label} {name}: {spell(value)}")
        click.echo(f"\n{model.summary()}\n{_NOTES[label]}{remarks}\n\n{evaluation}")
    if report is not None:
        is_held_out = has_test or validation is not None
        report_on(model, rows, report, remarks.strip(), held_out=is_held_out)


def without_groups(model: Any, rows: Arguments) -> Arguments:
    """Return the arguments that measure a `model`. Only a ranker's include the groups."""
    return {role: one for role, one in rows.items() if role != "groups" or model._task == "ranking"}


def _measure_out_of_fold(model: Any, train: Arguments) -> Any:
    if model._model.out_of_fold is None:
        return None
    labels = {
        role: values.compute() if is_distributed(values) else values
        for role, values in train.items()
        if role != "X"
    }
    return evaluate_out_of_fold(model, **labels)
