"""Names the outputs that a picture shows."""

from collections.abc import Hashable
from typing import Any

from sklearn.base import is_classifier, is_regressor

from stagewise.data.source import listed
from stagewise.estimators.fitted import FittedEstimator
from stagewise.jit import Array
from stagewise.model.outputs import name_outputs
from stagewise.names import shorten


def list_outputs(model: FittedEstimator, target: Hashable | None) -> list[Any]:
    """Return the outputs' labels, if they have any. A `target` must be one of them."""
    classes = [] if model._model.classes is None else model._model.classes.tolist()
    labels = name_outputs(model._model).names or classes[-1:]
    if target is not None and target not in labels:
        choice = f"The model scores {listed(labels)}." if labels else "The model has no classes."
        raise ValueError(f"target={target!r} cannot be drawn. {choice}")
    return labels


def choose_output(model: FittedEstimator, target: Hashable | None, ranks: Array) -> tuple[int, str]:
    """Return the output of `target`, or else of the highest rank, and words for its raw score."""
    labels = list_outputs(model, target)
    output = int(ranks.argmax()) if target is None else labels.index(target)
    words = describe_values(model, "raw", shorten(labels, 24)[output : output + 1])
    return output, words.replace("\n", " ")


def describe_values(model: FittedEstimator, scale: str, classes: list[str]) -> str:
    """Say what the values on a scale are, for the outputs with these labels."""
    names, link = model._model.target_names, model._loss.link
    name, kind = names[0] if len(names) == 1 else None, name_outputs(model._model).kind or "class"
    if not is_classifier(model):
        if not is_regressor(model):
            return "raw score" if scale == "raw" else "prediction"
        what = f"predicted {shorten([name], 28)[0]}" if name else "prediction"
        what = f"log of {what}" if scale == "raw" and link.is_log_mean else what
        return what + (f",\n{kind} {classes[0]}" if len(classes) == 1 else "")
    is_odds = link.is_multinomial and (kind == "label" or model.forest_.n_outputs == 1)
    what = "probability" if scale != "raw" else "log-odds" if is_odds else "score"
    if len(classes) > 1:
        return what
    subject = f"{shorten([name], 16)[0]} = " if name else f"{kind} "
    space = " " if len(subject + classes[0]) < 20 else "\n"
    return f"{what}{space}of {subject}{classes[0]}"
