"""From another library's file, and what the user adds to it, to a model."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.cell_formats import TableFormat
from stagewise.data.imported_columns import LIGHTGBM
from stagewise.files import FilePath
from stagewise.importing.assembly import assemble
from stagewise.importing.foreign import Objective, UnsupportedError
from stagewise.importing.lightgbm import read_lightgbm
from stagewise.importing.pandas_levels import AmbiguousLevelsError
from stagewise.importing.xgboost import read_xgboost
from stagewise.losses.choosing import losses_for
from stagewise.model.fitted import FittedModel
from stagewise.model.validation import DAMAGE, describe_damage
from stagewise.params.declaration import parameters_of
from stagewise.params.limits import MAX_FILE_BYTES, require_within


class Additions(NamedTuple):
    """The arguments of `load` that say what the other library's file leaves out."""

    feature_names: Sequence[Hashable] | None = None
    classes: Any = None
    missing: float | None = None
    category_columns: Sequence[str | int] | None = None


def import_model(path: FilePath, library: str, given: Additions) -> tuple[str, FittedModel]:
    """Return the task and the model in a file of some `library`."""
    require_within(Path(path).stat().st_size, MAX_FILE_BYTES, f"{path} has {{}} bytes")
    if given.category_columns is not None and library != LIGHTGBM:
        raise ValueError(f"category_columns is for LightGBM's files, but {path} is {library}'s.")
    try:
        text = Path(path).read_text("utf-8-sig")
        with np.errstate(all="ignore"):  # Whatever overflows is refused as not finite.
            if library == LIGHTGBM:
                foreign = read_lightgbm(text, given.category_columns)
            else:
                foreign = read_xgboost(text)
            model = assemble(foreign, _list_options(foreign.objective))
    except UnsupportedError as error:
        raise ValueError(
            f"{path} cannot be imported: stagewise cannot represent {error}."
        ) from error
    except AmbiguousLevelsError as error:
        raise ValueError(f"{path} cannot be imported yet: {error}.") from error
    except DAMAGE as error:
        raise ValueError(
            f"{path} is not a valid {library} model: {describe_damage(error)}."
        ) from error
    return foreign.objective.task, _complete(model, given)


def _list_options(objective: Objective) -> dict[str, Any]:
    """Return all the parameters of the loss, with our defaults for those that the file lacks."""
    if objective.link is not None:
        return {}
    kind = losses_for(objective.task)[objective.loss]
    declared = parameters_of(kind) if kind.parameters() else {}
    return {name: declared[name].default for name in kind.parameters()} | objective.options


def _complete(model: FittedModel, given: Additions) -> FittedModel:
    schema = model.schema
    if given.feature_names is not None:
        names = tuple(np.asarray(given.feature_names, object).ravel().tolist())
        if not len(set(names)) == len(names) == schema.n_columns:
            raise ValueError(f"feature_names must list {schema.n_columns:,} different names.")
        schema = replace(schema, names=names)
    if given.missing is not None and not np.isnan(given.missing):
        code = repr(float(given.missing)).removesuffix(".0")
        schema = replace(schema, format=TableFormat(missing=(code,)))
    classes = model.classes
    if given.classes is not None:
        if classes is None or model.n_targets:
            raise ValueError("classes is for a model that predicts one class a row.")
        n_classes, classes = len(classes), np.asarray(given.classes)
        if classes.shape != (n_classes,) or len(set(classes.tolist())) < n_classes:
            raise ValueError(f"classes must list {n_classes:,} different labels.")
    return replace(model, schema=schema, classes=classes)
