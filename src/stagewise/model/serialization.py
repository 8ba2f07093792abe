"""Serialization: a fitted model as JSON values, which `docs/model-format.md` describes."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any

import numpy as np

from stagewise.data.calendar import PARTS
from stagewise.data.cell_formats import (
    BooleanFormat,
    DateFormat,
    NumberFormat,
    TableFormat,
    TextFormat,
    TimeFormat,
)
from stagewise.data.column_types import read_column
from stagewise.data.columns import Column, DateColumn
from stagewise.data.derived import DERIVED_KINDS, Derived, Difference, Lookup, no_limits
from stagewise.data.schema import Schema
from stagewise.jit import Array
from stagewise.model.calibration import Calibration, DifficultyModel, Errors, Future, Scores
from stagewise.model.fitted import CLASS_WEIGHT, FittedModel, OutOfFold
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.packing import pack, unpack
from stagewise.model.stored_nodes import restore_nodes, store_nodes
from stagewise.model.training_summary import MOST_EDGES, N_COUNTS, Histograms, TrainingSummary
from stagewise.model.validation import require, validate

_FORMAT_NAMES: dict[Any, str] = {
    NumberFormat: "number",
    BooleanFormat: "boolean",
    DateFormat: "date",
    TimeFormat: "time",
    TextFormat: "text",
}


def to_document(model: FittedModel) -> dict[str, Any]:
    """Return a model as JSON values."""
    schema, classes, kept = model.schema, model.classes, model.out_of_fold
    columns = [{"position": at, **column.to_entry()} for at, column in schema.special.items()]
    return {
        "settings": model.settings,
        "n_targets": model.n_targets,
        "target_names": list(model.target_names),
        "needs_offset": model.needs_offset,
        "needs_exposure": model.needs_exposure,
        "learnt": _write(model.learnt),
        "best_round": model.best_round,
        **_write(model.curves()),
        "out_of_fold": kept and _write(kept._asdict() | {"rows": kept.rows.astype(np.int32)}),
        "classes": None if classes is None else _write_classes(classes),
        "schema": {
            "n_columns": schema.n_columns,
            "names": write_value(schema.names),
            "array_type": schema.array_type,
            "columns": _write(columns),
            "derived": _write(schema.derived),
            "format": _write_format(schema.format),
            "library": schema.library,
        },
        "forest": _write(model.forest),
        "calibration": _write_calibration(model.calibration),
        "future": model.future and _write_future(model.future),
        "training": _write(model.training),
        "threshold": model.threshold,
    }


def to_pickled_document(model: FittedModel) -> dict[str, Any]:
    """Return `to_document` with the names and classes as they are, since pickle holds any."""
    document = to_document(replace(model, classes=None, schema=replace(model.schema, names=None)))
    document["classes"], document["schema"]["names"] = model.classes, model.schema.names
    return document


def upgrade(document: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a `document` of format `version` in the present one, with the same predictions."""
    if version < 4:
        table = document["schema"]
        defaults = {"reason": None, "is_mixed": False, "is_ordered": False}
        columns = [
            entry | defaults | ({"calendar": [*PARTS]} if entry["kind"] == DateColumn.kind else {})
            for entry in table["columns"]
        ]
        derived = [
            {**entry, "limits": pack(no_limits(len(unpack(entry["columns"]))))}
            | ({"rounds_keys": False} if entry["kind"] == Lookup.kind else {})
            for entry in table["derived"]
        ]
        added = {"columns": columns, "derived": derived, "format": _write_format(TableFormat())}
        document = {**document, "schema": table | added, "future": None}
        if document["params"].get("class_weight") is not None:  # It did not record the weights.
            document["settings"] = document["settings"] | {CLASS_WEIGHT: None}
    return document


def from_document(document: dict[str, Any]) -> FittedModel:
    """Rebuild a model, and check it before any kernel can read it."""
    table, classes = document["schema"], document["classes"]
    special = {entry["position"]: _read_column(entry) for entry in table["columns"]}
    derived = tuple(map(_read_derived, table["derived"]))
    names, array_type = read_value(table["names"]), table.get("array_type")
    table_format, library = _read_format(table["format"]), table.get("library")
    model = FittedModel(
        schema=Schema(
            table["n_columns"], names, special, derived, array_type, table_format, library=library
        ),
        forest=_read_forest(document["forest"]),
        settings=dict(document["settings"]),
        classes=None if classes is None else _read_classes(classes),
        n_targets=document["n_targets"],
        target_names=tuple(document["target_names"]),
        needs_exposure=bool(document["needs_exposure"]),
        learnt={name: unpack(array, np.float64) for name, array in document["learnt"].items()},
        needs_offset=bool(document["needs_offset"]),
        best_round=document["best_round"],
        train_loss=unpack(document["train_loss"], np.float64),
        cv_loss=_unpack_optional(document["cv_loss"]),
        validation_loss=_unpack_optional(document["validation_loss"]),
        cv_score=_unpack_optional(document.get("cv_score")),
        validation_score=_unpack_optional(document.get("validation_score")),
        out_of_fold=document["out_of_fold"] and _read_out_of_fold(document["out_of_fold"]),
        calibration=_read_calibration(document["calibration"]),
        future=document["future"] and _read_future(document["future"]),
        training=_read_summary(document.get("training")),
        threshold=float(document.get("threshold", 0.5)),
    )
    validate(model)
    return model


def measure_part(part: Any) -> int:
    """Return about how many bytes some arrays, derived inputs or calibrations take in a file."""
    return len(json.dumps(_write(part), separators=(",", ":")))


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


def _write(part: Any) -> Any:
    """Return a `part` of a model as JSON. A dataclass's fields keep their names, but for a few."""
    if type(part) is str:  # A column may have a million levels.
        return part
    if isinstance(part, np.ndarray):
        return pack(part)
    if isinstance(part, tuple | list):
        return [_write(one) for one in part]
    if isinstance(part, dict):
        return {name: _write(one) for name, one in part.items()}
    if not is_dataclass(part):
        return write_value(part)
    entry = {field.name: getattr(part, field.name) for field in fields(part)}
    match part:
        case Forest():
            entry["thresholds"] = [cuts if len(cuts) else None for cuts in part.thresholds]
            entry["shares_trees"] = part.shares_trees
            entry |= store_nodes(part)
        case Derived():
            entry["kind"] = part.kind
        case Errors():
            entry["spread"] = entry.pop("difficulty")
        case TrainingSummary():
            entry["levels"] = list(part.levels.items())
        case DifficultyModel():
            entry["level_effects"] = list(part.level_effects.items())
    return _write(entry)


def _read_forest(trees: dict[str, Any]) -> Forest:
    nothing = np.empty(0)
    intercept = unpack(trees["intercept"], np.float64)
    nodes = {name: unpack(trees[name], kind) for name, kind in NODE_FIELDS.items()}
    if trees["shares_trees"]:
        nodes["value"] = nodes["value"].reshape(-1, len(intercept))
    forest = Forest(
        intercept=intercept,
        round_starts=unpack(trees["round_starts"], np.int64),
        tree_starts=unpack(trees["tree_starts"], np.int64),
        thresholds=tuple(unpack(cuts) if cuts else nothing for cuts in trees["thresholds"]),
        **nodes,
    )
    is_plain = "is_split" not in trees  # As in version 3.
    return forest if is_plain else restore_nodes(forest, unpack(trees["is_split"], np.bool_))


def _write_calibration(calibration: Calibration | None) -> dict[str, Any] | None:
    key = "scores" if isinstance(calibration, Scores) else "errors"
    return None if calibration is None else {key: _write(calibration)}


def _write_future(future: Future) -> dict[str, Any]:
    calibration = _write_calibration(future.calibration)
    return {**vars(future), "loss": write_value(future.loss), "calibration": calibration}


def _read_future(entry: dict[str, Any]) -> Future:
    loss = None if entry["loss"] is None else float(read_value(entry["loss"]))
    start, end, growth = (float(entry[name]) for name in ("start", "end", "growth"))
    calibration = _read_calibration(entry["calibration"])
    return Future(entry["column"], start, end, loss, growth, calibration)


def _read_summary(entry: dict[str, Any] | None) -> TrainingSummary | None:
    if entry is None:
        return None
    held_out = entry["held_out_counts"]
    return TrainingSummary(
        version=entry["version"],
        n_rows=entry["n_rows"],
        positions=unpack(entry["positions"], np.int64),
        levels={at: tuple(read_value(levels)) for at, levels in entry["levels"]},
        histograms=_read_histograms(entry["histograms"]),
        n_rounds=entry["n_rounds"],
        scores=_read_histograms(entry["scores"]),
        held_out_counts=held_out and unpack(held_out, np.int64).reshape(-1, N_COUNTS),
    )


def _read_histograms(entry: dict[str, Any]) -> Histograms:
    return Histograms(
        edges=unpack(entry["edges"], np.float64).reshape(-1, MOST_EDGES),
        limits=unpack(entry["limits"], np.float64).reshape(-1, 2),
        counts=unpack(entry["counts"], np.int64).reshape(-1, N_COUNTS),
    )


def _read_calibration(entry: dict[str, Any] | None) -> Calibration | None:
    if entry is None:
        return None
    if "scores" in entry:
        return _read_scores(entry["scores"])
    return tuple(map(_read_errors, entry["errors"]))


def _read_scores(entry: dict[str, Any]) -> Scores:
    values, classes = unpack(entry["values"], np.float64), entry.get("classes")
    return Scores(values, _unpack_optional(entry["weights"]), classes and unpack(classes, np.int32))


def _read_errors(entry: dict[str, Any]) -> Errors:
    return Errors(
        power=float(entry["power"]),
        difficulty=None if entry["spread"] is None else _read_difficulty(entry["spread"]),
        floor=float(read_value(entry["floor"])),
        ceiling=float(read_value(entry["ceiling"])),
        is_nonnegative=bool(entry["is_nonnegative"]),
        edges=unpack(entry["edges"], np.float64),
        bands=tuple(map(_read_scores, entry["bands"])),
    )


def _read_difficulty(entry: dict[str, Any]) -> DifficultyModel:
    effects = {place: unpack(packed, np.float64) for place, packed in entry["level_effects"]}
    inputs = unpack(entry["inputs"], np.int64)
    return DifficultyModel(inputs, effects, _read_forest(entry["forest"]))


def _read_column(entry: dict[str, Any]) -> Column:
    arrays = {key: unpack(one, np.float64) for key, one in entry.items() if isinstance(one, dict)}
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
    columns = {}
    for one in entry["columns"]:
        options = {key: one[key] for key in one.keys() - {"name", "type"}}
        columns[read_value(one["name"])] = types[one["type"]](**options)
    missing, has_header = tuple(entry["missing"]), bool(entry["has_header"])
    return TableFormat(columns, missing, entry["separator"], has_header)


def _read_derived(entry: dict[str, Any]) -> Derived:
    kind, names = DERIVED_KINDS[entry["kind"]], entry.keys() - {"kind", "columns", "rounds_keys"}
    values: dict[str, Any] = {name: unpack(entry[name], np.float64) for name in names}
    values["limits"] = values["limits"].reshape(-1, 2)
    if kind is Difference:
        values["quantiles"] = values["quantiles"].reshape(2, -1)
    if kind is Lookup:
        values["tables"] = values["tables"].reshape(-1, len(values["keys"]) + 1)
        values["rounds_keys"] = bool(entry["rounds_keys"])
    return kind(unpack(entry["columns"], np.int64), **values)


def _read_out_of_fold(entry: dict[str, Any]) -> OutOfFold:
    rows, scores = unpack(entry["rows"], np.int32), unpack(entry["scores"], np.float64)
    return OutOfFold(entry["n_rows"], rows, scores.reshape(-1, len(rows)))


def _write_classes(classes: Array) -> dict[str, Any]:
    kind = classes.dtype.kind
    labels = classes.view(np.int64) if kind in "Mm" else classes
    return {"type": "str" if kind in "UT" else classes.dtype.name, "labels": write_value(labels)}


def _read_classes(entry: dict[str, Any] | Array) -> Array:
    if isinstance(entry, np.ndarray):
        return entry
    kind = np.dtype(entry["type"])
    require(kind.kind in "biufMmO" or entry["type"] == "str", "its classes have an unknown type")
    return np.array(read_value(entry["labels"]), entry["type"])


def _unpack_optional(entry: dict[str, Any] | None) -> Array | None:
    return None if entry is None else unpack(entry, np.float64)
