"""Machine operations that Numba has no spelling for, in portable LLVM IR.

An index counts elements from the start of a contiguous array. As with Numba's own indexing, it is
checked only under `NUMBA_BOUNDSCHECK=1`. Raw addresses are never checked.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

INT32, INT64, FLOAT64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
ANCHOR = 1.5 * 2.0**52
"""Its last mantissa bit is worth one, so adding it leaves a whole number in the lowest bits."""


class Call:
    """One call of an operation while it is being compiled: its arguments and an IR builder."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.types, self.result_type = signature.args, signature.return_type

    def integer(self, position: int) -> Any:
        """Return an argument as a 64-bit integer."""
        return self.context.cast(
            self.builder, self.values[position], self.types[position], types.int64
        )

    def address(self, pointee: Any = None) -> Any:
        """Return the address of `array[index]`, which are the first two arguments."""
        address = self.unchecked_address(pointee)
        self.check_bounds(self.integer(1), pointee)
        return address

    def unchecked_address(self, pointee: Any = None) -> Any:
        """Return that address for a prefetch, which may point anywhere."""
        address = self.builder.gep(self._array().data, [self.integer(1)])
        return address if pointee is None else self.builder.bitcast(address, pointee.as_pointer())

    def check_bounds(self, index: Any, pointee: Any = None) -> None:
        """If bounds are checked, require a whole `pointee` at `index` to lie in the array."""
        if not self.context.enable_boundscheck:
            return
        element = self.context.get_data_type(self.types[0].dtype)
        size = self.context.get_abi_sizeof(element if pointee is None else pointee)
        last = self.builder.add(index, INT64((size - 1) // self.context.get_abi_sizeof(element)))
        for end in index, last:
            cgutils.do_boundscheck(self.context, self.builder, end, self._array().nitems)

    def _array(self) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.builder, self.values[0])

    def external(self, name: str, result: Any, *values: Any) -> Any:
        """Call an LLVM intrinsic or a C function."""
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, values)


def operation(result: Callable[..., Any]) -> Callable[[Callable[[Call], Any]], Callable[..., Any]]:
    """Turn an IR emitter into a function for kernels; `result` maps argument types to its type."""

    def define(emit: Callable[[Call], Any]) -> Callable[..., Any]:
        def resolve(context: Any, *arguments: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(Call(context, builder, result(*arguments)(*arguments), values))

            return result(*arguments)(types.StarArgTuple.from_types(arguments)), lower

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        function: Callable[..., Any] = intrinsic(resolve)
        return function

    return define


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
    convention, kinds = call.context.call_conv, call.types[1:]
    pointer = convention.get_function_type(types.none, kinds).as_pointer()
    function = call.builder.inttoptr(call.integer(0), pointer)
    status, _ = convention.call_function(call.builder, function, types.none, kinds, call.values[1:])
    if call.context.enable_boundscheck:  # A kernel raises nothing else.
        with cgutils.if_unlikely(call.builder, status.is_error):
            convention.return_status_propagate(call.builder, status)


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
