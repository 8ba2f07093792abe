"""Fixed-width SIMD vectors for kernels, with the usual operators and scalar broadcasting.

LLVM maps them to whatever registers the machine has. They serve the loops that its automatic
vectoriser cannot handle: those that carry several running values from one step to the next.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model
from numpy.typing import DTypeLike

from stagewise.jit import Array
from stagewise.jit.compiler import Call, declare_operator, operation
from stagewise.jit.intrinsics import ANCHOR, FLOAT64, INT32, INT64

LANES, SPREAD_LANES = 8, 32

Vector = Any
"""The annotation for a value that is a vector inside a kernel."""


def aligned_zeros(size: int, dtype: DTypeLike) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    zeros = np.zeros(size + 64, dtype)
    return zeros[-zeros.ctypes.data % 64 // zeros.itemsize :][:size]


class _VectorType(types.Type):
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Vector({element}, {width})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(lanes))


def _as_vector(call: Call, position: int, vector: _VectorType) -> Any:
    value, kind = call.values[position], call.types[position]
    if isinstance(kind, _VectorType):
        return value
    scalar = call.context.cast(call.builder, value, kind, vector.element)
    single = call.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return _shuffle(call.builder, single, [0] * vector.width)


def _define_operator(function: Any, on_floats: str, on_integers: str = "") -> None:
    """Define `vector op vector`, `vector op scalar` and `scalar op vector`."""
    compares = not on_floats.isalpha()

    def vector_among(kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)

    def signature_for(kinds: Any) -> Any:
        if (vector := vector_among(kinds)) is None:
            return None
        return (_VectorType(types.boolean, vector.width) if compares else vector)(*kinds)

    declare_operator(function, signature_for)

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        call, vector = Call(context, builder, signature, values), vector_among(signature.args)
        left, right = _as_vector(call, 0, vector), _as_vector(call, 1, vector)
        floats = isinstance(vector.element, types.Float)
        unsigned = isinstance(vector.element, types.Integer) and not vector.element.signed
        if compares:
            on_whole = builder.icmp_unsigned if unsigned else builder.icmp_signed
            return (builder.fcmp_ordered if floats else on_whole)(on_floats, left, right)
        name = "lshr" if unsigned and on_integers == "ashr" else on_integers
        return getattr(builder, on_floats if floats else name)(left, right)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv")
_define_operator(operator.and_, "undefined", "and_")
_define_operator(operator.or_, "undefined", "or_")
_define_operator(operator.xor, "undefined", "xor")
_define_operator(operator.lshift, "undefined", "shl")
_define_operator(operator.rshift, "undefined", "ashr")
_define_operator(operator.eq, "==")
_define_operator(operator.gt, ">")
_define_operator(operator.ge, ">=")
_define_operator(operator.le, "<=")


def _load(call: Call) -> Any:
    return call.builder.load(call.address(call.context.get_value_type(call.result_type)), align=1)


load = operation(lambda array, index: _VectorType(array.dtype, LANES))(_load)
load_pair = operation(lambda array, index: _VectorType(array.dtype, 2))(_load)
load_sixteen = operation(lambda array, index: _VectorType(array.dtype, 16))(_load)
load_sixty_four = operation(lambda array, index: _VectorType(array.dtype, 64))(_load)


@operation(lambda vector: _VectorType(vector.element, 4 * vector.width))
def four_times(call: Call) -> Any:
    """Return four copies of a vector, end to end."""
    return _shuffle(call.builder, call.values[0], [*range(call.types[0].width)] * 4)


@operation(lambda array, index: types.UniTuple(_VectorType(array.dtype, LANES), 2))
def load_alternating(call: Call) -> Any:
    """Load `LANES` pairs, as one vector of their first members and one of their second."""
    both = call.builder.load(call.address(ir.VectorType(INT64, 2 * LANES)), align=8)
    halves = [_shuffle(call.builder, both, list(range(half, 2 * LANES, 2))) for half in (0, 1)]
    return call.context.make_tuple(call.builder, call.result_type, halves)


@operation(lambda array, index, offsets: _VectorType(types.uint32, 16))
def gather_bytes(call: Call) -> Any:
    """Read the byte at each of 16 offsets from `array[index]`, with no write between the reads."""
    builder, start = call.builder, call.address()
    found = ir.VectorType(ir.IntType(8), 16)(None)
    for place in map(INT32, range(16)):
        offset = builder.zext(builder.extract_element(call.values[2], place), INT64)
        call.check_bounds(builder.add(call.integer(1), offset))
        found = builder.insert_element(found, builder.load(builder.gep(start, [offset])), place)
    return builder.zext(found, ir.VectorType(INT32, 16))


@operation(lambda array, address, stride: _VectorType(array.dtype, SPREAD_LANES))
def load_spread(call: Call) -> Any:
    """Read values of `array`'s type that lie `stride` bytes apart, from a raw address on."""
    builder, address = call.builder, call.integer(1)
    found = call.context.get_value_type(call.result_type)(None)
    for place in range(SPREAD_LANES):
        value = builder.load(builder.inttoptr(address, found.type.element.as_pointer()), align=1)
        found = builder.insert_element(found, value, INT32(place))
        address = builder.add(address, call.integer(2))
    return found


@operation(lambda mask: _VectorType(types.int32, mask.width))
def ones_where(call: Call) -> Any:
    """Return 1 in the lanes where a mask holds, and 0 in the others."""
    return call.builder.zext(call.values[0], call.context.get_value_type(call.result_type))


@operation(lambda array, index, integers: types.void)
def store_narrowed(call: Call) -> None:
    """Write integers from `array[index]` on, cut down to the array's type."""
    kind = call.context.get_value_type(_VectorType(call.types[0].dtype, call.types[2].width))
    value = call.values[2]
    narrowed = value if kind == value.type else call.builder.trunc(value, kind)
    call.builder.store(narrowed, call.address(kind), align=1)


@operation(lambda array, index, value: types.void)
def store(call: Call) -> None:
    """Write a vector, or `LANES` copies of a scalar, from `array[index]` on."""
    vector = _as_vector(call, 2, _VectorType(call.types[0].dtype, LANES))
    call.builder.store(vector, call.address(vector.type), align=4)


@operation(lambda vector, order: vector)
def permute(call: Call) -> Any:
    """Reorder 32-bit lanes: the `k`-th four bits of `order` say where lane `k` comes from."""
    builder, vector = call.builder, call.values[0]
    orders = _as_vector(call, 1, call.result_type)
    lanes = builder.lshr(orders, vector.type([4 * place for place in range(LANES)]))
    lanes = builder.and_(lanes, vector.type([LANES - 1] * LANES))
    result = vector.type(None)
    for place in map(INT32, range(LANES)):
        taken = builder.extract_element(vector, builder.extract_element(lanes, place))
        result = builder.insert_element(result, taken, place)
    return result


@operation(lambda array, index, value: types.void)
def add_at(call: Call) -> None:
    """Add an integer, or a vector of them, from `array[index]` on."""
    builder, value = call.builder, call.values[2]
    cell = call.address(value.type)
    builder.store(builder.add(builder.load(cell, align=8), value), cell, align=8)


@operation(lambda value: _VectorType(types.unliteral(value), LANES))
def repeat(call: Call) -> Any:
    """Return a vector with `value` in every lane."""
    return _as_vector(call, 0, call.result_type)


@operation(lambda vector, index: vector.element)
def lane(call: Call) -> Any:
    """Return one element of a vector."""
    return call.builder.extract_element(call.values[0], call.integer(1))


@operation(lambda mask, chosen, otherwise: otherwise)
def where(call: Call) -> Any:
    """Take `chosen`, a vector or scalar, in the lanes where `mask` holds."""
    chosen = _as_vector(call, 1, call.result_type)
    return call.builder.select(call.values[0], chosen, call.values[2])


def _mask_bits(call: Call) -> Any:
    """Return a mask as a number, with a bit for each lane."""
    bits = call.builder.bitcast(call.values[0], ir.IntType(call.types[0].width))
    return call.builder.zext(bits, INT64)


mask_bits = operation(lambda mask: types.int64)(_mask_bits)


@operation(lambda mask: types.int64)
def count_true(call: Call) -> Any:
    """Count the lanes in which a mask holds."""
    return call.builder.ctpop(_mask_bits(call))


@operation(lambda integers: _VectorType(types.float64, LANES))
def to_floats(call: Call) -> Any:
    """Convert integers below 2**51 in size, exactly and without AVX-512's instruction for it."""
    floats = ir.VectorType(FLOAT64, LANES)
    anchor = floats([ANCHOR] * LANES)
    integers = call.builder.sext(call.values[0], ir.VectorType(INT64, LANES))
    shifted = call.builder.add(integers, call.builder.bitcast(anchor, integers.type))
    return call.builder.fsub(call.builder.bitcast(shifted, floats), anchor)


@operation(lambda first, second, addend: first)
def multiply_add_lanes(call: Call) -> Any:
    """Return `first * second + addend` for three float64 vectors, with a single rounding."""
    name = f"llvm.fma.v{call.result_type.width}f64"
    return call.external(name, call.values[0].type, *call.values)
