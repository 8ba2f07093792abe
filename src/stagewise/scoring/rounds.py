"""`scoring`: the scorers that measure held-out rows after each round. The first one decides."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from stagewise.dataset import Dataset, HeldOut
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.decisions import DEFAULT_THRESHOLD, choose_classes
from stagewise.losses.queries import gather_queries, measure_ndcg
from stagewise.losses.survival import SurvivalLoss
from stagewise.model.predict.predictor import Predictor
from stagewise.params.scorers import is_scorer, name_scorer
from stagewise.scoring.formulas import OF_COUNTS, OF_NUMBERS, OF_PROBABILITIES, Counts
from stagewise.scoring.ranks import RankedClasses
from stagewise.scoring.scorers import (
    Echo,
    ScoredClassifier,
    call_scorer,
    refusal,
    require_name,
    spell_classes,
)
from stagewise.scoring.threshold import tune_threshold

_OF_RANKS = "roc_auc", "average_precision"
_OWN_NAMES = {"ranking": ["ndcg"], "survival": ["concordance"]}
_NDCG = re.compile(r"ndcg(?:@([1-9]\d{0,8}))?")

Measure = Callable[[Array], float]
"""From raw scores, of shape (n_outputs, n_rows)."""


@dataclass(frozen=True)
class Scoring:
    """Some `scorers` of a model for a `task`, which has this `loss` and any `classes`."""

    scorers: Sequence[Any]
    task: str
    loss: BaseLoss
    classes: Array | None
    threshold: Any = DEFAULT_THRESHOLD
    """A probability, or the scorer that tunes one on the rows that are scored."""

    def __post_init__(self) -> None:
        known = [*_OF_RANKS, *OF_COUNTS, *OF_NUMBERS, *OF_PROBABILITIES]
        for scorer in self.scorers:
            if not (self.task == "ranking" and _NDCG.fullmatch(str(scorer))):
                require_name("scoring", scorer, [*known, *_OWN_NAMES.get(self.task, ())])

    @cached_property
    def names(self) -> list[str]:
        """Each scorer's name. One that is repeated gains its position, from 1."""
        names = [*map(name_scorer, self.scorers)]
        return [name + f"_{at + 1}" * (name in names[:at]) for at, name in enumerate(names)]

    def bind(self, datasets: Iterable[Dataset]) -> list["ScoredRows"]:
        """Return the held-out rows of each fold, or of the validation set, ready to be scored."""
        parts = [ScoredRows(self, dataset) for dataset in datasets]
        self._require_usable(parts)
        return parts

    def _require_usable(self, parts: Sequence["ScoredRows"]) -> None:
        """Refuse, before training, a scorer that fails or is undefined on all the `parts`."""
        for number, scorer in enumerate(self.scorers):
            try:
                if not np.isnan([part.rehearse(number) for part in parts]).all():
                    continue
            except (AttributeError, TypeError, ValueError) as error:
                raise refusal("scoring", scorer, error) from error
            where = "the held-out rows" if len(parts) == 1 else "the held-out rows of every fold"
            raise ValueError(
                f"scoring={self.names[number]!r} is undefined on {where}: they are too few, lack "
                "a class, or all have the same target."
            )


class ScoredRows:
    """The rows of a `dataset`, which has the user's weights and no class weights, to be scored."""

    def __init__(self, scoring: Scoring, dataset: Dataset) -> None:
        labels = dataset.gather_labels()
        self._scoring, self._loss = scoring, scoring.loss
        self._targets, self._weights = labels.targets, labels.given_weights
        self.weight = labels.total_weight
        self._ranked: RankedClasses | None = None
        self._measures = [*map(self._choose_measure, scoring.scorers)]

    def measure(self, scores: Array) -> list[float]:
        """Return what each scorer makes of some raw `scores`, of shape (n_outputs, n_rows)."""
        if self._ranked is None:
            return [measure(scores) for measure in self._measures]
        found = dict(zip(_OF_RANKS, self._ranked.measure(scores[0]), strict=True))  # One sort.
        pairs = zip(self._scoring.scorers, self._measures, strict=True)
        return [found[one] if one in _OF_RANKS else measure(scores) for one, measure in pairs]

    def trace(self, predictor: Predictor, rows: HeldOut) -> Array:
        """Return the deciding score after each round of a finished model. `rows` has the inputs."""
        offsets = rows.dataset.gather_labels().offsets
        stages = predictor.staged_scores(rows.table.loaded(), offsets, predictor.n_rounds)
        return np.array([*map(self._measures[0], stages)])

    def __len__(self) -> int:
        return len(self._targets)

    def rehearse(self, number: int) -> float:
        """Try the scorer of this `number` on made-up scores."""
        scores = np.random.default_rng(0).normal(size=(self._loss.n_outputs, len(self._targets)))
        return self._measures[number](scores if self._scoring.classes is not None else abs(scores))

    def _choose_measure(self, scorer: Any) -> Measure:
        name, task, loss = scorer if isinstance(scorer, str) else "", self._scoring.task, self._loss
        targets = self._targets[:, 0] if task == "ranking" else self._targets
        is_single = targets.ndim == 1 and loss.n_outputs == 1
        has_classes = self._scoring.classes is not None
        if name in _OF_RANKS and is_single and np.isin(targets, (0, 1)).all():
            self._ranked = ranked = RankedClasses(targets > 0, self._weights)
            return lambda scores: ranked.measure(scores[0])[_OF_RANKS.index(name)]
        if name in OF_COUNTS and is_single and has_classes:
            return lambda scores: float(OF_COUNTS[name](self._count(scores)))
        if name == "accuracy" and has_classes and targets.ndim == 1:
            return lambda scores: self._mean(self._choose(scores) == targets)
        if name in OF_PROBABILITIES and loss.has_probabilities and targets.ndim == 1:
            formula = partial(OF_PROBABILITIES[name], targets)
            return lambda scores: formula(loss.probabilities(scores), self._mean)
        if name in OF_NUMBERS and is_single and not has_classes:
            return lambda scores: OF_NUMBERS[name](targets, loss.predict(scores)[0], self._mean)
        if found := _NDCG.fullmatch(name):
            return self._rank_queries(found[1])
        if name == "concordance":
            return self._concordance
        return partial(self._call_on_classes if has_classes else self._call, scorer, targets)

    def _mean(self, values: Array) -> float:
        if self._weights is None:
            return float(values.mean())
        return float((values * self._weights).sum()) / self.weight

    def _choose(self, scores: Array) -> Array:
        """Return each row's class, or for each label whether it applies, as `predict` would."""
        threshold, classes = self._scoring.threshold, self._scoring.classes
        if self._targets.ndim == 2:
            return (scores.T > 0).astype(np.intp)
        if is_scorer(threshold):
            assert classes is not None
            rows = self._targets, self._loss.probabilities(scores)[:, 1], self._weights
            threshold = tune_threshold(threshold, classes, *rows, is_rough=True)
        return choose_classes(self._loss, scores, threshold)

    def _count(self, scores: Array) -> Counts:
        cells = np.bincount(2 * self._choose(scores) + self._targets, self._weights, 4)
        return Counts(*cells[::-1].astype(np.float64))

    def _rank_queries(self, cutoff: str | None) -> Measure:
        options = self._loss.options()
        places = int(cutoff or options["ndcg_cutoff"])
        queries = gather_queries(self._targets, self._weights, places, options["ndcg_gain"])
        return lambda scores: queries.average(measure_ndcg(queries, scores[0]))

    def _concordance(self, scores: Array) -> float:
        from stagewise.evaluation.survival import concordance

        assert isinstance(self._loss, SurvivalLoss)
        return concordance(self._targets, self._loss.risk_sign * scores[0], self._weights)

    def _call(self, scorer: Any, targets: Array, scores: Array) -> float:
        numbers = self._loss.predict(scores)
        is_vector = len(numbers) == 1 and (targets.ndim == 1 or self._scoring.task == "survival")
        said = (numbers[0] if is_vector else numbers.T).copy()
        return call_scorer(scorer, Echo(), said, targets.copy(), self._weights)

    def _call_on_classes(self, scorer: Any, targets: Array, scores: Array) -> float:
        assert self._scoring.classes is not None
        labels = spell_classes(scorer, self._scoring.classes)
        # scikit-learn knows several labels by their having a pair of classes each.
        columns = labels if targets.ndim == 1 else np.tile([0, 1], (targets.shape[1], 1))
        stand_in = ScoredClassifier(columns, self._loss, lambda raw: labels[self._choose(raw)])
        try:
            return call_scorer(scorer, stand_in, scores, labels[targets], self._weights)
        except ValueError:
            if len(np.unique(targets)) < len(labels):  # A fold may lack a rare class.
                return math.nan
            raise


def average_folds(scores: Sequence[Any], parts: Sequence[ScoredRows]) -> Array:
    """Return the weighted mean of the `scores` of each of some `parts`, where those are defined."""
    values = np.stack(scores, axis=-1, dtype=np.float64)
    weights = np.array([part.weight for part in parts])
    is_defined, shares = ~np.isnan(values), weights / weights.sum()
    with np.errstate(invalid="ignore"):
        sums = np.where(is_defined, values * shares, 0.0).sum(axis=-1)
        return sums / (is_defined * shares).sum(axis=-1)
