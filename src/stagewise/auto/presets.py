"""The presets of tree that the default model mixes."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from stagewise.params.settings import Settings

_FEWEST_ROWS_TO_SAMPLE, _FEWEST_LEAVES = 64, 20
_ROWS_FOR_MORE_BINS, _ROWS_FOR_MORE_LEAVES = 8_000, 50_000
MUCH_NOISE = 0.5
_MOST_SYMMETRIC_INPUTS = 300
"""A symmetric tree keeps the histograms of a whole level in memory."""
_ROWS_PER_LEAF_ROW = 20_000
"""On a long table, a leaf holds at least one in this many of its rows."""


@dataclass(frozen=True)
class Preset:
    """One way to fill in the parameters that the user left automatic."""

    name: str
    values: Mapping[str, Any]
    derived: tuple[str, ...] = ()
    """What it may split on beside single columns: the statistics of "pairs" of categories, the
    "oblique" sums, differences and ratios of two numbers, a "linear" model's score, or the
    difference of two "dates"."""
    random_cuts: bool = False
    symmetric: bool = False
    """Whether all the nodes of a level share one split."""
    takes_group_effects: bool = True
    speed: float = 1.0
    """Its multiple of the default model's learning rate."""
    leaf_rows_in_noise: int = 1
    """The fewest rows in a leaf where the inputs explain little. It falls as they explain more."""

    def resolve(
        self, settings: Settings, given: Set[str], n_rows: int, rate: float, noise: float = 0.0
    ) -> Settings:
        """Return the settings with this preset's values in place of those that were not given.

        `noise` is the share of the loss that a pilot left on held-out rows.
        """
        values = {**_COMMON, **self.values, "learning_rate": round(rate * self.speed, 4)}
        growth = max(1.0, n_rows / _ROWS_FOR_MORE_LEAVES) ** 0.4
        if not self.symmetric:
            values["max_leaf_nodes"] = round(values["max_leaf_nodes"] * min(growth, 4))
        if "max_leaf_nodes" in given:
            del values["max_depth"]
        if n_rows < _ROWS_FOR_MORE_BINS:
            values.setdefault("max_bins", 128)
        least_rows = 1 + int((self.leaf_rows_in_noise - 1) * min(noise / MUCH_NOISE, 1.0))
        least_rows = min(least_rows, 1 + n_rows // _FEWEST_LEAVES)
        values["min_samples_leaf"] = max(least_rows, n_rows // _ROWS_PER_LEAF_ROW * (growth > 1))
        if is_tiny(n_rows):
            values |= {"subsample": 1.0, "min_samples_leaf": 1}
        return settings.replace(**{name: values[name] for name in values.keys() - given})

    def suits(self, settings: Settings, given: Set[str], shape: tuple[int, int]) -> bool:
        """Say whether it can be trained as the user asks, on a table of this `shape`."""
        if self.random_cuts and is_tiny(shape[0]):
            return False
        is_constrained = settings.monotonic_cst or settings.interaction_cst is not None
        is_shaped = {"max_depth", "max_leaf_nodes", "max_bins"} & given
        is_wide = shape[1] > _MOST_SYMMETRIC_INPUTS
        return not (self.symmetric and (is_constrained or is_shaped or is_wide))


def is_tiny(n_rows: int) -> bool:
    """Say whether there are too few rows to sample any, or to validate derived inputs on."""
    return n_rows < _FEWEST_ROWS_TO_SAMPLE


_COMMON = {
    "max_depth": None,
    "max_leaf_nodes": 32,
    "l2_regularization": 0.3,
    "subsample": 0.8,
    "max_features": 0.6,
}
PILOT = Preset("pilot", {})
_MIXED, _LINEAR = ("pairs", "oblique", "dates"), ("pairs", "linear", "dates")
_LEVELS = {"max_depth": 6, "max_leaf_nodes": None, "l2_regularization": 3.0, "max_bins": 128}

PLAIN = Preset("plain", {}, takes_group_effects=False, leaf_rows_in_noise=6)
OBLIQUE = Preset("oblique", {}, _MIXED, leaf_rows_in_noise=3)
SHALLOW = Preset(
    "shallow", {"max_leaf_nodes": 4, "max_features": 0.9}, _LINEAR, speed=1.5, leaf_rows_in_noise=4
)
RANDOM = Preset(
    "random", {"max_leaf_nodes": 48, "max_bins": 64}, _MIXED, random_cuts=True, speed=1.3
)
RANDOM_SHALLOW = Preset(
    "random shallow",
    {"max_leaf_nodes": 6, "max_features": 0.5, "max_bins": 64, "l2_regularization": 3.0},
    (*_MIXED, "linear"),
    random_cuts=True,
    speed=2.0,
    leaf_rows_in_noise=5,
)
RANDOM_DEEP = Preset(
    "random deep",
    {"max_leaf_nodes": 128, "max_features": 0.3, "max_bins": 64, "l2_regularization": 2.0},
    (*_MIXED, "linear"),
    random_cuts=True,
    speed=1.3,
)
SYMMETRIC = Preset("symmetric", _LEVELS, _MIXED, symmetric=True, speed=1.5)
SYMMETRIC_PLAIN = Preset(
    "symmetric plain", _LEVELS | {"max_features": 0.5}, symmetric=True, speed=1.5
)
RANDOM_SYMMETRIC = Preset(
    "random symmetric",
    _LEVELS | {"max_bins": 64},
    (*_MIXED, "linear"),
    random_cuts=True,
    symmetric=True,
    speed=2.0,
)
