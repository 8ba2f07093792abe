"""Holds each row of the training benchmark against its targets."""

from typing import NamedTuple

from contest import Result
from libraries import ESTABLISHED

TARGET, HESSBOOST_TARGET, LOSS_TOLERANCE = 2.0, 1.5, 0.005


class Verdict(NamedTuple):
    """How our fit compares. A ratio is the other library's time over ours."""

    ours: Result
    peer: str
    ratio: float
    excess_loss: float
    hessboost_ratio: float | None
    peer_memory: float | None

    @property
    def misses(self) -> list[str]:
        """The targets that it falls short of."""
        is_short = {
            "speed": self.ratio < TARGET,
            "hessboost": (self.hessboost_ratio or HESSBOOST_TARGET) < HESSBOOST_TARGET,
            "loss": self.excess_loss > LOSS_TOLERANCE,
        }
        return [name for name in is_short if is_short[name]]

    def cells(self) -> dict[str, str]:
        """Return its row of the table."""
        memories = self.ours.memory, self.peer_memory
        return {
            "Our seconds": f"{self.ours.seconds:.3g}",
            "Fastest of four": self.peer,
            "Its time": f"{self.ratio:.2f}×",
            "Our loss against its": f"{self.excess_loss:+.2%}",
            "hessboost's time": f"{self.hessboost_ratio:.2f}×" if self.hessboost_ratio else "",
            "MB: ours, its": ", ".join(f"{own / 1e6:.0f}" for own in memories if own is not None),
            "Misses": ", ".join(f"**{name}**" for name in self.misses),
        }


def judge(results: dict[str, Result]) -> Verdict:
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
    return Verdict(
        ours, peer, ratio, excess, hessboost and hessboost.seconds / ours.seconds, memory
    )


def summarise(verdicts: list[Verdict]) -> str:
    """Count the rows that meet each target."""
    others = [own.hessboost_ratio for own in verdicts if own.hessboost_ratio]
    return (
        f"Of {len(verdicts)} rows, {sum(own.ratio >= TARGET for own in verdicts)} are at least "
        f"{TARGET:g}× the fastest of the four, and on "
        f"{sum(own.excess_loss <= LOSS_TOLERANCE for own in verdicts)} our loss is at most "
        f"{LOSS_TOLERANCE:.1%} above its.\nOf the {len(others)} that hessboost takes, "
        f"{sum(ratio >= HESSBOOST_TARGET for ratio in others)} are at least {HESSBOOST_TARGET:g}× "
        f"it, and {sum(ratio >= TARGET for ratio in others)} at least {TARGET:g}×."
    )
