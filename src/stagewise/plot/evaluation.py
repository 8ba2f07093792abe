"""Pictures of predictions against targets: the confusion matrix and the calibration curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from sklearn.base import is_classifier, is_regressor

from stagewise.data.targets import as_columns, as_labels, as_numbers
from stagewise.data.weights import read_weights
from stagewise.evaluation.confusion import ConfusionReport, encode_together
from stagewise.inspection.data import require_count
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs
from stagewise.names import display_width, shorten
from stagewise.plot.canvas import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    SEQUENTIAL,
    literal,
    note_omission,
    open_axes,
)

_SLANT: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
_SIZE, _SHARES = (5.0, 4.8), (-0.02, 1.02)
_MOST_CURVES, _MOST_POINTS = 5, 1000


def confusion(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    top: int = 30,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw predicted classes against true ones, for the `top` commonest.

    `model` is a classifier, whose `evaluate` is given `X`, `y` and any `options`. It may instead be
    a result of `evaluate` or `confusion_report`, alone.
    """
    require_count("top", top, 1)
    report = _find_report(model, X, y, options)
    shown = report.commonest(top)
    counts = report.sparse_table[shown][:, shown].toarray()
    totals = report.sparse_table.sum(axis=0)[shown]
    shares = counts / np.where(totals > 0, totals, 1)
    names = shorten([report.classes[at] for at in shown], 28)
    texts = [[_spell_count(count) for count in row] for row in counts.tolist()]
    digits = max(len(text) for row in texts for text in row)
    longest = max(map(display_width, names))
    side = max(2.8, len(names) * max(0.26, 0.085 * digits))
    is_slanted, margin = 0.09 * longest > side / len(names), 0.08 * longest
    ax = open_axes(ax, (side + margin + 1.7, side + 0.7 * margin * is_slanted + 0.9))
    image = ax.imshow(shares, cmap=SEQUENTIAL, vmin=0, vmax=1, interpolation="none")
    _write_counts(ax, texts, counts, shares)
    ax.set_xticks(range(len(names)), names, **literal(*names), **(_SLANT if is_slanted else {}))
    ax.set_yticks(range(len(names)), names, **literal(*names))
    ax.set(xlabel="Reference", ylabel="Prediction")
    ax.tick_params(length=0)
    ax.spines[:].set(visible=True, color=GREY)
    scale = ax.inset_axes((1 + 0.12 / side, 0, 0.14 / side, 1))
    ax.figure.colorbar(image, scale, format=PercentFormatter(1), label="Share of reference class")
    scale.spines[:].set_color(GREY)
    if len(shown) < len(report.classes):
        note_omission(ax, f"The {top} commonest of {len(report.classes):,} classes")
    return ax


def _find_report(model: Any, X: Any, y: Any, options: dict[str, Any]) -> ConfusionReport:
    if isinstance(model, ConfusionReport):
        if X is not None or y is not None or options:
            raise TypeError("A confusion report is already counted. Pass it without X or y.")
        return model
    if not hasattr(model, "evaluate") or not is_classifier(model) or X is None or y is None:
        raise TypeError("confusion needs a classifier with X and y, or a confusion report.")
    if not isinstance(report := model.evaluate(X, y, **options), ConfusionReport):
        raise TypeError("Each label has its own table. Pass one of `evaluate(X, y).by_output`.")
    return report


def _spell_count(count: float) -> str:
    return f"{count:,.0f}" if 100 <= count < 1e9 else f"{count:.3g}"


def _write_counts(ax: Axes, texts: list[list[str]], counts: Array, shares: Array) -> None:
    is_crowded = len(counts) > 6
    style: dict[str, Any] = {"ha": "center", "va": "center", "in_layout": False}
    style["fontsize"] = "small" if is_crowded else "medium"
    for (row, column), share in np.ndenumerate(shares):
        if counts[row, column] or not is_crowded:
            ax.text(column, row, texts[row][column], color="white" if share > 0.6 else INK, **style)


def calibration(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    bins: int = 10,
    target: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the mean outcome against the mean prediction, in `bins` groups of equal weight.

    Two classes get a curve for the last, up to five get one each, and more get one for the
    predicted class. Of several labels the first five are drawn, and of several targets the first,
    unless `target` picks one. Quantiles show the share of rows at or below them instead. `options`
    are `n_trees`, `offset` and `exposure`.
    """
    require_count("bins", bins, 1)
    if not is_regressor(model) and not hasattr(model, "predict_proba"):
        raise ValueError(
            "Calibration needs probabilities or predicted numbers, which this model's loss does "
            "not give." + " Fit with loss='log_loss'." * is_classifier(model)
        )
    predictions = (model.predict_proba if is_classifier(model) else model.predict)(X, **options)
    weights, rows = read_weights(sample_weight, len(predictions))
    weights = np.ones(len(predictions)) if weights is None else weights / weights.max()
    (kind, names), targets = name_outputs(model._model), as_columns(y, len(predictions))
    model._target.require_form(targets, y)
    if target is not None and (kind not in ("label", "target") or target not in names):
        raise ValueError(f"target={target!r} is not one of several targets or labels of the model.")
    chosen = range(len(names))[:_MOST_CURVES] if target is None else [names.index(target)]
    ax = open_axes(ax, _SIZE, grid="xy")
    if "quantile" in model.params_:
        observed = as_numbers("y", targets, predictions.shape[:1])[rows, None]
        below = observed <= predictions.reshape(len(predictions), -1)[rows]
        levels = np.atleast_1d(model.params_["quantile"])
        order, shares = np.argsort(levels), np.average(below, 0, weights)
        ax.plot(levels[order], shares[order], "o-", color=BLUE, markersize=5, label="Observed")
        ax.set(xlabel="Quantile", ylabel="Share at or below it", xlim=_SHARES, ylim=_SHARES)
        return _add_ideal(ax, 0.5)
    if is_classifier(model):
        if kind == "label":
            hits, short = targets[rows] == model._model.classes[1], shorten(names, 24)
            curves = {f"Label {short[at]}": (predictions[rows, at], hits[:, at]) for at in chosen}
        else:
            labels = as_labels(targets, len(predictions))[rows]
            curves = _class_curves(model.classes_, predictions[rows], labels)
        ax.set(xlabel="Predicted probability", ylabel="Observed share", xlim=_SHARES, ylim=_SHARES)
    else:
        cells = (rows, chosen[0]) if names else rows
        pairs = predictions[cells], as_numbers("y", targets, predictions.shape)[cells]
        curves = {"Mean of each bin": pairs}
        _scatter(ax, *pairs)
        if names:
            [title] = shorten([names[chosen[0]]], 40)
            ax.set_title(title, **literal(title))
    for (label, pairs), colour in zip(curves.items(), COLOURS, strict=False):
        predicted, observed = _bin_means(*pairs, weights, bins)
        ax.plot(predicted, observed, "o-", color=colour, markersize=5, label=label)
    return _add_ideal(ax, predicted[0])


def _add_ideal(ax: Axes, anchor: float) -> Axes:
    """Draw the diagonal and the legend. The `anchor` counts towards the limits of the axes."""
    point = anchor, anchor
    ax.axline(point, slope=1, color=GREY, linestyle="--", linewidth=1, label="Ideal", zorder=1)
    legend = ax.legend(loc="upper left", fontsize="small", edgecolor="none")
    for text in legend.get_texts():
        text.set(**literal(text.get_text()))
    return ax


def _class_curves(
    classes: Array, probabilities: Array, labels: Array
) -> dict[str, tuple[Array, Array]]:
    """Return, for each curve, every row's probability of an event and whether it happened."""
    _, (known, actual) = encode_together({"the model": classes, "y": labels})
    if len(classes) > _MOST_CURVES:
        is_right = known[probabilities.argmax(axis=1)] == actual
        return {"The predicted class": (probabilities.max(axis=1), is_right)}
    names, drawn = shorten(classes, 24), [1] if len(classes) == 2 else range(len(classes))
    return {f"Class {names[at]}": (probabilities[:, at], actual == known[at]) for at in drawn}


def _scatter(ax: Axes, predicted: Array, observed: Array) -> None:
    some = np.random.default_rng(0).permutation(len(predicted))[:_MOST_POINTS]
    label = "Rows" if len(some) == len(predicted) else f"{len(some):,} of {len(predicted):,} rows"
    ax.scatter(predicted[some], observed[some], 9, BLUE, alpha=0.2, linewidths=0, label=label)
    ax.set(xlabel="Predicted", ylabel="Observed")


def _bin_means(predicted: Array, observed: Array, weights: Array, bins: int) -> list[Array]:
    """Return both means in each bin that has rows. Equal predictions share a bin."""
    shares = np.arange(1, bins) / bins
    edges = np.quantile(predicted, shares, weights=weights, method="inverted_cdf")
    members = np.searchsorted(edges, predicted)
    totals = np.bincount(members, weights)
    sums = (np.bincount(members, weights * values) for values in (predicted, observed))
    return [summed[totals > 0] / totals[totals > 0] for summed in sums]
