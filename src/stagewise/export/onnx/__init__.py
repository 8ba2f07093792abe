"""A model as an ONNX graph."""

from stagewise.export.plan import Plan


def write_onnx(plan: Plan) -> bytes:
    """Return the file's content."""
    raise NotImplementedError
