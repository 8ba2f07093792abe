"""Pilot fits: rough models that show which inputs matter, and how many rounds are needed."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stagewise.auto.features import FeatureSearch, FeatureSet
from stagewise.auto.presets import PILOT
from stagewise.boosting.booster import Booster
from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.clock import Deadline, now
from stagewise.data.derived import Derived, DerivedBatch
from stagewise.dataset import Dataset, HeldOut, TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.tree.constraints import Constraints

_RATE, _MOST_ROUNDS, _PATIENCE, _BINS = 0.3, 100, 12, 64
_EARLY_ROUND, _ROUNDS_TO_RANK = 10, 10
_MOST_ROWS = 40_000
_UNFINISHED = 2.5
"""How much further a pilot that was still improving is taken to have to go."""


@dataclass(frozen=True)
class PilotResult:
    """What a pilot found."""

    forest: Forest
    best_round: int
    distance: float
    """The learning rate times the rounds that a model on all the rows will need."""
    seconds_per_tree: float
    """On all the rows."""
    noise: float
    """Its best held-out loss, as a share of the loss before any tree."""


@dataclass(frozen=True)
class PilotFitter:
    """Fits plain trees at a high rate, to a sample of a long table."""

    loss: BaseLoss
    settings: Settings
    given: Set[str]
    threads: Threads
    deadline: Deadline
    max_inputs: int
    """The most lookups and oblique inputs together."""
    max_oblique: int

    def explore(self, fold: TrainingData, test: Dataset, n_rows: int) -> PilotResult:
        """Boost until the loss on `test` stalls. The `fold` may be a sample of `n_rows`."""
        start, test = now(), test.take(test.sample(self.loss, _MOST_ROWS // 4))
        data = fold.take(fold.dataset.sample(self.loss, _MOST_ROWS))
        booster, stopping = self._boost(data, test.hold_out(fold.schema), _MOST_ROUNDS, 255)
        scale, best = max(1.0, n_rows / _MOST_ROWS), stopping.best_round
        # The clock steps back when another thread has compiled a kernel.
        seconds = max(now() - start, 1e-6) / booster.n_rounds * scale
        rounds = best if stopping.has_stalled(booster.n_rounds) else _UNFINISHED * best
        forest = booster.forest(min(max(best, _EARLY_ROUND), booster.n_rounds))
        objective = self.loss.bind(test.targets, test.weights.values)
        initial_loss = objective.mean_loss(test.starting_scores(fold.intercept), self.threads)
        noise = abs(stopping.best_loss / initial_loss) if initial_loss else 0.0
        return PilotResult(forest, best, _RATE * rounds * scale**0.25, seconds, noise)

    def repeat(self, fold: TrainingData, result: PilotResult) -> PilotResult:
        """Fit as many rounds to another fold, without looking at its held-out rows."""
        data = fold.take(fold.dataset.sample(self.loss, _MOST_ROWS))
        booster, _ = self._boost(data, None, result.forest.n_rounds, 255)
        best = min(result.best_round, booster.n_rounds)
        return replace(result, forest=booster.forest(), best_round=best)

    def choose(self, fold: TrainingData, common: Dataset, result: PilotResult) -> FeatureSet:
        """Return the derived inputs that promise most. `common` is a sample of all folds."""
        forest, best, dataset = result.forest, result.best_round, fold.dataset
        gains = fold.schema.credit_columns(forest.gains(forest.n_rounds))
        admits = Constraints(fold.schema, self.settings).admits
        candidates = FeatureSearch(fold, common, self.loss, gains, admits)
        predict = partial(Predictor(forest).scores, fold.table.loaded(), dataset.offsets)
        late, early = (predict(n, self.threads.size) for n in (best, min(best, _EARLY_ROUND)))
        # Stumps are asked for to get a model without interactions.
        combines = self.settings.max_depth != 1 and self.settings.max_leaf_nodes != 2
        lookups = candidates.lookups((late, early), combines, self.max_inputs)
        if not combines:
            return FeatureSet(lookups)
        left = self.max_inputs - sum(1 + len(residuals) for _, residuals in lookups)
        most = min(self.max_oblique, max(left, 0))
        if len(oblique := candidates.oblique() + candidates.differences()) > most:
            gains = self._rank(fold, early, oblique)
            oblique = [oblique[at] for at in sorted(np.argsort(-gains, kind="stable")[:most])]
        return FeatureSet(lookups, oblique, candidates.ridge())

    def _rank(self, fold: TrainingData, start: Array, candidates: list[Derived]) -> Array:
        """Return each candidate's gain in a few more trees, which go on from the scores `start`."""
        dataset = replace(fold.dataset, offsets=start)
        data = replace(fold, dataset=dataset, intercept=np.zeros(len(start)))
        data = data.take(dataset.sample(self.loss, _MOST_ROWS // 4))
        rows, read = data.dataset.source_rows, fold.schema.reader(dataset.source)
        more = DerivedBatch(candidates).inputs(lambda column: read(column)[rows])
        schema = replace(data.schema, derived=tuple(candidates))
        table = data.table.loaded().compacted().appended(list(more))
        data = replace(data, schema=schema, table=table)
        booster, _ = self._boost(data, None, _ROUNDS_TO_RANK, _BINS)
        return booster.forest().gains(booster.n_rounds)[-len(candidates) :]

    def _boost(
        self, data: TrainingData, held_out: HeldOut | None, n_rounds: int, max_bins: int
    ) -> tuple[Booster, EarlyStopping]:
        settings = PILOT.resolve(self.settings, self.given, len(data.dataset), _RATE)
        settings = settings.replace(learning_rate=_RATE, max_bins=max_bins)
        if "l2_regularization" not in self.given:  # Long steps overshoot in nearly pure leaves.
            settings = settings.replace(l2_regularization=2.0)
        vector_leaves, stopping = self.loss.supports_vector_leaves, EarlyStopping(_PATIENCE)
        booster = Booster(
            data, self.loss, settings, self.threads, held_out=held_out, vector_leaves=vector_leaves
        )
        train([booster], StoppingRule(n_rounds, self.deadline, stopping), booster.evaluate)
        booster.release_rows()
        return booster, stopping
