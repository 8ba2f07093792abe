"""Boosted trees as plain arrays, and ways to make one forest of several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stagewise.jit import Array

NODE_FIELDS = {
    "left": np.int32,
    "column": np.int32,
    "cut": np.int32,
    "missing_left": np.bool_,
    "left_levels": np.uint32,
    "value": np.float64,
    "gain": np.float64,
    "rows": np.int32,
    "weight": np.float64,
}
MOST_LEVELS = 256
"""Each level takes a few calls of NumPy, so a tree that is one long chain must not be followed."""


@dataclass(frozen=True, eq=False)
class Forest:
    """All the trees of a model. Tree `t` serves output `t % outputs`, unless trees serve them all.

    From `left` on, each array has one entry a node.
    """

    intercept: Array
    """Each output's score before the first tree."""
    thresholds: tuple[Array, ...]
    """For each input, the values at which it is split, ascending."""
    round_starts: Array
    """Each round's first tree, and then the number of trees."""
    tree_starts: Array
    """Each tree's first node, its root, and then the number of nodes."""
    left: Array
    """The left child, counted from the root, or 0 in a leaf. The right child is the next node."""
    column: Array
    """The input that is split, or -1 in a leaf."""
    cut: Array
    """`x < thresholds[column][cut - 1]` goes left. With a cut of 0, only missing values do."""
    missing_left: Array
    left_levels: Array
    """Where not 0, it replaces `cut`: level `k` goes left if bit `k + 1` is set."""
    value: Array
    """What a leaf adds to the score, or what a split node would add if it were a leaf.

    Where every tree serves all the outputs, it has a second axis for them.
    """
    gain: Array
    rows: Array
    weight: Array

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_rounds(self) -> int:
        return len(self.round_starts) - 1

    @property
    def shares_trees(self) -> bool:
        """Whether every tree serves all the outputs."""
        return self.value.ndim == 2

    def count_trees(self, n_rounds: int) -> int:
        """Return how many trees the first rounds have."""
        return int(self.round_starts[n_rounds])

    def rounds(self, chosen: slice) -> "Forest":
        """Return a forest of a run of its rounds, with its intercept."""
        first, last, _ = chosen.indices(self.n_rounds)
        rounds = self.round_starts[first : last + 1]
        trees = self.tree_starts[rounds[0] : rounds[-1] + 1]
        nodes = {name: vars(self)[name][trees[0] : trees[-1]] for name in NODE_FIELDS}
        return replace(self, round_starts=rounds - rounds[0], tree_starts=trees - trees[0], **nodes)

    def group_nodes(self) -> list[Array]:
        """Return the nodes of each output's trees, or all as one group if trees are shared."""
        n_groups, sizes = 1 if self.shares_trees else self.n_outputs, np.diff(self.tree_starts)
        groups = np.repeat(np.arange(len(sizes)) % n_groups, sizes)
        return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])

    def list_levels(self) -> list[tuple[Array, Array]]:
        """Return the splits at each depth down to `MOST_LEVELS`, and their left children."""
        nodes = roots = self.tree_starts[:-1]
        levels: list[tuple[Array, Array]] = []
        while len(levels) < MOST_LEVELS and (is_split := self.left[nodes] > 0).any():
            splits, roots = nodes[is_split], roots[is_split]
            levels.append((splits, left := roots + self.left[splits]))
            nodes, roots = np.column_stack([left, left + 1]).ravel(), roots.repeat(2)
        return levels

    def gains(self, n_rounds: int) -> Array:
        """Return each input's gain in the first rounds."""
        nodes = slice(self.tree_starts[self.count_trees(n_rounds)])
        return np.bincount(self.column[nodes] + 1, self.gain[nodes], len(self.thresholds) + 1)[1:]


def chain_forests(forests: Sequence[Forest]) -> Forest:
    """Return the forests' rounds one after another, with the first one's intercept."""
    thresholds = tuple(map(_unite, zip(*(one.thresholds for one in forests), strict=True)))
    nodes = {name: np.concatenate([vars(one)[name] for one in forests]) for name in NODE_FIELDS}
    nodes["cut"] = np.concatenate([_cuts_among(one, thresholds) for one in forests])
    rounds = _starts([np.diff(one.round_starts) for one in forests])
    trees = _starts([np.diff(one.tree_starts) for one in forests])
    return Forest(forests[0].intercept, thresholds, rounds, trees, **nodes)


def add_forests(intercept: Array, parts: Sequence[tuple[Forest, float]]) -> Forest:
    """Return the weighted sum of forests. Its round `r` holds round `r` of each that has one."""
    scaled = [replace(one, value=one.value * share, gain=one.gain * share) for one, share in parts]
    chained, n_trees = chain_forests(scaled), [np.diff(one.round_starts) for one in scaled]
    rounds = np.concatenate([np.repeat(np.arange(len(counts)), counts) for counts in n_trees])
    order = np.argsort(rounds, kind="stable")
    sizes = np.diff(chained.tree_starts)[order]
    starts = _starts([sizes])
    places = np.arange(starts[-1]) + np.repeat(chained.tree_starts[order] - starts[:-1], sizes)
    nodes = {name: vars(chained)[name][places] for name in NODE_FIELDS}
    return Forest(intercept, chained.thresholds, _starts([np.bincount(rounds)]), starts, **nodes)


def add_to_first_round(forest: Forest, *others: Forest) -> Forest:
    """Return the sum of forests, in which all the trees of the `others` are in the first round."""
    added = chain_forests(others)
    added = replace(added, round_starts=added.round_starts[[0, -1]])
    intercept = forest.intercept + sum(other.intercept for other in others)
    return add_forests(intercept, [(forest, 1.0), (added, 1.0)])


def add_thresholds(cuts: Array, more: Array) -> tuple[Array, Array]:
    """Return an input's thresholds with `more`, and where each of those is among them."""
    if cuts.dtype.kind != "f":  # Whole numbers that float64 cannot tell apart.
        most = np.nextafter(float(np.iinfo(cuts.dtype).max), 0)
        more = np.ceil(np.minimum(more, most)).astype(cuts.dtype)
    united = np.union1d(cuts, more)
    return united, np.searchsorted(united, more)


def _starts(sizes: list[Array]) -> Array:
    return np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int64)


def _cuts_among(forest: Forest, thresholds: tuple[Array, ...]) -> Array:
    pairs = zip(thresholds, forest.thresholds, strict=True)
    moved = [np.concatenate([[0], np.searchsorted(more, cuts) + 1]) for more, cuts in pairs]
    starts = np.cumsum([0, *map(len, moved)])
    return np.concatenate(moved)[starts[forest.column.clip(0)] + forest.cut].astype(np.int32)


def _unite(lists: tuple[Array, ...]) -> Array:
    used = [cuts for cuts in lists if len(cuts)]
    if len({cuts.dtype for cuts in used}) > 1:
        raise ValueError(
            "warm_start needs each column on the same scale as before, but one holds integers "
            "beyond 2**52 in only one of the two fits."
        )
    return np.unique(np.concatenate(used)) if used else lists[0]


def starting_scores(intercept: Array, n_rows: int, offsets: Array | None) -> Array:
    """Return `intercept` plus any `offsets`, of shape (n_outputs, n_rows)."""
    scores = np.repeat(intercept[:, np.newaxis], n_rows, axis=1)
    if offsets is not None:
        scores += offsets
    return scores
