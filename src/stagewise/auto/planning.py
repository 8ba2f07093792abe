"""Plans the default model from a pilot: its presets, their settings and its derived inputs."""

import sys
from dataclasses import dataclass, replace

from stagewise.auto.budget import count_affordable_inputs, needs_lean_fit, plan_budget
from stagewise.auto.features import FeatureSet
from stagewise.auto.fold_data import EncodedFold, FoldBuilder, FoldData
from stagewise.auto.pilot import PilotFitter, PilotResult
from stagewise.auto.presets import Preset, is_tiny
from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_PILOT_SHARE, _TRAINING_SHARE, _MOST_ROWS_IN_PARALLEL = 0.2, 0.8, 100_000


@dataclass(frozen=True)
class EnsemblePlan:
    """The presets to train, and what the pilot's fold leaves for the others."""

    presets: list[tuple[Preset, Settings]]
    n_rounds: int
    """The most that all the presets may take together."""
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
    pilot: PilotFitter | None
    """What chooses those of the other folds, unless they take the same."""

    def prepare_fold(self, number: int, threads: Threads) -> FoldData:
        """Return the rows of the fold of this `number`, with their derived inputs."""
        if number == self.pilot_number:
            return self.folds.derive(self.pilot_fold, self.features, threads)
        fold, features = self.folds.encode(number, threads), self.features
        if self.pilot is not None:
            pilot = replace(self.pilot, threads=threads, deadline=self.deadline)
            result = pilot.repeat(fold.sample, self.result)
            features = pilot.choose(fold.sample, self.folds.sample, result)
        return self.folds.derive(fold, features, threads)


def plan_ensemble(
    context: FitContext, folds: FoldBuilder, refits: bool, threads: Threads
) -> EnsemblePlan:
    """Fit a pilot to the largest of the `folds`, and plan from it. `refits` take time too."""
    settings, given, n_rows = context.settings, context.given, len(folds.dataset)
    sizes = [n_rows if one.train is None else len(one.train) for one in folds.folds] or [n_rows]
    largest, pilot_deadline = sizes.index(max(sizes)), context.deadline.share(_PILOT_SHARE)
    fold = folds.encode(largest, threads)
    assert fold.test is not None
    shape, is_in_memory = (n_rows, fold.rows.schema.n_inputs), folds.dataset.is_in_memory
    is_lean = not is_in_memory and needs_lean_fit(shape)
    max_inputs = count_affordable_inputs(shape[1]) if is_lean else sys.maxsize
    pilot = PilotFitter(folds.loss, settings, given, threads, pilot_deadline, max_inputs)
    result = pilot.explore(fold.sample, fold.test, sizes[largest])
    is_late = pilot_deadline.has_passed
    derives = context.derives_inputs and not is_late and not is_tiny(n_rows)
    features = pilot.choose(fold.sample, folds.sample, result) if derives else FeatureSet()
    deadline = context.deadline.share(_TRAINING_SHARE / (1 + 0.5 * refits))
    budget = plan_budget(
        shape,
        folds.loss,
        folds.n_folds,
        distance=result.distance,
        rate=settings.learning_rate if "learning_rate" in given else None,
        affordable=max(1.0, deadline.seconds_left / result.seconds_per_tree),
    )
    presets = [
        (preset, preset.resolve(settings, given, n_rows, budget.rate, result.noise))
        for preset in budget.presets[: 1 if is_lean else None]  # Each bins the rows for itself.
    ]
    # Inputs that one fold chose would flatter the folds that hold its rows out.
    chooses_apart = derives and folds.folds and not budget.is_rushed
    return EnsemblePlan(
        presets=presets,
        n_rounds=budget.rounds,
        deadline=deadline,
        is_rushed=is_late or budget.is_rushed,
        in_parallel=is_in_memory and n_rows <= _MOST_ROWS_IN_PARALLEL,
        folds=folds,
        pilot_number=largest,
        pilot_fold=fold,
        result=result,
        features=features,
        pilot=pilot if chooses_apart else None,
    )
