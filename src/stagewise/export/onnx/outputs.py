"""Turns raw scores into the graph's outputs."""

from functools import partial
from typing import Any

import numpy as np

from stagewise.export.onnx.graph import ROWS, TEXT, Graph, Tensor
from stagewise.export.plan import Plan
from stagewise.jit import Array
from stagewise.losses.links import Functions


def add_outputs(graph: Graph, plan: Plan, scores: Tensor) -> None:
    """Declare the prediction, or a label and then its probabilities or scores."""
    model, (kind, names) = plan.model, plan.outputs

    def declare(name: str, values: Tensor, dtype: np.dtype, width: int) -> None:
        """Give it the shape that the estimator's method does. A width of 0 is a vector."""
        values = values if width else graph.apply("Squeeze", values, [1])
        graph.add_output(name, values, dtype, [ROWS, width] if width else [ROWS])

    double = np.dtype(np.float64)
    if model.classes is None:
        declare("prediction", _apply_link(graph, plan, scores), double, len(names))
        return
    if kind == "class":
        chosen = graph.apply("ArgMax", scores, axis=1)
    else:
        chosen = graph.cast(graph.apply("Greater", scores, plan.cut), np.int64)
    labels = _convert_labels(model.classes)
    declare("label", graph.apply("Gather", labels, chosen), labels.dtype, model.n_targets)
    if not plan.link.has_probabilities:
        declare("scores", scores, double, len(names))
        return
    if not names:  # A logistic for the first class keeps the digits that `1 - p` would lose.
        scores = graph.apply("Mul", scores, np.array([-1.0, 1.0]))
    declare("probabilities", _apply_link(graph, plan, scores), double, len(names) or 2)


def name_columns(plan: Plan) -> list[Any]:
    """Return the classes, labels, targets or quantile levels that the outputs have columns for."""
    classes = plan.model.classes
    if classes is None or plan.model.n_targets:
        return plan.outputs.names
    return _convert_labels(classes).tolist()


def _apply_link(graph: Graph, plan: Plan, scores: Tensor) -> Tensor:
    if plan.link.scale != 1:
        scores = graph.apply("Mul", scores, plan.link.scale)
    if plan.shift:
        scores = graph.apply("Add", scores, plan.shift)
    kind, names = plan.outputs
    if kind == "quantile":
        return _sort(graph, scores, names)
    if kind == "class" and plan.link.is_multinomial:
        return graph.apply("Softmax", scores, axis=1)
    functions = Functions(partial(graph.apply, "Exp"), partial(_logistic, graph))
    values = plan.link.inverse(scores, functions)
    if kind != "class":
        return values
    values = graph.apply("Add", values, float(np.finfo(np.float64).tiny))
    return graph.apply("Div", values, graph.apply("ReduceSum", values, [1]))


def _sort(graph: Graph, scores: Tensor, levels: list[float]) -> Tensor:
    """Put each row's scores in the order of the quantile levels."""
    # Without the spare row, ONNX Runtime 1.22 would crash on an empty table.
    padded = graph.apply("Concat", scores, np.zeros((1, len(levels))), axis=0)
    ascending, _ = graph.apply_many("TopK", 2, padded, [len(levels)], axis=1, largest=0)
    ordered = graph.apply("Gather", ascending, np.argsort(np.argsort(levels)), axis=1)
    return graph.apply("Slice", ordered, [0], [-1])


def _logistic(graph: Graph, scores: Tensor) -> Tensor:
    """Spell it out, since a runtime's Sigmoid may lose small probabilities."""
    odds = graph.apply("Exp", graph.apply("Neg", scores))
    return graph.apply("Div", 1.0, graph.apply("Add", odds, 1.0))


def _convert_labels(classes: Array) -> Array:
    """Return the classes as booleans, 64-bit numbers or, where none of those holds them, text."""
    labels = classes.tolist()
    if classes.dtype.kind not in "Mm":  # Those may be listed as integers.
        numbers = classes if classes.dtype == np.uint64 else np.array(labels)
        if numbers.dtype.kind in "biuf" and numbers.ndim == 1 and numbers.tolist() == labels:
            return numbers
    texts = (one.decode() if isinstance(one, bytes) else str(one) for one in classes)
    return np.array([*texts], TEXT)
