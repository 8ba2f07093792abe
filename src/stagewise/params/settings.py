"""What the parameters come to for one fit, with nothing left automatic."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from stagewise.params.boosting import BoostingParams

_FEWEST_LEAVES = 20
_COMMON = {
    "n_estimators": 100,
    "learning_rate": 0.1,
    "max_leaf_nodes": None,
    "min_samples_leaf": 1,
    "subsample": 1.0,
    "max_features": None,
}
_TEXTBOOK = {**_COMMON, "max_depth": 3, "l2_regularization": 0.0, "max_bins": None}
AUTOMATIC: dict[str, dict[str, Any]] = {
    "newton": {**_COMMON, "max_depth": 6, "l2_regularization": 1.0, "max_bins": 255},
    "friedman": _TEXTBOOK,
    "line_search": _TEXTBOOK,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values that decide a model."""

    method: str
    n_estimators: int
    learning_rate: float
    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int
    min_samples_split: int
    min_impurity_decrease: float
    l2_regularization: float
    subsample: float
    max_features: int | float | str | None
    max_bins: int | None
    random_state: int
    monotonic_cst: list[int] | None = None
    """Each column's direction."""
    interaction_cst: list[list[int]] | str | None = None
    """Groups of column positions, or a word that stands for some."""
    l1_regularization: float = 0.0
    min_hessian_leaf: float = 0.0
    max_features_per_tree: int | float | str | None = None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some values changed."""
        return dataclasses.replace(self, **changes)

    @property
    def allows_interactions(self) -> bool:
        """Whether any columns may act together. Stumps are asked for so that none do."""
        return self.interaction_cst is None and self.max_depth != 1 and self.max_leaf_nodes != 2

    def features_per_tree(self, n_features: int) -> int:
        """Return how many of the columns that vary each tree may use."""
        return _count_features(self.max_features_per_tree, n_features)

    def features_per_node(self, n_features: int) -> int:
        """Return how many of the columns that vary each node may use, from among its tree's."""
        return _count_features(self.max_features, self.features_per_tree(n_features))


def _count_features(wanted: float | str | None, n_features: int) -> int:
    if isinstance(wanted, str):
        return max(1, int({"sqrt": math.sqrt, "log2": math.log2}[wanted](n_features or 1)))
    if isinstance(wanted, float):
        return max(1, int(wanted * n_features))
    return min(wanted or n_features, n_features)


def is_automatic(value: Any) -> bool:
    """Say whether a parameter was left for the fit to choose."""
    return isinstance(value, str) and value == "auto"


def resolve(
    params: BoostingParams, method: str, n_rows: int, for_loss: Mapping[str, Any]
) -> Settings:
    """Fill in what is automatic, as the loss asks, and turn shares of the rows into counts."""
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(Settings)}
    values |= {"monotonic_cst": None, "interaction_cst": None}  # Those need the columns.
    automatic = {**AUTOMATIC[method], **(for_loss if method == "newton" else {}), "method": method}
    automatic["min_samples_leaf"] = min(automatic["min_samples_leaf"], 1 + n_rows // _FEWEST_LEAVES)
    if isinstance(params.max_leaf_nodes, Integral):
        automatic["max_depth"] = None
    for name, value in values.items():
        if is_automatic(value):
            values[name] = automatic[name]
        elif isinstance(value, np.generic):
            values[name] = value.item()
    for name, least in ("min_samples_leaf", 1), ("min_samples_split", 2):
        if isinstance(values[name], float):
            values[name] = max(least, math.ceil(values[name] * n_rows))
    for field in dataclasses.fields(Settings):
        if field.type is float:
            values[field.name] = float(values[field.name])
    if not isinstance(params.random_state, Integral):
        values["random_state"] = int(check_random_state(params.random_state).randint(2**31 - 1))
    return Settings(**values)
