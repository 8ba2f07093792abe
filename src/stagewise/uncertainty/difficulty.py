"""The difficulty model of normalised conformal prediction: how large an error to expect of a row.

It is a small forest, boosted on the sizes of held-out errors. Its features are those of the main
model that owe nothing to the targets, followed by the prediction and the offset.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.clock import Deadline
from stagewise.data.binning import choose_bins
from stagewise.data.level_effects import LevelSample
from stagewise.data.schema import Schema
from stagewise.data.table import DenseTable, SparseTable, Table
from stagewise.data.target_encoding import (
    Cells,
    assign_buckets,
    encode_training_rows,
    fit_encodings,
)
from stagewise.dataset import Dataset, HeldOut, TrainingData
from stagewise.folds import make_folds
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.base import ScalarLoss
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.stacks import Quantiles
from stagewise.model.calibration import (
    N_PREDICTION_FEATURES,
    DifficultyModel,
    count_levels,
    plain_schema,
)
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest, add_forests
from stagewise.params.settings import Settings
from stagewise.preprocessing.statistics import SIGNIFICANT, find_terms
from stagewise.threads import Threads, blocks
from stagewise.uncertainty.conformal import HeldOutRows, effective_size

_MOST_COLUMNS, _BLOCK_ROWS = 128, 2**15
_FEWEST_ROWS = 100
_LARGEST_RATIO, _SMALLEST_SIZE, _CENTRING_STEPS = 4.0, 1e-3, 5
_ROWS_PER_LEAF, _MOST_LEAVES, _LEAST_LEAF_ROWS, _BINS = 250, 8, 20, 32
_SEED = 0


class DifficultyBudget(NamedTuple):
    """How much work a difficulty model may take."""

    n_folds: int
    most_rounds: int
    learning_rate: float
    patience: int


BRIEF, THOROUGH = DifficultyBudget(2, 16, 0.5, 2), DifficultyBudget(3, 50, 0.25, 4)


class _SizeLoss(ScalarLoss):
    """The gamma loss of an error's size, whose log is the score, with clipped gradients.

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
        return np.zeros(1)  # `_relative_logs` has encoded to that.


_LOSS = _SizeLoss()


class DifficultyFitter:
    """Fits a difficulty model for each target of some held-out rows."""

    def __init__(
        self,
        model: FittedModel,
        rows: HeldOutRows,
        budget: DifficultyBudget,
        threads: Threads,
        deadline: Deadline,
    ) -> None:
        self._budget, self._threads, self._deadline = budget, threads, deadline
        self._dataset = dataset = replace(rows.dataset, given_weights=rows.weights, offsets=None)
        self._schema = replace(plain_schema(model.schema), visible={})
        self._n_effective = effective_size(dataset.given_weights, len(dataset))
        n_folds = min(budget.n_folds, dataset.n_units)
        self._inputs = _choose_inputs(model)
        self._has_too_little = (
            self._n_effective < _FEWEST_ROWS or n_folds < 2 or not len(self._inputs)
        )
        self.is_cut_short = False
        if not self._has_too_little and not deadline.has_passed:
            self._folds = make_folds(dataset, n_folds, None, _SEED)
            self._matrix = _gather(dataset.read(self._schema), self._inputs, slice(None))

    def fit(self, sizes: Array, features: Array) -> tuple[DifficultyModel | None, Array | float]:
        """Return a difficulty model, if one helps, and each row's out-of-fold log size."""
        if self._has_too_little or not sizes.any() or self._is_out_of_time():
            return None, 0.0
        dataset = replace(self._dataset, targets=_relative_logs(sizes, self._dataset))
        direct, many = count_levels(self._schema, self._inputs)
        effects, encoded = self._encode_levels(dataset, many)
        forest, logs = self._boost(dataset, _join(self._matrix, direct, encoded, features))
        if forest is None:
            return None, 0.0
        return DifficultyModel(self._inputs, effects, forest), logs

    def _is_out_of_time(self) -> bool:
        """Say whether time is up, with work still to do."""
        self.is_cut_short = self._deadline.has_passed
        return self.is_cut_short

    def _encode_levels(
        self, dataset: Dataset, many: dict[int, int]
    ) -> tuple[dict[int, Array], dict[int, Array]]:
        """Target-encode the columns of many levels: return the effects, and the encoded rows."""
        effects: dict[int, Array] = {}
        encoded = dict.fromkeys(many, np.zeros(len(dataset)))
        if not many:
            return effects, encoded
        [terms] = find_terms(_LOSS, dataset, np.zeros((1, len(dataset))))
        buckets = assign_buckets(_SEED, dataset.unit_keys)
        for place, size in many.items():
            codes = self._matrix[:, place].astype(np.intp)
            found = LevelSample(codes, size, dataset.units).measure(terms)
            if found.z_score > SIGNIFICANT:
                statistics = fit_encodings(Cells(size, codes, buckets, [terms]), [found.prior])
                [effects[place]] = statistics.values
                [encoded[place]] = encode_training_rows(statistics, codes, buckets, 0)
        return effects, encoded

    def _boost(self, dataset: Dataset, table: DenseTable) -> tuple[Forest | None, Array]:
        """Boost the folds in step until their pooled held-out loss stalls, and average them."""
        budget, threads, start = self._budget, self._threads, np.zeros(1)
        data, settings = TrainingData(dataset, self._schema, table, start), self._settings()
        bins = choose_bins(table, dataset.weights, _BINS, threads)
        tests = [HeldOut(dataset.take(test), table.select(test)) for _, test in self._folds]
        boosters = [
            Booster(data.take(fold.train), _LOSS, settings, threads, held_out=test, bins=bins)
            for fold, test in zip(self._folds, tests, strict=True)
        ]
        objective = _LOSS.bind(dataset.targets, dataset.weights.values)
        stopping, logs = EarlyStopping(budget.patience), [np.zeros((1, len(dataset)))]
        stopping.update(0, objective.mean_loss(logs[0], threads))

        def evaluate() -> float:
            logs.append(np.empty_like(logs[0]))
            for booster, fold in zip(boosters, self._folds, strict=True):
                logs[-1][0, fold.test] = booster.held_out_scores()[0]
            return objective.mean_loss(logs[-1], threads)

        train(boosters, StoppingRule(budget.most_rounds, self._deadline, stopping), evaluate)
        n_rounds, best_round = boosters[0].n_rounds, stopping.best_round
        self.is_cut_short = n_rounds < budget.most_rounds and not stopping.has_stalled(n_rounds)
        if not best_round:
            return None, logs[best_round][0]
        members = [(booster.forest(best_round), 1 / len(boosters)) for booster in boosters]
        return add_forests(start, members), logs[best_round][0]

    def _settings(self) -> Settings:
        return Settings(
            method="newton",
            n_estimators=self._budget.most_rounds,
            learning_rate=self._budget.learning_rate,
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


def predict_log_sizes(
    difficulty: DifficultyModel, plain: Schema, table: Table, features: Array, n_jobs: int | None
) -> Array:
    """Return the log of the expected size of the error in each row of `table`."""
    direct, logs = count_levels(plain, difficulty.inputs)[0], np.empty(table.n_rows)
    for rows in blocks(table.n_rows, _BLOCK_ROWS):  # A sparse table is made dense by the block.
        matrix = _gather(table, difficulty.inputs, rows)
        effects = difficulty.level_effects.items()
        encoded = {place: values[matrix[:, place].astype(np.intp)] for place, values in effects}
        joined = _join(matrix, direct, encoded, features[:, rows])
        [logs[rows]] = difficulty.predictor.scores(joined, None, difficulty.forest.n_rounds, n_jobs)
    return logs


def _choose_inputs(model: FittedModel) -> Array:
    """Return all the plain inputs, or in a wide table those of the most influential columns."""
    plain = plain_schema(model.schema)
    owners = plain.input_columns()
    is_kept = ~np.isin(np.arange(len(owners)), [*plain.hidden_inputs()])
    if model.schema.n_columns > _MOST_COLUMNS:
        leading = np.argsort(-model.gain_shares(model.best_round), kind="stable")[:_MOST_COLUMNS]
        is_kept &= np.isin(owners, leading)
    return np.flatnonzero(is_kept).astype(np.int64)


def _gather(table: Table, inputs: Array, rows: slice) -> Array:
    """Return the `inputs` of some `rows`, as floats of shape (n_rows, n_inputs)."""
    if isinstance(table, SparseTable):
        return table.by_row[rows][:, inputs].toarray(order="F").astype(np.float64)
    columns = [table.column(at, rows).astype(np.float64) for at in inputs.tolist()]
    return np.array([np.ma.filled(column, np.nan) for column in columns]).T


def _join(
    matrix: Array, direct: Mapping[int, int], replaced: Mapping[int, Array], features: Array
) -> DenseTable:
    """Return the columns of `matrix`, some of them `replaced`, and one target's `features`."""
    places = [(0, place) for place in range(matrix.shape[1])]
    places += [(1, place) for place in range(N_PREDICTION_FEATURES)]
    return DenseTable([matrix, features.T], places, direct).with_columns(replaced)


def prediction_features(
    model: FittedModel, loss: BaseLoss, scores: Array, offsets: Array | None
) -> Array:
    """Return an array of shape (n_targets, n_features, n_rows). The prediction comes first."""
    predictions = loss.predict(scores)
    features = np.zeros((model.n_targets or 1, N_PREDICTION_FEATURES, scores.shape[1]))
    if isinstance(loss, Quantiles):
        features[0, :2] = np.median(predictions, axis=0), np.ptp(predictions, axis=0)
    else:
        features[:, 0] = predictions
    if offsets is not None and (model.needs_offset or model.needs_exposure):
        features[:, 2] = offsets[: len(features)]
    return features
