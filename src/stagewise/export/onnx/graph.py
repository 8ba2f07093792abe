"""Builds an ONNX graph an operator at a time, with exact searches of constant arrays."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from stagewise.jit import Array

Tensor = str
"""The name of a value in a graph."""
Operand = Tensor | float | Sequence[int] | Array

ROWS, TEXT = "rows", np.dtype(object)
MOST_BYTES = 2**31 - 2**20
"""Protocol Buffers' limit, less an allowance for what surrounds the operators."""

_ML, _ML_OPERATORS = "ai.onnx.ml", ("LabelEncoder", "TreeEnsemble")
# TreeEnsemble is the only tree operator that returns doubles, and it came with IR version 10.
# StringSplit came with operator set 20.
_IR_VERSION, _OPSETS = 10, {"": 20, _ML: 5}


@dataclass
class _File:
    """What a graph shares with the graphs inside it."""

    names: set[str] = field(default_factory=set)
    n_bytes: int = 0


class Graph:
    """Inputs, operators and outputs, none of which share a name."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self._file: _File = outer._file if outer else _File()
        self._proto = onnx.GraphProto(name="block" if outer else "stagewise")

    def add_input(self, name: str, kind: DTypeLike, shape: Sequence[str | int | None]) -> Tensor:
        """Declare an input. A name that is taken gets underscores."""
        name = self._claim(name)
        self._proto.input.append(helper.make_tensor_value_info(name, _code(kind), shape))
        return name

    def add_output(
        self, name: str, values: Tensor, kind: DTypeLike, shape: Sequence[str | int | None]
    ) -> None:
        """Declare an output. A name that is taken gets underscores."""
        name = self._claim(name)
        self._proto.node.append(helper.make_node("Identity", [values], [name]))
        self._proto.output.append(helper.make_tensor_value_info(name, _code(kind), shape))

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Add an operator with one result. Python's numbers become int64 or double constants."""
        return self.apply_many(operator, 1, *operands, **attributes)[0]

    def apply_many(
        self, operator: str, n_results: int, *operands: Operand, **attributes: Any
    ) -> list[Tensor]:
        """Add an operator, and return all its results."""
        inputs = [one if isinstance(one, str) else self.constant(one) for one in operands]
        results = [self._number(operator) for _ in range(n_results)]
        domain = _ML if operator in _ML_OPERATORS else ""
        node = helper.make_node(operator, inputs, results, domain=domain)
        node.attribute.extend(_make_attribute(*pair) for pair in attributes.items())
        self._count(node.ByteSize())
        self._proto.node.append(node)
        return results

    def reduce(self, operator: str, operands: Iterable[Tensor]) -> Tensor:
        """Combine `operands` from left to right with a binary `operator`."""
        return functools.reduce(functools.partial(self.apply, operator), operands)

    def scan(self, body: "Graph", blocks: Tensor) -> Tensor:
        """Run an inner graph on each entry along the first axis, and stack the results."""
        result = self._number("Scan")
        node = helper.make_node("Scan", [blocks], [result], body=body._proto, num_scan_inputs=1)
        self._proto.node.append(node)
        return result

    def constant(self, values: Any) -> Tensor:
        """Store an array."""
        tensor = _make_tensor(np.asarray(values))
        tensor.name = self._number("constant")
        self._count(tensor.ByteSize())
        self._proto.initializer.append(tensor)
        return tensor.name

    def cast(self, values: Operand, kind: DTypeLike) -> Tensor:
        """Convert to another type."""
        return self.apply("Cast", values, to=_code(kind))

    def to_file(self, notes: Mapping[str, str]) -> bytes:
        """Return the content of a file that holds the graph, with some metadata."""
        self._count(sum(map(len, notes.values())))
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        model = helper.make_model(
            self._proto, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="stagewise"
        )
        helper.set_model_props(model, dict(notes))
        return model.SerializeToString()

    def _claim(self, wanted: str) -> str:
        _encode(name := unused_name(wanted, self._file.names))
        self._file.names.add(name)
        return name

    def _number(self, stem: str) -> str:
        return self._claim(f"{stem}_{len(self._file.names)}")

    def _count(self, n_bytes: int) -> None:
        self._file.n_bytes += n_bytes + 6  # A field's tag and length take up to six bytes.
        if self._file.n_bytes > MOST_BYTES:
            raise ValueError(
                "The model needs more than the 2 GB that an ONNX file can hold. Export fewer "
                "rounds with n_trees, or fit smaller trees."
            )


def unused_name(wanted: str, taken: Container[str]) -> str:
    """Add underscores to a name until it is free."""
    while wanted in taken:
        wanted += "_"
    return wanted


def _code(kind: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(kind))


def _make_attribute(name: str, value: Any) -> onnx.AttributeProto:
    if not isinstance(value, np.ndarray):
        return helper.make_attribute(name, value)
    if value.dtype == np.int64 and not name.endswith("_tensor"):
        # The helper would check the type of each of millions of numbers.
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS, ints=value.tolist())
    return helper.make_attribute(name, _make_tensor(value))


def _make_tensor(values: Array) -> onnx.TensorProto:
    if values.dtype != TEXT:
        return numpy_helper.from_array(values)
    texts = map(_encode, values.flat)
    return onnx.TensorProto(data_type=_code(TEXT), dims=values.shape, string_data=texts)


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"ONNX holds text as UTF-8, which cannot spell {text!r}. Correct it, and fit again."
        ) from error


class InputTensor(NamedTuple):
    """Some of the user's columns as they were passed, in the shape (n_rows, n_columns)."""

    values: Tensor
    dtype: np.dtype
    missing: int | None = None
    """The integer that stands for a missing value, if one does."""


def replace_codes(
    graph: Graph, given: InputTensor, codes: Sequence[float], missing: Operand, results: Tensor
) -> Tensor:
    """Return `results`, but `missing` wherever `given` is one of the missing `codes`."""
    kind = given.dtype
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        held = [int(code) for code in codes if limits.min <= code <= limits.max and not code % 1]
        # Both casts wrap the largest unsigned integers around alike.
        keys = np.array(held, kind).astype(np.int64)
    else:  # As in `predict`, a code is rounded to the precision of the values.
        with np.errstate(over="ignore"):
            keys = np.array(codes, kind if kind.kind == "f" else np.float64).astype(np.float64)
    if not len(keys):
        return results
    values = graph.cast(given.values, keys.dtype)
    is_code = graph.reduce("Or", (graph.apply("Equal", values, key) for key in keys))
    return graph.apply("Where", is_code, missing, results)


def look_up(graph: Graph, values: Tensor, keys: Array, entries: Array, default: int) -> Tensor:
    """Return the entry of each value's key. Both are text, int64 or double."""
    table = {"keys_tensor": keys, "values_tensor": entries.astype(np.int64)}
    fallback = np.array([default], np.int64)
    return graph.apply("LabelEncoder", values, **table, default_tensor=fallback)


def count_reached(graph: Graph, values: Tensor, ascending: Array) -> Tensor:
    """Return how many of some numbers each value reaches, by bisection."""
    if ascending.dtype == np.uint64:  # Not every runtime compares these.
        sign = np.int64(-(2**63))  # Flipping this bit keeps their order.
        values = graph.apply("BitwiseXor", graph.cast(values, np.int64), int(sign))
        ascending = ascending.view(np.int64) ^ sign
    pivots, count, left = graph.constant(ascending), graph.constant(0), len(ascending)
    while left:  # The answer lies between `count` and `count + left`.
        step = (left + 1) // 2
        pivot = graph.apply("Gather", pivots, graph.apply("Add", count, step - 1))
        is_short = graph.apply("Less", values, pivot)
        count = graph.apply("Where", is_short, count, graph.apply("Add", count, step))
        left -= step
    return count
