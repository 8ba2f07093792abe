"""Pictures of a fit: the loss after each round, and each column's relative influence."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from stagewise.inspection.data import require_count
from stagewise.model.fitted import SCORING
from stagewise.names import shorten
from stagewise.plot.canvas import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    SIZE,
    literal,
    name_lines,
    note_omission,
    open_axes,
)


def learning_curve(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the training loss, with any held-out loss and its best round, as `gbm.perf` does.

    If `scoring` chose that round, its held-out value is drawn against a second axis.
    """
    check_is_fitted(model)
    if np.isnan(model.train_loss_).all():
        raise ValueError("An imported model has no learning curve: its file records no losses.")
    ax = open_axes(ax, grid="y")
    for label, losses, colour in (
        ("Training", model.train_loss_, GREY),
        ("Cross-validation", model.cv_loss_, BLUE),
        ("Validation", model.validation_loss_, ORANGE),
    ):
        if losses is not None:
            rounds, marker = np.arange(1, len(losses) + 1), "o" if len(losses) <= 20 else ""
            ax.plot(rounds, losses, color=colour, label=label, marker=marker, markersize=4)
    # Without held-out rows no round is known to be best, and the last is merely the one in use.
    if model.cv_loss_ is not None or model.validation_loss_ is not None:
        best = model.best_iteration_
        ax.axvline(best, color=INK, linestyle="--", linewidth=1, label=f"Best round: {best:,}")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5], min_n_ticks=1))
    ax.set(xlabel="Round", ylabel=f"Mean loss ({model.params_['loss']})")
    ax.legend(loc="best", edgecolor="none")
    scores = model.validation_score_ if model.cv_score_ is None else model.cv_score_
    if scores is not None:
        right, [name] = ax.twinx(), shorten([model.params_[SCORING]])
        right.plot(np.arange(1, len(scores) + 1), scores, color=GREEN)
        right.set_ylabel(f"Held-out {name}", color=GREEN, **literal(name))
        right.spines[["top", "left", "bottom"]].set_visible(False)
    return ax


def influence(
    model: Any, *, n_trees: int | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw the `top` columns' `relative_influence`, largest first, as gbm's `summary` does."""
    require_count("top", top, 1)
    ranked = model.relative_influence(n_trees)
    shares = list(ranked.values())
    if len(shares) > top:  # Where some must be left out, empty bars are not worth their space.
        top = min(top, max(1, sum(share > 0 for share in shares)))
    names = shorten(list(ranked)[:top])
    ax = open_axes(ax, (SIZE[0], 1.2 + 0.26 * max(len(names), 4)), grid="x")
    bars = ax.barh(range(len(names)), shares[:top], height=0.7, color=BLUE)
    ax.bar_label(bars, fmt="%.1f", padding=3, color=INK, fontsize="small")
    name_lines(ax, names)
    ax.set_xlim(0, 1.12 * shares[0] or 100)
    ax.set_xlabel("Relative influence (%)")
    if rest := shares[top:]:
        note_omission(ax, f"Top {top} of {len(shares):,} columns; the rest have {sum(rest):.1f}%")
    return ax
