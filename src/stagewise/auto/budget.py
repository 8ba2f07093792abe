"""How much work a table gets, from its shape."""

import math
from dataclasses import dataclass

from stagewise.auto.presets import PRESETS, Preset, is_tiny
from stagewise.losses import BaseLoss

_FOLDS, _MOST_ROWS_FOR_ALL_FOLDS, _MOST_OUTPUTS_FOR_ALL_FOLDS = 5, 60_000, 30
_MOST_TREES_A_ROUND, _FEWEST_ROUNDS = 5, 600
"""Beyond this many outputs with trees of their own, folds and rounds give way."""
_MOST_HELD_OUT = 50_000
_MOST_TREES_TIMES_OUTPUTS = 400_000
"""Every leaf holds a value for each class, which must not swamp the memory."""
_MOST_TREES, _FEWEST_TREES, _CELLS_FOR_MOST_TREES = 5000, 2500, 300_000
_MOST_CELLS_FOR_ALL_PRESETS = 60_000_000
_ROUNDS_WANTED, _LEADERS_SHARE = 200, 0.5
_SLOWEST, _USUAL_RATE, _FASTEST = 0.03, 0.1, 0.3
_MOST_ROUNDS = 10_000
_MOST_CELLS_FOR_TWO_COPIES, _COLUMNS_PER_DERIVED = 2**28, 10


def needs_lean_fit(shape: tuple[int, int]) -> bool:
    """Say whether a table that is not in memory is so large that its bins may barely fit."""
    return shape[0] * shape[1] > _MOST_CELLS_FOR_TWO_COPIES


def count_affordable_inputs(n_inputs: int) -> int:
    """Return how many derived inputs such a table can afford beside its own."""
    return max(1, n_inputs // _COLUMNS_PER_DERIVED)


def count_folds(n_rows: int, n_units: int, loss: BaseLoss) -> tuple[int, int]:
    """Return how many folds to make of the rows or groups, and how many of those to fit."""
    most_outputs = (
        _MOST_OUTPUTS_FOR_ALL_FOLDS if loss.supports_vector_leaves else _MOST_TREES_A_ROUND
    )
    share = min(1.0, _MOST_ROWS_FOR_ALL_FOLDS / n_rows, most_outputs / loss.n_outputs)
    n_dealt = _FOLDS if share == 1 else max(2 * _FOLDS, n_rows // _MOST_HELD_OUT)
    return min(n_dealt, n_units), math.ceil(_FOLDS * share)


@dataclass(frozen=True)
class Budget:
    """The presets to train, their learning rate, and the most rounds that all may take together."""

    presets: tuple[Preset, ...]
    rate: float
    rounds: int
    is_rushed: bool
    """Whether a time limit took some of those rounds away."""


def plan_budget(
    shape: tuple[int, int],
    loss: BaseLoss,
    n_folds: int,
    distance: float,
    rate: float | None,
    affordable: float,
) -> Budget:
    """Plan for a table of this `shape`: its rows and inputs.

    `distance` is the learning rate times the rounds that a model needs, `rate` is any that the user
    gave, and `affordable` is how many rounds there is time for.
    """
    # A tree costs something for each bin and each row, however few there are of the other.
    cells = (shape[0] + 3000) * (shape[1] + 10)
    trees = _MOST_TREES * min(1.0, _CELLS_FOR_MOST_TREES / cells) ** 0.3
    trees = min(max(trees, _FEWEST_TREES), max(_MOST_TREES_TIMES_OUTPUTS / loss.n_outputs, 100))
    if not loss.supports_vector_leaves:
        trees = min(trees, max(trees * _MOST_TREES_A_ROUND / loss.n_outputs, _FEWEST_ROUNDS))
    # More folds than usual are the user's wish, and must not starve each of rounds.
    wanted = trees / min(n_folds, _FOLDS)
    rounds = min(wanted, affordable / n_folds)
    presets = tuple(preset for preset in PRESETS if not (preset.random_cuts and is_tiny(shape[0])))
    if cells * n_folds > _MOST_CELLS_FOR_ALL_PRESETS:
        presets = presets[:2]
    presets = presets[: max(1, int(rounds / 50))]
    if rate is None:
        aim = max(_ROUNDS_WANTED, distance / _USUAL_RATE, rounds / (len(PRESETS) + 1))
        rate = distance / min(aim, _LEADERS_SHARE * rounds)
        rate = min(max(rate, _SLOWEST), _FASTEST)
    else:
        rounds = max(rounds, 2 * min(2 * distance / rate, _MOST_ROUNDS))
    return Budget(presets, rate, math.ceil(rounds), rounds < wanted)
