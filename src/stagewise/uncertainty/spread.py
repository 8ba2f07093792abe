"""Fits the small forest that says how large an error to expect of each row."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.clock import Deadline
from stagewise.data.binning import choose_bins
from stagewise.data.level_effects import LevelSample
from stagewise.data.table import DenseTable
from stagewise.data.target_encoding import (
    Cells,
    assign_buckets,
    encode_training_rows,
    fit_encodings,
)
from stagewise.dataset import Dataset, HeldOut, TrainingData
from stagewise.folds import make_folds
from stagewise.jit import Array
from stagewise.losses.base import ScalarLoss
from stagewise.losses.labels import PartitionedLabels
from stagewise.model.calibration import DifficultyModel, count_levels, plain_schema
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest, add_forests
from stagewise.params.settings import Settings
from stagewise.preprocessing.statistics import SIGNIFICANT, find_terms
from stagewise.threads import Threads
from stagewise.uncertainty.held_out import HeldOutRows
from stagewise.uncertainty.inputs import choose_inputs, gather, join
from stagewise.uncertainty.ranks import count_effective

_FEWEST_ROWS = 100
_LARGEST_RATIO, _SMALLEST_SIZE, _CENTRING_STEPS = 4.0, 1e-3, 5
_ROWS_PER_LEAF, _MOST_LEAVES, _LEAST_LEAF_ROWS, _BINS = 250, 8, 20, 32
_SEED = 0


class Effort(NamedTuple):
    """How much work a difficulty model may take."""

    n_folds: int
    most_rounds: int
    learning_rate: float
    patience: int


BRIEF, THOROUGH = Effort(2, 16, 0.5, 2), Effort(3, 50, 0.25, 4)


class _SizeLoss(ScalarLoss):
    """The gamma loss of an error's size, whose log is the score, with a limit on any row's pull.

    It is plain NumPy, since a few dozen rounds would not repay compiling a kernel.
    """

    has_constant_hessian = True

    def fill(self, targets: Array, scores: Array, derivatives: Array, losses: Array) -> None:
        excess = targets - scores  # The targets are logs too.
        capped = np.minimum(excess, np.log(_LARGEST_RATIO))
        ratios = np.exp(capped)
        np.subtract(1.0, ratios, out=derivatives)
        np.add(scores, ratios + _LARGEST_RATIO * (excess - capped), out=losses)

    def intercept(self, rows: PartitionedLabels) -> Array:
        return np.zeros(1)  # `_relative_logs` has seen to that.


_LOSS = _SizeLoss()


class DifficultyFitter:
    """Fits a difficulty model for each target of some held-out rows."""

    def __init__(
        self,
        model: FittedModel,
        rows: HeldOutRows,
        effort: Effort,
        threads: Threads,
        deadline: Deadline,
    ) -> None:
        self._effort, self._threads, self._deadline = effort, threads, deadline
        self._dataset = dataset = replace(rows.dataset, given_weights=rows.weights, offsets=None)
        self._schema = plain_schema(model.schema)
        self._n_effective = count_effective(dataset.given_weights, len(dataset))
        n_folds = min(effort.n_folds, dataset.n_units)
        self._is_idle = self._n_effective < _FEWEST_ROWS or n_folds < 2
        self.is_cut_short = False
        if not self._is_idle and not deadline.has_passed:
            self._folds = make_folds(dataset, n_folds, None, _SEED)
            self._inputs = choose_inputs(model)
            self._matrix = gather(dataset.read(self._schema), self._inputs, slice(None))

    def fit(self, sizes: Array, features: Array) -> tuple[DifficultyModel | None, Array | float]:
        """Return a difficulty model, if one helps, and each row's out-of-fold log size."""
        if self._is_idle or not sizes.any() or self._runs_out():
            return None, 0.0
        dataset = replace(self._dataset, targets=_relative_logs(sizes, self._dataset))
        direct, many = count_levels(self._schema, self._inputs)
        effects, seen = self._measure_levels(dataset, many)
        forest, logs = self._boost(dataset, join(self._matrix, direct, seen, features))
        return (
            (None, 0.0)
            if forest is None
            else (DifficultyModel(self._inputs, effects, forest), logs)
        )

    def _runs_out(self) -> bool:
        """Say whether time is up, with work still to do."""
        self.is_cut_short = self._deadline.has_passed
        return self.is_cut_short

    def _measure_levels(
        self, dataset: Dataset, many: dict[int, int]
    ) -> tuple[dict[int, Array], dict[int, Array]]:
        """Return how each level's errors differ in size, and what each row may see of that."""
        effects: dict[int, Array] = {}
        seen = dict.fromkeys(many, np.zeros(len(dataset)))
        if not many:
            return effects, seen
        [terms] = find_terms(_LOSS, dataset, np.zeros((1, len(dataset))))
        buckets = assign_buckets(_SEED, dataset.unit_keys)
        for place, size in many.items():
            codes = self._matrix[:, place].astype(np.intp)
            found = LevelSample(codes, size, dataset.units).measure(terms)
            if found.z_score > SIGNIFICANT:
                statistics = fit_encodings(Cells(size, codes, buckets, [terms]), [found.prior])
                [effects[place]] = statistics.values
                [seen[place]] = encode_training_rows(statistics, codes, buckets, 0)
        return effects, seen

    def _boost(self, dataset: Dataset, table: DenseTable) -> tuple[Forest | None, Array]:
        """Boost the folds in step until their pooled held-out loss stalls, and average them."""
        effort, threads, start = self._effort, self._threads, np.zeros(1)
        data, settings = TrainingData(dataset, self._schema, table, start), self._settings()
        bins = choose_bins(table, dataset.weights, _BINS, threads)
        tests = [HeldOut(dataset.take(test), table.select(test)) for _, test in self._folds]
        boosters = [
            Booster(data.take(fold.train), _LOSS, settings, threads, held_out=test, bins=bins)
            for fold, test in zip(self._folds, tests, strict=True)
        ]
        objective = _LOSS.bind(dataset.targets, dataset.weights.values)
        stopping, logs = EarlyStopping(effort.patience), [np.zeros((1, len(dataset)))]
        stopping.update(0, objective.mean_loss(logs[0], threads))

        def evaluate() -> float:
            logs.append(np.empty_like(logs[0]))
            for booster, fold in zip(boosters, self._folds, strict=True):
                logs[-1][0, fold.test] = booster.held_out_scores()[0]
            return objective.mean_loss(logs[-1], threads)

        train(boosters, StoppingRule(effort.most_rounds, self._deadline, stopping), evaluate)
        n_rounds, best_round = boosters[0].n_rounds, stopping.best_round
        self.is_cut_short = n_rounds < effort.most_rounds and not stopping.has_stalled(n_rounds)
        best_logs = logs[best_round]
        if not best_round:
            return None, best_logs[0]
        members = [(booster.forest(best_round), 1 / len(boosters)) for booster in boosters]
        return add_forests(start, members), best_logs[0]

    def _settings(self) -> Settings:
        return Settings(
            method="newton",
            n_estimators=self._effort.most_rounds,
            learning_rate=self._effort.learning_rate,
            max_depth=None,
            max_leaf_nodes=min(2 + int(self._n_effective / _ROWS_PER_LEAF), _MOST_LEAVES),
            min_samples_leaf=_LEAST_LEAF_ROWS,
            min_samples_split=2,
            min_impurity_decrease=0.0,
            l2_regularization=float(_LEAST_LEAF_ROWS),
            subsample=1.0,
            max_features=None,
            max_bins=_BINS,
            random_state=_SEED,
        )


def _relative_logs(sizes: Array, dataset: Dataset) -> Array:
    """Return the logs of sizes, in the unit that the loss finds best for all the rows at once."""
    weights = dataset.given_weights
    unit = np.median(sizes[sizes > 0])
    for _ in range(_CENTRING_STEPS):
        unit = np.average(np.minimum(sizes, _LARGEST_RATIO * unit), weights=weights) or unit
    return np.log(np.maximum(sizes, _SMALLEST_SIZE * unit)) - np.log(unit)
