"""Each column's relative influence, as bars."""

from typing import Any

from matplotlib.axes import Axes

from stagewise.inspection.study import require_count
from stagewise.names import shorten
from stagewise.plot.canvas import BLUE, INK, SIZE, name_lines, note_omission, open_axes


def influence(
    model: Any, *, n_trees: int | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw the `top` columns' `relative_influence`, largest first, as gbm's `summary` does."""
    require_count("top", top, 1)
    ranked = model.relative_influence(n_trees)
    shares = list(ranked.values())
    if len(shares) > top:  # Where some must be left out, empty bars are not worth their room.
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
