"""Runs exported graphs in ONNX Runtime, and compares them with `predict`."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from numpy.testing import assert_allclose

MISSING_INTEGERS = {"int64": -(2**63), "uint64": 2**64 - 1}


def open_session(content):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def list_inputs(session):
    return {one.name: one.type.removeprefix("tensor(")[:-1] for one in session.get_inputs()}


def feed(session, X):
    """Pass a table as the manual says to, going only by what the session tells of itself."""
    if not isinstance(X, pd.DataFrame):
        return {"X": X}
    missing_text = session.get_modelmeta().custom_metadata_map["missing_text"]

    def convert(column, kind):
        if column.dtype.kind in "Mm":
            return column.to_numpy(f"{column.dtype.kind}8[us]").view(np.int64)
        missing = {"string": missing_text, "double": np.nan, **MISSING_INTEGERS}[kind]
        values = [missing if pd.isna(one) else one for one in column.astype(object)]
        return np.array(values, object if kind == "string" else kind)

    kinds = list_inputs(session)
    return {name: convert(X[name], kinds[name])[:, np.newaxis] for name in kinds if name in X}


def assert_agrees(session, model, X, inputs=None, **options):
    inputs = inputs or feed(session, X)
    for name in options.keys() - {"n_trees"}:
        inputs[name] = options[name].reshape(len(X), -1)
    first, *rest = session.run(None, inputs)
    close = {"rtol": 1e-12, "atol": 1e-13, "strict": True}
    if hasattr(model, "classes_"):
        method = getattr(model, "predict_proba", model.decision_function)
        assert_allclose(*rest, method(X, **options), **close)
        assert first.tolist() == model.predict(X, **options).tolist()
    else:
        assert not rest
        assert_allclose(first, model.predict(X, **options), **close)
