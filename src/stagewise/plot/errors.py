"""Pictures of how near predictions come: calibration, residuals and the spread of the scores."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import logit
from sklearn.base import is_classifier, is_regressor

from stagewise.estimators.arguments import FitArguments
from stagewise.evaluation.bands import N_BANDS, Outcomes, assign_bands
from stagewise.evaluation.class_metrics import ClassificationRows
from stagewise.inspection.data import require_count
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs
from stagewise.plot.canvas import (
    BLUE,
    COLOURS,
    GUIDE,
    INK,
    ORANGE,
    SHARES,
    SQUARE,
    add_legend,
    literal,
    open_axes,
    show_percent,
)
from stagewise.plot.outcomes import read_classes, read_numbers, require_labels_or_numbers, score

_MOST_CURVES, _MOST_POINTS, _BARS = 5, 1000, 40
_CROWDED = 6
"""The ratio of the last bin's mean to the middle one's, from which the axes show square roots."""
_PERCENTS = np.array([1e-6, 1e-4, 0.01, 0.1, 1, 3, 10, 25, 50, 75, 90, 97, 99, 99.9, 99.99])


def calibration(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    bins: int = N_BANDS,
    target: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the mean outcome against the mean prediction, in `bins` groups of equal weight.

    Two classes get a curve for the last, up to five get one each, and more get one for the
    predicted class. Of several labels the first five are drawn, and of several targets the first,
    unless `target` picks one. With `exposure` both are rates. Quantiles show the share of rows at
    or below them instead. `options` are `n_trees`, `offset` and `exposure`.
    """
    require_count("bins", bins, 1)
    if not is_regressor(model) and not hasattr(model, "predict_proba"):
        raise ValueError(
            "Calibration needs probabilities or predicted numbers, which this model's loss does "
            "not give." + " Fit with loss='log_loss'." * is_classifier(model)
        )
    scored = score(model, X, y, options | {"sample_weight": sample_weight})
    if "quantile" in model.params_:
        return _draw_quantiles(ax, model, scored)
    if is_classifier(model):
        curves = _list_class_curves(model, scored, target)
        ax = show_percent(open_axes(ax, SQUARE, grid="xy"), "xy")
        ax.set(xlabel="Predicted probability", ylabel="Observed share")
    else:
        name, outcomes = read_numbers(model, scored, target)
        curves, ax = {"Mean of each bin": outcomes}, _open_titled(ax, name, SQUARE)
        rate = " rate" * (outcomes.exposures is not None)
        ax.set(xlabel=f"Predicted{rate}", ylabel=f"Observed{rate}")
    for (label, outcomes), colour in zip(curves.items(), COLOURS, strict=False):
        _draw_bins(ax, outcomes, bins, colour, label)
    if len(curves) == 1:
        _add_intervals(ax, outcomes, bins)
    middles = np.asarray(ax.lines[-1].get_xdata())
    if is_classifier(model):
        _scale_to_shares(ax, middles)
    elif not model._loss.link.is_log_mean:  # Single counts and amounts would dwarf their means.
        _scatter(ax, outcomes.expected, outcomes.actual)
    return _add_ideal(ax, middles[0])


def _open_titled(ax: Axes | None, title: str, size: tuple[float, float]) -> Axes:
    ax = open_axes(ax, size, grid="xy")
    if title:
        ax.set_title(title, **literal(title))
    return ax


def _draw_quantiles(ax: Axes | None, model: Any, scored: FitArguments) -> Axes:
    sample = model._read_sample(scored)[0]
    below = sample.targets <= model._loss.predict(sample.scores)
    levels, shares = np.atleast_1d(model.params_["quantile"]), np.average(below, 1, sample.weights)
    ax, order = open_axes(ax, SQUARE, grid="xy"), np.argsort(levels)
    ax.plot(levels[order], shares[order], "o-", color=BLUE, markersize=5, label="Observed")
    ax.set(xlabel="Quantile", ylabel="Share at or below it", xlim=SHARES, ylim=SHARES)
    return _add_ideal(ax, 0.5)


def _list_class_curves(model: Any, scored: FitArguments, target: Any) -> dict[str, Outcomes]:
    classes = read_classes(model, scored, target)
    if len(classes) > _MOST_CURVES and not model._model.n_targets:
        return {"The predicted class": _of_predicted_class(classes[0].rows)}
    return {one.name: one.outcomes() for one in classes[:_MOST_CURVES]}


def _of_predicted_class(rows: ClassificationRows) -> Outcomes:
    values = rows.scores.max(axis=0) if rows.probabilities is None else rows.probabilities.max(1)
    return Outcomes(rows.chosen == rows.truth, values, values, rows.weights)


def _draw_bins(ax: Axes, outcomes: Outcomes, bins: int, colour: str, label: str) -> None:
    totals = outcomes.total_by_band(bins)
    predicted, observed = (totals[name] / totals["weight"] for name in ("expected", "actual"))
    ax.plot(predicted, observed, "o-", color=colour, markersize=5, label=label)


def _add_intervals(ax: Axes, outcomes: Outcomes, bins: int, is_centred: bool = False) -> None:
    """Give a bar to each point that `_draw_bins` has just drawn."""
    bands, line = assign_bands(outcomes.ranking, outcomes.sizes, bins), ax.lines[-1]
    places = np.asarray(line.get_xdata())
    ends = [outcomes.take(bands == band).actual_interval(is_centred) for band in range(len(places))]
    ax.vlines(
        places, *np.transpose(ends), color=line.get_color(), linewidth=1, label="95% interval"
    )


def _scale_to_shares(ax: Axes, middles: Array) -> None:
    """Give both axes the range of what is drawn, and spread out the bins of a rare class."""
    points = ax.dataLim.get_points()
    low, high = float(points.min()), float(points.max())
    margin = 0.04 * (high - low or high or 1.0)
    limits = low - margin, high + margin
    if middles.max() > _CROWDED * np.median(middles):
        roots = lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)
        ticks = MaxNLocator(4, steps=[1, 2, 5]).tick_values(0, high)
        ticks = [0, ticks[1] / 10, ticks[1] * 0.4, *ticks[1:]]
        limits = -4e-4 * high, 1.08 * high
        for axis in "xy":
            getattr(ax, f"set_{axis}scale")("function", functions=roots)
            getattr(ax, f"set_{axis}ticks")(ticks)
        show_percent(ax, "xy").set_xlabel(f"{ax.get_xlabel()} (square-root scales)")
    ax.set(xlim=limits, ylim=limits)


def _add_ideal(ax: Axes, anchor: float) -> Axes:
    """Draw the diagonal and the legend. The `anchor` counts towards the limits of the axes."""
    if ax.get_xscale() == "linear":
        ax.axline((anchor, anchor), slope=1, label="Ideal", **GUIDE)
    else:
        ax.plot(ax.get_xlim(), ax.get_xlim(), label="Ideal", **GUIDE)
    return add_legend(ax, "upper left")


def _scatter(ax: Axes, x: Array, y: Array) -> None:
    some = np.random.default_rng(0).permutation(len(x))[:_MOST_POINTS]
    label = "Rows" if len(some) == len(x) else f"{len(some):,} of {len(x):,} rows"
    ax.scatter(x[some], y[some], 9, BLUE, alpha=0.3, linewidths=0, label=label)


def residuals(
    model: Any,
    X: Any,
    y: Any,
    *,
    target: Hashable | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw a regressor's errors against its predictions, with their mean in each of ten bins.

    Under a log link they are Pearson residuals, whose spread should not grow with the prediction.
    Of several targets or quantiles the first is drawn, unless `target` picks one. `options` are
    `sample_weight`, `n_trees`, `offset` and `exposure`.
    """
    if not hasattr(model, "evaluate") or not is_regressor(model):
        raise TypeError("residuals needs a regressor. For a classifier, draw calibration.")
    name, found = read_numbers(model, score(model, X, y, options), target)
    errors, label = found.actual - found.expected, "Observed less predicted"
    if power := model._loss.variance_power * model._loss.link.is_log_mean:
        errors, label = errors / found.expected ** (power / 2), "Pearson residual"
    ax = _open_titled(ax, name, SQUARE)
    _scatter(ax, found.expected, errors)
    outcomes = Outcomes(errors, found.expected, found.expected, found.weights)
    _draw_bins(ax, outcomes, N_BANDS, ORANGE, "Mean of each bin")
    _add_intervals(ax, outcomes, N_BANDS, is_centred=True)
    ax.axhline(0, **GUIDE)
    ax.set(xlabel="Predicted", ylabel=label)
    return add_legend(ax)


def score_distribution(
    model: Any,
    X: Any,
    y: Any,
    *,
    target: Hashable | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw histograms of a class's probability, in the rows that have it and in the others.

    Of more than two classes, it is that of the predicted class, in right and wrong answers, unless
    `target` picks a class. A regressor has its predictions beside its targets, or under a log link
    alone. `options` are `sample_weight`, `n_trees`, `offset` and `exposure`.
    """
    require_labels_or_numbers(model, "score_distribution")
    scored = score(model, X, y, options)
    if is_regressor(model):
        return _draw_numbers(ax, *read_numbers(model, scored, target), model._loss.link.is_log_mean)
    classes, has_probabilities = read_classes(model, scored, target), model._loss.has_probabilities
    subject, outcomes = classes[0].name, classes[0].outcomes()
    names, subject = ("Other rows", subject), subject[0].lower() + subject[1:]
    if len(classes) > 1 and name_outputs(model._model).kind == "class":
        names, subject = ("Wrong answers", "Right answers"), "the predicted class"
        outcomes = _of_predicted_class(classes[0].rows)
    values = _to_log_odds(outcomes.expected) if has_probabilities else outcomes.ranking
    ax, sides = open_axes(ax, SQUARE, grid="y"), (~outcomes.actual, outcomes.actual)
    _draw_histograms(ax, values, outcomes.weights, dict(zip(names, sides, strict=True)))
    if model.threshold_ is not None and 0 < model.threshold_ < 1:
        place = logit(model.threshold_) * (1 if classes[0].position else -1)
        ax.axvline(place, color=INK, linestyle=":", label=f"Threshold {model.threshold_:.3g}")
    if has_probabilities:
        _label_log_odds(ax)
    label = f"{'Probability' if has_probabilities else 'Score'} of {subject}"
    ax.set_xlabel(label + " (log-odds scale)" * has_probabilities, **literal(label))
    return add_legend(ax, "upper right")


def _to_log_odds(probabilities: Array) -> Array:
    return logit(probabilities.clip(1e-9, 1 - 1e-9))


def _label_log_odds(ax: Axes) -> None:
    """Put ticks at round probabilities, far enough apart to read."""
    (low, high), ticks = ax.get_xlim(), list[float]()
    evenly = np.asarray(MaxNLocator(5).tick_values(*100 / (1 + np.exp([-low, -high]))))
    for percent in _PERCENTS if high - low > 3 else evenly[(evenly > 0) & (evenly < 100)]:
        place = logit(percent / 100)
        if low <= place <= high and (
            not ticks or place - logit(ticks[-1] / 100) > (high - low) / 9
        ):
            ticks.append(percent)
    ax.set_xticks(logit(np.array(ticks) / 100), [f"{percent:g}%" for percent in ticks])


def _draw_numbers(ax: Axes | None, name: str, outcomes: Outcomes, is_alone: bool) -> Axes:
    ax, n_rows = _open_titled(ax, name, SQUARE), len(outcomes.actual)
    if is_alone:
        rates = outcomes.expected / (1.0 if outcomes.exposures is None else outcomes.exposures)
        _draw_histograms(ax, rates, outcomes.sizes, {"Predicted": np.ones(n_rows, bool)})
        rate, size = ("", "rows") if outcomes.exposures is None else (" rate", "exposure")
        ax.set(xlabel=f"Predicted{rate}", ylabel=f"Share of the {size}")
        return ax
    values, is_first = np.append(outcomes.expected, outcomes.actual), np.arange(2 * n_rows) < n_rows
    weights = None if outcomes.weights is None else np.tile(outcomes.weights, 2)
    _draw_histograms(ax, values, weights, {"Predicted": is_first, "Observed": ~is_first})
    ax.set(xlabel="Value", ylabel="Share of the rows")
    return add_legend(ax, "upper right")


def _draw_histograms(
    ax: Axes, values: Array, weights: Array | None, groups: dict[str, Array]
) -> None:
    """Give each group's bars a total of one. The end bars also hold the few values beyond them."""
    groups = {name: rows for name, rows in groups.items() if rows.any()}
    ends = np.array([np.quantile(values[rows], [0.002, 0.998]) for rows in groups.values()])
    low, high = ends.min(), ends.max()
    spare = 0.0 if high - low > 1e-9 * abs(high) else 0.5 * max(abs(high), 1e-9)
    n_bars = int(np.clip(2 * min(rows.sum() for rows in groups.values()) ** 0.45, 10, _BARS))
    edges = np.linspace(low - spare, high + spare, n_bars + 1)
    for (name, rows), colour in zip(groups.items(), COLOURS, strict=False):
        some = None if weights is None else weights[rows]
        heights = np.histogram(values[rows].clip(low, high), edges, weights=some)[0]
        style: dict[str, Any] = {"facecolor": (colour, 0.3), "edgecolor": colour, "linewidth": 1.2}
        ax.stairs(heights / heights.sum(), edges, fill=True, label=name, **style)
    show_percent(ax, "y").set(ylabel="Share of each group", ylim=(0, 1.25 * ax.get_ylim()[1]))
