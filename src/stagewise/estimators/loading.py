"""Reads a saved estimator."""

from typing import Any

from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.ranker import GradientBoostingRanker
from stagewise.estimators.regressor import GradientBoostingRegressor
from stagewise.estimators.survival import GradientBoostingSurvival
from stagewise.files import FilePath
from stagewise.folds import UnsavedFolds
from stagewise.losses.choosing import name_loss
from stagewise.losses.custom import AbsentLoss, Loss
from stagewise.model.file import read_file
from stagewise.model.serialization import from_document, read_value, upgrade
from stagewise.model.validation import require
from stagewise.params.declaration import check_parameters

ESTIMATORS: dict[str, Any] = {
    kind._task: kind
    for kind in (
        GradientBoostingRegressor,
        GradientBoostingClassifier,
        GradientBoostingRanker,
        GradientBoostingSurvival,
    )
}


def load(path: FilePath, *, loss: Loss | None = None) -> Any:
    """Return the estimator that `save` wrote to `path`. Nothing in the file is ever run.

    A file cannot hold the code of a custom `Loss`. Such a model predicts without it, unless the
    loss defines `inverse_link`. For that, and to fit again, pass an equal loss as `loss`.

    Raises
    ------
    ValueError
        If the file is cut short, edited, of a format version that it cannot read, or not a model.
    """
    content, version = read_file(path)
    try:
        content = upgrade(content, version)
        model = from_document(content)
        params = _read_params(content["params"], model.settings.get("link"))
        estimator = ESTIMATORS[content["task"]](**params)
        check_parameters(estimator, is_limited=False)
        estimator._adopt(model)
        classifies = isinstance(estimator, GradientBoostingClassifier)
        suits = estimator._loss.n_outputs == model.forest.n_outputs
        require(
            suits and classifies == (model.classes is not None), "its trees do not suit its task"
        )
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        reason = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{path} is not a valid model: {reason}.") from error
    if loss is not None:
        _require_same_loss(model.settings, loss)
        estimator.set_params(loss=loss)._adopt(model)
        if any(model.settings[name] != value for name, value in estimator._loss.options().items()):
            raise ValueError(f"{loss!r} has another link than the model was fitted with.")
        return estimator
    if model.settings.get("own_link"):
        raise AbsentLoss(model.settings["loss"], None).refusal("This model's inverse_link")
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
