"""Serialization: a fitted model as JSON values, which `docs/model-format.md` describes."""

import base64
import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from stagewise.data.cell_formats import (
    BooleanFormat,
    DateFormat,
    NumberFormat,
    TableFormat,
    TextFormat,
    TimeFormat,
)
from stagewise.data.columns import Column, read_column
from stagewise.data.derived import DERIVED_KINDS, Derived, Lookup, no_limits
from stagewise.data.schema import Schema
from stagewise.jit import Array
from stagewise.model.calibration import Calibration, DifficultyModel, Errors, Scores
from stagewise.model.fitted import FittedModel, OutOfFold
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.validation import require, validate

_ARRAY_TYPES = "bool", "int32", "int64", "uint32", "uint64", "float64"
_FORMAT_NAMES: dict[Any, str] = {
    NumberFormat: "number",
    BooleanFormat: "boolean",
    DateFormat: "date",
    TimeFormat: "time",
    TextFormat: "text",
}


def to_document(model: FittedModel) -> dict[str, Any]:
    """Return a model as JSON values."""
    schema, classes = model.schema, model.classes
    return {
        "settings": model.settings,
        "n_targets": model.n_targets,
        "target_names": list(model.target_names),
        "needs_offset": model.needs_offset,
        "needs_exposure": model.needs_exposure,
        "learnt": {name: _pack(array) for name, array in model.learnt.items()},
        "best_round": model.best_round,
        **{name: None if array is None else _pack(array) for name, array in model.curves().items()},
        "out_of_fold": model.out_of_fold and _write_out_of_fold(model.out_of_fold),
        "classes": None if classes is None else _write_classes(classes),
        "schema": {
            "n_columns": schema.n_columns,
            "names": write_value(schema.names),
            "array_type": schema.array_type,
            "columns": [_write_column(at, column) for at, column in schema.special.items()],
            "derived": [_write_derived(derived) for derived in schema.derived],
            "format": _write_format(schema.format),
        },
        "forest": _write_forest(model.forest),
        "calibration": model.calibration and _write_calibration(model.calibration),
    }


def upgrade(document: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a `document` of format `version` in the present one, with the same predictions."""
    if version < 4:
        table = document["schema"]
        defaults = {"reason": None, "is_mixed": False, "is_ordered": False}
        columns = [entry | defaults for entry in table["columns"]]
        derived = [
            {**entry, "limits": _pack(no_limits(len(_unpack(entry["columns"]))))}
            | ({"rounds_keys": False} if entry["kind"] == Lookup.kind else {})
            for entry in table["derived"]
        ]
        added = {"columns": columns, "derived": derived, "format": _write_format(TableFormat())}
        document = {**document, "schema": table | added}
    return document


def from_document(document: dict[str, Any]) -> FittedModel:
    """Rebuild a model, and check it before any kernel can read it."""
    table, classes = document["schema"], document["classes"]
    special = {entry["position"]: _read_column(entry) for entry in table["columns"]}
    derived = tuple(map(_read_derived, table["derived"]))
    names, array_type = read_value(table["names"]), table.get("array_type")
    model = FittedModel(
        schema=Schema(
            table["n_columns"], names, special, derived, array_type, _read_format(table["format"])
        ),
        forest=_read_forest(document["forest"]),
        settings=dict(document["settings"]),
        classes=None if classes is None else _read_classes(classes),
        n_targets=document["n_targets"],
        target_names=tuple(document["target_names"]),
        needs_exposure=bool(document["needs_exposure"]),
        learnt={name: _unpack(array, np.float64) for name, array in document["learnt"].items()},
        needs_offset=bool(document["needs_offset"]),
        best_round=document["best_round"],
        train_loss=_unpack(document["train_loss"], np.float64),
        cv_loss=document["cv_loss"] and _unpack(document["cv_loss"], np.float64),
        validation_loss=document["validation_loss"]
        and _unpack(document["validation_loss"], np.float64),
        out_of_fold=document["out_of_fold"] and _read_out_of_fold(document["out_of_fold"]),
        calibration=_read_calibration(document["calibration"]),
    )
    validate(model)
    return model


def write_value(value: Any) -> Any:
    """Return a name, level, label or parameter as JSON that `read_value` gives back exactly."""
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "to_list"):
        value = np.asarray(value).tolist()
    if isinstance(value, tuple):
        return {"tuple": [write_value(part) for part in value]}
    if isinstance(value, Mapping):
        return {"dict": [[write_value(key), write_value(part)] for key, part in value.items()]}
    if isinstance(value, list | range | set | frozenset):
        return [write_value(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{value!r} cannot be saved, since it is a {type(value).__name__}. Column names and class "
        "labels must be text, numbers or booleans."
    )


def read_value(value: Any) -> Any:
    """Undo `write_value`."""
    if isinstance(value, dict) and "dict" in value:
        return dict(read_value(value["dict"]))
    if isinstance(value, dict):
        return tuple(read_value(value["tuple"])) if "tuple" in value else float(value["float"])
    return [read_value(part) for part in value] if isinstance(value, list) else value


def _write_forest(forest: Forest) -> dict[str, Any]:
    return {
        "intercept": _pack(forest.intercept),
        "round_starts": _pack(forest.round_starts),
        "shares_trees": forest.shares_trees,
        "tree_starts": _pack(forest.tree_starts),
        "thresholds": [_pack(cuts) if len(cuts) else None for cuts in forest.thresholds],
        **{name: _pack(getattr(forest, name)) for name in NODE_FIELDS},
    }


def _read_forest(trees: dict[str, Any]) -> Forest:
    nothing = np.empty(0)
    intercept = _unpack(trees["intercept"], np.float64)
    nodes = {name: _unpack(trees[name], kind) for name, kind in NODE_FIELDS.items()}
    if trees["shares_trees"]:
        nodes["value"] = nodes["value"].reshape(-1, len(intercept))
    return Forest(
        intercept=intercept,
        round_starts=_unpack(trees["round_starts"], np.int64),
        tree_starts=_unpack(trees["tree_starts"], np.int64),
        thresholds=tuple(_unpack(cuts) if cuts else nothing for cuts in trees["thresholds"]),
        **nodes,
    )


def _write_calibration(calibration: Calibration) -> dict[str, Any]:
    if isinstance(calibration, Scores):
        return {"scores": _write_scores(calibration)}
    return {"errors": [_write_errors(errors) for errors in calibration]}


def _read_calibration(entry: dict[str, Any] | None) -> Calibration | None:
    if entry is None:
        return None
    if "scores" in entry:
        return _read_scores(entry["scores"])
    return tuple(map(_read_errors, entry["errors"]))


def _write_scores(scores: Scores) -> dict[str, Any]:
    weights = None if scores.weights is None else _pack(scores.weights)
    return {"values": _pack(scores.values), "weights": weights}


def _read_scores(entry: dict[str, Any]) -> Scores:
    weights = None if entry["weights"] is None else _unpack(entry["weights"], np.float64)
    return Scores(_unpack(entry["values"], np.float64), weights)


def _write_errors(errors: Errors) -> dict[str, Any]:
    return {
        "power": errors.power,
        "spread": errors.difficulty and _write_difficulty(errors.difficulty),
        "floor": write_value(errors.floor),
        "ceiling": write_value(errors.ceiling),
        "is_nonnegative": errors.is_nonnegative,
        "edges": _pack(errors.edges),
        "bands": [_write_scores(band) for band in errors.bands],
    }


def _read_errors(entry: dict[str, Any]) -> Errors:
    return Errors(
        power=float(entry["power"]),
        difficulty=None if entry["spread"] is None else _read_difficulty(entry["spread"]),
        floor=float(read_value(entry["floor"])),
        ceiling=float(read_value(entry["ceiling"])),
        is_nonnegative=bool(entry["is_nonnegative"]),
        edges=_unpack(entry["edges"], np.float64),
        bands=tuple(map(_read_scores, entry["bands"])),
    )


def _write_difficulty(difficulty: DifficultyModel) -> dict[str, Any]:
    return {
        "inputs": _pack(difficulty.inputs),
        "level_effects": [[place, _pack(one)] for place, one in difficulty.level_effects.items()],
        "forest": _write_forest(difficulty.forest),
    }


def _read_difficulty(entry: dict[str, Any]) -> DifficultyModel:
    effects = {place: _unpack(packed, np.float64) for place, packed in entry["level_effects"]}
    return DifficultyModel(
        _unpack(entry["inputs"], np.int64), effects, _read_forest(entry["forest"])
    )


def _write_column(position: int, column: Column) -> dict[str, Any]:
    entry = {"position": position, **column.to_entry()}
    for name, value in entry.items():
        if isinstance(value, np.ndarray | tuple):
            entry[name] = write_value(list(value)) if isinstance(value, tuple) else _pack(value)
    return entry


def _read_column(entry: dict[str, Any]) -> Column:
    arrays = {key: _unpack(one, np.float64) for key, one in entry.items() if isinstance(one, dict)}
    tuples = {key: tuple(read_value(one)) for key, one in entry.items() if isinstance(one, list)}
    return read_column(entry | arrays | tuples)


def _write_format(table_format: TableFormat) -> dict[str, Any]:
    columns = [
        {"name": write_value(name), "type": _FORMAT_NAMES[type(one)], **asdict(one)}
        for name, one in table_format.columns.items()
    ]
    return {**vars(table_format), "columns": columns, "missing": list(table_format.missing)}


def _read_format(entry: dict[str, Any]) -> TableFormat:
    types = {name: kind for kind, name in _FORMAT_NAMES.items()}
    columns = {
        read_value(one["name"]): types[one["type"]](
            **{key: one[key] for key in one.keys() - {"name", "type"}}
        )
        for one in entry["columns"]
    }
    missing, has_header = tuple(entry["missing"]), bool(entry["has_header"])
    return TableFormat(columns, missing, entry["separator"], has_header)


def _write_derived(derived: Derived) -> dict[str, Any]:
    values = {field.name: getattr(derived, field.name) for field in fields(derived)}
    arrays = {name: _pack(value) for name, value in values.items() if isinstance(value, np.ndarray)}
    return {"kind": derived.kind, **values, **arrays}


def _read_derived(entry: dict[str, Any]) -> Derived:
    kind, names = DERIVED_KINDS[entry["kind"]], entry.keys() - {"kind", "columns", "rounds_keys"}
    values: dict[str, Any] = {name: _unpack(entry[name], np.float64) for name in names}
    values["limits"] = values["limits"].reshape(-1, 2)
    if kind is Lookup:
        values["tables"] = values["tables"].reshape(-1, len(values["keys"]) + 1)
        values["rounds_keys"] = bool(entry["rounds_keys"])
    return kind(_unpack(entry["columns"], np.int64), **values)


def _write_out_of_fold(kept: OutOfFold) -> dict[str, Any]:
    rows = _pack(kept.rows.astype(np.int32))
    return {"n_rows": kept.n_rows, "rows": rows, "scores": _pack(kept.scores)}


def _read_out_of_fold(entry: dict[str, Any]) -> OutOfFold:
    rows, scores = _unpack(entry["rows"], np.int32), _unpack(entry["scores"], np.float64)
    return OutOfFold(entry["n_rows"], rows, scores.reshape(-1, len(rows)))


def _write_classes(classes: Array) -> dict[str, Any]:
    kind = classes.dtype.kind
    labels = classes.view(np.int64) if kind in "Mm" else classes
    return {"type": "str" if kind in "UT" else classes.dtype.name, "labels": write_value(labels)}


def _read_classes(entry: dict[str, Any]) -> Array:
    kind = np.dtype(entry["type"])
    require(kind.kind in "biufMmO" or entry["type"] == "str", "its classes have an unknown type")
    return np.array(read_value(entry["labels"]), entry["type"])


def _pack(array: Array) -> dict[str, str]:
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return {"type": array.dtype.name, "base64": base64.b64encode(little_endian.data).decode()}


def _unpack(entry: dict[str, str], expected: type | None = None) -> Array:
    allowed = _ARRAY_TYPES if expected is None else [np.dtype(expected).name]
    require(entry["type"] in allowed, f"an array has the type {entry['type']!r}")
    stored = np.uint8 if entry["type"] == "bool" else np.dtype(entry["type"]).newbyteorder("<")
    return np.frombuffer(base64.b64decode(entry["base64"]), stored).astype(entry["type"])
