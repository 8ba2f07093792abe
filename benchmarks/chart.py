"""Draws the training benchmark: a dot for each row, against each rival."""

from pathlib import Path

from matplotlib.figure import Figure
from verdicts import TARGET, Verdict

_RIVALS = (
    ("the fastest of LightGBM, XGBoost, CatBoost and scikit-learn", "ratio", "#1f6fb2", -0.14),
    ("hessboost", "hessboost_ratio", "#e08a1e", 0.14),
)


def draw_chart(groups: dict[str, list[Verdict]], threads: int, path: Path) -> None:
    """Save the chart as a picture."""
    figure = Figure(figsize=(8.4, 3.7), layout="constrained")
    axes, most = figure.subplots(), TARGET
    for label, field, colour, shift in _RIVALS:
        dots = [
            (getattr(verdict, field), place + shift)
            for place, verdicts in enumerate(groups.values())
            for verdict in verdicts
            if getattr(verdict, field)
        ]
        axes.scatter(*zip(*dots, strict=True), s=26, color=colour, alpha=0.8, lw=0, label=label)
        most = max(most, *(ratio for ratio, _ in dots))
    axes.axvline(1, color="black", lw=0.8)
    axes.axvline(TARGET, color="grey", lw=0.8, ls="--")
    ticks = [tick for tick in (1, 1.5, 2, 3, 4, 6, 8, 12, 16) if tick < 1.1 * most]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(groups)), list(groups))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.suptitle(
        f"How many times as fast stagewise trains, on {threads} threads. A dot is a fit."
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
