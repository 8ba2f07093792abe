"""Compares each row of the training benchmark with the fastest peer, and draws the chart."""

import statistics
from pathlib import Path
from typing import NamedTuple

from fitting import Result
from libraries import ESTABLISHED
from matplotlib.figure import Figure

TARGET, LOSS_TOLERANCE = 4.0, 0.005
_PEERS = (
    ("the fastest of LightGBM, XGBoost, CatBoost and scikit-learn", "ratio", "#1f6fb2", -0.14),
    ("hessboost", "hessboost_ratio", "#e08a1e", 0.14),
)


class Comparison(NamedTuple):
    """How our fit compares. A ratio is the other library's time over ours."""

    ours: Result
    peer: str
    ratio: float
    excess_loss: float
    hessboost_ratio: float | None
    peer_memory: float | None

    def cells(self) -> dict[str, str]:
        """Return its row of the table."""
        memories = self.ours.memory, self.peer_memory
        return {
            "Our seconds": f"{self.ours.seconds:.3g}",
            "Fastest of four": self.peer,
            "Its time": f"{self.ratio:.2f}×",
            "Our loss against its": f"{self.excess_loss:+.2%}",
            "hessboost's time": f"{self.hessboost_ratio:.2f}×" if self.hessboost_ratio else "",
            "MB: ours, its": ", ".join(
                f"{size / 1e6:.0f}" for size in memories if size is not None
            ),
        }


def compare(results: dict[str, Result]) -> Comparison:
    """Compare with the fastest established library. CatBoost counts only if it reaches our loss."""
    ours, hessboost = results["stagewise"], results.get("hessboost")
    counted = [
        name
        for name in ESTABLISHED
        if name in results
        and (name != "CatBoost" or results[name].loss <= ours.loss * (1 + LOSS_TOLERANCE))
    ]
    peer = min(counted, key=lambda name: results[name].seconds)
    ratio, excess = results[peer].seconds / ours.seconds, ours.loss / results[peer].loss - 1
    # CatBoost keeps memory between fits, and so escapes the measure.
    memory = None if peer == "CatBoost" else results[peer].memory
    return Comparison(
        ours, peer, ratio, excess, hessboost and hessboost.seconds / ours.seconds, memory
    )


def summarise(rows: list[Comparison]) -> dict[str, str]:
    """Return the least, median and greatest ratios of some rows."""

    def spread(ratios: list[float]) -> str:
        return ", ".join(f"{find(ratios):.2f}×" for find in (min, statistics.median, max))

    excess = statistics.median(row.excess_loss for row in rows)
    return {
        "Fastest of four: least, median, greatest": spread([row.ratio for row in rows]),
        "hessboost": spread([row.hessboost_ratio for row in rows if row.hessboost_ratio]),
        "Median loss against the fastest's": f"{excess:+.2%}",
    }


def draw_chart(groups: dict[str, list[Comparison]], threads: int, path: Path) -> None:
    """Save the chart as a picture."""
    figure = Figure(figsize=(8.4, 3.7), layout="constrained")
    axes, most = figure.subplots(), TARGET
    for label, field, colour, shift in _PEERS:
        dots = [
            (getattr(comparison, field), place + shift)
            for place, comparisons in enumerate(groups.values())
            for comparison in comparisons
            if getattr(comparison, field)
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
