"""Makes a `ForeignModel` an ordinary model, and checks it before any kernel can read it."""

from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.data.columns import Column, IgnoredColumn
from stagewise.data.imported_columns import ZeroMissingColumn
from stagewise.data.schema import Schema
from stagewise.importing.categories import GroupedSplits, group_levels
from stagewise.importing.foreign import ForeignModel, ForeignTree
from stagewise.importing.layout import join_trees
from stagewise.jit import Array
from stagewise.model.fitted import IMPORTED, FittedModel
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.stored_nodes import derive_splits
from stagewise.model.validation import require, validate
from stagewise.params.limits import (
    MAX_CLASSES,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_TARGETS,
    require_within,
)


def assemble(model: ForeignModel, options: dict[str, Any]) -> FittedModel:
    """Return the model. `options` are the parameters of its loss."""
    objective, n_outputs = model.objective, len(model.intercept)
    is_classifier = objective.task == "classification"
    require_within(model.n_columns, MAX_COLUMNS, "It has {} columns")
    most = MAX_CLASSES if objective.is_multiclass else MAX_TARGETS
    require_within(n_outputs, most, "It has {} outputs")
    if objective.is_multiclass and n_outputs == 2:
        model = _as_log_odds(model)
    schema, forest = _build(model)
    has_columns = n_outputs > 1 and not objective.is_multiclass
    settings = {"loss": objective.loss, **options}
    if objective.link is not None:
        settings |= {"link": objective.link, "own_link": False}
    settings |= {IMPORTED: model.library, "objective": model.objective_name, "random_state": 0}
    fitted = FittedModel(
        schema=schema,
        forest=forest,
        settings=settings,
        classes=np.arange(n_outputs if objective.is_multiclass else 2) if is_classifier else None,
        n_targets=n_outputs if has_columns and not np.ndim(options.get("quantile", 0)) else 0,
        target_names=(),
        needs_offset=False,
        needs_exposure=False,
        best_round=forest.n_rounds if model.best_round is None else model.best_round,
        train_loss=np.full(forest.n_rounds, np.nan),
        cv_loss=None,
        validation_loss=None,
        out_of_fold=None,
    )
    validate(fitted)
    return fitted


def _as_log_odds(model: ForeignModel) -> ForeignModel:
    """Give the softmax of two classes one score: the second's minus the first's."""
    signs = np.array([-1.0, 1.0])
    trees = [
        replace(
            tree, value=tree.value @ signs if tree.value.ndim == 2 else tree.value * signs[at % 2]
        )
        for at, tree in enumerate(model.trees)
    ]
    return replace(model, trees=trees, intercept=np.diff(model.intercept))


def _build(model: ForeignModel) -> tuple[Schema, Forest]:
    nodes, starts = join_trees(model.trees)
    splits = np.flatnonzero(nodes.left != -1)
    splits = splits[np.argsort(nodes.column[splits], kind="stable")]
    positions, firsts = np.unique(nodes.column[splits], return_index=True)
    require((positions >= 0) & (positions < model.n_columns), "a split names no column")
    by_column = dict(zip(positions.tolist(), np.split(splits, firsts)[1:], strict=True))
    categories = model.levels.keys() | set(nodes.column[list(nodes.sets)].tolist())
    grouped = {
        at: group_levels(model, at, nodes, by_column[at]) for at in categories & by_column.keys()
    }
    special: dict[int, Column] = dict.fromkeys(model.zero_is_missing, ZeroMissingColumn())
    unread = (model.codes.keys() | model.levels.keys() | model.unread) - by_column.keys()
    special |= dict.fromkeys(unread, IgnoredColumn())
    special |= {at: one.column for at, one in grouped.items()}
    names = None if model.names is None else tuple(model.names)
    schema = Schema(model.n_columns, names, dict(sorted(special.items())), library=model.library)
    return schema, _make_forest(model, schema, nodes, starts, by_column, grouped)


def _make_forest(
    model: ForeignModel,
    schema: Schema,
    nodes: ForeignTree,
    starts: Array,
    by_column: dict[int, Array],
    grouped: dict[int, GroupedSplits],
) -> Forest:
    """Return the forest of some joined `nodes`, given each column's splits."""
    is_split = nodes.left != -1
    require((nodes.rows >= 0) & (nodes.rows <= MAX_ROWS), "a count of rows is wrong")
    require(np.isfinite(nodes.weight) & ~np.isnan(nodes.gain), "a weight or a gain is wrong")
    made: dict[str, Array] = {
        name: np.zeros(len(is_split), kind) for name, kind in NODE_FIELDS.items()
    }
    made["left"][:], made["column"][:] = nodes.left.clip(0), -1
    made["missing_left"][:], made["rows"][:] = nodes.missing_left & is_split, nodes.rows
    made |= {"value": nodes.value, "weight": nodes.weight}
    made["gain"][is_split] = nodes.gain[is_split].clip(0, np.finfo(np.float32).max)
    thresholds: list[Array] = [np.empty(0)] * schema.n_inputs
    owners = schema.input_columns()
    for number, n_groups in schema.level_counts.items():
        thresholds[number] = np.arange(n_groups) + 0.5
    for position, splits in by_column.items():
        if position in grouped:
            made["column"][splits] = np.flatnonzero(owners == position)[grouped[position].parts]
            made["left_levels"][splits] = grouped[position].left_levels
            continue
        made["column"][splits] = position
        # A cut of 0 sends only missing values left.
        cut = splits[(nodes.bound[splits] > -np.inf) | ~nodes.missing_left[splits]]
        thresholds[position], places = np.unique(nodes.bound[cut], return_inverse=True)
        made["cut"][cut] = places + 1
    rounds = np.arange(0, len(model.trees) + 1, model.trees_per_round)
    forest = Forest(model.intercept, tuple(thresholds), rounds, starts, **made)
    forest.value[is_split] = 0
    for splits, left in reversed(forest.list_levels()):
        forest.value[splits] = derive_splits(forest, left)["value"]
    return forest
