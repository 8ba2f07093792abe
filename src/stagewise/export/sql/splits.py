"""The trees that a query holds, and the thresholds that they use."""

import numpy as np

from stagewise.jit import Array
from stagewise.model.forest import Forest


def code_name(of_input: int) -> str:
    """Name the column of an input's codes: 0 if missing, else 1 plus the thresholds reached."""
    return f"c{of_input}"


def score_name(output: int) -> str:
    """Name the column of an output's raw scores."""
    return f"score{output}"


class Splits:
    """A forest's first rounds, with nodes numbered throughout and no unused threshold."""

    def __init__(self, forest: Forest, n_rounds: int) -> None:
        starts = forest.tree_starts[: forest.count_trees(n_rounds) + 1]
        nodes = slice(starts[-1])
        self.forest, self.roots = forest, starts[:-1]
        self.column, self.value = forest.column[nodes], forest.value[nodes]
        self.missing_left, self.left_levels = forest.missing_left[nodes], forest.left_levels[nodes]
        self.is_split = self.column >= 0
        self.left = (forest.left[nodes] + np.repeat(self.roots, np.diff(starts))) * self.is_split
        self.cut = np.zeros(starts[-1], np.int64)
        """A code from 1 to this goes left."""
        self.thresholds: dict[int, Array] = {}
        """Those of each input that is split."""
        order = np.flatnonzero(self.is_split)
        order = order[np.argsort(self.column[order], kind="stable")]
        inputs, firsts = np.unique(self.column[order], return_index=True)
        for of_input, own in zip(inputs.tolist(), np.split(order, firsts)[1:], strict=True):
            cuts = forest.cut[own] * (self.left_levels[own] == 0)
            used = np.union1d(cuts, [0])
            self.cut[own] = np.searchsorted(used, cuts)
            self.thresholds[of_input] = forest.thresholds[of_input][used[1:] - 1]

    @property
    def code_names(self) -> list[str]:
        return [code_name(of_input) for of_input in self.thresholds]

    @property
    def score_names(self) -> list[str]:
        return [score_name(output) for output in range(self.forest.n_outputs)]
