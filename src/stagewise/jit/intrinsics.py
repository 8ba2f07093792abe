"""Machine operations that Numba does not offer, in portable LLVM IR.

An index counts elements from the start of a contiguous array. As with Numba's own indexing, it is
checked only under `NUMBA_BOUNDSCHECK=1`. Raw addresses are never checked.
"""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types

from stagewise.jit.compiler import Call, operation

INT32, INT64, FLOAT64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
ANCHOR = 1.5 * 2.0**52
"""Its last mantissa bit is worth one, so adding it rounds a float to an integer in the low bits."""


@operation(lambda array, index: types.void)
def prefetch(call: Call) -> None:
    """Start fetching `array[index]` into the L2 cache, which can await more lines than L1."""
    _prefetch(call, call.unchecked_address(ir.IntType(8)))


@operation(lambda address: types.void)
def prefetch_at(call: Call) -> None:
    """Start fetching from a raw address."""
    _prefetch(call, call.builder.inttoptr(call.integer(0), ir.IntType(8).as_pointer()))


def _prefetch(call: Call, address: Any) -> None:
    call.external("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


@operation(lambda array, index: types.int64)
def read_word(call: Call) -> Any:
    """Read the four bytes at `array[index]` as an unsigned number, however they are aligned."""
    return call.builder.zext(call.builder.load(call.address(INT32), align=1), INT64)


@operation(lambda array, index: types.int64)
def read_long(call: Call) -> Any:
    """Read the eight bytes at `array[index]`, however they are aligned."""
    return call.builder.load(call.address(INT64), align=1)


@operation(lambda array, index, value: types.void)
def write_long(call: Call) -> None:
    """Write eight bytes at `array[index]`, however they are aligned."""
    call.builder.store(call.integer(2), call.address(INT64), align=1)


@operation(lambda array, address: array.dtype)
def read_like(call: Call) -> Any:
    """Read a value of `array`'s type from a raw address, so one kernel serves every layout."""
    pointer = call.context.get_value_type(call.result_type).as_pointer()
    return call.builder.load(call.builder.inttoptr(call.integer(1), pointer), align=1)


@operation(lambda value: types.int64)
def bits_of(call: Call) -> Any:
    """Reinterpret a float64 as an int64."""
    return call.builder.bitcast(call.values[0], INT64)


@operation(lambda bits: types.float64)
def from_bits(call: Call) -> Any:
    """Reinterpret an int64 as a float64."""
    return call.builder.bitcast(call.values[0], FLOAT64)


@operation(lambda first, second, addend: types.float64)
def multiply_add(call: Call) -> Any:
    """Return `first * second + addend` with a single rounding."""
    return call.external("llvm.fma.f64", FLOAT64, *call.values)


@operation(lambda value: types.float64)
def nearest(call: Call) -> Any:
    """Round a float64 to the nearest whole number, ties to even."""
    return call.external("llvm.rint.f64", FLOAT64, *call.values)


@operation(lambda value: types.int64)
def to_integer(call: Call) -> Any:
    """Round a float64 below 2**51 in size to an integer, in a way that vectorises everywhere."""
    shifted = call.builder.bitcast(call.builder.fadd(call.values[0], FLOAT64(ANCHOR)), INT64)
    return call.builder.sub(shifted, call.builder.bitcast(FLOAT64(ANCHOR), INT64))


@operation(lambda bits: types.int64)
def lowest_bit(call: Call) -> Any:
    """Return the position of the lowest set bit."""
    return call.builder.cttz(call.integer(0), ir.IntType(1)(0))


@operation(lambda array, index: types.int64)
def atomic_read(call: Call) -> Any:
    """Read `array[index]`, and see all that its writer did before writing it."""
    return call.builder.load_atomic(call.address(), "acquire", 8)


@operation(lambda array, index, value: types.void)
def atomic_write(call: Call) -> None:
    """Write `array[index]`, after all that this thread wrote before."""
    call.builder.store_atomic(call.integer(2), call.address(), "release", 8)


@operation(lambda array, index, amount: types.int64)
def atomic_add(call: Call) -> Any:
    """Add to `array[index]` in one step and return its earlier value."""
    return call.builder.atomic_rmw("add", call.address(), call.integer(2), "acq_rel")


@operation(lambda array, index, expected, value: types.boolean)
def atomic_replace(call: Call) -> Any:
    """Set `array[index]` to `value` if it holds `expected`, and say whether it did."""
    outcome = call.builder.cmpxchg(
        call.address(), call.integer(2), call.integer(3), "acq_rel", "acquire"
    )
    return call.builder.extract_value(outcome, 1)


@operation(lambda address, *arguments: types.void)
def call_at(call: Call) -> None:
    """Call the kernel at an address, which must have been compiled for these arguments."""
    call.kernel_at_address()


@operation(lambda: types.void)
def pause(call: Call) -> None:
    """Tell an x86 core that this thread only waits, so that the core's other thread runs faster."""
    if binding.get_process_triple().startswith("x86_64"):
        call.external("llvm.x86.sse2.pause", ir.VoidType())


if sys.platform == "win32":
    _system_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("stagewise_yield", ctypes.cast(_system_yield, ctypes.c_void_p).value)


@operation(lambda: types.void)
def yield_core(call: Call) -> None:
    """Offer this core to any other thread that is ready to run."""
    call.external("stagewise_yield", INT32)
