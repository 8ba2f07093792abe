"""The base classes of the losses.

A `BaseLoss` is a formula with its parameters. Bound to some targets and weights, it gives an
`Objective`, as in LightGBM, which computes their gradients and hessians in each round.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # It loads `optimize`, which is slow, on first use.

from stagewise.jit import Array
from stagewise.jit.sums import accumulate, add_values, new_accumulator, total
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.links import NUMPY, Link
from stagewise.threads import Threads, blocks

_LARGEST_MOVE = 40.0
_PARALLEL_FROM_SCORES = 50_000

Visit = Callable[[slice, int], None]
"""A callback for a block of rows whose derivatives are ready. It also gets the thread's number."""


class ScoredTargets(NamedTuple):
    """The targets of some rows, with their raw scores and any weights."""

    targets: Array
    """Numbers, or class codes from 0, of shape (n_rows,) or (n_rows, n_targets)."""
    scores: Array
    """Of shape (n_outputs, n_rows)."""
    weights: Array | None


class LeafAssignment(NamedTuple):
    """What a loss needs to refit the leaves of a grown tree."""

    labels: Array
    """For each row, twice its leaf, plus one if it was not sampled."""
    newton_steps: Array
    """Each node's Newton step, with its penalty."""
    shrinkage: Array
    """For each node, the share of an unpenalised value that the L2 penalty leaves."""
    buffers: Array
    """Scratch space, of shape (2, n_rows)."""
    threads: Threads


class Objective(ABC):
    """A loss on one set of rows, with whatever can be worked out before their scores are known."""

    block_rows = 2**15
    """It is fixed, so that a loss is added up in the same order on any number of threads."""

    def __init__(self, loss: "BaseLoss", targets: Array, weights: Array | None) -> None:
        self.loss, self.targets, self.weights = loss, targets, weights
        self.total_weight = float(len(targets)) if weights is None else total(accumulate(weights))
        self._is_parallel = len(targets) * loss.n_outputs >= _PARALLEL_FROM_SCORES

    @functools.cached_property
    def _blocks(self) -> list[slice]:
        return blocks(len(self.targets), self.block_rows)

    @abstractmethod
    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        """Return the mean loss, which must not depend on the number of threads.

        `scores` has shape (n_outputs, n_rows). Each row's gradient goes to `derivatives[output,
        row]`, followed by its hessian unless that is constant. Neither is weighted yet. Every row
        is then passed to `visit` once.
        """

    def accumulate_weights(self) -> Array:
        """Return an accumulator of what the summed losses are divided by."""
        return accumulate(np.array([len(self.targets)]) if self.weights is None else self.weights)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        """Return the mean loss alone."""
        return self.differentiate(scores, self.loss.new_derivatives(len(self.targets)), threads)

    def evaluate(self, scores: Array) -> tuple[float, Array]:
        """Return the mean loss, and the gradients in the shape of `scores`."""
        derivatives = self.loss.new_derivatives(len(self.targets))
        loss = self.differentiate(np.ascontiguousarray(scores), derivatives, Threads(1))
        return loss, derivatives[..., 0]


class BaseLoss(ABC):
    """A loss of raw scores. It defines its domain, derivatives, intercept, leaf values and link.

    Any subclass in this package that has `names` is offered by the estimators of its `tasks`. If it
    uses `declares_parameters`, those estimators take its parameters too.
    """

    names: tuple[str, ...] = ()
    """What `loss=` calls it. A subclass does not inherit them."""
    tasks: tuple[str, ...] = ("regression",)
    """Or "classification", "ranking" or "survival". A `ScalarLoss` gets classes as ±1."""
    methods: tuple[str, ...] = ("newton", "friedman", "line_search")
    """The methods that can minimise it; the first is its default."""
    link = Link()
    variance_power = 0.0
    """The power of the mean that it takes the variance of the targets to follow."""
    title = ""
    """What an evaluation calls it, unless that shows it anyway."""
    n_outputs = 1
    has_constant_hessian = False
    """Whether every hessian is one, in which case none is stored."""
    refits_leaves = False
    """Whether `fit_leaves` replaces the Newton steps."""
    refit_needs_rows = False
    """Whether `fit_leaves` reads the rows. If not, `leaf_values` gives the same result."""
    has_custom_inverse = False
    """Whether a user's `inverse_link` takes the place of the link's."""
    has_code = True
    """False for a custom loss that was loaded without its code."""
    is_rowwise = False
    """Whether a row's loss depends on no other row."""
    supports_vector_leaves = False
    """Whether the default model may grow one tree a round for all the outputs."""
    gradient_scale = 1.0
    """What turns the gradients into the true derivatives of the loss, or 0 if nothing does."""
    derivative_unit = 1.0
    """What `rescaled` has multiplied the derivatives by."""
    output_weights: Array | float = 1.0
    """For each output, a further multiplier of its loss and gradients, from `balanced`."""

    @property
    def has_probabilities(self) -> bool:
        return self.link.has_probabilities

    @property
    def is_distributable(self) -> bool:
        """Whether workers that each hold some of the rows can train it."""
        return self.is_rowwise and not self.refit_needs_rows and "newton" in self.methods

    @classmethod
    def parameters(cls) -> list[str]:
        """Return the names of the estimator's parameters that belong to it."""
        return [field.name for field in fields(cls)] if is_dataclass(cls) else []

    @abstractmethod
    def bind(self, targets: Array, weights: Array | None) -> Objective:
        """Return this loss on the rows that have these `targets` and `weights`."""

    @abstractmethod
    def intercept(self, rows: PartitionedLabels) -> Array:
        """Return each output's starting score: the constant that minimises the loss."""

    def check(self, targets: Array) -> None:  # noqa: B027 - most losses take any target
        """Raise an error if any targets are outside the loss's domain."""

    def resolve_auto(self, rows: PartitionedLabels) -> Self:
        """Return this loss with its automatic parameters chosen, once for a whole fit."""
        return self

    def rescaled(self, rows: PartitionedLabels) -> Self:
        """Return this loss with derivatives in a unit that suits one model's training rows."""
        return self

    def balanced(self, rows: PartitionedLabels) -> Self:
        """Return this loss with its targets counting alike, whatever their units."""
        return self

    def options(self) -> dict[str, Any]:
        """Return its parameters, from which it can be made again."""
        return {name: getattr(self, name) for name in self.parameters()}

    def default_params(self) -> dict[str, Any]:
        """Return what `"auto"` means under the `newton` method, where this loss is unusual."""
        return {}

    def strata(self, targets: Array) -> Array | None:
        """Return each row's stratum, a small integer, if folds should be stratified."""
        return None

    def groups(self, targets: Array) -> Array | None:
        """Return each row's group, an integer, if a fold must keep each group whole."""
        return None

    def draw_sketch(self, draws: Array) -> Array:
        """Return each output's weight in a round's gradient sketch, from random fractions."""
        # Half of the outputs against the rest, so that in time trees tell any two apart.
        return np.where(draws.argsort() < len(draws) // 2, 1.0, -1.0)

    def part(self, output: int) -> "BaseLoss":
        """Return the loss that one `output` is fitted by."""
        return self

    def for_output(self, sample: ScoredTargets, output: int) -> ScoredTargets:
        """Return the rows as the `part` of one `output` sees them."""
        return sample

    def fit_leaves(self, sample: ScoredTargets, output: int, leaves: LeafAssignment) -> Array:
        """Return for each node that is a leaf the value that minimises its sampled rows' loss."""
        return self.leaf_values(leaves.newton_steps)

    def leaf_values(self, steps: Array) -> Array:
        """Return the values of leaves, where those follow from their Newton steps alone."""
        return steps

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        """Return the smallest step `>= 0` along `direction` that minimises the loss."""
        weighted = direction if sample.weights is None else direction * sample.weights
        objective, scores = self.bind(sample.targets, sample.weights), sample.scores.copy()

        def derivative(step: float) -> float:
            scores[output] = sample.scores[output] + step * direction
            return float((objective.evaluate(scores)[1][output] * weighted).sum())

        if derivative(0.0) >= 0:
            return 0.0
        # A tree that separates the classes lowers the loss forever, ever less.
        limit = self.largest_move(sample, output) / float(np.abs(direction).max())
        if derivative(limit) <= 0:
            return limit
        return float(scipy.optimize.brentq(derivative, 0, limit, xtol=1e-15 * limit, maxiter=500))

    def largest_move(self, sample: ScoredTargets, output: int) -> float:
        """Return how far one tree could ever need to move a score."""
        return _LARGEST_MOVE

    def predict(self, scores: Array) -> Array:
        """Turn raw `scores` into predictions. Both have shape (n_outputs, n_rows)."""
        return self.link.inverse(scores, NUMPY)

    def probabilities(self, scores: Array) -> Array:
        """Turn `scores` of shape (n_outputs, n_rows) into probabilities, (n_rows, n_classes)."""
        return self.link.probabilities(scores)

    def new_derivatives(self, n_rows: int) -> Array:
        """Return an empty array for `Objective.differentiate` to write to."""
        return np.empty((self.n_outputs, n_rows, 1 if self.has_constant_hessian else 2))


class Formula:
    """A loss's kernel, which the training threads can call without Python.

    For one output it takes the arguments of `ScalarLoss.fill`, and then the constants as an array.
    For several, it takes the targets, all the scores, the derivatives by output, the first row,
    the losses, and a buffer of twice their length.
    """

    def __init__(self, kernel: Callable[..., None], *constants: float) -> None:
        self.kernel, self.constants = kernel, np.array(constants, np.float64)


class RowLoss(BaseLoss):
    """A loss that is a mean over rows, each of which depends on no other."""

    is_rowwise = True

    @abstractmethod
    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        """Return the losses of the rows from `start` on, whose float64 targets are given.

        Their derivatives go to their places in `derivatives`.
        """

    def formula(self) -> Formula | None:
        """Return the kernel that does all of `differentiate`, if there is one."""
        return None

    def bind(self, targets: Array, weights: Array | None) -> "RowObjective":
        return RowObjective(self, targets, weights)

    def evaluate(self, targets: Array, scores: Array) -> tuple[Array, Array]:
        """Return each row's loss, and the gradients in the shape of `scores`."""
        derivatives, scores = self.new_derivatives(len(targets)), np.ascontiguousarray(scores)
        return self.differentiate(_as_floats(targets), scores, 0, derivatives), derivatives[..., 0]


class ScalarLoss(RowLoss):
    """A loss of one target and one score. It has a `formula`, or else overrides `fill`."""

    def fill(self, targets: Array, scores: Array, derivatives: Array, losses: Array) -> None:
        """Write each row's loss, and its gradient followed by any hessian. All arrays are flat."""
        formula = self.formula()
        assert formula is not None
        formula.kernel(targets, scores, derivatives, losses, formula.constants)

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        rows, losses = slice(start, start + len(targets)), np.empty(len(targets))
        self.fill(targets, scores[0, rows], derivatives[0, rows].ravel(), losses)
        return losses


class RowObjective(Objective):
    """A mean over rows, whose exact sum does not depend on how threads divide the rows."""

    loss: RowLoss

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        return total(self.accumulate(scores, derivatives, threads, visit)) / self.total_weight

    def accumulate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> Array:
        """Do as `differentiate` does, but return an accumulator of the weighted losses."""

        def add_block(rows: slice, worker: int) -> Array:
            targets, accumulator = _as_floats(self.targets[rows]), new_accumulator()
            losses = self.loss.differentiate(targets, scores, rows.start, derivatives)
            if visit is not None:
                visit(rows, worker)
            if self.weights is not None:
                losses *= self.weights[rows]
            add_values(accumulator, losses)
            return accumulator

        accumulators = threads.map(add_block, self._blocks, self._is_parallel)
        return functools.reduce(np.add, accumulators)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        return self.differentiate(scores, self.scratch, threads)

    @functools.cached_property
    def scratch(self) -> Array:
        """An array for the derivatives, when only the loss is wanted."""
        return self.loss.new_derivatives(len(self.targets))


def _as_floats(targets: Array) -> Array:
    """Copy targets so that kernels meet one type, in which each column is contiguous."""
    return np.array(targets, np.float64, order="F")
