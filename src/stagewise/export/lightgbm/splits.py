"""A forest's splits as LightGBM's decisions."""

from functools import cache
from typing import NamedTuple

import numpy as np

from stagewise.data.bin_mapper import BinMapper
from stagewise.export.lightgbm.features import Feature
from stagewise.export.lightgbm.thresholds import upper_bounds
from stagewise.jit import Array
from stagewise.model.forest import Forest

_CATEGORICAL, _DEFAULT_LEFT, _NAN_IS_MISSING = 1, 2, 8
"""The flags of LightGBM's `decision_type`."""


class Decision(NamedTuple):
    """What a split tests."""

    feature: int
    flags: int
    is_swapped: bool
    """Whether LightGBM's left child is our right one."""
    threshold: float = 0.0
    sides: tuple[int, int] | None = None
    """For a category, the sets that go left and right. Bit 0 is NaN, and `k + 1` number `k`."""


class Decisions:
    """Restates the splits of a `forest` for some `features`."""

    def __init__(self, forest: Forest, features: list[Feature]) -> None:
        self._forest, self._features = forest, features
        self._places = {
            number: (at, part)
            for at, feature in enumerate(features)
            for part, number in enumerate(feature.inputs)
        }
        self._bounds = cache(lambda number: upper_bounds(forest.thresholds[number]).tolist())
        self._codes, self._decide = cache(self._find_codes), cache(self._make_decision)

    def of_nodes(self, nodes: slice) -> list[Decision | None]:
        """Return the decision of each of some `nodes`, or None for a leaf."""
        forest = self._forest
        fields = forest.column, forest.cut, forest.missing_left, forest.left_levels
        splits = zip(*(field[nodes].tolist() for field in fields), strict=True)
        return [self._decide(*split) if split[0] >= 0 else None for split in splits]

    def _make_decision(self, number: int, cut: int, missing_left: bool, levels: int) -> Decision:
        feature = self._places[number][0]
        if self._features[feature].categories is not None:
            codes = self._codes(number)
            by_value = np.where(codes, codes <= cut, missing_left)
            goes_left = (levels >> codes & 1) > 0 if levels else by_value
            is_swapped = bool(goes_left[0])  # LightGBM's sets always send NaN right.
            sides = _as_set(goes_left != is_swapped), _as_set(goes_left == is_swapped)
            return Decision(feature, _CATEGORICAL | _NAN_IS_MISSING, is_swapped, sides=sides)
        bound = self._bounds(number)[cut - 1] if cut else np.nan
        if np.isnan(bound):  # No value goes left, which `<=` cannot say of minus infinity.
            return Decision(
                feature, _NAN_IS_MISSING | _DEFAULT_LEFT * (not missing_left), True, np.inf
            )
        return Decision(feature, _NAN_IS_MISSING | _DEFAULT_LEFT * missing_left, False, bound)

    def _find_codes(self, number: int) -> Array:
        """Return the code that an input has where its category is NaN, and at each number."""
        feature, part = self._places[number]
        categories = self._features[feature].categories
        assert categories is not None
        coder, values = BinMapper([0], [self._forest.thresholds[number]]), categories.values[part]
        return coder.encode_entries(np.zeros(len(values)), values).astype(np.int64)


def _as_set(members: Array) -> int:
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")
