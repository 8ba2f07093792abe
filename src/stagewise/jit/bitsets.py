"""Machine operations on sets of 64 rows, one bit a row, in portable LLVM IR.

Each reads 64 elements from `array[index]` on, and checks no bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types

from stagewise.jit.compiler import Call, operation
from stagewise.jit.intrinsics import FLOAT64, INT32, INT64

WORD_ROWS = 64


def _lanes(element: Any) -> Any:
    return ir.VectorType(element, WORD_ROWS)


def _load(call: Call) -> Any:
    element = call.context.get_value_type(call.types[0].dtype)
    return call.builder.load(call.address(_lanes(element)), align=1)


def _repeat(call: Call, value: Any) -> Any:
    empty = ir.Constant(_lanes(value.type), None)
    first = call.builder.insert_element(empty, value, INT32(0))
    return call.builder.shuffle_vector(first, empty, ir.Constant(_lanes(INT32), None))


def _members(call: Call) -> Any:
    return call.builder.bitcast(call.integer(2), _lanes(ir.IntType(1)))


@operation(lambda codes, index, missing_right, last_left: types.int64)
def rows_above(call: Call) -> Any:
    """Mark the codes above `last_left` after subtracting `missing_right`. All have one type."""
    turned = call.builder.sub(_load(call), _repeat(call, call.values[2]))
    above = call.builder.icmp_unsigned(">", turned, _repeat(call, call.values[3]))
    return call.builder.bitcast(above, INT64)


@operation(lambda codes, index, levels: types.int64)
def rows_among(call: Call) -> Any:
    """Mark the codes whose bit is set in the 32 of `levels`."""
    builder, codes = call.builder, _load(call)
    wide = codes if codes.type.element == INT32 else builder.zext(codes, _lanes(INT32))
    shifts = builder.and_(wide, _repeat(call, INT32(31)))
    shifted = builder.lshr(_repeat(call, call.values[2]), shifts)
    return builder.bitcast(builder.trunc(shifted, _lanes(ir.IntType(1))), INT64)


@operation(lambda rows: types.int64)
def count_rows(call: Call) -> Any:
    """Count the rows of a set."""
    return call.builder.ctpop(call.integer(0))


@operation(lambda integers, index, rows: types.int64)
def sum_rows(call: Call) -> Any:
    """Add up the int64 entries of a set's rows."""
    kept = call.builder.select(_members(call), _load(call), ir.Constant(_lanes(INT64), None))
    return call.external(f"llvm.vector.reduce.add.v{WORD_ROWS}i64", INT64, kept)


@operation(lambda numbers, index, rows, amount: types.void)
def add_to_rows(call: Call) -> None:
    """Add an amount to the float64 entries of a set's rows."""
    before = _load(call)
    after = call.builder.fadd(before, _repeat(call, call.values[3]))
    chosen = call.builder.select(_members(call), after, before)
    call.builder.store(chosen, call.address(_lanes(FLOAT64)), align=1)
