"""Checks a model that came from a file. Kernels check no bounds, so they rely on this."""

from typing import Any

import numpy as np

from stagewise.data.imported_columns import LIGHTGBM, XGBOOST
from stagewise.data.schema import Schema
from stagewise.data.source import ARRAY_TYPES
from stagewise.model.calibration import (
    LEAST_WEIGHT,
    N_PREDICTION_FEATURES,
    Calibration,
    DifficultyModel,
    Errors,
    Future,
    Scores,
    count_levels,
    plain_schema,
)
from stagewise.model.fitted import INFLUENCE, FittedModel
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.training_summary import MOST_EDGES, OUTSIDE, TrainingSummary
from stagewise.params.limits import MAX_CLASSES, MAX_ROWS, MAX_TARGETS

DAMAGE = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
"""What reading the content of a damaged file may raise."""


def describe_damage(error: Exception) -> str:
    """Return the reason for one of the errors in `DAMAGE`, without a full stop."""
    return str(error).rstrip(".") if isinstance(error, ValueError) else repr(error)


def require(condition: Any, failure: str) -> None:
    """Raise `failure` as a ValueError unless all of `condition` is true."""
    if not np.all(condition):
        raise ValueError(failure)


def validate(model: FittedModel) -> None:
    """Raise an error unless the model's parts are whole and fit together."""
    schema, forest = model.schema, model.forest
    # `schema.n_inputs` would allocate for however many columns the file claims.
    n_inputs = schema.n_columns + sum(column.n_inputs - 1 for column in schema.special.values())
    n_inputs += sum(derived.n_inputs for derived in schema.derived)
    require(len(forest.thresholds) == n_inputs, "its thresholds do not match its columns")
    _validate_schema(schema)
    _validate_trees(forest)
    _validate_splits(forest, list(schema.level_counts))
    lengths = {len(curve) for curve in model.curves().values() if curve is not None}
    require(lengths <= {forest.n_rounds}, "its losses do not match its rounds")
    best = model.best_round
    require(type(best) is int and 0 < best <= forest.n_rounds, "its best round is not one of them")
    if model.out_of_fold is not None:
        n_rows, rows, scores = model.out_of_fold
        fits = type(n_rows) is int and n_rows <= MAX_ROWS and len(scores) == forest.n_outputs
        require(fits & (rows >= 0) & (rows < n_rows), "its out-of-fold scores are out of place")
    names, n_targets = model.target_names, model.n_targets
    fits = type(n_targets) is int and 0 <= n_targets <= MAX_TARGETS
    require(fits and all(isinstance(name, str) for name in names), "its targets are wrong")
    if model.classes is not None:
        fits = model.classes.ndim == 1 and 1 < len(model.classes) <= MAX_CLASSES
        require(fits, f"it must have from 2 to {MAX_CLASSES:,} classes")
    has_two = model.classes is not None and len(model.classes) == 2 and not n_targets
    fits = 0 <= model.threshold <= 1 if has_two else model.threshold == 0.5
    require(fits, "its threshold is wrong")
    if (influence := model.learnt.get(INFLUENCE)) is not None:
        fits = len(influence) == schema.n_columns
        require(fits & np.all(np.isfinite(influence) & (influence >= 0)), "its influence is wrong")
    _validate_calibration(model, model.calibration)
    if model.future is not None:
        _validate_future(model.future, schema)
        _validate_calibration(model, model.future.calibration)
    if model.training is not None:
        _validate_summary(model.training, schema, forest)


def _validate_summary(summary: TrainingSummary, schema: Schema, forest: Forest) -> None:
    failure, positions = "its summary of the training rows is wrong", summary.positions
    require(type(summary.version) is str, failure)
    require(type(summary.n_rows) is int and summary.n_rows > 0, failure)
    require(type(summary.n_rounds) is int and 0 < summary.n_rounds <= forest.n_rounds, failure)
    require(np.diff(positions, prepend=-1, append=schema.n_columns) > 0, failure)
    for at, levels in summary.levels.items():
        require(type(at) is int and at in positions and schema.column(at).is_categorical, failure)
        require(len(set(levels)) == len(levels) <= MOST_EDGES, failure)
    for one, length in (summary.histograms, len(positions)), (summary.scores, forest.n_outputs):
        require(len(one.edges) == len(one.limits) == len(one.counts) == length, failure)
        require(~(one.edges[:, 1:] < one.edges[:, :-1]) & ~np.isinf(one.edges).any(), failure)
        require(one.limits[:, 0] <= one.limits[:, 1], failure)
    held_out = summary.scores.counts if summary.held_out_counts is None else summary.held_out_counts
    require(len(held_out) == forest.n_outputs, failure)
    for counts in summary.histograms.counts, summary.scores.counts, held_out:
        is_possible = ((counts >= 0) & (counts <= MAX_ROWS)).all()
        require(is_possible & counts[:, :OUTSIDE].any(axis=1), failure)


def _validate_future(future: Future, schema: Schema) -> None:
    at = future.column
    is_inside = type(at) is int and 0 <= at < schema.n_columns
    require(is_inside and not schema.column(at).is_categorical, "its time column is wrong")
    is_period = -np.inf < future.start < future.end < np.inf
    require(is_period and 0 <= future.growth < np.inf, "its training period is wrong")


def _validate_calibration(model: FittedModel, calibration: Calibration | None) -> None:
    failure = "its calibration does not suit its task"
    if isinstance(calibration, Scores):
        require(model.classes is not None, failure)
        _validate_scores(calibration)
        if (classes := calibration.classes) is not None:
            assert model.classes is not None
            are_known = ((classes >= 0) & (classes < len(model.classes))).all()
            require(are_known and len(classes) == len(calibration.values), failure)
    elif calibration is not None:
        require(model.classes is None and len(calibration) == (model.n_targets or 1), failure)
        for errors in calibration:
            _validate_errors(errors, model.schema)


def _validate_scores(scores: Scores) -> None:
    values, weights = scores.values, scores.weights
    require(len(values) > 0 and not np.isnan(values[0]), "its calibration lacks scores")
    require(values[1:] >= values[:-1], "its calibration's scores are out of order")
    if weights is not None:
        inside = ((weights >= LEAST_WEIGHT) & (weights <= 1)).all()
        require(inside and len(weights) == len(values), "its calibration's weights are wrong")


def _validate_errors(errors: Errors, schema: Schema) -> None:
    edges, bands = errors.edges, errors.bands
    require(0 <= errors.power <= 1 and errors.floor <= errors.ceiling, "its errors' scale is wrong")
    ascend = np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()
    agree = len({band.weights is None for band in bands}) == 1
    require(ascend and agree and len(bands) == len(edges) + 1, "its errors' bands are wrong")
    for band in bands:
        _validate_scores(band)
    if errors.difficulty is not None:
        _validate_difficulty(errors.difficulty, plain_schema(schema))


def _validate_difficulty(difficulty: DifficultyModel, plain: Schema) -> None:
    inputs, forest = difficulty.inputs, difficulty.forest
    failure = "its spread does not match its columns"
    require((inputs >= 0) & (inputs < len(plain.input_columns())), failure)
    require(0 < len(inputs) == len(forest.thresholds) - N_PREDICTION_FEATURES, failure)
    require(forest.n_outputs == 1, "its spread has several outputs")
    direct, many = count_levels(plain, inputs)
    for place, effects in difficulty.level_effects.items():
        require(type(place) is int and many.get(place) == len(effects), failure)
    _validate_trees(forest)
    _validate_splits(forest, list(direct))


def _validate_schema(schema: Schema) -> None:
    require(type(schema.n_columns) is int and schema.n_columns > 0, "it has no columns")
    if schema.names is not None:
        distinct = len(set(schema.names)) == len(schema.names) == schema.n_columns
        require(distinct, "its names do not match its columns")
    if schema.array_type is not None:
        require(schema.array_type in ARRAY_TYPES and not schema.names, "its array type is wrong")
    require(schema.library in (None, LIGHTGBM, XGBOOST), "it comes from an unknown library")
    positions = list(schema.special)
    inside = all(type(at) is int and 0 <= at < schema.n_columns for at in positions)
    require(inside and positions == sorted(positions), "a column is out of place")
    for derived in schema.derived:
        columns = derived.columns.tolist()
        inside = all(0 <= at < schema.n_columns for at in columns)
        require(columns and inside, "an input lacks a column")
        derived.validate([schema.column(at) for at in columns])
    texts = [*schema.format.missing, schema.format.separator or ""]
    for cell_format in schema.format.columns.values():
        mark = getattr(cell_format, "decimal", None)
        require(mark in (None, ".", ","), "a decimal mark is wrong")
        texts += [getattr(cell_format, name, "") for name in ("unit", "day")]
    require(all(isinstance(text, str) for text in texts), "a column's format is wrong")


def validate_structure(forest: Forest) -> None:
    """Raise an error unless the nodes make whole trees, and those whole rounds."""
    starts, n_nodes = forest.tree_starts, len(forest.left)
    require([len(getattr(forest, name)) == n_nodes for name in NODE_FIELDS], "nodes are missing")
    require(len(starts) > 1 and starts[0] == 0 and starts[-1] == n_nodes, "trees are missing")
    require(starts[1:] > starts[:-1], "a tree is empty")
    rounds, multiple = forest.round_starts, 1 if forest.shares_trees else forest.n_outputs
    are_whole = len(rounds) > 1 and rounds[0] == 0 and rounds[-1] == len(starts) - 1
    require(are_whole, "rounds are missing")
    require(forest.n_outputs > forest.shares_trees, "it has too few outputs")
    require((rounds[1:] > rounds[:-1]) & (rounds[1:] % multiple == 0), "a round is incomplete")
    sizes, splits = np.diff(starts), np.flatnonzero(forest.left)
    children = np.repeat(starts[:-1], sizes)[splits] + forest.left[splits]
    # Children come after their parent and inside its tree, so every walk ends in a leaf.
    inside = (children > splits) & (children + 1 < np.repeat(starts[1:], sizes)[splits])
    require(inside, "a node's children are outside its tree")
    parents = np.bincount(np.concatenate([starts[:-1], children, children + 1]), minlength=n_nodes)
    require(parents == 1, "a node does not have exactly one parent")


def _validate_trees(forest: Forest) -> None:
    validate_structure(forest)
    for numbers in forest.intercept, forest.value:
        require(np.isfinite(numbers), "a value is not finite")


def _validate_splits(forest: Forest, direct_inputs: list[int]) -> None:
    is_split, column = forest.left > 0, forest.column
    require((column >= -1) & (column < len(forest.thresholds)), "a split names no column")
    require((column >= 0) == is_split, "a split names no column")
    counts = np.array([*map(len, forest.thresholds), 0])
    require((forest.cut >= 0) & (forest.cut <= counts[column]), "a split names no threshold")
    direct = np.zeros(len(counts), bool)
    direct[direct_inputs] = True
    require((forest.left_levels != 0) == direct[column], "a split does not suit its column")
    by_value = is_split & (forest.left_levels == 0)
    require((forest.cut > 0) | forest.missing_left | ~by_value, "a split sends nothing left")
    for cuts in filter(len, forest.thresholds):
        require(cuts.itemsize == 8 and cuts[0] == cuts[0], "a threshold is not a number")
        require(cuts[1:] > cuts[:-1], "thresholds are out of order")
