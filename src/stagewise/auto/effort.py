"""What each value of `effort` spends."""

from dataclasses import dataclass

from stagewise.auto import presets
from stagewise.auto.presets import Preset


@dataclass(frozen=True)
class Effort:
    """The size of a default fit."""

    presets: tuple[Preset, ...]
    """In the order in which they are afforded."""
    n_folds: int
    most_rows_for_all_folds: int
    """A longer table fits fewer folds."""
    trees: float
    """Its multiple of the usual budget of trees."""
    rate: float
    """Its multiple of the usual learning rate."""
    rungs: tuple[tuple[float, int], ...]
    """A share of the budget, and how many presets go on once that is spent."""
    n_oblique: int
    """The most oblique inputs. With none, no input of any kind is derived."""


EFFORTS = {
    "low": Effort(
        presets=(presets.SYMMETRIC_PLAIN,),
        n_folds=5,
        most_rows_for_all_folds=6_000,
        trees=0.2,
        rate=3.0,
        rungs=(),
        n_oblique=0,
    ),
    "medium": Effort(
        presets=(presets.OBLIQUE, presets.SHALLOW, presets.RANDOM, presets.PLAIN),
        n_folds=5,
        most_rows_for_all_folds=60_000,
        trees=1.0,
        rate=1.0,
        rungs=((0.25, 3), (0.45, 2), (0.7, 1)),
        n_oblique=12,
    ),
    "high": Effort(
        presets=(
            presets.OBLIQUE,
            presets.SHALLOW,
            presets.RANDOM,
            presets.PLAIN,
            presets.SYMMETRIC,
            presets.RANDOM_SHALLOW,
            presets.RANDOM_SYMMETRIC,
            presets.SYMMETRIC_PLAIN,
            presets.RANDOM_DEEP,
        ),
        n_folds=10,
        most_rows_for_all_folds=120_000,
        trees=10.0,
        rate=0.6,
        rungs=((0.3, 7), (0.5, 5), (0.7, 3)),
        n_oblique=24,
    ),
}
