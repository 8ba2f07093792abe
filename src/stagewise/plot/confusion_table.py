"""A picture of the confusion table."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from sklearn.base import is_classifier

from stagewise.evaluation.confusion import ConfusionReport
from stagewise.inspection.data import require_count
from stagewise.jit import Array
from stagewise.names import display_width, shorten
from stagewise.plot.canvas import (
    GREY,
    INK,
    SEQUENTIAL,
    SLANT,
    literal,
    note_omission,
    open_axes,
)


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
    ax.set_xticks(range(len(names)), names, **literal(*names), **(SLANT if is_slanted else {}))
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
