"""Chooses the page's pictures, and draws them without pyplot."""

import base64
import io
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier, is_regressor

from stagewise import plot
from stagewise.data.calendar import DAY, restore_times
from stagewise.data.values import Times
from stagewise.drift.comparing import Drift
from stagewise.estimators.arguments import FitArguments
from stagewise.evaluation.confusion import ConfusionReport
from stagewise.jit import Array
from stagewise.model.fitted import INFLUENCE, name_outputs
from stagewise.names import one_line
from stagewise.plot.canvas import FittingFigure
from stagewise.plot.dependence import has_relativities
from stagewise.plot.text_grid import has_only_cells
from stagewise.report.rows import ReportedRows

_MOST_COLUMNS, _MOST_DRIFTED, _MOST_ROWS = 6, 3, 2_000
_PIXELS_AN_INCH = 80
_CALIBRATION = "Calibration. Each joined point is the mean of a group of similar predictions."
# Text stays text, so the reader's browser supplies the fonts for every script.
_SVG_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "stagewise"}


def of_predictions(model: Any, rows: FitArguments, result: Any, positive: Any) -> list[str]:
    """Return the pictures of scored `rows` against their targets that suit the model."""
    if is_classifier(model):
        return _of_classes(model, rows, result, positive)
    if not is_regressor(model):
        return []
    if "quantile" in model.params_:
        caption = "Calibration: the share of the rows at or below each predicted quantile."
        return [_draw(caption, plot.calibration, model, rows.X, rows.y, **_name_options(rows))]
    names = name_outputs(model._model).names[:_MOST_COLUMNS]
    captions: dict[Any, str] = {
        plot.calibration: _CALIBRATION,
        plot.residuals: "Residuals. Their mean should be near zero for every prediction.",
    }
    if not names:
        captions[plot.score_distribution] = "The distribution of the predictions."
        if model._loss.link.is_log_mean and result.mean_actual:
            captions[plot.gains] = "Gains: how much of the total the highest predictions hold."
    return [
        _draw(caption, picture, model, rows.X, rows.y, target=target, **_name_options(rows))
        for target in names or [None]
        for picture, caption in captions.items()
    ]


def _of_classes(model: Any, rows: FitArguments, result: Any, positive: Any) -> list[str]:
    captions: dict[Any, str] = {}
    each = result.by_output.values() if model._model.n_targets else [result]
    target = None if model._model.n_targets or positive not in model.classes_.tolist() else positive
    is_found = target is None or 0 < result.by_class["prevalence"][result.classes.index(target)] < 1
    if is_found and not all(np.isnan(one.auc) for one in each):
        captions = {
            plot.roc: "ROC curve: the share of a class found, against false alarms.",
            plot.precision_recall: "Precision against recall, as the threshold falls.",
        }
        if model.forest_.n_outputs == 1:
            captions[plot.gains] = "Gains: how much of the class the highest scores hold."
    if not model._model.n_targets:
        captions[plot.score_distribution] = "Score distributions. The further apart, the better."
    if hasattr(model, "predict_proba"):
        captions[plot.calibration] = _CALIBRATION
    pictures = [
        _draw(caption, picture, model, rows.X, rows.y, target=target, **_name_options(rows))
        for picture, caption in captions.items()
    ]
    if isinstance(result, ConfusionReport):
        caption = "Confusion table. The diagonal holds the right answers."
        pictures.append(_draw(caption, plot.confusion, result))
    return pictures


def of_groups(result: Any) -> list[str]:
    """Return the leading metric in each group, and any actual and expected means."""
    caption = f"Results by {result.by}, with 95% intervals where they are defined."
    pictures = [_draw(caption, plot.by_group, result)]
    if getattr(result, "mean_actual", None) is not None and "share_below" not in result.measures:
        caption = f"Actual, with 95% intervals, and expected by {result.by}."
        pictures.append(_draw(caption, plot.by_group, result, "mean"))
    return pictures


def of_drift(drift: Drift) -> list[str]:
    """Return every index, and the bands of the prediction and of the columns that drifted most."""
    pictures = [_draw("Drift. An orange bar is a moderate or large shift.", plot.drift, drift)]
    for name in ["prediction"] * drift.prediction.has_drifted + drift.drifted[:_MOST_DRIFTED]:
        caption = f"The share of the rows in each band of {name}, in training and here."
        pictures.append(_draw(caption, plot.drift, drift, column=name))
    return pictures


def of_influence(model: Any) -> list[str]:
    """Return the columns' influence."""
    measure = "the gain of all splits"
    if INFLUENCE in model._model.learnt:
        measure = "the rise in the held-out loss when one column is shuffled"
    return [_draw(f"Influence: each column's share of {measure}.", plot.influence, model)]


def draw_sample(rows: ReportedRows) -> tuple[FitArguments, str]:
    """Return the rows that have weight, or a sample of them and a sentence that says so."""
    if (n_rows := len(rows.kept)) <= _MOST_ROWS:
        return rows.load(rows.kept), ""
    drawn = np.sort(np.random.default_rng(0).choice(rows.kept, _MOST_ROWS, replace=False))
    return rows.load(drawn), f" The mean is over a random {_MOST_ROWS:,} of the {n_rows:,} rows."


def of_effects(
    model: Any, rows: FitArguments, names: list[Hashable] | None, positive: Any
) -> list[str]:
    """Return the partial dependence on each column in `names`, or on the most influential."""
    shares, options = model.relative_influence(), _name_options(rows)
    if names is None:
        names = [name for name in list(shares)[:_MOST_COLUMNS] if shares[name]]
    options["scale"] = "relativity" if has_relativities(model) else "raw"
    if hasattr(model, "predict_proba"):
        options["scale"] = "probability"
    elif is_regressor(model) and options["scale"] == "raw":
        options["scale"] = "response"
    if name_outputs(model._model).kind == "class" and positive in model.classes_.tolist():
        options["target"] = positive
    pictures = []
    for name in names:
        if not has_only_cells(model._model, position := model.schema_.labels.index(name)):
            grid = _find_last_week(model, rows.X, position)
            caption = f"{name}: {shares[name]:.1f}% of the influence."
            caption += "" if grid is None else " Each hour of the last week."
            draw = partial(plot.partial_dependence, grid=grid, **options)
            pictures.append(_draw(caption, draw, model, rows.X, [name]))
    return pictures


def _find_last_week(model: Any, X: Any, position: int) -> Array | None:
    """Return a grid for a time column with times of day, which a longer grid would scramble."""
    if (future := model._model.future) is None or future.column != position:
        return None
    if not isinstance(times := model._open(X).read(position, False), Times):
        return None
    known = times.microseconds[~np.isnan(times.microseconds)]
    # Midnight has two times in UTC, where the clocks change.
    if times.kind != "date" or len(np.unique(known % DAY)) <= 2 or np.ptp(known) < 7 * DAY:
        return None
    return restore_times("date", known.max() - np.arange(7 * 24)[::-1] * (DAY / 24), times.zone)


def of_contributions(model: Any, sample: FitArguments, rows: ReportedRows) -> list[str]:
    """Return the SHAP values of a `sample` and of the first row, unless the model has no splits."""
    if not model.forest_.gains(model.best_iteration_).any():
        return []
    first = rows.load(rows.kept[:1])
    known = _name_options(replace(first, sample_weight=None))
    many = "SHAP values: a dot is one column's part in one row's raw score."
    one = (
        f"The raw score of row {rows.kept[0]:,}, counting from 0, built up from its columns' parts."
    )
    return [
        _draw(many, plot.shap_summary, model, sample.X, sample_weight=sample.sample_weight),
        _draw(one, plot.waterfall, model, first.X, 0, hide_unseen=True, **known),
    ]


def of_training(model: Any) -> list[str]:
    """Return any learning curve, and the first tree."""
    pictures = []
    if not np.isnan(model.train_loss_).all():
        caption = "Learning curve: the loss after each round."
        pictures.append(_draw(caption, plot.learning_curve, model))
    caption = "The first of the trees whose values add up to the score."
    return [*pictures, _draw(caption, plot.tree, model)]


def _name_options(rows: FitArguments) -> dict[str, Any]:
    named = {name: getattr(rows, name) for name in ("sample_weight", "offset", "exposure")}
    return {name: values for name, values in named.items() if values is not None}


def _draw(caption: str, picture: Callable[..., Axes], *arguments: Any, **options: Any) -> str:
    """Return a captioned picture. Inside an `img`, SVG can run no script and load no file."""
    figure, drawing = FittingFigure(layout="constrained"), io.BytesIO()
    picture(*arguments, **options, ax=figure.add_subplot())
    with mpl.rc_context(_SVG_SETTINGS):
        figure.savefig(drawing, format="svg", dpi=2 * _PIXELS_AN_INCH, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    text, width = escape(one_line(caption)), round(_PIXELS_AN_INCH * figure.get_figwidth())
    image = f'<img alt="{text}" width="{width}" src="{source}">'
    kind = "third" if figure.get_figwidth() <= 5.5 else "half" if width <= 620 else "whole"
    return f'<figure class="{kind}">{image}<figcaption>{text}</figcaption></figure>'
