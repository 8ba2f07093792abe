"""Fused arithmetic on vectors, which LLVM may not introduce by itself without fastmath."""

from typing import Any

from stagewise.jit.intrinsics import Call, operation


@operation(lambda first, second, addend: first)
def multiply_add_lanes(call: Call) -> Any:
    """Return `first * second + addend` for three float64 vectors, with a single rounding."""
    name = f"llvm.fma.v{call.result_type.width}f64"
    return call.external(name, call.values[0].type, *call.values)
