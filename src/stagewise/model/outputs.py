"""What a model's outputs stand for."""

from typing import Any, NamedTuple

from stagewise.model.fitted import FittedModel


class Outputs(NamedTuple):
    """A word for the outputs, and the name of each. A single plain output has neither."""

    kind: str
    names: list[Any]


def name_outputs(model: FittedModel) -> Outputs:
    """Return the model's classes, labels, targets or quantile levels."""
    if isinstance(levels := model.settings.get("quantile"), list):
        return Outputs("quantile", levels)
    if model.forest.n_outputs == 1:
        return Outputs("", [])
    if model.classes is not None and not model.n_targets:
        return Outputs("class", model.classes.tolist())
    names = list(model.target_names or range(model.n_targets))
    return Outputs("target" if model.classes is None else "label", names)
