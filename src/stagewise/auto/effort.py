"""What each value of `effort` spends."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stagewise.auto.presets import (
    MUCH_NOISE,
    OBLIQUE,
    PLAIN,
    RANDOM,
    RANDOM_DEEP,
    RANDOM_SHALLOW,
    RANDOM_SYMMETRIC,
    SHALLOW,
    SYMMETRIC,
    SYMMETRIC_PLAIN,
    Preset,
)

_MOST_ROWS_IN_NOISE = 300_000
"""More rows support deep trees however noisy they are, and may afford only the first presets."""


@dataclass(frozen=True)
class Effort:
    """The size of a default fit."""

    presets: tuple[Preset, ...]
    """In the order in which they are afforded."""
    n_folds: int = 5
    most_rows_for_all_folds: int = 60_000
    """A longer table fits fewer folds."""
    trees: float = 1.0
    """Its multiple of the usual budget of trees."""
    rate: float = 1.0
    """Its multiple of the usual learning rate."""
    rungs: tuple[tuple[float, int], ...] = ()
    """A share of the budget, and how many presets go on once that is spent."""
    pilots_every_fold: bool = True
    """Derived inputs and group effects need that."""
    n_oblique: int = 12
    in_noise: "Effort | None" = None
    """What takes its place where the inputs explain little. It has the same folds and pilots."""

    def adapted(self, n_rows: int, noise: float, suits: Callable[[Preset], bool]) -> "Effort":
        """Return it for a table on which a pilot left this share of the loss."""
        is_noisy = noise >= MUCH_NOISE and n_rows <= _MOST_ROWS_IN_NOISE
        if self.in_noise and is_noisy and suits(self.in_noise.presets[0]):
            return self.in_noise.adapted(n_rows, noise, suits)
        return replace(self, presets=tuple(filter(suits, self.presets)) or (PLAIN,))


EFFORTS = {
    "low": Effort(
        (SYMMETRIC_PLAIN,),
        most_rows_for_all_folds=6_000,
        trees=0.2,
        rate=3.0,
        pilots_every_fold=False,
    ),
    "medium": Effort(
        (OBLIQUE, SHALLOW, RANDOM, PLAIN),
        rungs=((0.25, 3), (0.45, 2), (0.7, 1)),
        in_noise=Effort(
            (SYMMETRIC, SHALLOW, RANDOM, RANDOM_SHALLOW, PLAIN),
            rate=1.3,
            rungs=((0.25, 4), (0.45, 2), (0.7, 1)),
        ),
    ),
    "high": Effort(
        (
            *(OBLIQUE, SHALLOW, RANDOM, PLAIN, SYMMETRIC),
            *(RANDOM_SHALLOW, RANDOM_SYMMETRIC, SYMMETRIC_PLAIN, RANDOM_DEEP),
        ),
        n_folds=10,
        most_rows_for_all_folds=120_000,
        trees=10.0,
        rate=0.6,
        rungs=((0.3, 7), (0.5, 5), (0.7, 3)),
        n_oblique=24,
    ),
}
