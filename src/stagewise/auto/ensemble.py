"""The boosters of every preset on every fold, and their blend at any point of training."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stagewise.auto.blender import Blender
from stagewise.auto.features import FeatureSet
from stagewise.auto.fold_data import FoldBuilder, FoldData
from stagewise.auto.halving import Candidate, SuccessiveHalving
from stagewise.auto.planning import EnsemblePlan
from stagewise.auto.presets import Preset
from stagewise.auto.union import unite
from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.clock import Deadline
from stagewise.data.schema import Schema
from stagewise.dataset import HeldOut
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest, add_forests
from stagewise.model.predict.predictor import Predictor
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_LEAST_SCALE = 0.02
_DISTANCE_IN_NOISE = 0.4
"""The learning rate times the rounds of a blend that held-out rows cannot tell from a constant."""


class FoldModel(NamedTuple):
    """The blend of one fold's boosters, and the rows that validated them."""

    schema: Schema
    forest: Forest
    held_out: HeldOut


@dataclass(frozen=True)
class Blend:
    """The trees of the presets that earned a weight."""

    schema: Schema
    forest: Forest
    by_fold: list[FoldModel]
    presets: list[dict[str, Any]]
    """Each preset's settings, heaviest first."""
    is_chosen: bool
    """Whether held-out rows chose the rounds and weights, as they do unless they show no signal."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Anything else that the model's settings should say."""


class _Chosen(NamedTuple):
    candidate: Candidate
    weight: float
    n_rounds: int


class _FoldBoosters(NamedTuple):
    schema: Schema
    held_out: HeldOut
    boosters: list[Booster]
    """One for each preset."""


@dataclass(frozen=True)
class Ensemble:
    """The boosters of one default fit. `halving` trains them."""

    folds: FoldBuilder
    features: FeatureSet
    """The derived inputs of a refit on all the rows."""
    by_fold: list[_FoldBoosters]
    halving: SuccessiveHalving
    threads: Threads
    in_parallel: bool

    def run(self, deadline: Deadline) -> Iterator[int]:
        """Train in steps, and yield the round that each reaches. At the end, free the rows."""
        if self.folds.dataset.is_distributed:  # A thread for each booster keeps all workers busy.
            with self.threads.child(len(self.by_fold) * len(self.halving.candidates)) as waiting:
                yield from self.halving.run(waiting, True, deadline)
        else:
            yield from self.halving.run(self.threads, self.in_parallel, deadline)
        for candidate in self.halving.candidates:
            candidate.stop()

    def blend(self, refits: bool) -> Blend:
        """Weigh the presets at their best rounds, and add up their folds or their `refits`."""
        chosen, is_chosen = self._choose_presets()
        by_fold = self._blend_folds(chosen)
        schema, forests = unite([self._refit(chosen)] if refits else [one[:2] for one in by_fold])
        intercept = np.mean([forest.intercept for forest in forests], axis=0)
        forest = add_forests(intercept, [(forest, 1 / len(forests)) for forest in forests])
        presets = [
            {"style": candidate.preset.name, "weight": weight}
            | asdict(candidate.settings.replace(n_estimators=n_rounds))
            for candidate, weight, n_rounds in chosen
        ]
        return Blend(schema, forest, by_fold, presets, is_chosen)

    def _choose_presets(self) -> tuple[list[_Chosen], bool]:
        """Return the presets to blend, heaviest first, and whether held-out rows chose them.

        In noise, the best of many blends would flatter the rows that chose it. A small one that is
        fixed in advance then does as well, and its held-out figures are honest.
        """
        candidates, blender = self.halving.candidates, self.halving.blender
        weights = blender.weigh(best_scores := self.halving.best_scores)
        n_held_out = sum(len(fold.held_out.dataset) for fold in self.by_fold)
        holds_all_out = n_held_out >= len(self.folds.dataset) and self.folds.folds
        if holds_all_out and not blender.finds_signal(best_scores, weights):
            distances = (_DISTANCE_IN_NOISE / one.settings.learning_rate for one in candidates)
            fixed = [
                _Chosen(candidate, 1 / len(candidates), min(math.ceil(rounds), candidate.n_rounds))
                for candidate, rounds in zip(candidates, distances, strict=True)
            ]
            # One common scale changes no ranking, and keeps it from fitting outliers.
            scores = [
                held_out.score(Predictor(forest), forest.n_rounds, 1)
                for _, forest, held_out in self._blend_folds(fixed)
            ]
            [scale] = blender.weigh([np.hstack(scores)]).clip(_LEAST_SCALE, 1).tolist()
            return [one._replace(weight=scale * one.weight) for one in fixed], False
        best_rounds = [one.early_stopping.best_round for one in candidates]
        weighed = map(_Chosen, candidates, weights.tolist(), best_rounds)
        ranked = sorted(weighed, key=lambda entry: -entry.weight)
        return [entry for entry in ranked if entry.weight] or ranked[:1], True

    def _blend_folds(self, chosen: list[_Chosen]) -> list[FoldModel]:
        models = []
        for number, (schema, held_out, boosters) in enumerate(self.by_fold):
            parts = [
                (one.boosters[number].forest(rounds), weight) for one, weight, rounds in chosen
            ]
            models.append(FoldModel(schema, add_forests(boosters[0].intercept, parts), held_out))
        return models

    def _refit(self, chosen: list[_Chosen]) -> tuple[Schema, Forest]:
        """Fit each `chosen` preset to all the rows, and blend them."""
        folds, threads = self.folds, self.threads
        whole = folds.derive(folds.encode(None, threads), self.features, threads)

        def refit(entry: _Chosen, worker: int) -> tuple[Forest, float]:
            usable = threads.child(1) if self.in_parallel else threads
            preset, settings = entry.candidate.preset, entry.candidate.settings
            booster = _new_booster(preset, settings, whole, folds.loss, usable)
            train([booster], StoppingRule(entry.n_rounds))
            return booster.forest(), entry.weight

        parts = threads.map(refit, chosen, self.in_parallel)
        return whole.data.schema, add_forests(whole.data.intercept, parts)


def build_ensemble(
    plan: EnsemblePlan,
    patience: int | str | None,
    threads: Threads,
    prepare_fold: Callable[[int, Threads], FoldData] | None = None,
) -> Ensemble:
    """Prepare the folds of a `plan`, with an untrained booster for each preset on each."""
    loss, prepare_fold = plan.folds.loss, prepare_fold or plan.prepare_fold

    def prepare(number: int, worker: int) -> _FoldBoosters:
        def usable() -> Threads:
            return threads.child(1) if plan.in_parallel else threads

        fold = prepare_fold(number, usable())
        assert fold.held_out is not None
        boosters = [
            _new_booster(preset, settings, fold, loss, usable())
            for preset, settings in plan.presets
        ]
        return _FoldBoosters(fold.data.schema, fold.held_out, boosters)

    by_fold = threads.map(prepare, range(plan.folds.n_folds), plan.in_parallel)
    candidates = [
        Candidate(preset, settings, [fold.boosters[number] for fold in by_fold], patience)
        for number, (preset, settings) in enumerate(plan.presets)
    ]
    tests = [fold.held_out.dataset for fold in by_fold]
    starts = [one.held_out.dataset.starting_scores(one.boosters[0].intercept) for one in by_fold]
    blender = Blender(loss, tests, np.hstack(starts))
    halving = SuccessiveHalving(candidates, blender, plan.n_rounds, plan.rungs)
    return Ensemble(plan.folds, plan.features, by_fold, halving, threads, plan.in_parallel)


def _new_booster(
    preset: Preset, settings: Settings, fold: FoldData, loss: BaseLoss, threads: Threads
) -> Booster:
    return Booster(
        fold.data_for(preset),
        loss,
        settings.replace(random_state=derive_key(fold.seed, preset.name)),
        threads,
        held_out=fold.held_out,
        bins=fold.bins_for(preset, settings.max_bins),
        random_cuts=preset.random_cuts,
        symmetric=preset.symmetric,
        vector_leaves=loss.supports_vector_leaves,
    )
