"""Estimates the SHAP values of the columns behind derived inputs, such as `a + b`.

TreeSHAP cannot say what a split on `a + b` does when only `a` is known. So for the columns behind
such inputs, the Shapley value is estimated from predictions. A column's *first* effect is what it
adds when no other column is known, and its *last* is what it adds when all others are. Their mean
is its Shapley value if columns interact only in pairs (the trapezoid rule on Owen's integral). What
is left of the columns' total comes from higher interactions, and goes to each in proportion to the
gap between its two effects. Those weights are positive, so effects that cancel do no harm.

Unknown columns take the values of a few synthetic reference rows, from `marginals`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.explain.marginals import Marginals
from stagewise.jit import Array
from stagewise.model.hybrids import CodedRows, HybridScorer
from stagewise.threads import Threads, blocks

_FIRST_REFERENCES, _LAST_REFERENCES, _FEWEST_REFERENCES = 160, 64, 2
"""Reference rows for all columns together. A first effect averages over more columns."""
_MOST_GROWTH = 4
_LEADING_COLUMNS, _PAIR_REFERENCES = 10, 8
_CENTRING_ROWS, _CENTRING_ROWS_FOR_PAIRS = 512, 128
_SIZE_WEIGHT = 0.05


class _Effect(NamedTuple):
    """What some columns add together beyond what fewer of them add."""

    columns: tuple[int, ...]
    n_references: int
    is_last: bool


class _Design(NamedTuple):
    """The hybrid rows to score for each row, and the linear map from their scores to effects."""

    known: Array
    """Shape (n_columns, n_hybrids)."""
    references: CodedRows
    """One for each hybrid."""
    matrix: Any
    means: Array | float = 0.0
    """Each effect's mean over synthetic rows, which is subtracted."""
    gaps: Array | float = 0.0
    """The mean distance between each first effect and its last, over the same rows."""


class DerivedShap:
    """Estimates the values of `columns`: those behind the combined inputs of the first rounds."""

    def __init__(self, scorer: HybridScorer, marginals: Marginals, n_rounds: int) -> None:
        self._scorer, self._marginals = scorer, marginals
        self._trees = np.arange(scorer.forest.count_trees(n_rounds))
        is_combined = np.array([len(columns) > 1 for columns in scorer.feature_columns])
        features = scorer.features_in(self._trees)
        self.columns = scorer.columns_of(features & is_combined)
        self.has_other_columns = len(scorer.columns_of(features)) > len(self.columns)
        self._gains = scorer.schema.credit_columns(scorer.forest.gains(n_rounds))[self.columns]

    def values(self, rows: CodedRows, totals: Array, threads: Threads) -> Array:
        """Divide `totals`, of shape (n_rows, n_outputs), among `columns`, on a new middle axis."""
        first, last = np.split(self._measure(self._single_design, rows, threads), 2)
        values = (first + last) / 2
        # Where nothing interacts, the rest is an error in the marginals, which grows with a value.
        weights = np.abs(last - first) + self._single_design.gaps + _SIZE_WEIGHT * np.abs(values)
        weights += np.finfo(float).tiny
        # Python's sum adds in one order, whatever the number of rows.
        return (values + weights / sum(weights) * (totals - sum(values))).swapaxes(0, 1)

    def interactions(self, rows: CodedRows, threads: Threads) -> Array:
        """Return interactions of shape (n_rows, len(columns), len(columns), n_outputs).

        The diagonal is zero.
        """
        first, last = np.split(self._measure(self._pair_design, rows, threads), 2)
        n_columns, (down, across) = len(self.columns), np.triu_indices(len(self.columns), 1)
        cells = np.zeros((rows.n_rows, n_columns, n_columns, first.shape[-1]))
        cells[:, down, across] = cells[:, across, down] = (first + last).swapaxes(0, 1) / 4
        return cells

    @cached_property
    def _single_design(self) -> _Design:
        # The error of an estimate grows with the size of the column's effect.
        sizes = np.sqrt(self._gains.clip(0)) + np.finfo(float).tiny
        shares = dict(zip(self.columns.tolist(), sizes / sizes.sum(), strict=True))
        effects = [
            _Effect((column,), self._count_references(column, budget * share), is_last)
            for is_last, budget in ((False, _FIRST_REFERENCES), (True, _LAST_REFERENCES))
            for column, share in shares.items()
        ]
        return self._plan(effects, _CENTRING_ROWS)

    @cached_property
    def _pair_design(self) -> _Design:
        leading = set(self.columns[np.argsort(-self._gains, kind="stable")[:_LEADING_COLUMNS]])
        effects = [
            _Effect(pair, _PAIR_REFERENCES if leading.issuperset(pair) else 1, is_last)
            for is_last in (False, True)
            for pair in itertools.combinations(self.columns.tolist(), 2)
        ]
        return self._plan(effects, _CENTRING_ROWS_FOR_PAIRS)

    def _count_references(self, column: int, wanted: float) -> int:
        """Return a power of two near `wanted`, or more for a column in a pair of categories."""
        # Levels have no order that would let a few stand for the rest.
        n_levels = max(
            len(self._scorer.schema.column(other).levels)
            for group in self._scorer.combined
            if column in group.columns
            for other in group.columns
        )
        count = max(wanted, min(2 * n_levels, _MOST_GROWTH * wanted), _FEWEST_REFERENCES)
        return 2 ** round(math.log2(count))

    def _plan(self, effects: Sequence[_Effect], n_centring_rows: int) -> _Design:
        """Return the design for `effects`, centred on `n_centring_rows` synthetic rows."""
        sizes = sorted({effect.n_references for effect in effects})
        drawn = [self._marginals.draw(size, size) for size in sizes]
        starts = dict(zip(sizes, itertools.accumulate([0, *sizes]), strict=False))
        hybrids: dict[tuple[int, tuple[int, ...], bool], int] = defaultdict(lambda: len(hybrids))
        terms = [
            (coefficient, place, hybrids[reference, flipped, effect.is_last])
            for place, effect in enumerate(effects)
            for coefficient, reference, flipped in _expand(effect, starts[effect.n_references])
        ]
        known = np.empty((self._scorer.schema.n_columns, len(hybrids)), np.bool_)
        for place, (_, flipped, is_last) in enumerate(hybrids):
            known[:, place], known[list(flipped), place] = is_last, not is_last
        references = CodedRows(*map(np.hstack, zip(*drawn, strict=True)))
        references = references.take([reference for reference, _, _ in hybrids], np.newaxis)
        coefficients, *cells = zip(*terms, strict=True)
        design = _Design(known, references, sparse.csr_array((coefficients, tuple(cells))))
        sample = self._measure(design, self._marginals.draw(n_centring_rows, 0), Threads(1))
        means = sample.mean(axis=1, keepdims=True)
        first, last = np.split(sample - means, 2)
        return design._replace(means=means, gaps=np.abs(last - first).mean(axis=1, keepdims=True))

    def _measure(self, design: _Design, rows: CodedRows, threads: Threads) -> Array:
        """Return the effects of `design` on `rows`, of shape (n_effects, n_rows, n_outputs)."""

        def measure(block: slice, worker: int) -> Array:
            some = rows.take(block)
            scores = self._scorer.score(self._trees, some, design.references, design.known)
            return np.stack([design.matrix @ output for output in scores], axis=-1)

        size = max(1, self._scorer.block_size // design.known.shape[1])
        return np.hstack(threads.map(measure, blocks(rows.n_rows, size))) - design.means


def _expand(effect: _Effect, start: int) -> Iterator[tuple[float, int, tuple[int, ...]]]:
    """Yield the terms of `effect` by inclusion-exclusion, for reference rows from `start` on.

    A term is a coefficient, a reference row, and the only columns that are known (in a first
    effect) or unknown (in a last one). The term with no known column is left to the centring.
    """
    for size in range(0 if effect.is_last else 1, len(effect.columns) + 1):
        n_unknown = size if effect.is_last else len(effect.columns) - size
        for flipped in itertools.combinations(effect.columns, size):
            for reference in range(start, start + effect.n_references):
                # With no unknown column, every reference row gives the row itself.
                yield (-1) ** n_unknown / effect.n_references, reference if flipped else 0, flipped
