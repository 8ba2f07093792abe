"""Losses of several outputs, each of which has a one-output loss and separate trees."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from stagewise.jit import Array
from stagewise.losses.base import LeafAssignment, RowLoss, ScoredTargets
from stagewise.losses.labels import Labels, PartitionedLabels

_LARGEST_OUTPUT_WEIGHT = 1e100


class Stack(RowLoss):
    """The mean of one loss for each column of the targets."""

    output_weights: Array

    def __init__(self, parts: Sequence[RowLoss], averages: bool = True) -> None:
        self.parts, self.n_outputs, first = parts, len(parts), parts[0]
        self.methods, self.link = first.methods, first.link
        self.variance_power = first.variance_power
        self.refits_leaves, self.refit_needs_rows = first.refits_leaves, first.refit_needs_rows
        self.has_constant_hessian = first.has_constant_hessian
        self.share = 1 / self.n_outputs if averages else 1.0
        self.gradient_scale = first.gradient_scale * self.share
        self.output_weights = np.ones(len(parts))

    @property
    def has_probabilities(self) -> bool:
        return self.parts[0].has_probabilities

    @property
    def is_distributable(self) -> bool:
        return self.parts[0].is_distributable

    def part(self, output: int) -> RowLoss:
        return self.parts[output]

    def output_targets(self, targets: Array, output: int) -> Array:
        """Return the `targets` that one `output` is fitted to."""
        return targets[:, output]

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        losses = np.zeros(len(targets))
        for output, part in enumerate(self.parts):
            span, values = slice(output, output + 1), self.output_targets(targets, output)
            each = part.differentiate(values, scores[span], start, derivatives[span])
            losses += np.multiply(each, self.output_weights[output], out=each)
        return losses * self.share

    def intercept(self, rows: PartitionedLabels) -> Array:
        return np.concatenate([part.intercept(labels) for part, labels in self._with_rows(rows)])

    def check(self, targets: Array) -> None:
        self.parts[0].check(targets)

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        return self._with_parts([part.resolve_auto(view) for part, view in self._with_rows(rows)])

    def rescaled(self, rows: PartitionedLabels) -> Self:
        return self._with_parts([part.rescaled(labels) for part, labels in self._with_rows(rows)])

    def balanced(self, rows: PartitionedLabels) -> Self:
        """Scale each part so that its best constant has the same loss as the others'."""
        sizes = np.abs([_constant_loss(part, labels) for part, labels in self._with_rows(rows)])
        other, least = self._with_parts(self.parts), sizes.mean() / _LARGEST_OUTPUT_WEIGHT
        other.output_weights = sizes.mean() / np.where(sizes > 0, np.maximum(sizes, least), np.inf)
        return other

    def options(self) -> dict[str, Any]:
        """Give one value where the outputs agree on it, and otherwise a list."""
        by_part = [part.options() for part in self.parts]
        columns = {name: [values[name] for values in by_part] for name in by_part[0]}
        return {name: one[0] if len(set(one)) == 1 else one for name, one in columns.items()}

    def default_params(self) -> dict[str, Any]:
        by_part = [part.default_params() for part in self.parts]
        return {name: max(values[name] for values in by_part) for name in by_part[0]}

    def fit_leaves(self, sample: ScoredTargets, output: int, leaves: LeafAssignment) -> Array:
        return self.parts[output].fit_leaves(self.for_output(sample, output), 0, leaves)

    def leaf_values(self, steps: Array) -> Array:
        return self.parts[0].leaf_values(steps)

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        return self.parts[output].best_step(self.for_output(sample, output), 0, direction)

    def predict(self, scores: Array) -> Array:
        return np.vstack([part.predict(scores[[at]]) for at, part in enumerate(self.parts)])

    def probabilities(self, scores: Array) -> Array:
        """Return each output's probability of its second class."""
        parts = enumerate(self.parts)
        return np.column_stack([part.probabilities(scores[[at]])[:, 1] for at, part in parts])

    def _with_parts(self, parts: Sequence[RowLoss]) -> Self:
        other = copy.copy(self)
        other.parts = parts
        return other

    def for_output(self, sample: ScoredTargets, output: int) -> ScoredTargets:
        scores = sample.scores[output : output + 1]
        return ScoredTargets(self.output_targets(sample.targets, output), scores, sample.weights)

    def _with_rows(self, rows: PartitionedLabels) -> Iterator[tuple[RowLoss, PartitionedLabels]]:
        def narrow(output: int, labels: Labels) -> Labels:
            offsets = None if labels.offsets is None else labels.offsets[output : output + 1]
            return Labels(self.output_targets(labels.targets, output), labels.weights, offsets)

        return ((part, rows.map(partial(narrow, at))) for at, part in enumerate(self.parts))


def _constant_loss(loss: RowLoss, rows: PartitionedLabels) -> float:
    constant = loss.intercept(rows)
    return rows.means(lambda labels: loss.evaluate(labels.targets, labels.scores(constant))[:1])[0]


class Quantiles(Stack):
    """Several quantiles of one target.

    Each row's predictions are its raw scores, sorted. They then never cross, their loss is no
    higher, and they rise with any column that all the scores rise with.
    """

    supports_vector_leaves = True

    def output_targets(self, targets: Array, output: int) -> Array:
        return targets

    def draw_sketch(self, draws: Array) -> Array:
        # Quantiles mostly move together. Weights of one sign also keep a monotonic direction.
        return draws * draws

    def options(self) -> dict[str, Any]:
        return {"quantile": [part.options()["quantile"] for part in self.parts]}

    def predict(self, scores: Array) -> Array:
        return np.sort(scores, axis=0)[np.argsort(np.argsort(self.options()["quantile"]))]


class OneVsRest(Stack):
    """The sum of a loss for each class against the rest, on targets of ±1. Two classes need one."""

    def __init__(self, part: RowLoss, n_classes: int) -> None:
        super().__init__([part] * (n_classes if n_classes > 2 else 1), averages=False)
        self.supports_vector_leaves = n_classes > 2

    def output_targets(self, targets: Array, output: int) -> Array:
        return (targets == (output if self.n_outputs > 1 else 1)) * 2.0 - 1.0

    def strata(self, targets: Array) -> Array:
        return targets

    def probabilities(self, scores: Array) -> Array:
        if self.n_outputs == 1:
            return self.parts[0].probabilities(scores)
        apart = super().probabilities(scores) + np.finfo(np.float64).tiny
        return apart / apart.sum(axis=1, keepdims=True)
