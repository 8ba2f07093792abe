"""Proposes derived inputs, from the columns that a pilot found to matter."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from stagewise.data.columns import DateColumn, TargetEncodedColumn
from stagewise.data.derived import (
    MOST_PAIRED_LEVELS,
    Derived,
    Difference,
    Lookup,
    Ratio,
    Read,
    Sum,
    no_limits,
)
from stagewise.data.level_effects import LevelSample
from stagewise.dataset import Dataset, TrainingData, sample_rows
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.preprocessing.statistics import SIGNIFICANT, find_terms

_COLUMNS_TO_PAIR, _COLUMNS_TO_COMBINE, _COLUMNS_IN_SCORE = 8, 10, 40
_MOST_LOOKUP_INPUTS, _MOST_SCORES = 60, 32
_FEWEST_VALUES, _FEWEST_VALUES_TO_LOOK_UP, _ROWS_PER_VALUE = 9, 32, 50
_SAMPLE_ROWS = 10_000
_PENALTY = 1.0


class Ridge(NamedTuple):
    """A ridge regression on some standardised columns, yet to be fitted."""

    template: Sum
    deviations: Array


class FeatureSet(NamedTuple):
    """The derived inputs that a fold gets, short of what it must learn from its own targets."""

    lookups: Sequence[tuple[Lookup, list[int]]] = ()
    """Each without keys, and with the places in `Residuals` that it has a statistic of."""
    oblique: Sequence[Derived] = ()
    ridge: Ridge | None = None

    def fit_linear(self, sample: TrainingData, loss: BaseLoss) -> list[Derived]:
        """Return a ridge regression's score for each output."""
        if self.ridge is None:
            return []
        (template, deviations) = self.ridge
        dataset = sample.dataset.take(sample.dataset.sample(loss, _SAMPLE_ROWS))
        read, weights = sample.schema.reader(dataset.source), dataset.weights.values
        values = np.array([read(column)[dataset.source_rows] for column in template.columns])
        values = values.clip(template.limits[:, :1], template.limits[:, 1:])
        centred = values - template.fills[:, np.newaxis]
        standard = np.nan_to_num(centred / deviations[:, np.newaxis])
        standard = standard.clip(-1e3, 1e3)
        weighted = standard if weights is None else standard * weights
        terms = find_terms(loss, dataset, dataset.starting_scores(sample.intercept))
        residuals = np.array([one.numerators for one in terms[: loss.n_outputs]])
        # Unlike BLAS, einsum adds in the same order however many threads the machine has.
        products = np.einsum("ir,jr->ij", weighted, standard) + _PENALTY * np.eye(len(standard))
        moments = np.einsum("ir,or->io", standard, residuals)
        by_output = np.linalg.solve(products, moments).T / deviations
        return [replace(template, weights=one) for one in by_output]


@dataclass(frozen=True)
class FeatureSearch:
    """The candidates for one fold, whose columns have these gains."""

    fold: TrainingData
    """A sample of its training rows."""
    common: Dataset
    """A sample of all the rows, whose inputs give every fold the same scales and limits."""
    loss: BaseLoss
    gains: Array
    admits: Callable[[Iterable[int]], bool]
    """Says whether the constraints let an input be made from some columns."""
    _samples: dict[int, Array] = field(default_factory=dict)
    _limits: dict[int, tuple[float, float]] = field(default_factory=dict)

    def oblique(self) -> list[Derived]:
        """Return sums, differences and ratios of pairs of the leading numeric columns."""
        varied = (one for one in self._numbers if self._count_values(one) >= _FEWEST_VALUES)
        found: list[Derived] = []
        for pair in self._pairs(itertools.islice(varied, _COLUMNS_TO_COMBINE)):
            first, second = map(self._sample, pair)
            # Four digits, so that a rule reads exactly as it is printed.
            scale = float(f"{first.std() / second.std():.4g}")
            means, fields = np.array([first.mean(), second.mean()]), self._describe(*pair)
            found += [Sum(*fields, np.array([1, weight]), means) for weight in (scale, -scale)]
            if min(first.min(), second.min()) >= 0:
                found.append(Ratio(*fields))
        return found

    def differences(self) -> list[Derived]:
        """Return the difference of each pair of the leading dates, with the later one first.

        Dates without any gain count too, since the target may depend on the difference alone.
        """
        dates = [one for one in self.fold.schema.columns_of(DateColumn) if self.admits([one])]
        dates.sort(key=lambda column: -self.gains[column])
        read = cache(self._read_common_rows)
        found: list[Derived] = []
        for pair in self._pairs(dates[:_COLUMNS_TO_PAIR]):
            gaps = read(pair[0]) - read(pair[1])
            gaps = gaps[~np.isnan(gaps)]
            if len(gaps) and gaps.min() < gaps.max():
                later, earlier = pair if np.sign(gaps).sum() >= 0 else reversed(pair)
                found.append(Difference.between(later, earlier, read))
        return found

    def ridge(self) -> Ridge | None:
        """Return a regression on the leading numeric columns, if the table suits one."""
        columns = self._numbers[:_COLUMNS_IN_SCORE]
        if len(columns) < 2 or self.loss.n_outputs > _MOST_SCORES or not self.admits(columns):
            return None
        means = np.array([self._sample(column).mean() for column in columns])
        deviations = np.array([self._sample(column).std() for column in columns])
        return Ridge(Sum(*self._describe(*columns), np.zeros(len(columns)), means), deviations)

    def lookups(
        self, scores: tuple[Array, Array], pairs: bool, max_inputs: int
    ) -> list[tuple[Lookup, list[int]]]:
        """Return the keys whose rows agree in what a pilot's final or early `scores` leave.

        A key is a pair of two categories' levels, or a value that a numeric column often repeats.
        They take up no more inputs than there is `max_inputs` for.
        """
        special, most = self.fold.schema.special, len(self.fold.dataset) / _ROWS_PER_VALUE
        categories = [
            column
            for column in self._ranked
            if column in special and 0 < len(special[column].levels) <= MOST_PAIRED_LEVELS
        ]
        groups = self._pairs(categories[: _COLUMNS_TO_PAIR * pairs]) + [
            (column,)
            for column in self._numbers[: 2 * _COLUMNS_TO_PAIR]
            if _FEWEST_VALUES_TO_LOOK_UP <= self._count_values(column) <= most
        ]
        templates = [
            Lookup(*self._describe(*group), np.empty(0), np.empty((0, 1))) for group in groups
        ]
        dataset = self.fold.dataset
        late, early = (find_terms(self.loss, dataset, one) for one in scores)
        start = find_terms(self.loss, dataset, dataset.starting_scores(self.fold.intercept))

        read = cache(self._read_rows)
        levels_of = cache(lambda column: self._find_levels(read(column)))
        beyond = cache(lambda column: list(map(levels_of(column).remove_effects, early)))
        measured = []
        for group, template in zip(groups, templates, strict=True):
            if len(group) == 1:
                left = late
            elif all(isinstance(special[column], TargetEncodedColumn) for column in group):
                # Target statistics push a level's residuals apart, and hide its pairs.
                left = start
            else:  # Later rounds learn pairs by heart, and early ones leave some of each column.
                left = list(map(levels_of(group[0]).remove_effects, beyond(group[1])))
            levels = self._find_levels(template.read_keys(read))
            measured.append((np.array([levels.measure(one).z_score for one in left]), template))
        found, max_inputs = [], min(max_inputs + 1, _MOST_LOOKUP_INPUTS)
        for z_scores, template in sorted(measured, key=lambda entry: -entry[0].max()):
            residuals = np.flatnonzero(z_scores > SIGNIFICANT).tolist()
            if 0 < len(residuals) < max_inputs:
                found.append((template, residuals))
                max_inputs -= 1 + len(residuals)
        return found

    @cached_property
    def _read_fold(self) -> Read:
        return self.fold.schema.reader(self.fold.dataset.source)

    @cached_property
    def _read_common(self) -> Read:
        return self.fold.schema.reader(self.common.source)

    @cached_property
    def _ranked(self) -> list[int]:
        ranked = np.argsort(-self.gains, kind="stable")[: np.count_nonzero(self.gains)].tolist()
        return [column for column in ranked if self.admits([column])]

    @cached_property
    def _numbers(self) -> list[int]:
        """The leading numeric columns whose sums can neither overflow nor vanish."""
        plain = (one for one in self._ranked if one not in self.fold.schema.special)
        with np.errstate(all="ignore"):
            return [
                column
                for column in itertools.islice(plain, _COLUMNS_IN_SCORE)
                if len(values := self._sample(column)) and 1e-100 < values.std() < 1e100
            ]

    def _pairs(self, columns: Iterable[int]) -> list[tuple[int, ...]]:
        return [pair for pair in itertools.combinations(sorted(columns), 2) if self.admits(pair)]

    def _sample(self, column: int) -> Array:
        """Return some values of a numeric column, none missing and all within its limits."""
        if column not in self._samples:
            values = self._read_common_rows(column)
            finite = values[np.isfinite(values)]
            limits = self._limits[column] = (finite.min(), finite.max()) if len(finite) else (0, 0)
            values = values[sample_rows(len(values), _SAMPLE_ROWS, 0)].clip(*limits)
            self._samples[column] = values[~np.isnan(values)]
        return self._samples[column]

    def _count_values(self, column: int) -> int:
        return len(np.unique(self._sample(column)))

    def _describe(self, *columns: int) -> tuple[Array, Array, Array]:
        """Return some columns, credit for each in proportion to its gain, and their limits."""
        positions, limits = np.array(columns, np.int64), no_limits(len(columns))
        for place, column in enumerate(columns):
            limits[place] = self._limits.get(column, limits[place])
        return positions, self.gains[positions] / self.gains[positions].sum(), limits

    def _read_rows(self, column: int) -> Array:
        return self._read_fold(column)[self.fold.dataset.source_rows]

    def _read_common_rows(self, column: int) -> Array:
        return self._read_common(column)[self.common.source_rows]

    def _find_levels(self, values: Array) -> LevelSample:
        keys, codes = np.unique(values, return_inverse=True)
        return LevelSample(codes, len(keys), self.fold.dataset.units)
