"""What the boosting loop asks of a back end: the CPU's, Dask's, or a new one such as a GPU's."""

from typing import Protocol

from stagewise.jit import Array
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec


class Backend(Protocol):
    """Holds one model's training and held-out rows, with their scores and gradients.

    A back end is built from a `TrainingJob`. The booster calls `compute_gradients` once, and then
    in each round `fit_trees`, `compute_gradients` and, if rows are held out, `held_out_loss`.

    All back ends give the same trees, bit for bit, because they grow them with `stagewise.tree` and
    every sum over rows is exact. One whose rows are on other machines or on a device should
    subclass `SteppedBackend`, which drives the grower and asks only for sums.
    """

    def compute_gradients(self, sketch: Array | None) -> float:
        """Compute each training row's gradients and hessians at its scores. Return the mean loss.

        With vector leaves, `sketch` has shape (n_outputs,). The back end then also computes the
        gradient sketch: `sketch @ gradients`, with `sketch**2 @ hessians`.
        """

    def fit_tree(self, spec: TreeSpec) -> FinishedTree:
        """Grow a tree on the last gradients, and add it to the training and held-out scores."""

    def fit_trees(self, specs: list[TreeSpec]) -> list[FinishedTree]:
        """Fit one round's trees. They add to different outputs, so may be grown in any order."""
        return [self.fit_tree(spec) for spec in specs]

    def held_out_loss(self) -> float:
        """Return the held-out rows' mean loss."""

    def held_out_scores(self) -> Array:
        """Return the held-out rows' scores, with shape (n_outputs, n_rows)."""

    def close(self) -> None:
        """Release the threads, workers or memory that dropping the back end would not."""
        return
