"""Reads LightGBM's text format, which its `GBDT::SaveModelToString` and `Tree::ToString` write."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagewise.data.imported_columns import LARGEST_ZERO, LIGHTGBM
from stagewise.importing.foreign import ForeignModel, ForeignTree, Objective, UnsupportedError
from stagewise.importing.pandas_levels import place_levels, read_codes
from stagewise.jit import Array
from stagewise.model.validation import require

_Fields = dict[str, str]
_CATEGORICAL, _DEFAULT_LEFT, _MISSING_SHIFT = 1, 2, 2
"""The bits of a split's `decision_type`."""
_NONE, _ZERO, _NAN = range(3)
"""Its kinds of missing value: none, so that NaN is read as zero; zero and NaN; or only NaN."""
_OBJECTIVES = {
    "regression": Objective("regression", "squared_error"),
    "regression_l1": Objective("regression", "absolute_error"),
    "huber": Objective("regression", "huber"),
    "quantile": Objective("regression", "quantile"),
    "poisson": Objective("regression", "poisson"),
    "gamma": Objective("regression", "gamma"),
    "tweedie": Objective("regression", "tweedie"),
    "fair": Objective("regression", "fair", link="identity"),
    "mape": Objective("regression", "mape", link="identity"),
    "custom": Objective("regression", "custom", link="identity"),
    "cross_entropy": Objective("regression", "cross_entropy", link="logit"),
    "binary": Objective("classification", "log_loss"),
    "multiclass": Objective("classification", "log_loss", is_multiclass=True),
    "multiclassova": Objective("classification", "log_loss"),
    "lambdarank": Objective("ranking", "ndcg"),
    "rank_xendcg": Objective("ranking", "ndcg"),
}
_OPTIONS = {
    "huber": ("huber_delta", "alpha"),
    "quantile": ("quantile", "alpha"),
    "tweedie": ("tweedie_power", "tweedie_variance_power"),
}
"""A loss's parameter: our name, and LightGBM's."""


def read_lightgbm(text: str, category_columns: Sequence[str | int] | None) -> ForeignModel:
    """Restate a file. `category_columns` are any that the user says were pandas categories."""
    header, blocks, parameters, level_lists = _split_file(text)
    name, *words = header.get("objective", "custom").split()
    n_columns, n_outputs = int(header["max_feature_idx"]) + 1, int(header["num_tree_per_iteration"])
    names, infos = header["feature_names"].split(" "), header["feature_infos"].split(" ")
    require(len(names) == len(infos) == n_columns, "its names do not match its columns")
    require(0 < n_outputs <= len(blocks) and not len(blocks) % n_outputs, "a round is incomplete")
    objective = _find_objective(name, words, parameters)
    scale = float(dict(word.split(":") for word in words).get("sigmoid", 1))
    # A random forest is the mean of its trees, of which the first few alone mean nothing.
    per_round = len(blocks) if "average_output" in header else n_outputs
    scale /= per_round // n_outputs
    trees = [_read_tree(block) for block in blocks]
    model = ForeignModel(
        library=LIGHTGBM,
        objective_name=name,
        objective=objective,
        n_columns=n_columns,
        names=None if names == [f"Column_{at}" for at in range(n_columns)] else names,
        intercept=np.zeros(n_outputs),
        trees=[replace(tree, value=tree.value * scale) for tree in trees],
        trees_per_round=per_round,
        code_ranges=_find_code_ranges,
        codes={at: codes for at, info in enumerate(infos) if (codes := read_codes(info)).size},
        zero_is_missing=_find_zero_missing(blocks, names),
    )
    return place_levels(model, level_lists, infos, category_columns)


def _split_file(text: str) -> tuple[_Fields, list[_Fields], _Fields, list[list[object]]]:
    """Return the fields of the header and of each tree, the parameters, and pandas' categories."""
    body, is_whole, tail = text.partition("\nend of trees")
    require(is_whole, "it is cut short")
    header, *blocks = (
        {key: value for key, _, value in (line.partition("=") for line in part.split("\n"))}
        for part in re.split(r"\nTree=\d+\n", body)
    )
    n_trees = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(blocks)
    require(n_trees == len(blocks), "trees are missing")
    # Other programs write nothing after the trees. LightGBM goes on, and Python adds a last line.
    _, has_parameters, last = tail.partition("\nend of parameters")
    if tail.strip() and not has_parameters:
        last = tail[max(0, tail.find("\npandas_categorical:")) :]
    key, _, lists = last.strip().partition(":")
    require(not key or (key == "pandas_categorical" and lists), "it is cut short")
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", tail, re.MULTILINE))
    return header, blocks, parameters, json.loads(lists or "null") or []


def _find_objective(name: str, words: list[str], parameters: _Fields) -> Objective:
    if name not in _OBJECTIVES:
        raise UnsupportedError(f"the objective {name!r}")
    if "sqrt" in words:
        raise UnsupportedError("reg_sqrt, under which a prediction is the square of the trees' sum")
    if name not in _OPTIONS:
        return _OBJECTIVES[name]
    ours, theirs = _OPTIONS[name]
    value = float(parameters.get(theirs, "nan"))
    if np.isnan(value) or (name == "tweedie" and value == 1):
        link = "log" if name == "tweedie" else "identity"
        return Objective("regression", f"lightgbm_{name}", link=link)
    return _OBJECTIVES[name]._replace(options={ours: value})


def _read_list(block: _Fields, key: str, dtype: type, length: int) -> Array:
    values: Array = np.array(block[key].split(), dtype)
    require(len(values) == length, f"a tree's {key} has the wrong length")
    return values


def _read_tree(block: _Fields) -> ForeignTree:
    """Return a tree with its splits first and then its leaves."""
    if block.get("is_linear", "0") != "0":
        raise UnsupportedError("linear leaves (linear_tree)")
    n_leaves = int(block["num_leaves"])
    n_splits, values = n_leaves - 1, _read_list(block, "leaf_value", np.float64, n_leaves)
    require(n_leaves > 0, "a tree is empty")

    def of_splits(key: str, dtype: type, in_leaves: int = 0) -> Array:
        found = _read_list(block, key, dtype, n_splits) if n_splits else np.empty(0, dtype)
        return np.append(found, np.full(n_leaves, in_leaves))

    def children(key: str) -> Array:
        given = of_splits(key, np.int64)[:n_splits]
        require((given >= -n_leaves) & (given < n_splits), "a node's children are outside its tree")
        return np.append(np.where(given < 0, n_splits + ~given, given), np.full(n_leaves, -1))

    kinds, thresholds = of_splits("decision_type", np.int64), of_splits("threshold", np.float64)
    require((kinds >= 0) & (kinds >> _MISSING_SHIFT <= _NAN), "a split has an unknown type")
    require(~np.isnan(thresholds), "a threshold is not a number")
    is_set, has_default = (kinds & _CATEGORICAL) > 0, kinds >> _MISSING_SHIFT != _NONE
    rows = of_splits("internal_count", np.int64)
    if n_splits or block.get("leaf_count"):
        rows[n_splits:] = _read_list(block, "leaf_count", np.int64, n_leaves)
    return ForeignTree(
        left=children("left_child"),
        right=children("right_child"),
        column=of_splits("split_feature", np.int64, -1),
        bound=_find_bounds(thresholds),
        missing_left=np.where(has_default, (kinds & _DEFAULT_LEFT) > 0, thresholds >= 0) & ~is_set,
        value=np.append(np.zeros(n_splits), values),
        gain=of_splits("split_gain", np.float64),
        rows=rows,
        weight=rows.astype(np.float64),
        sets=_read_sets(block, np.flatnonzero(is_set), thresholds),
    )


def _find_bounds(thresholds: Array) -> Array:
    """Restate `x <= threshold` as `x < bound`, given that the tiniest numbers are read as zero."""
    bounds = np.nextafter(thresholds, np.inf)
    beyond_zero = np.where(thresholds < 0, -LARGEST_ZERO, np.nextafter(LARGEST_ZERO, 1))
    bounds = np.where(np.abs(thresholds) <= LARGEST_ZERO, beyond_zero, bounds)
    return np.where(thresholds == np.inf, np.nan, bounds)


def _read_sets(block: _Fields, splits: Array, thresholds: Array) -> dict[int, Array]:
    """Return the codes that some `splits` send left. Their thresholds number their bit sets."""
    if not len(splits):
        return {}
    starts = _read_list(block, "cat_boundaries", np.int64, int(block["num_cat"]) + 1)
    require(np.diff(starts, prepend=0) >= 0, "a set of categories is out of place")
    words = _read_list(block, "cat_threshold", np.uint32, starts[-1]).astype("<u4")
    require(np.isin(thresholds[splits], np.arange(len(starts) - 1)), "a split names no set")
    numbers = thresholds[splits].astype(np.int64).tolist()
    require(len(set(numbers)) == len(numbers), "two splits name one set")
    return {
        split: np.flatnonzero(
            np.unpackbits(words[starts[at] : starts[at + 1]].view(np.uint8), bitorder="little")
        )
        for split, at in zip(splits.tolist(), numbers, strict=True)
    }


def _find_zero_missing(blocks: list[_Fields], names: list[str]) -> set[int]:
    """Return the columns in which zero is missing. It goes with NaN under `_NONE` too."""
    columns: list[set[int]] = [set(), set(), set()]
    for block in (block for block in blocks if int(block["num_leaves"]) > 1):
        pairs = zip(block["split_feature"].split(), block["decision_type"].split(), strict=True)
        for column, kind in set(pairs):
            if not int(kind) & _CATEGORICAL:
                columns[int(kind) >> _MISSING_SHIFT].add(int(column))
    if both := columns[_ZERO] & columns[_NAN]:
        raise UnsupportedError(f"zero_as_missing in only some splits of {names[min(both)]!r}")
    return columns[_ZERO]


def _find_code_ranges(codes: Array) -> tuple[Array, Array]:
    """LightGBM rounds towards zero, so that -0.5 is code 0."""
    return np.where(codes > 0, codes, np.nextafter(-1.0, 0)), codes + 1.0
