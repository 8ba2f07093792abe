"""Pictures of how well a model orders rows: ROC, precision-recall and gains curves."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier

from stagewise.evaluation.bands import Outcomes
from stagewise.evaluation.curves import Curve
from stagewise.jit import Array
from stagewise.plot.canvas import (
    COLOURS,
    GUIDE,
    INK,
    PALE,
    SHARES,
    SQUARE,
    add_legend,
    note_omission,
    open_axes,
    show_percent,
)
from stagewise.plot.outcomes import (
    DrawnClass,
    read_classes,
    read_numbers,
    require_labels_or_numbers,
    score,
)

_MOST_NAMED, _MOST_DRAWN, _MOST_POINTS = 5, 40, 1000


class _Line(NamedTuple):
    x: Array
    y: Array
    merit: float
    """What the lines are compared by."""
    note: str


def roc(
    model: Any,
    X: Any,
    y: Any,
    *,
    target: Hashable | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the share of a class that is found against the share of other rows that are flagged.

    Of two classes it draws the last, with a dot at the model's threshold. Of more, or of several
    labels, it draws each against the rest. `target` picks one. `options` are `sample_weight`,
    `n_trees` and `offset`.
    """

    def trace(curve: Curve) -> _Line:
        area = curve.auc().value
        return _Line(
            *_from_origin(curve.false_positive_rate, curve.recall), area, f"AUC {area:.3f}"
        )

    classes = _read(model, X, y, target, options, "roc")
    ax = _draw_classes(ax, classes, trace, "AUC")
    _mark_threshold(
        ax, model, classes, lambda flagged, hits, rate: ((flagged - hits) / (1 - rate), hits / rate)
    )
    ax.plot([0, 1], [0, 1], label="No skill", **GUIDE)
    ax.set(xlabel="False positive rate", ylabel="True positive rate (recall)")
    return add_legend(ax, "lower right")


def precision_recall(
    model: Any,
    X: Any,
    y: Any,
    *,
    target: Hashable | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the share of flagged rows that have a class against the share of it that is found.

    The arguments are those of `roc`.
    """

    def trace(curve: Curve) -> _Line:
        turns, mean = np.diff(curve.recall, prepend=0) > 0, curve.average_precision().value
        recall, precision = curve.recall[turns], curve.precision[turns]
        return _Line(
            np.append(0, recall), np.append(precision[0], precision), mean, f"AP {mean:.3f}"
        )

    classes = _read(model, X, y, target, options, "precision_recall")
    ax = _draw_classes(ax, classes, trace, "average precision", drawstyle="steps-pre")
    _mark_threshold(ax, model, classes, lambda flagged, hits, rate: (hits / rate, hits / flagged))
    ax.set(xlabel="Recall", ylabel="Precision")
    if len(classes) > 1:
        return add_legend(ax, "lower left")
    ax.axhline(classes[0].curve().prevalence, label="No skill", **GUIDE)
    return add_legend(ax)


def gains(
    model: Any,
    X: Any,
    y: Any,
    *,
    target: Hashable | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the share of a class, or of a total count or amount, in the rows that score highest.

    With `exposure`, rows are ordered by their predicted rate and counted by their exposure. The
    other arguments are those of `roc`.
    """
    require_labels_or_numbers(model, "gains")

    def trace(curve: Curve) -> _Line:
        gap = curve.ks().value
        return _Line(*_from_origin(curve.flagged, curve.recall), gap, f"KS {gap:.3f}")

    if is_classifier(model):
        classes, size = _read(model, X, y, target, options, "gains"), "rows"
        ax = _draw_classes(ax, classes, trace, "KS")
        _mark_threshold(ax, model, classes, lambda flagged, hits, rate: (flagged, hits / rate))
        ax.set_ylabel("Share of the class captured")
    else:
        name, outcomes = read_numbers(model, score(model, X, y, options), target)
        points, size = _accumulate(outcomes), "rows" if outcomes.exposures is None else "exposure"
        ax = _open_shares(ax)
        ax.plot(*_thin(*points), color=COLOURS[0], label=name or "Model")
        ax.set_ylabel("Share of the actual total captured")
    ax.plot([0, 1], [0, 1], label="No skill", **GUIDE)
    ax.set_xlabel(f"Share of the {size}, from the highest prediction down")
    return add_legend(ax, "lower right")


def _accumulate(outcomes: Outcomes) -> tuple[Array, Array]:
    if outcomes.actual.min() < 0 or not outcomes.actual.any():
        raise ValueError(
            "gains shows shares of a total, so y must be counts or amounts, not all 0."
        )
    places = np.unique(-outcomes.ranking, return_inverse=True)[1]
    actual = outcomes.actual * (1.0 if outcomes.weights is None else outcomes.weights)
    sizes, totals = (np.bincount(places, one).cumsum() for one in (outcomes.sizes, actual))
    return _from_origin(sizes / sizes[-1], totals / totals[-1])


def _read(
    model: Any, X: Any, y: Any, target: Hashable | None, options: dict[str, Any], picture: str
) -> list[DrawnClass]:
    """Return the classes that some of the rows have, but not all."""
    if not hasattr(model, "evaluate") or not is_classifier(model):
        raise TypeError(f"{picture} needs a classifier, with X and y.")
    classes = read_classes(model, score(model, X, y, options), target)
    if not (present := [one for one in classes if np.ptp(1 * (one.rows.truth == one.position))]):
        raise ValueError(f"{picture} needs rows that have the class and rows that lack it.")
    return present


def _open_shares(ax: Axes | None) -> Axes:
    ax = open_axes(ax, SQUARE, grid="xy")
    ax.set(xlim=SHARES, ylim=SHARES)
    return show_percent(ax, "xy")


def _draw_classes(
    ax: Axes | None,
    classes: list[DrawnClass],
    trace: Callable[[Curve], _Line],
    merit: str,
    **style: Any,
) -> Axes:
    """Draw a line for each class. Of many, name only the worst."""
    ax, lines = _open_shares(ax), []
    for one in classes:
        line = trace(one.curve())
        lines.append((one.name, _Line(*_thin(line.x, line.y), line.merit, line.note)))
    if len(lines) > _MOST_NAMED:
        lines.sort(key=lambda pair: pair[1].merit)
        drawn = f"{_MOST_DRAWN} of " * (len(lines) > _MOST_DRAWN)
        note_omission(
            ax, f"{drawn}{len(lines):,} curves; the {_MOST_NAMED} of lowest {merit} are named"
        )
    for (name, line), colour in zip(lines[:_MOST_NAMED], COLOURS, strict=False):
        ax.plot(line.x, line.y, color=colour, label=f"{name}: {line.note}", **style)
    for _, line in lines[_MOST_NAMED:_MOST_DRAWN]:
        ax.plot(line.x, line.y, color=PALE, linewidth=0.7, zorder=1, **style)
    return ax


def _mark_threshold(
    ax: Axes,
    model: Any,
    classes: list[DrawnClass],
    place: Callable[[float, float, float], tuple[float, float]],
) -> None:
    """Mark what `predict` does. `place` takes the shares flagged, rightly flagged and positive."""
    if model.threshold_ is None:
        return
    [(_, rows, position)] = classes
    chosen, members = rows.chosen == position, rows.truth == position
    flagged, hits, rate = (
        float(np.average(one, weights=rows.weights)) for one in (chosen, chosen & members, members)
    )
    if flagged:
        label = f"Threshold {model.threshold_:.3g}"
        ax.plot(*place(flagged, hits, rate), "o", color=INK, markersize=6, label=label)


def _from_origin(x: Array, y: Array) -> tuple[Array, Array]:
    return np.append(0, x), np.append(0, y)


def _thin(x: Array, y: Array) -> tuple[Array, Array]:
    """Keep points that are evenly spaced along a long curve."""
    if len(x) <= _MOST_POINTS:
        return x, y
    lengths = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
    kept = np.unique(lengths.searchsorted(np.linspace(0, lengths[-1], _MOST_POINTS)))
    return x[kept], y[kept]
