"""The loss after each round."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from stagewise.plot.canvas import BLUE, GREY, INK, ORANGE, open_axes


def learning_curve(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the training loss, with any held-out loss and its best round, as `gbm.perf` does."""
    check_is_fitted(model)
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
    return ax
