"""Predictions against what was observed, in bins."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier, is_regressor

from stagewise.data.targets import as_columns, as_labels, as_numbers
from stagewise.data.weights import read_weights
from stagewise.evaluation.inputs import encode_together
from stagewise.inspection.study import require_count
from stagewise.jit import Array
from stagewise.model.outputs import name_outputs
from stagewise.names import shorten
from stagewise.plot.canvas import BLUE, COLOURS, GREY, literal, open_axes

_SIZE, _SHARES = (5.0, 4.8), (-0.02, 1.02)
_MOST_CURVES, _MOST_POINTS = 5, 1000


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
    said = (model.predict_proba if is_classifier(model) else model.predict)(X, **options)
    weights, rows = read_weights(sample_weight, len(said))
    weights = np.ones(len(said)) if weights is None else weights / weights.max()
    (kind, names), truths = name_outputs(model._model), as_columns(y, len(said))
    model._target.require_form(truths, y)
    if target is not None and (kind not in ("label", "target") or target not in names):
        raise ValueError(f"target={target!r} is not one of several targets or labels of the model.")
    chosen = range(len(names))[:_MOST_CURVES] if target is None else [names.index(target)]
    ax = open_axes(ax, _SIZE, grid="xy")
    if "quantile" in model.params_:
        below = (
            as_numbers("y", truths, said.shape[:1])[rows, None] <= said.reshape(len(said), -1)[rows]
        )
        return _draw_quantiles(ax, np.atleast_1d(model.params_["quantile"]), below, weights)
    if is_classifier(model):
        if kind == "label":
            applies, short = truths[rows] == model._model.classes[1], shorten(names, 24)
            curves = {f"Label {short[at]}": (said[rows, at], applies[:, at]) for at in chosen}
        else:
            curves = _class_curves(model.classes_, said[rows], as_labels(truths, len(said))[rows])
        ax.set(xlabel="Predicted probability", ylabel="Observed share", xlim=_SHARES, ylim=_SHARES)
    else:
        own = (rows, chosen[0]) if names else rows
        curves = {"Mean of each bin": (said[own], as_numbers("y", truths, said.shape)[own])}
        _scatter(ax, *curves["Mean of each bin"])
        if names:
            [title] = shorten([names[chosen[0]]], 40)
            ax.set_title(title, **literal(title))
    for (label, pairs), colour in zip(curves.items(), COLOURS, strict=False):
        predicted, observed = _bin_means(*pairs, weights, bins)
        ax.plot(predicted, observed, "o-", color=colour, markersize=5, label=label)
    return _add_ideal(ax, predicted[0])


def _draw_quantiles(ax: Axes, levels: Array, below: Array, weights: Array) -> Axes:
    order, shares = np.argsort(levels), np.average(below, 0, weights)
    ax.plot(levels[order], shares[order], "o-", color=BLUE, markersize=5, label="Observed")
    ax.set(xlabel="Quantile", ylabel="Share at or below it", xlim=_SHARES, ylim=_SHARES)
    return _add_ideal(ax, 0.5)


def _add_ideal(ax: Axes, anchor: float) -> Axes:
    """Draw the diagonal and the legend. The `anchor` counts towards the limits of the axes."""
    ax.axline(
        (anchor, anchor), slope=1, color=GREY, linestyle="--", linewidth=1, label="Ideal", zorder=1
    )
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
    edges = np.quantile(
        predicted, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf"
    )
    members = np.searchsorted(edges, predicted)
    totals = np.bincount(members, weights)
    sums = (np.bincount(members, weights * values) for values in (predicted, observed))
    return [own[totals > 0] / totals[totals > 0] for own in sums]
