"""Plans the default model from a pilot: its presets, their settings and its derived inputs."""

import math
import sys
from dataclasses import dataclass, replace

from stagewise.auto.effort import EFFORTS, Effort
from stagewise.auto.features import FeatureSet
from stagewise.auto.fold_data import SAMPLE_ROWS, EncodedFold, FoldBuilder, FoldData
from stagewise.auto.group_effects import estimate_group_effects
from stagewise.auto.pilot import PilotFitter, PilotResult
from stagewise.auto.presets import Preset, is_tiny
from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_PILOT_SHARE, _TRAINING_SHARE, _MOST_ROWS_IN_PARALLEL = 0.2, 0.8, 100_000
_MOST_OUTPUTS_FOR_ALL_FOLDS, _FOLDS_OF_A_LONG_TABLE = 30, 10
_MOST_TREES_A_ROUND, _FEWEST_ROUNDS = 5, 600
"""Beyond this many outputs with trees of their own, folds and rounds give way."""
_MOST_HELD_OUT = 50_000
_MOST_TREES_TIMES_OUTPUTS = 400_000
"""Every leaf holds a value for each class, which must not swamp the memory."""
_MOST_TREES, _FEWEST_TREES, _CELLS_FOR_MOST_TREES = 5000, 2500, 300_000
_MOST_CELLS_OF_ALL_BOOSTERS = 240_000_000
_ROUNDS_WANTED, _LEADERS_SHARE, _FEWEST_SHARES = 200, 0.5, 5
_SLOWEST, _USUAL_RATE, _FASTEST = 0.03, 0.1, 0.3
_MOST_ROUNDS = 10_000
_MOST_CELLS_FOR_TWO_COPIES, _COLUMNS_PER_DERIVED = 2**28, 10


@dataclass(frozen=True)
class EnsemblePlan:
    """The presets to train, and what the pilot's fold leaves for the others."""

    presets: list[tuple[Preset, Settings]]
    n_rounds: int
    """The most that all the presets may take together."""
    rungs: tuple[tuple[float, int], ...]
    deadline: Deadline
    is_rushed: bool
    """Whether a time limit has cost the plan anything."""
    in_parallel: bool
    """Whether each booster takes one thread, rather than all in turn."""
    folds: FoldBuilder
    pilot_number: int
    pilot_fold: EncodedFold
    result: PilotResult
    features: FeatureSet
    """The derived inputs of the pilot's fold."""
    pilot: PilotFitter
    chooses_apart: bool
    """Whether the other folds choose their own, or else take the same."""
    has_group_effects: bool

    def prepare_fold(self, number: int, threads: Threads) -> FoldData:
        """Return the rows of the fold of this `number`, with their derived inputs."""
        is_first, result, features = number == self.pilot_number, self.result, self.features
        fold = self.pilot_fold if is_first else self.folds.encode(number, threads)
        pilot = replace(self.pilot, threads=threads, deadline=self.deadline)
        if (self.chooses_apart or self.has_group_effects) and not is_first:
            result = pilot.repeat(fold.sample, result)
        if self.chooses_apart and not is_first:
            features = pilot.choose(fold.sample, self.folds.sample, result)
        prepared = self.folds.derive(fold, features, threads)
        if not self.has_group_effects:
            return prepared
        effects = estimate_group_effects(fold.sample, pilot.loss, result.forest)
        return prepared._replace(group_effects=effects)


def plan_ensemble(
    context: FitContext, folds: FoldBuilder, refits: bool, threads: Threads, share: float = 1.0
) -> EnsemblePlan:
    """Fit a pilot to the largest of the `folds`, and plan from it.

    `refits` take time too. The plan takes this `share` of the trees that the effort allows.
    """
    effort = EFFORTS[context.effort]
    settings, given, n_rows = context.settings, context.given, len(folds.dataset)
    sizes = [n_rows if one.train is None else len(one.train) for one in folds.folds] or [n_rows]
    largest, pilot_deadline = sizes.index(max(sizes)), context.deadline.share(_PILOT_SHARE)
    fold = folds.encode(largest, threads)
    assert fold.test is not None
    shape = n_rows, fold.rows.schema.n_inputs - len(fold.sample.screened_out)
    is_in_memory = folds.dataset.is_in_memory
    is_lean = not is_in_memory and needs_lean_fit(shape)
    max_inputs = count_affordable_inputs(shape[1]) if is_lean else sys.maxsize
    pilot = PilotFitter(
        folds.loss, settings, given, threads, pilot_deadline, max_inputs, effort.n_oblique
    )
    result = pilot.explore(fold.sample, fold.test, sizes[largest])
    is_late = pilot_deadline.has_passed
    derives = (
        context.derives_inputs and effort.pilots_every_fold and not is_late and not is_tiny(n_rows)
    )
    features = pilot.choose(fold.sample, folds.sample, result) if derives else FeatureSet()
    deadline = context.deadline.share(_TRAINING_SHARE / (1 + 0.5 * refits))
    effort = effort.adapted(n_rows, result.noise, lambda one: one.suits(settings, given, shape))
    budget = plan_budget(
        shape,
        folds.loss,
        folds.n_folds,
        distance=result.distance,
        rate=settings.learning_rate if "learning_rate" in given else None,
        affordable=max(1.0, deadline.seconds_left / result.seconds_per_tree),
        effort=replace(effort, trees=effort.trees * share),
    )
    presets = [
        (preset, preset.resolve(settings, given, n_rows, budget.rate, result.noise))
        for preset in budget.presets[: 1 if is_lean else None]  # Each bins the rows for itself.
    ]
    is_rowwise = folds.loss.is_rowwise and not folds.loss.refit_needs_rows
    models_groups = context.has_groups and is_rowwise and n_rows <= SAMPLE_ROWS and not refits
    return EnsemblePlan(
        presets=presets,
        n_rounds=budget.rounds,
        rungs=effort.rungs,
        deadline=deadline,
        is_rushed=is_late or budget.is_rushed,
        in_parallel=is_in_memory and n_rows <= _MOST_ROWS_IN_PARALLEL,
        folds=folds,
        pilot_number=largest,
        pilot_fold=fold,
        result=result,
        features=features,
        pilot=pilot,
        # Inputs that one fold chose would flatter the folds that hold its rows out.
        chooses_apart=bool(derives and folds.folds and not budget.is_rushed),
        has_group_effects=models_groups and effort.pilots_every_fold and not budget.is_rushed,
    )


def needs_lean_fit(shape: tuple[int, int]) -> bool:
    """Say whether a table that is not in memory is so large that its bins may barely fit."""
    return shape[0] * shape[1] > _MOST_CELLS_FOR_TWO_COPIES


def count_affordable_inputs(n_inputs: int) -> int:
    """Return how many derived inputs such a table can afford beside its own."""
    return max(1, n_inputs // _COLUMNS_PER_DERIVED)


def count_folds(n_rows: int, n_units: int, loss: BaseLoss, effort: Effort) -> tuple[int, int]:
    """Return how many folds to make of the rows or groups, and how many of those to fit."""
    most_outputs = (
        _MOST_OUTPUTS_FOR_ALL_FOLDS if loss.supports_vector_leaves else _MOST_TREES_A_ROUND
    )
    share = min(1.0, effort.most_rows_for_all_folds / n_rows, most_outputs / loss.n_outputs)
    n_dealt = (
        effort.n_folds if share == 1 else max(_FOLDS_OF_A_LONG_TABLE, n_rows // _MOST_HELD_OUT)
    )
    return min(n_dealt, n_units), math.ceil(effort.n_folds * share)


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
    effort: Effort,
) -> Budget:
    """Plan for a table of this `shape`: its rows and inputs.

    `distance` is the learning rate times the rounds that a model needs, `rate` is any that the user
    gave, and `affordable` is how many rounds there is time for.
    """
    # A tree costs something for each bin and each row, however few there are of the other.
    cells = (shape[0] + 3000) * (shape[1] + 10)
    trees = _MOST_TREES * min(1.0, _CELLS_FOR_MOST_TREES / cells) ** 0.3
    n_refits = loss.n_outputs if loss.supports_vector_leaves and loss.refit_needs_rows else 1
    trees = max(trees, _FEWEST_TREES / math.sqrt(n_refits)) * effort.trees
    trees = min(trees, max(_MOST_TREES_TIMES_OUTPUTS / loss.n_outputs, 100))
    if not loss.supports_vector_leaves:
        trees = min(trees, max(trees * _MOST_TREES_A_ROUND / loss.n_outputs, _FEWEST_ROUNDS))
    # More folds than usual are the user's wish, and must not starve each of rounds.
    wanted = trees / min(n_folds, effort.n_folds)
    rounds = min(wanted, affordable / n_folds)
    presets = effort.presets
    while len(presets) > 2 and cells * n_folds * len(presets) > _MOST_CELLS_OF_ALL_BOOSTERS:
        presets = presets[: len(presets) // 2]
    presets = presets[: max(1, int(rounds / 50))]
    if rate is None:
        aim = max(_ROUNDS_WANTED, distance / _USUAL_RATE) / effort.rate
        aim = max(aim, rounds / max(len(effort.presets) + 1, _FEWEST_SHARES))
        rate = distance / min(aim, _LEADERS_SHARE * rounds)
        rate = min(max(rate, _SLOWEST * effort.rate), _FASTEST)
    else:
        rounds = max(rounds, 2 * min(2 * distance / rate, _MOST_ROUNDS))
    return Budget(presets, rate, math.ceil(rounds), rounds < wanted)
