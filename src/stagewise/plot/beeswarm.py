"""Many rows' SHAP values, as a swarm of dots for each column."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from stagewise.inspection.study import Study, require_count
from stagewise.jit import Array
from stagewise.names import shorten
from stagewise.plot.canvas import (
    BLUE,
    GREY,
    ORANGE,
    PINK,
    SIZE,
    literal,
    name_lines,
    note_omission,
    open_axes,
)
from stagewise.plot.outputs import choose_output

_MOST_ROWS, _MOST_CELLS, _BINS = 1_000, 16_000_000, 100
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("ranks", [BLUE, PINK, ORANGE])


def shap_summary(
    model: Any,
    X: Any,
    *,
    ax: Axes | None = None,
    target: Hashable | None = None,
    top: int = 15,
    background: Any = None,
    n_trees: int | None = None,
    sample_weight: Any = None,
    max_rows: int | str | None = "auto",
) -> Axes:
    """Draw each row's SHAP value in the `top` columns, coloured by the rank of the column's value.

    Among several outputs, `target` picks one; by default it is the one with the largest values.
    Beyond `max_rows` rows, a fixed random sample stands in. "auto" is 1,000, or fewer for a very
    wide table. `background` is as in `shap_values`.
    """
    require_count("top", top, 1)
    whole = model._study(X, model._count_rounds(n_trees), sample_weight)
    if max_rows == "auto":
        row_cells = model.n_features_in_ * model.forest_.n_outputs
        max_rows = max(2, min(_MOST_ROWS, _MOST_CELLS // row_cells))
    study = whole.sampled(max_rows)
    values = model._explain_sample(study, background)
    sizes = np.average(np.abs(values), axis=0, weights=study.weights)
    output, scale = choose_output(model, target, sizes.sum(axis=0))
    values, sizes = values[..., output], sizes[:, output]
    columns = np.argsort(-sizes, kind="stable")[: min(top, max(1, np.count_nonzero(sizes)))]

    ax = open_axes(ax, (SIZE[0], 1.4 + 0.32 * max(len(columns), 6)), grid="y")
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    _draw_dots(ax, values[:, columns].T, np.array([_rank(study, column) for column in columns]))
    name_lines(ax, shorten([model.schema_.labels[column] for column in columns]))
    ax.spines["left"].set_visible(False)
    ax.set_xlabel(f"SHAP value\n({scale})", **literal(scale))
    _list_sizes(ax, sizes[columns])
    notes = [f"{len(columns):,} of {len(sizes):,} columns"] * (len(columns) < len(sizes))
    notes += [f"{len(values):,} of {whole.table.n_rows:,} rows"] * (
        len(values) < whole.table.n_rows
    )
    note_omission(ax, ", ".join(notes))
    return ax


def _rank(study: Study, position: int) -> Array:
    """Place each row's value from 0 to 1 among the others, or give NaN if it has no order."""
    ranks = np.full(study.table.n_rows, np.nan)
    if study.model.schema.column(position).is_ordinal:
        column = study.table.column(position, slice(None))
        present = ~(np.ma.getmaskarray(column) | np.isnan(np.asarray(column)))
        own = np.asarray(column)[present]
        _, places, counts = np.unique(own, return_inverse=True, return_counts=True)
        middles = np.cumsum(counts) - counts / 2
        is_varied = len(middles) > 1
        ranks[present] = (middles[places] - middles[0]) / np.ptp(middles) if is_varied else 0.5
    return ranks


def _draw_dots(ax: Axes, values: Array, ranks: Array) -> None:
    bins = np.floor((values - values.min()) / (np.ptp(values) or 1.0) * _BINS)
    heights = np.array([line + _pile(own) for line, own in enumerate(bins)])
    colours = _LOW_TO_HIGH.with_extremes(bad="#a8a8a8")
    # As one image, thousands of dots do not swell an SVG or PDF file.
    style: dict[str, Any] = {"s": 9, "linewidths": 0, "rasterized": True, "plotnonfinite": True}
    dots = ax.scatter(values, heights, c=ranks, cmap=colours, vmin=0, vmax=1, zorder=2, **style)
    bar = ax.figure.colorbar(dots, ax=ax, ticks=[0, 1], aspect=40, pad=0.02)
    bar.set_ticklabels(["Low", "High"])
    bar.set_label("Value (grey: a level or missing)", fontsize="small", labelpad=-16)
    bar.ax.tick_params(length=0, labelsize="small")
    bar.ax.spines[:].set_visible(False)


def _pile(bins: Array) -> Array:
    """Return heights that stack the dots of each bin on both sides of their line."""
    # Shuffled, so that a table sorted by some column does not draw stripes.
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    places = np.empty(len(bins))
    places[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    steps = np.ceil(places / 2) * np.where(places % 2, 1, -1)
    return 0.38 * steps / max(steps.max(), 4)


def _list_sizes(ax: Axes, sizes: Array) -> None:
    side = ax.secondary_yaxis("right")
    side.set_yticks(range(len(sizes)), [f"{size:.3g}" for size in sizes])
    side.set_ylabel("Mean absolute SHAP value", color=GREY, fontsize="small")
    side.tick_params(length=0, labelcolor=GREY, labelsize="small")
    side.spines[:].set_visible(False)
