"""A model as an ONNX graph. `docs/onnx.md` describes its inputs and outputs."""

from stagewise.extras import needs_extra

with needs_extra("onnx", "The ONNX export"):
    import onnx  # noqa: F401

import json

from stagewise.export.onnx.graph import Graph
from stagewise.export.onnx.inputs import FeatureWriter
from stagewise.export.onnx.outputs import add_outputs, name_columns
from stagewise.export.onnx.trees import sum_trees
from stagewise.export.plan import Plan


def write_onnx(plan: Plan) -> bytes:
    """Return the file's content."""
    graph, model = Graph(), plan.model
    features = FeatureWriter(graph, model)
    trees = sum_trees(graph, model.forest, plan.n_rounds, features)
    start = features.inputs.add_offsets(model.forest.intercept)
    add_outputs(graph, plan, graph.apply("Add", start, trees))
    columns = json.dumps(name_columns(plan))
    return graph.to_file({"missing_text": features.inputs.missing_text, "columns": columns})
