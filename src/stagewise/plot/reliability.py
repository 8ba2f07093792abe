"""Predictions against what was observed, in bins."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier

from stagewise.data.targets import as_labels, as_numbers
from stagewise.data.weights import read_weights
from stagewise.evaluation.inputs import encode_together
from stagewise.inspection.study import require_count
from stagewise.jit import Array
from stagewise.names import shorten
from stagewise.plot.canvas import BLUE, COLOURS, GREY, literal, open_axes

_SIZE = (5.0, 4.8)
_MOST_CURVES, _MOST_POINTS = 5, 1000


def calibration(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    bins: int = 10,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the mean outcome against the mean prediction, in `bins` groups of equal weight.

    Two classes get a curve for the last, up to five get one each, and more get one for the
    predicted class. A regressor gets one for its target. `options` are `n_trees` and `offset`.
    """
    require_count("bins", bins, 1)
    if is_classifier(model) and not hasattr(model, "predict_proba"):
        raise ValueError(
            "Calibration needs probabilities, which this model's loss does not give. "
            "Fit with loss='log_loss'."
        )
    said = (model.predict_proba if is_classifier(model) else model.predict)(X, **options)
    weights, rows = read_weights(sample_weight, len(said))
    weights = np.ones(len(said)) if weights is None else weights / weights.max()
    if is_classifier(model):
        curves = _class_curves(model.classes_, said[rows], as_labels(y, len(said))[rows])
        ax = open_axes(ax, _SIZE, grid="xy")
        ax.set(xlabel="Predicted probability", ylabel="Observed share")
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    else:
        curves = {"Mean of each bin": (said[rows], as_numbers("y", y, said.shape)[rows])}
        ax = open_axes(ax, _SIZE, grid="xy")
        _scatter(ax, *curves["Mean of each bin"])
    for (label, pairs), colour in zip(curves.items(), COLOURS, strict=False):
        predicted, observed = _bin_means(*pairs, weights, bins)
        ax.plot(predicted, observed, "o-", color=colour, markersize=5, label=label)
    # The point that fixes the line counts towards the limits, so it lies among the data.
    anchor = (predicted[0], predicted[0])
    ax.axline(anchor, slope=1, color=GREY, linestyle="--", linewidth=1, label="Ideal", zorder=1)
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
