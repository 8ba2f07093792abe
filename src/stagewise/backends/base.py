"""What the boosting loop asks of whatever holds the rows, and what it tells it first."""

from abc import ABC, abstractmethod

from stagewise.jit import Array
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec


class Backend(ABC):
    """Holds one model's rows and their scores. Every engine gives the same trees."""

    @abstractmethod
    def compute_gradients(self, sketch: Array | None) -> float:
        """Compute the derivatives, and any mixture of them, and return the mean loss."""

    @abstractmethod
    def fit_tree(self, order: TreeSpec) -> FinishedTree:
        """Grow a tree, give it its values, and add it to the training and held-out scores."""

    def fit_trees(self, orders: list[TreeSpec]) -> list[FinishedTree]:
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
