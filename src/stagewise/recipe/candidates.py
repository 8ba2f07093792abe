"""Proposes derived inputs, from the columns that a scout found to matter."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from stagewise.data.derived import (
    MOST_PAIRED_LEVELS,
    Derived,
    Lookup,
    Ratio,
    Read,
    Sum,
    no_limits,
)
from stagewise.data.statistics import LEAST_EVIDENCE, Evidence, fit_statistics
from stagewise.jit import Array
from stagewise.parts import in_memory
from stagewise.recipe.trials import Inputs, Learner, LevelLearner
from stagewise.training.examples import sample_rows

_COLUMNS_TO_PAIR, _COLUMNS_TO_COMBINE, _COLUMNS_IN_SCORE = 8, 10, 40
_MOST_LOOKUP_INPUTS, _MOST_SCORES = 60, 32
_FEWEST_VALUES, _FEWEST_VALUES_TO_LOOK_UP, _ROWS_PER_VALUE = 9, 32, 50
_SAMPLE_ROWS = 10_000
_PENALTY = 1.0


@dataclass(frozen=True)
class Candidates:
    """The candidates for some inputs, whose columns have these gains."""

    inputs: Inputs
    gains: Array
    admits: Callable[[Iterable[int]], bool]
    """Says whether the constraints let an input be made from some columns."""
    _samples: dict[int, Array] = field(default_factory=dict)

    def oblique(self) -> list[Derived]:
        """Return sums, differences and ratios of pairs of the leading numeric columns."""
        varied = (one for one in self._numbers if self._count_values(one) >= _FEWEST_VALUES)
        found: list[Derived] = []
        for pair in self._pairs(itertools.islice(varied, _COLUMNS_TO_COMBINE)):
            first, second = map(self._sample, pair)
            # Four digits, so that a rule reads exactly as it is printed.
            scale = float(f"{first.std() / second.std():.4g}")
            means = np.array([first.mean(), second.mean()])
            found += [Sum(*self._own(*pair), np.array([1, w]), means) for w in (scale, -scale)]
            if min(first.min(), second.min()) >= 0:
                found.append(Ratio(*self._own(*pair)))
        return found

    def linear(self) -> list[tuple[Derived, Learner]]:
        """Return a ridge regression's score for each output, from the leading numeric columns."""
        columns = self._numbers[:_COLUMNS_IN_SCORE]
        if (
            len(columns) < 2
            or self.inputs.loss.n_outputs > _MOST_SCORES
            or not self.admits(columns)
        ):
            return []
        means = np.array([self._sample(column).mean() for column in columns])
        spreads = np.array([self._sample(column).std() for column in columns])
        blank = Sum(*self._own(*columns), np.zeros(len(columns)), means)
        regression = _Regression(blank, spreads, self._read)
        scores = regression.fit(self.inputs.examples.source_rows, self.inputs.evidence)
        return [(score, partial(regression.learn, at, score)) for at, score in enumerate(scores)]

    def lookups(
        self, rows: Array, left: Evidence, pairs: bool, room: int
    ) -> list[tuple[Derived, Learner]]:
        """Return statistics for the keys whose `rows` agree in what a scout `left` unexplained.

        A key is a pair of two categories' levels, or a value that a numeric column often repeats.
        They take up no more inputs than there is `room` for.
        """
        special, most = self.inputs.schema.special, len(rows) / _ROWS_PER_VALUE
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
        judged = [(self._judge(group, rows, left), group) for group in groups]
        found, room = [], min(room + 1, _MOST_LOOKUP_INPUTS)
        for scores, group in sorted(judged, key=lambda entry: -entry[0].max()):
            outputs = np.flatnonzero(scores > LEAST_EVIDENCE).tolist()
            if 0 < len(outputs) < room:
                found.append(self._look_up(group, outputs))
                room -= 1 + len(outputs)
        return found

    @cached_property
    def _read(self) -> Read:
        return self.inputs.schema.reader(self.inputs.examples.source)

    @cached_property
    def _ranked(self) -> list[int]:
        ranked = np.argsort(-self.gains, kind="stable")[: np.count_nonzero(self.gains)].tolist()
        return [column for column in ranked if self.admits([column])]

    @cached_property
    def _numbers(self) -> list[int]:
        """The leading numeric columns whose sums can neither overflow nor vanish."""
        plain = (one for one in self._ranked if one not in self.inputs.schema.special)
        with np.errstate(all="ignore"):
            return [
                column
                for column in itertools.islice(plain, _COLUMNS_IN_SCORE)
                if len(own := self._sample(column)) and 1e-100 < own.std() < 1e100
            ]

    @cached_property
    def _sampled_rows(self) -> Array:
        rows = self.inputs.examples.source_rows
        return rows[sample_rows(len(rows), _SAMPLE_ROWS, 0)]

    def _pairs(self, columns: Iterable[int]) -> list[tuple[int, ...]]:
        return [pair for pair in itertools.combinations(columns, 2) if self.admits(pair)]

    def _sample(self, column: int) -> Array:
        if column not in self._samples:
            values = self._read(column)[self._sampled_rows]
            self._samples[column] = values[~np.isnan(values)]
        return self._samples[column]

    def _count_values(self, column: int) -> int:
        return len(np.unique(self._sample(column)))

    def _own(self, *columns: int) -> tuple[Array, Array, Array]:
        """Return some columns, credit for each in proportion to its gain, and their limits."""
        positions, limits = np.array(columns, np.int64), no_limits(len(columns))
        for place, column in enumerate(columns):
            if column not in self.inputs.schema.special:
                values = self._read(column)[self.inputs.examples.source_rows]
                finite = values[np.isfinite(values)]
                limits[place] = finite.min(), finite.max()
        return positions, self.gains[positions] / self.gains[positions].sum(), limits

    def _blank_lookup(self, group: tuple[int, ...]) -> Lookup:
        return Lookup(*self._own(*group), np.empty(0), np.empty((0, 1)))

    def _judge(self, group: tuple[int, ...], rows: Array, left: Evidence) -> Array:
        # A scout's statistics push the residuals of a level apart, which would hide their pairs'.
        if all(self.inputs.schema.column(column).tables is not None for column in group):
            rows, left = self.inputs.examples.source_rows, self.inputs.evidence
        found = self._blank_lookup(group).read_keys(self._read)
        keys, codes = np.unique(found[rows], return_inverse=True)
        return left.pooled().measure_agreement(in_memory(codes), len(keys))

    def _look_up(self, group: tuple[int, ...], outputs: list[int]) -> tuple[Derived, Learner]:
        rows, blank = self.inputs.examples.source_rows, self._blank_lookup(group)
        known = np.unique(blank.read_keys(self._read)[rows])
        known = known[~np.isnan(known)]
        codes = replace(blank, keys=known).find_entries(self._read)
        tables = fit_statistics(codes[rows], len(known) + 1, outputs, self.inputs.evidence)[0]
        lookup = replace(blank, keys=known, tables=tables)
        return lookup, LevelLearner(codes, tables[0], outputs)


@dataclass(frozen=True)
class _Regression:
    blank: Sum
    spreads: Array
    read: Read

    def fit(self, rows: Array, evidence: Evidence) -> list[Sum]:
        chosen = sample_rows(len(rows), _SAMPLE_ROWS, 0)
        values = np.array([self.read(column)[rows[chosen]] for column in self.blank.columns])
        standard = (values - self.blank.fills[:, np.newaxis]) / self.spreads[:, np.newaxis]
        standard = np.nan_to_num(standard).clip(-1e3, 1e3)
        weighted = standard if evidence.weights is None else standard * evidence.weights[chosen]
        # Unlike BLAS, einsum adds in the same order however many threads the machine has.
        products = np.einsum("ir,jr->ij", weighted, standard) + _PENALTY * np.eye(len(standard))
        moments = np.einsum("ir,or->io", standard, evidence.weighted_residuals[:, chosen])
        weights = np.linalg.solve(products, moments).T / self.spreads
        return [replace(self.blank, weights=own) for own in weights]

    def learn(self, output: int, whole: Sum, rows: Array, evidence: Evidence) -> list[Array]:
        """Return a fold's score, level with the `whole` one that its trees will be given."""
        own = self.fit(rows, evidence)[output]
        return [own.inputs(self.read)[0] + ((whole.weights - own.weights) * own.fills).sum()]
