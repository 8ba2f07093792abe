"""Boosts a student on a teacher's raw scores, within a share of the teacher's time to predict."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import StoppingRule, train
from stagewise.data.binning import ColumnBins, choose_bins
from stagewise.data.schema import Schema
from stagewise.data.source import empty_source
from stagewise.data.table import Table
from stagewise.dataset import Dataset, TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.base import RowLoss
from stagewise.losses.elementary import portable_log
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.logistic import LogLoss
from stagewise.losses.squared import SquaredError
from stagewise.losses.stacks import Stack
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_TREE_COST = 60
"""Adding a tree's leaf value to a score takes about as long as testing this many splits."""
_SPEEDUP, _LEAST_SPEEDUP = 12, 2.5
"""Of the trees alone. Reading a table takes a student almost as long as its teacher."""
_CHEAP_ROUNDS = 160
"""So many take about as long as reading a small table, so fewer would save little."""
_LEAF_BYTES, _VALUE_BYTES = 11, 2
"""In a model file: a leaf with its split and threshold, and each of its values."""
_MOST_LEAVES, _FEWEST_LEAVES, _FEWEST_ROUNDS = 64, 4, 50
_DISTANCE, _LOWEST_RATE, _HIGHEST_RATE = 40, 0.1, 0.6
"""The distance is the learning rate times the rounds. Targets without noise allow high rates."""
_MOST_BINS = 254
"""So that prediction can hold a row's code in one byte."""
_LONGEST_STEP, _LEAF_ROWS, _LEAST_PROBABILITY = 2.0, 10, 1e-12


def _estimate_cost(forest: Forest) -> float:
    """Return the time that a `forest` takes to score a row, in tests of a split."""
    n_trees = len(forest.tree_starts) - 1
    return np.count_nonzero(forest.left) + n_trees * _tree_cost(forest.value[0].size)


def _tree_cost(n_values: int) -> float:
    return _TREE_COST * (1 + n_values) / 2


class _SoftLogLoss(RowLoss):
    """Cross-entropy with the teacher's probabilities, up to a constant.

    It differs from the log loss of the first class by a term that is linear in the scores. The
    targets are that term's slopes: the first class's gradients at the teacher's scores.
    """

    def __init__(self, n_classes: int) -> None:
        self._hard = LogLoss(n_classes)
        self.n_outputs = self._hard.n_outputs

    def make_targets(self, scores: Array) -> Array:
        """Return the targets that are met by `scores`. Both have shape (n_outputs, n_rows)."""
        return self._hard.evaluate(np.zeros(scores.shape[1]), scores)[1]

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        rows, slopes = slice(start, start + len(targets)), targets.reshape(len(targets), -1).T
        losses = self._hard.differentiate(np.zeros(len(targets)), scores, start, derivatives)
        gradients, hessians = np.moveaxis(derivatives[: self.n_outputs, rows], 2, 0)
        gradients -= slopes
        # At a student's high learning rate, Newton steps diverge where probabilities are tiny.
        np.maximum(hessians, np.abs(gradients) / _LONGEST_STEP, out=hessians)
        return losses - np.einsum("or,or->r", slopes, scores[:, rows])

    def intercept(self, rows: PartitionedLabels) -> Array:
        slopes = rows.means(lambda labels: [*labels.targets.reshape(len(labels.targets), -1).T])
        others = slopes if self.n_outputs == 1 else slopes[1:]  # Those classes' mean probabilities.
        logs = portable_log(np.append(1 - others.sum(), others).clip(_LEAST_PROBABILITY))
        return np.diff(logs) if self.n_outputs == 1 else logs - logs.mean()


class Student(NamedTuple):
    """A student that has been boosted."""

    booster: Booster
    losses: Array
    """How far it is from the teacher before any round and after each, of shape (n_rounds + 1,)."""


@dataclass(frozen=True)
class StudentTrainer:
    """Plans and fits students of a `teacher`, which was fitted with a `loss`."""

    teacher: FittedModel
    loss: BaseLoss
    threads: Threads

    @property
    def is_teacher_fast(self) -> bool:
        """Whether even the quickest student would save little time."""
        least = _FEWEST_ROUNDS * self._round_cost(_MOST_LEAVES)
        return _estimate_cost(self.teacher.forest) <= _LEAST_SPEEDUP * least

    def count_rounds(self, n_leaves: int = _MOST_LEAVES) -> int:
        """Return how many rounds of trees with `n_leaves` a student has the time to predict."""
        as_slow = _estimate_cost(self.teacher.forest) / self._round_cost(n_leaves)
        cheap = min(as_slow / (1 if self.is_teacher_fast else _LEAST_SPEEDUP), _CHEAP_ROUNDS)
        return int(max(as_slow / _SPEEDUP, cheap, _FEWEST_ROUNDS))

    def plan(self, n_bytes: float = math.inf, most_rounds: float = math.inf) -> Settings:
        """Return the settings of a student whose trees take about `n_bytes` at most."""
        given, forest = self.teacher.settings, self.teacher.forest
        per_leaf = _LEAF_BYTES * self._trees_per_round + _VALUE_BYTES * self.loss.n_outputs
        n_leaves = int(np.clip(n_bytes / per_leaf / _FEWEST_ROUNDS, _FEWEST_LEAVES, _MOST_LEAVES))
        affordable = max(n_bytes / per_leaf / n_leaves, 1)
        n_rounds = int(min(self.count_rounds(n_leaves), affordable, most_rounds))
        rate = np.clip(_DISTANCE / n_rounds, _LOWEST_RATE, max(_HIGHEST_RATE, n_rounds**-0.5))
        groups = given.get("interaction_cst")
        asks_stumps = given.get("max_depth") == 1 or given.get("max_leaf_nodes") == 2
        joins_columns = any(len(one.columns) > 1 for one in self.teacher.schema.derived)
        if (asks_stumps or len(forest.list_levels()) == 1) and not joins_columns:
            groups = [[at] for at in sorted(self._used_columns)]  # Stumps make an additive model.
        return Settings(
            method="newton",
            n_estimators=n_rounds,
            learning_rate=round(float(rate), 4),
            max_depth=None,
            max_leaf_nodes=n_leaves,
            min_samples_leaf=_LEAF_ROWS,
            min_samples_split=2,
            min_impurity_decrease=0.0,
            l2_regularization=1.0,
            subsample=1.0,
            max_features=None,
            max_bins=_MOST_BINS,
            random_state=given["random_state"],
            monotonic_cst=given.get("monotonic_cst"),
            interaction_cst=groups,
        )

    def fit(self, schema: Schema, table: Table, scores: Array, settings: Settings) -> Student:
        """Boost on the inputs in `table`, towards `scores` of shape (n_outputs, n_rows)."""
        loss, targets = self._choose_loss(scores)
        source = empty_source(table.n_rows, schema.n_columns, schema.names)
        dataset = Dataset(source, None, targets, None, None)
        unused = set(range(schema.n_columns)) - self._used_columns
        visible = replace(schema, visible=dict.fromkeys(unused, frozenset()))
        data = TrainingData(dataset, visible, table, loss.intercept(dataset.labels))
        bins = self._add_thresholds(choose_bins(table, dataset.weights, _MOST_BINS, self.threads))
        shares = self._trees_per_round < self.loss.n_outputs
        booster = Booster(data, loss, settings, self.threads, bins=bins, vector_leaves=shares)
        train([booster], StoppingRule(settings.n_estimators))
        booster.release_rows()
        losses = np.array([booster.initial_loss, *booster.train_losses])
        return Student(booster, np.maximum(losses - loss.evaluate(targets, scores)[0].mean(), 0))

    @property
    def _trees_per_round(self) -> int:
        return 1 if self.loss.supports_vector_leaves else self.loss.n_outputs

    @cached_property
    def _used_columns(self) -> set[int]:
        """Those that the teacher splits. A student may split no others."""
        owners = self.teacher.schema.input_columns()
        return set(owners[np.isin(np.arange(len(owners)), self.teacher.forest.column)].tolist())

    def _add_thresholds(self, bins: list[ColumnBins]) -> list[ColumnBins]:
        """Give each column's `bins` the teacher's best thresholds, so that its steps stay sharp."""
        forest, bins = self.teacher.forest, list(bins)
        starts, splits = np.cumsum([0, *map(len, forest.thresholds)]), forest.cut > 0
        places = starts[forest.column[splits]] + forest.cut[splits] - 1
        gains = np.split(np.bincount(places, forest.gain[splits], starts[-1]), starts[1:])
        for at in range(self.teacher.schema.n_columns):
            best = forest.thresholds[at][np.argsort(-gains[at], kind="stable")[: _MOST_BINS // 2]]
            if (
                self.teacher.schema.column(at).is_ordinal
                and best.dtype == bins[at].thresholds.dtype
            ):
                own = bins[at].coarsened(_MOST_BINS - len(best))
                bins[at] = replace(own, thresholds=np.union1d(own.thresholds, best))
        return bins

    def _round_cost(self, n_leaves: int) -> float:
        n_trees = self._trees_per_round
        return n_trees * (n_leaves + _tree_cost(self.loss.n_outputs // n_trees))

    def _choose_loss(self, scores: Array) -> tuple[RowLoss, Array]:
        """Return a loss that is lowest at the teacher's `scores`, and its targets.

        Cross-entropy spends no leaves on classes that are very unlikely. An offset could make any
        of them likely.
        """
        teacher, targets = self.teacher, scores
        loss: RowLoss = SquaredError()
        if (
            teacher.classes is not None
            and self.loss.link.is_multinomial
            and not teacher.needs_offset
        ):
            soft = _SoftLogLoss(2 if teacher.n_targets else len(teacher.classes))
            by_label = np.split(scores, len(scores) // soft.n_outputs)
            loss, targets = soft, np.vstack(list(map(soft.make_targets, by_label)))
        if len(scores) > loss.n_outputs:
            loss = Stack([loss] * len(scores))
        return loss, targets[0] if len(targets) == 1 else targets.T
