"""Reads XGBoost's JSON format, which its `doc/model.schema` describes."""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from stagewise.data.imported_columns import XGBOOST
from stagewise.data.values import as_levels
from stagewise.importing.foreign import (
    ForeignModel,
    ForeignTree,
    Objective,
    UnsupportedError,
    as_integers,
)
from stagewise.jit import Array
from stagewise.model.validation import require

_Json = dict[str, Any]
_INVALID_CODE = 2**24
"""From here on, float32 cannot tell codes apart, and XGBoost takes none to be in a set."""
_SORTS_QUANTILES = _COUNTS_BYTES = 3, 4
"""The first release to sort a row's quantiles, and to store whole any name that is not ASCII."""
_OBJECTIVES = {
    "reg:squarederror": Objective("regression", "squared_error"),
    "reg:linear": Objective("regression", "squared_error"),
    "reg:absoluteerror": Objective("regression", "absolute_error"),
    "reg:quantileerror": Objective("regression", "quantile"),
    "count:poisson": Objective("regression", "poisson"),
    "reg:gamma": Objective("regression", "gamma"),
    "reg:tweedie": Objective("regression", "tweedie"),
    "reg:squaredlogerror": Objective("regression", "squared_log_error", link="identity"),
    "reg:pseudohubererror": Objective("regression", "pseudo_huber", link="identity"),
    "reg:expectileerror": Objective("regression", "expectile", link="identity"),
    "reg:logistic": Objective("regression", "cross_entropy", link="logit"),
    "binary:logistic": Objective("classification", "log_loss"),
    "binary:logitraw": Objective("classification", "log_loss"),
    "binary:hinge": Objective("classification", "hinge"),
    "multi:softmax": Objective("classification", "log_loss", is_multiclass=True),
    "multi:softprob": Objective("classification", "log_loss", is_multiclass=True),
    "rank:ndcg": Objective("ranking", "ndcg"),
    "rank:map": Objective("ranking", "ndcg"),
    "rank:pairwise": Objective("ranking", "ndcg"),
}
_TO_MARGIN: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], np.log),
    **dict.fromkeys(["reg:logistic", "binary:logistic"], lambda share: -np.log(1 / share - 1)),
}
"""The objectives whose `base_score` is a prediction, and not yet a raw score."""


def read_xgboost(text: str) -> ForeignModel:
    """Restate a file."""
    document = json.loads(text)
    learner, version = document["learner"], tuple(document["version"])
    booster, sizes = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] not in ("gbtree", "dart"):
        raise UnsupportedError(f"the booster {booster['name']!r}")
    forest, attributes = booster.get("gbtree", booster)["model"], learner.get("attributes", {})
    n_outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    name, n_trees = learner["objective"]["name"], int(forest["gbtree_model_param"]["num_trees"])
    objective = _find_objective(learner["objective"], n_outputs, attributes)
    if isinstance(objective.options.get("quantile"), list) and version < _SORTS_QUANTILES:
        objective = Objective("regression", "unsorted_quantiles", link="identity")
    require(len(forest["trees"]) == n_trees > 0, "trees are missing")
    scales = _as_floats(booster.get("weight_drop") or forest.get("weight_drop") or [1] * n_trees)
    require(len(scales) == n_trees, "its trees' weights do not match its trees")
    trees = [_read_tree(tree, scale) for tree, scale in zip(forest["trees"], scales, strict=True)]
    order, per_round = _order_trees(forest, 1 if trees[0].value.ndim == 2 else n_outputs)
    require(trees[0].value.shape[1:] in ((), (n_outputs,)), "its leaves do not match its outputs")
    base = np.ravel(json.loads(sizes["base_score"])).astype(np.float32)
    # XGBoost's scikit-learn classes stop at the best round, and its `Booster` does not.
    best = attributes.get("best_iteration") if "scikit_learn" in attributes else None
    kinds = learner.get("feature_types") or []
    return ForeignModel(
        library=XGBOOST,
        objective_name=name,
        objective=objective,
        n_columns=int(sizes["num_feature"]),
        names=learner.get("feature_names") or None,
        intercept=np.broadcast_to(_TO_MARGIN.get(name, np.asarray)(base), n_outputs).astype(float),
        trees=[trees[at] for at in order],
        trees_per_round=per_round,
        code_ranges=lambda codes: (_find_bounds(codes), _find_bounds(codes + 1)),
        codes={at: np.empty(0, np.int64) for at, kind in enumerate(kinds) if kind == "c"},
        levels=_read_levels(forest.get("cats", {}).get("enc", []), version),
        best_round=None if best is None else int(best) + 1,
    )


def _find_objective(entry: _Json, n_outputs: int, attributes: _Json) -> Objective:
    if (name := entry["name"]) not in _OBJECTIVES:
        raise UnsupportedError(f"the objective {name!r}")
    if name == "reg:expectileerror" and n_outputs > 1:
        raise UnsupportedError("several expectiles")
    if name == "reg:logistic" and '"classifier"' in attributes.get("scikit_learn", ""):
        return _OBJECTIVES["binary:logistic"]
    options: _Json = {}
    if name == "reg:quantileerror":
        spelt = entry["quantile_loss_param"]["quantile_alpha"].strip("[]()").split(",")
        options["quantile"] = list(map(float, spelt)) if spelt[1:] else float(spelt[0])
    elif name == "reg:tweedie":
        power = np.float32(entry["tweedie_regression_param"]["tweedie_variance_power"])
        if power == 1:
            return _OBJECTIVES["count:poisson"]
        options["tweedie_power"] = float(str(power))
    elif entry.get("lambdarank_param", {}).get("ndcg_exp_gain") == "0":
        options["ndcg_gain"] = "linear"
    return _OBJECTIVES[name]._replace(options=options)


def _order_trees(forest: _Json, n_groups: int) -> tuple[list[int], int]:
    """Return the trees in an order that cycles through the outputs, and how many a round has."""
    outputs = as_integers(forest["tree_info"])
    require(len(outputs) == len(forest["trees"]) >= n_groups > 0, "trees are missing")
    per_round = n_groups * int(forest["gbtree_model_param"].get("num_parallel_tree", 1))
    require(per_round > 0 and not len(outputs) % per_round, "a round is incomplete")
    # A round lists all of one output's parallel trees, and then the next output's.
    order = np.argsort(outputs, kind="stable").reshape(n_groups, -1).T
    require(outputs[order] == np.arange(n_groups), "a round is incomplete")
    return order.ravel().tolist(), per_round


def _as_floats(values: Any) -> Array:
    """Return a list of the float32 numbers that the file spells in decimal, as float64."""
    array = np.array(values, np.float32)
    require(array.ndim == 1, "a list of numbers holds something else")
    return array.astype(np.float64)


def _read_tree(tree: _Json, scale: float) -> ForeignTree:
    left, right = as_integers(tree["left_children"]), as_integers(tree["right_children"])
    conditions, is_leaf = _as_floats(tree["split_conditions"]), left == -1
    missing_left, values = as_integers(tree["default_left"]) != 0, conditions
    require(len(left) == int(tree["tree_param"]["num_nodes"]), "nodes are missing")
    if (width := int(tree["tree_param"].get("size_leaf_vector", 1))) > 1:
        if "leaf_weights" not in tree or "sum_hessian" not in tree:
            raise UnsupportedError("vector leaves from before XGBoost 3.2, which lack weights")
        by_leaf = _as_floats(tree["leaf_weights"]).reshape(-1, width)
        require(right[is_leaf] >= 0, "a leaf has no values")
        values = by_leaf[right * is_leaf]  # A leaf's right child is the place of its values.
    sets = _read_sets(tree, is_leaf)
    is_set = np.isin(np.arange(len(left)), list(sets))  # XGBoost sends a set right.
    require(is_leaf | is_set | ~np.isnan(conditions), "a threshold is not a number")
    return ForeignTree(
        left=np.where(is_set, right, left),
        right=np.where(is_set, left, right),
        column=as_integers(tree["split_indices"]),
        bound=_find_bounds(conditions),
        missing_left=missing_left != is_set,
        value=values * scale,
        gain=_as_floats(tree["loss_changes"]),
        rows=np.zeros(len(left), np.int64),
        weight=_as_floats(tree["sum_hessian"]),
        sets=sets,
    )


def _read_sets(tree: _Json, is_leaf: Array) -> dict[int, Array]:
    codes, nodes, starts, sizes = (
        as_integers(tree.get(f"categories{suffix}", []))
        for suffix in ("", "_nodes", "_segments", "_sizes")
    )
    is_set = (as_integers(tree.get("split_type", [0] * len(is_leaf))) != 0) & ~is_leaf
    require((codes >= 0) & (codes < _INVALID_CODE), "a category's code is out of range")
    are_packed = (sizes >= 0).all() and np.array_equal(starts, np.cumsum(sizes) - sizes)
    require(are_packed and sizes.sum() == len(codes), "a set of categories is out of place")
    sets = dict(zip(nodes.tolist(), np.split(codes, starts[1:]), strict=False))
    return {node: sets[node] for node in np.flatnonzero(is_set).tolist()}


def _find_bounds(numbers: Array) -> Array:
    """Return the least float64 that is not below each of some float32 `numbers` once rounded."""
    single = numbers.astype(np.float32)
    below = np.nextafter(single, np.float32(-np.inf))
    # Rounding treats an infinity as the next power of two.
    ends = (one.astype(np.float64).clip(-(2.0**128), 2.0**128) for one in (below, single))
    middle = sum(ends) / np.float64(2)
    bounds = np.where(middle.astype(np.float32) < single, np.nextafter(middle, np.inf), middle)
    return np.where(single == -np.inf, -np.inf, bounds)


def _read_levels(encodings: list[_Json], version: tuple[int, ...]) -> dict[int, list[Any]]:
    """Return the names that XGBoost stores from 3.1 on: numbers, or text as Arrow lays it out."""
    levels = {}
    for position, entry in enumerate(encodings):
        values, offsets = entry["values"], entry.get("offsets")
        if offsets:
            text = as_integers(values).astype(np.uint8).tobytes()
            if version < _COUNTS_BYTES and not text.isascii():
                continue  # Only the codes can be trusted.
            is_whole = offsets[0] == 0 and offsets[-1] == len(text) and offsets == sorted(offsets)
            require(is_whole, "the names of a category's levels are damaged")
            values = [text[start:stop].decode() for start, stop in pairwise(offsets)]
        if values:
            levels[position] = as_levels(values)
    return levels
