"""Chooses the page's pictures, and draws them without pyplot."""

import base64
import io
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_regressor
from sklearn.utils import _safe_indexing

from stagewise import plot
from stagewise.data.weights import read_weights
from stagewise.evaluation.confusion import ConfusionReport
from stagewise.evaluation.printing import Report
from stagewise.jit import Array
from stagewise.model.fitted import INFLUENCE, name_outputs
from stagewise.names import one_line
from stagewise.plot.canvas import FittingFigure
from stagewise.plot.text_grid import has_only_cells

_MOST_COLUMNS, _MOST_ROWS = 6, 2_000
_PIXELS_AN_INCH = 80
# Text stays text, so the reader's browser supplies the fonts for every script.
_SVG_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "stagewise"}


def of_predictions(
    model: Any, X: Any, y: Any, evaluation: Report, options: dict[str, Any]
) -> list[str]:
    """Return the confusion table and the calibration curve, where the model has them."""
    pictures = []
    if isinstance(evaluation, ConfusionReport):
        caption = "Confusion table. The diagonal holds the right answers."
        pictures.append(_draw(caption, plot.confusion, evaluation))
    if is_regressor(model) or hasattr(model, "predict_proba"):
        caption = "Calibration. Each joined point is the mean of a group of similar predictions."
        if "quantile" in model.params_:
            caption = "Calibration: the share of the rows at or below each predicted quantile."
        kind, names = name_outputs(model._model)
        for target in names[:_MOST_COLUMNS] if kind == "target" else [None]:
            pictures.append(_draw(caption, plot.calibration, model, X, y, target=target, **options))
    return pictures


def of_fit(model: Any) -> list[str]:
    """Return the learning curve and the columns' influence."""
    measure = "the gain of all splits"
    if INFLUENCE in model._model.learnt:
        measure = "the rise in the held-out loss when one column is shuffled"
    return [
        _draw("Learning curve: the loss after each round.", plot.learning_curve, model),
        _draw(f"Influence: each column's share of {measure}.", plot.influence, model),
    ]


def of_dependence(model: Any, X: Any, options: dict[str, Any]) -> list[str]:
    """Return the partial dependence on each of the most influential columns."""
    rows, sample = _rows_with_weight(model, X, options["sample_weight"]), ""
    if len(rows) > _MOST_ROWS:
        sample = f" Averaged over a random {_MOST_ROWS:,} of the {len(rows):,} rows."
        rows = np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))
        X, options = _take(X, rows), _take(options, rows)
    ranked = list(model.relative_influence().items())[:_MOST_COLUMNS]
    captions = {name: f"{name}: {share:.1f}% of the influence." for name, share in ranked if share}
    return [
        _draw(caption + sample, plot.partial_dependence, model, X, [name], **options)
        for name, caption in captions.items()
        if not has_only_cells(model._model, model.schema_.labels.index(name))
    ]


def of_contributions(model: Any, X: Any, options: dict[str, Any]) -> list[str]:
    """Return the SHAP values of many rows and of the first, unless the model has no splits."""
    if not model.forest_.gains(model.best_iteration_).any():
        return []
    known = dict(options)
    weights = known.pop("sample_weight")
    first = int(_rows_with_weight(model, X, weights)[0])
    many = "SHAP values: a dot is one column's part in one row's raw score."
    one = f"The raw score of row {first:,}, counting from 0, built up from its columns' parts."
    return [
        _draw(many, plot.shap_summary, model, X, sample_weight=weights),
        _draw(one, plot.waterfall, model, X, first, hide_unseen=True, **known),
    ]


def of_tree(model: Any) -> list[str]:
    """Return the first tree."""
    return [_draw("The first of the trees whose values add up to the score.", plot.tree, model)]


def _rows_with_weight(model: Any, X: Any, weights: Any) -> Array:
    n_rows = model._open(X).n_rows
    return np.arange(n_rows)[read_weights(weights, n_rows)[1]]


def _take(values: Any, rows: Array) -> Any:
    if isinstance(values, Mapping):
        return {name: _take(column, rows) for name, column in values.items()}
    if values is None or np.isscalar(values):
        return values
    return _safe_indexing(values.tocsr() if hasattr(values, "tocsr") else values, rows)


def _draw(caption: str, picture: Callable[..., Axes], *arguments: Any, **options: Any) -> str:
    """Return a captioned picture. Inside an `img`, SVG can run no script and load no file."""
    figure, drawing = FittingFigure(layout="constrained"), io.BytesIO()
    picture(*arguments, **options, ax=figure.add_subplot())
    with mpl.rc_context(_SVG_SETTINGS):
        figure.savefig(drawing, format="svg", dpi=2 * _PIXELS_AN_INCH, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    text, width = escape(one_line(caption)), round(_PIXELS_AN_INCH * figure.get_figwidth())
    image = f'<img alt="{text}" width="{width}" src="{source}">'
    return f"<figure>{image}<figcaption>{text}</figcaption></figure>"
