"""Rounds a model's numbers to the precision that matters, so that its file compresses.

Each step is relative to the numbers themselves, so scaling the targets only scales the result.
"""

from dataclasses import replace

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.text.column import TextColumn
from stagewise.jit import Array
from stagewise.model.forest import Forest
from stagewise.model.stored_nodes import derive_splits

_LEAF_STEPS, _WORD_STEPS = 2048, 64
_GAIN_BITS, _WEIGHT_BITS = 5, 8


def round_forest(forest: Forest) -> Forest:
    """Return `forest` with rounded leaf values, gains and weights, and splits that follow leaves.

    Rounding errors add up as the root of the number of trees, and leaves shrink as that number
    grows. So a score's error stays near 1/7,000 of the sum of the sizes of a typical row's leaves.
    Rounding keeps the order of a tree's leaves, and so any monotonic constraint.
    """
    values, groups = forest.value.copy(), forest.group_nodes()  # Targets may differ in their units.
    n_steps = _LEAF_STEPS / np.sqrt((len(forest.tree_starts) - 1) / len(groups))
    for nodes in groups:
        leaves = nodes[forest.left[nodes] == 0]
        values[leaves] = _round_to_grid(values[leaves], n_steps)
    is_count = forest.weight == forest.rows
    weights = np.where(is_count, forest.weight, _round_to_bits(forest.weight, _WEIGHT_BITS))
    gains = _round_to_bits(forest.gain, _GAIN_BITS)
    rounded = replace(forest, value=values, gain=gains, weight=weights)
    for splits, left in reversed(forest.list_levels()):
        derived = derive_splits(rounded, left)
        weights[splits] = np.where(weights[splits] > 0, derived["weight"], 0)
        values[splits] = derived["value"]
    return rounded


def round_words(schema: Schema) -> Schema:
    """Return `schema` with the weights of its tokens rounded."""
    columns = {
        at: replace(one, weights=_round_each(one.weights.T, _WORD_STEPS).T.copy())
        for at, one in schema.columns_of(TextColumn).items()
    }
    return replace(schema, special={**schema.special, **columns})


def round_rows(matrix: Array, n_steps: int) -> Array:
    """Round each row of a `matrix` to one part in `n_steps` of its median absolute deviation."""
    middles = np.median(matrix, axis=1, keepdims=True)
    return middles + _round_each(matrix - middles, n_steps)


def _round_to_grid(values: Array, n_steps: float) -> Array:
    """Round `values` to a grid that has `n_steps` up to the median size of those that are not 0."""
    sizes = np.abs(values[values != 0])
    if not len(sizes):
        return values
    with np.errstate(all="ignore"):
        step = np.median(sizes) / n_steps
        rounded = np.rint(values / step) * step + 0.0  # The sum clears the sign of a zero.
    return np.where(np.isfinite(rounded), rounded, values)


def _round_to_bits(values: Array, n_bits: int) -> Array:
    """Round `values` to `n_bits` significant bits of their ratio to the largest finite one."""
    unit = np.abs(values[np.isfinite(values)]).max(initial=0) or 1.0
    fractions, exponents = np.frexp(values / unit)
    return np.ldexp(np.rint(np.ldexp(fractions, n_bits)), exponents - n_bits) * unit


def _round_each(rows: Array, n_steps: float) -> Array:
    return np.array([_round_to_grid(row, n_steps) for row in rows]).reshape(rows.shape)
