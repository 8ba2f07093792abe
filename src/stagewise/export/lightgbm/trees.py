"""A forest's trees as the sections of a LightGBM text model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stagewise.export.lightgbm.features import Feature
from stagewise.export.lightgbm.splits import Decision, Decisions
from stagewise.jit import Array
from stagewise.model.forest import Forest

_SCALED_COUNT = 2**30
_LEAST_SHARE = 1e-6
"""That of a branch without weight, such as a forecast's future, which keeps its proportions."""


class _Layout(NamedTuple):
    """A tree's nodes in level order. The children of the `k`-th split are `2k + 1` and `2k + 2`."""

    nodes: Array
    """Each one's place in the forest."""
    decisions: list[Decision | None]
    shares: Array
    """Each one's share of the root's weight."""


def write_trees(forest: Forest, n_rounds: int, features: list[Feature]) -> Iterator[str]:
    """Yield a section for each tree and each output that it serves, without its heading."""
    if not n_rounds:
        for value in forest.intercept:
            yield _write_section({"num_leaves": [1], "num_cat": [0], "leaf_value": _normal(value)})
    decisions, values = Decisions(forest, features), forest.value.reshape(len(forest.left), -1)
    width = values.shape[1]
    for tree in range(forest.count_trees(n_rounds)):
        layout = _lay_out(forest, tree, decisions)
        is_split = np.array([decision is not None for decision in layout.decisions])
        structure = _write_structure(forest, layout, is_split)
        for index, scores in enumerate(values[layout.nodes].T, tree * width):
            # LightGBM has no intercept. Here it is added first, as we do, so the sums are the same.
            added = _normal(scores + (forest.intercept[index] if index < forest.n_outputs else 0))
            fields = {"leaf_value": added[~is_split], "internal_value": added[is_split]}
            yield structure + _write_section(fields)


def _lay_out(forest: Forest, tree: int, decisions: Decisions) -> _Layout:
    """List a tree's nodes, less any split that sends all the levels that reach it one way.

    Target encodings have those, since a level's value varies in training. JPMML refuses them.
    """
    root, end = forest.tree_starts[tree : tree + 2].tolist()
    lefts, weights = forest.left[root:end].tolist(), forest.weight[root:end].clip(0).tolist()
    by_node, kept = decisions.of_nodes(slice(root, end)), []
    waiting: list[tuple[int, float, dict[int, int]]] = [(0, 1.0, {})]
    for node, share, reaching in waiting:
        while (decision := by_node[node]) is not None:
            children = lefts[node] + decision.is_swapped, lefts[node] + (not decision.is_swapped)
            sides = [side & reaching.get(decision.feature, -1) for side in decision.sides or ()]
            if all(sides):
                break
            node = children[not sides[0]]  # noqa: PLW2901
        kept.append((node, share))
        if decision is not None:
            total = weights[children[0]] + weights[children[1]]
            for side, child in enumerate(children):
                part = weights[child] / total if total else 0.5
                narrowed = reaching | {decision.feature: sides[side]} if sides else reaching
                waiting.append((child, share * (part or _LEAST_SHARE), narrowed))
    nodes, shares = map(np.array, zip(*kept, strict=True))
    return _Layout(root + nodes, [by_node[node] for node, _ in kept], shares)


def _write_structure(forest: Forest, layout: _Layout, is_split: Array) -> str:
    """Write all of a tree but its values."""
    splits = [decision for decision in layout.decisions if decision is not None]
    # Splits count from 0, and leaves down from -1.
    children = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())[1:]
    weight = forest.weight[layout.nodes[0]]
    counts, weights = _count_rows(layout.shares, weight, is_split), _normal(weight * layout.shares)
    sets = [_as_words(split.sides[0] >> 1) for split in splits if split.sides]
    places = iter(range(len(sets)))
    single = np.finfo(np.float32)  # Treelite refuses a gain that this type cannot hold.
    gains = forest.gain[layout.nodes[is_split]].clip(0, single.max / 2)
    fields: dict[str, Iterable[object]] = {
        "num_leaves": [len(splits) + 1],
        "num_cat": [len(sets)],
        "split_feature": [split.feature for split in splits],
        "split_gain": [
            f"{gain:g}" for gain in np.where(gains < 2 * single.tiny, 0, gains).tolist()
        ],
        "threshold": [next(places) if split.sides else split.threshold for split in splits],
        "decision_type": [split.flags for split in splits],
        "left_child": children[::2],
        "right_child": children[1::2],
        "leaf_weight": [f"{one:g}" for one in weights[~is_split].tolist()],
        "leaf_count": counts[~is_split],
        "internal_weight": [f"{one:g}" for one in weights[is_split].tolist()],
        "internal_count": counts[is_split],
    }
    if sets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, sets)])
        fields["cat_threshold"] = np.concatenate(sets)
    return _write_lines(fields)


def _count_rows(shares: Array, weight: float, is_split: Array) -> Array:
    """Return each node's count, by which other libraries' SHAP values weigh its branches.

    Ours go by weight, so the counts are the weights, scaled up unless they are whole numbers. None
    is zero, and a split's is the sum of its children's.
    """
    amounts = shares * weight
    is_whole = amounts.min() > 0.5 and np.abs(amounts - amounts.round()).max() < 1e-6
    scaled = amounts if is_whole and weight <= _SCALED_COUNT else shares * _SCALED_COUNT
    counts = np.maximum(scaled.round(), 1).astype(np.int64).tolist()
    for number, node in reversed(list(enumerate(np.flatnonzero(is_split).tolist()))):
        counts[node] = counts[2 * number + 1] + counts[2 * number + 2]
    return np.array(counts)


def _as_words(members: int) -> Array:
    return np.frombuffer(members.to_bytes((members.bit_length() + 31) // 32 * 4, "little"), "<u4")


def _normal(values: Array) -> Array:
    """Return `values` without subnormal numbers, which C++'s parsers take for an error."""
    return np.atleast_1d(np.where(np.abs(values) < np.finfo(np.float64).tiny, 0.0, values))


def _write_section(fields: dict[str, Iterable[object]]) -> str:
    return _write_lines(fields) + "is_linear=0\nshrinkage=1\n\n\n"


def _write_lines(fields: dict[str, Iterable[object]]) -> str:
    plain = (one.tolist() if isinstance(one, np.ndarray) else one for one in fields.values())
    lines = zip(fields, plain, strict=True)
    return "".join(f"{key}={' '.join(map(str, values))}\n" for key, values in lines)
