"""Losses that are a mean over rows, each of which stands alone."""

import functools
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from stagewise.jit import Array
from stagewise.jit.sums import add_values, new_accumulator, total
from stagewise.losses.base import BaseLoss, Objective, Visit
from stagewise.threads import Threads, blocks

_PARALLEL_FROM_SCORES = 50_000


class Formula:
    """A loss's kernel, which the training threads can call without Python.

    For one output it takes the arguments of `ScalarLoss.fill`, and then the constants as an array.
    For several, it takes the targets, all the scores and the derivatives by output, the first
    row, the losses, and twice as much room again.
    """

    def __init__(self, kernel: Callable[..., None], *constants: float) -> None:
        self.kernel, self.constants = kernel, np.array(constants, np.float64)


class RowLoss(BaseLoss):
    """A loss that each row has by itself."""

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
    """A loss of one target and one score. It has a `formula`, or else a `fill` of its own."""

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
    """A mean over rows, whose sum is the same however they are shared out."""

    loss: RowLoss
    block_rows = 2**15

    def differentiate(
        self, scores: Array, derivatives: Array, threads: Threads, visit: Visit | None = None
    ) -> float:
        return total(self.add_up(scores, derivatives, threads, visit)) / self.total_weight

    def add_up(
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

        accumulators = threads.map(add_block, self._blocks, scores.size >= _PARALLEL_FROM_SCORES)
        return functools.reduce(np.add, accumulators)

    def mean_loss(self, scores: Array, threads: Threads) -> float:
        return self.differentiate(scores, self.spare, threads)

    @functools.cached_property
    def _blocks(self) -> list[slice]:
        return blocks(len(self.targets), self.block_rows)

    @functools.cached_property
    def spare(self) -> Array:
        """Room for derivatives that nobody wants."""
        return self.loss.new_derivatives(len(self.targets))


def _as_floats(targets: Array) -> Array:
    """Copy targets so that kernels meet one type, in which each column is contiguous."""
    return np.array(targets, np.float64, order="F")
