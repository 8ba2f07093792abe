"""What the boosting loop asks of whatever holds the rows, and what it tells it first."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from stagewise.backends.records import Order
from stagewise.data.binned import Features
from stagewise.data.parted import AnyTable, list_parts
from stagewise.data.table import Table
from stagewise.data.thresholds import ColumnBins
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.losses import BaseLoss, Sample
from stagewise.model.fitted import FittedModel
from stagewise.params.settings import Settings
from stagewise.parts import Parts
from stagewise.threads import Threads
from stagewise.training.examples import Examples
from stagewise.training.finishing import FinishedTree, Finishing, new_finishing
from stagewise.training.methods import METHODS
from stagewise.training.parted import AnyData, AnyExamples, AnyHeldOut, PartedExamples, in_parts
from stagewise.training.scoring import first_scores
from stagewise.training.splits import LEAST_CURVATURE, SplitRules
from stagewise.training.valuing import Valuer


class Engine(ABC):
    """Holds one model's rows and their scores. Every engine gives the same trees."""

    @abstractmethod
    def differentiate(self, mixture: Array | None) -> float:
        """Compute the derivatives, and any mixture of them, and return the mean loss."""

    @abstractmethod
    def fit_tree(self, order: Order) -> FinishedTree:
        """Grow a tree, give it its values, and add it to the training and held-out scores."""

    def fit_trees(self, orders: list[Order]) -> list[FinishedTree]:
        """Fit a round's trees."""
        return [self.fit_tree(order) for order in orders]

    @abstractmethod
    def held_out_loss(self) -> float:
        """Return the held-out rows' mean loss."""

    @abstractmethod
    def held_out_scores(self) -> Array:
        """Return their scores, in the shape `(outputs, rows)`."""

    def close(self) -> None:  # noqa: B027 - most engines hold only this process's memory
        """Free whatever dropping the engine would not free at once."""


@dataclass(frozen=True)
class Blueprint:
    """All that decides how a model's trees grow, apart from the rows."""

    n_rows: int
    weights: Weights
    loss: BaseLoss
    settings: Settings
    features: Features
    random_cuts: bool
    shares_trees: bool

    @property
    def most_nodes(self) -> int:
        return 2 * most_leaves(self.settings, self.n_rows) - 1

    @property
    def line_search(self) -> bool:
        return METHODS[self.settings.method].line_search

    @property
    def least_squares(self) -> tuple[bool, bool]:
        """Whether every hessian counts as one: for splits, and for leaves."""
        for_splits = METHODS[self.settings.method].least_squares_splits
        return for_splits or self.loss.has_constant_hessian, self.line_search

    @cached_property
    def rules(self) -> SplitRules:
        settings, weights = self.settings, self.weights
        return SplitRules(
            l2=settings.l2_regularization / weights.unit,
            rows_to_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
            least_rows=float(settings.min_samples_leaf),
            least_hessian=0.0 if self.least_squares[0] else LEAST_CURVATURE,
            least_gain=settings.min_impurity_decrease * weights.total * settings.subsample,
            splits_without_gain=self.line_search,
            random_cuts=self.random_cuts,
        )

    def valuer(
        self,
        fit_leaves: Callable[[int, Array, Array], Array],
        search_step: Callable[[int, Array], float] | None = None,
    ) -> Valuer | None:
        """Return what replaces the Newton steps, if anything does, given the ways to ask rows."""
        if not self._awaits_values:
            return None
        refits = self.loss.has_own_leaves and not self.line_search
        asking = fit_leaves if refits else None, search_step if self.line_search else None
        return Valuer(self.settings.learning_rate, self.rules.l2, self.features.directions, *asking)

    def finishing(self) -> Finishing:
        """Allocate room for the leaves."""
        shape = self.loss.n_outputs if self.shares_trees else 1, self.most_nodes
        return new_finishing(self.settings, self.weights, self._awaits_values, *shape)

    @property
    def _awaits_values(self) -> bool:
        return self.line_search or self.loss.has_own_leaves or len(self.features.directions) > 0


class Piece(NamedTuple):
    """One part of the rows, ready to be binned."""

    first: int
    """The position of its first row among all the examples."""
    table: Table
    sample: Sample


@dataclass(frozen=True)
class Assignment(Blueprint):
    """The model that an engine is to train, and its rows."""

    data: AnyData
    held_out: AnyHeldOut | None
    bins: list[ColumnBins]
    earlier: FittedModel | None

    def without_rows(self) -> Blueprint:
        """Return what another process needs, beside some rows of its own."""
        return Blueprint(*(getattr(self, field.name) for field in fields(Blueprint)))

    @cached_property
    def training_loss(self) -> BaseLoss:
        """The loss in the unit that suits the training rows. Held-out rows keep `loss`."""
        return self.loss.rescaled(self.data.examples.known)

    @property
    def is_scattered(self) -> bool:
        """Whether the rows are on a cluster, and can be had only as `pieces`."""
        return isinstance(self.data.examples, PartedExamples)

    @property
    def rows(self) -> tuple[Examples, AnyTable]:
        """The training rows, if they are on this machine."""
        return _here(self.data.examples, self.data.table)

    @property
    def held_out_rows(self) -> tuple[Examples, AnyTable] | None:
        return self.held_out and _here(*self.held_out)

    def first_scores(self, examples: Examples, table: AnyTable, threads: Threads) -> Array:
        """Return some rows' scores before this fit's first tree."""
        intercept = self.data.intercept
        return first_scores(intercept, self.earlier, table, examples.offsets, threads.size)

    def pieces(self) -> Parts[Piece]:
        """Return the training rows in the parts that they come in."""
        return self._cut(self.data.examples, self.data.table)

    def held_out_pieces(self) -> Parts[Piece] | None:
        """Return any held-out rows likewise. They may be here though the others are not."""
        return None if self.held_out is None else self._cut(*self.held_out)

    def _cut(self, examples: AnyExamples, table: AnyTable) -> Parts[Piece]:
        start = self.data.intercept, self.earlier

        def begin(part: Table, own: Examples) -> Piece:
            scores = first_scores(*start, part, own.offsets, 1)
            return Piece(own.first, part, Sample(own.targets, scores, own.weights.values))

        return list_parts(table).then(begin, in_parts(examples).parts)


def _here(examples: AnyExamples, table: AnyTable) -> tuple[Examples, AnyTable]:
    assert isinstance(examples, Examples)
    return examples, table


def most_leaves(settings: Settings, n_rows: int) -> int:
    """Return the most leaves that a tree on these rows can have."""
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)
