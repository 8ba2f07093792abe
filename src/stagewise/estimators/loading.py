"""Reads a saved estimator."""

from typing import Any

from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.regressor import GradientBoostingRegressor
from stagewise.files import FilePath
from stagewise.model.document import from_document, read_value, upgrade
from stagewise.model.file import read_file
from stagewise.model.validation import require
from stagewise.params.declaration import check_parameters
from stagewise.params.splitters import UnsavedFolds

ESTIMATORS: dict[str, Any] = {
    kind._task: kind for kind in (GradientBoostingClassifier, GradientBoostingRegressor)
}


def load(path: FilePath) -> Any:
    """Return the estimator that `save` wrote to `path`. Nothing in the file is ever run.

    Raises
    ------
    ValueError
        If the file is cut short, edited, from a newer version, or not a model.
    """
    content, version = read_file(path)
    try:
        content = upgrade(content, version)
        params = {name: read_value(value) for name, value in content["params"].items()}
        if isinstance(params.get("cv"), str):
            params["cv"] = UnsavedFolds(params["cv"])
        estimator, model = ESTIMATORS[content["task"]](**params), from_document(content)
        check_parameters(estimator)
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
    return estimator
