"""Reads a saved estimator, or another library's model."""

from collections.abc import Hashable, Sequence
from typing import Any

from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.ranker import GradientBoostingRanker
from stagewise.estimators.regressor import GradientBoostingRegressor
from stagewise.estimators.survival import GradientBoostingSurvival
from stagewise.files import FilePath
from stagewise.folds import UnsavedFolds
from stagewise.importing.detection import find_library
from stagewise.losses.choosing import name_loss
from stagewise.losses.custom import AbsentLoss, Loss
from stagewise.model.file import read_file
from stagewise.model.fitted import FittedModel
from stagewise.model.serialization import from_document, read_value, upgrade
from stagewise.model.validation import DAMAGE, describe_damage, require
from stagewise.params.declaration import check_parameters, parameters_of

ESTIMATORS: dict[str, Any] = {
    kind._task: kind
    for kind in (
        GradientBoostingRegressor,
        GradientBoostingClassifier,
        GradientBoostingRanker,
        GradientBoostingSurvival,
    )
}


def load(
    path: FilePath,
    *,
    loss: Loss | None = None,
    feature_names: Sequence[Hashable] | None = None,
    classes: Any = None,
    missing: float | None = None,
    category_columns: Sequence[str | int] | None = None,
) -> Any:
    """Return the estimator in a file from `save`, LightGBM (text) or XGBoost (JSON).

    Nothing in the file is ever run. It cannot hold the code of a custom `Loss`. Such a model
    predicts without it, unless the loss defines `inverse_link`. For that, and to fit again, pass an
    equal loss as `loss`.

    The other arguments add what LightGBM's and XGBoost's files leave out: the columns' names, the
    classes' labels in their order, a number that means missing, and the columns that were pandas
    categories, where a LightGBM file leaves that in doubt.

    Raises
    ------
    ValueError
        If the file is cut short, edited, of a format version that it cannot read, or not a model;
        or if it holds something that stagewise cannot represent.
    """
    additions = feature_names, classes, missing, category_columns
    if (library := find_library(path)) is not None:
        estimator = _import(path, library, additions)
    elif any(one is not None for one in additions):
        raise ValueError(
            "feature_names, classes, missing and category_columns are for the files of LightGBM "
            f"and XGBoost, and {path} is neither."
        )
    else:
        estimator = _read(path)
    model = estimator._model
    if loss is not None:
        _require_same_loss(model.settings, loss)
        estimator.set_params(loss=loss)._adopt(model)
        if any(model.settings[name] != value for name, value in estimator._loss.options().items()):
            raise ValueError(f"{loss!r} has another link than the model was fitted with.")
        return estimator
    if model.settings.get("own_link"):
        raise AbsentLoss(model.settings["loss"], None).refusal("This model's inverse_link")
    return estimator


def _read(path: FilePath) -> Any:
    content, version = read_file(path)
    try:
        content = upgrade(content, version)
        model = from_document(content)
        params = _read_params(content["params"], model.settings.get("link"))
        return _make_estimator(content["task"], params, model)
    except DAMAGE as error:
        raise ValueError(f"{path} is not a valid model: {describe_damage(error)}.") from error


def _import(path: FilePath, library: str, additions: tuple[Any, ...]) -> Any:
    from stagewise.importing.reading import Additions, import_model

    task, model = import_model(path, library, Additions(*additions))
    settings = model.settings
    params = {name: settings[name] for name in parameters_of(ESTIMATORS[task]).keys() & settings}
    if "link" in settings:
        params["loss"] = AbsentLoss(settings["loss"], settings["link"])
    try:
        return _make_estimator(task, params, model)
    except DAMAGE as error:
        reason = describe_damage(error)
        raise ValueError(f"{path} is not a valid {library} model: {reason}.") from error


def _make_estimator(task: str, params: dict[str, Any], model: FittedModel) -> Any:
    estimator = ESTIMATORS[task](**params)
    check_parameters(estimator, is_limited=False)
    estimator._adopt(model)
    classifies = isinstance(estimator, GradientBoostingClassifier)
    suits = estimator._loss.n_outputs == model.forest.n_outputs
    require(suits and classifies == (model.classes is not None), "its trees do not suit its task")
    return estimator


def _read_params(written: dict[str, Any], link: str | None) -> dict[str, Any]:
    params = {name: read_value(value) for name, value in written.items() if name != "loss"}
    if isinstance(params.get("cv"), str):
        params["cv"] = UnsavedFolds(params["cv"])
    loss = written["loss"]
    return params | {"loss": loss if isinstance(loss, str) else AbsentLoss(loss["custom"], link)}


def _require_same_loss(settings: dict[str, Any], loss: Any) -> None:
    if "link" not in settings:
        raise ValueError(f"loss= is for a custom loss, but this model's is {settings['loss']!r}.")
    if not isinstance(loss, Loss) or name_loss(loss) != settings["loss"]:
        raise ValueError(f"loss= must be an instance of {settings['loss']}, not {loss!r}.")
