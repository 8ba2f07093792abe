"""All that decides how a model's trees grow, apart from the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from stagewise.data.binned import Features
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.tree.leaf_refit import Valuer
from stagewise.tree.leaf_values import Finishing, new_finishing
from stagewise.tree.splitting import LEAST_CURVATURE, SplitRules


@dataclass(frozen=True)
class Method:
    """One way of turning a round's derivatives into a tree."""

    least_squares_splits: bool
    """Whether splits fit the gradients by least squares, ignoring the loss's curvature."""
    line_search: bool
    """Whether leaves are mean gradients under one searched step, or each its own Newton step."""


METHODS = {
    "newton": Method(least_squares_splits=False, line_search=False),
    "friedman": Method(least_squares_splits=True, line_search=False),
    "line_search": Method(least_squares_splits=True, line_search=True),
}


@dataclass(frozen=True)
class TreeConfig:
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
        refits = self.loss.refits_leaves and not self.line_search
        asking = fit_leaves if refits else None, search_step if self.line_search else None
        return Valuer(self.settings.learning_rate, self.rules.l2, self.features.directions, *asking)

    def finishing(self) -> Finishing:
        """Allocate room for the leaves."""
        shape = self.loss.n_outputs if self.shares_trees else 1, self.most_nodes
        return new_finishing(self.settings, self.weights, self._awaits_values, *shape)

    @property
    def _awaits_values(self) -> bool:
        return self.line_search or self.loss.refits_leaves or len(self.features.directions) > 0


def most_leaves(settings: Settings, n_rows: int) -> int:
    """Return the most leaves that a tree on these rows can have."""
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)
