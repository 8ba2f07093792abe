"""The decorators for compiled functions, and the one place that sets Numba's options."""

from typing import Any, cast

from numpy.typing import NDArray

from stagewise.jit.compiler import Function, Kernel, Routine, address_of, specialise
from stagewise.jit.references import by_reference

__all__ = [
    "Array",
    "Record",
    "address_of",
    "by_reference",
    "inline",
    "kernel",
    "routine",
    "specialise",
]

Array = NDArray[Any]
Record = Any
"""One element of a structured array; compiled code reads its fields as attributes."""

# Kernels never allocate, so they go without reference counts, which compiles and runs faster.
# There is no fastmath: NaN means missing, and every machine must round alike.
_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cast("Function", Kernel(function, targetoptions={**_OPTIONS, "nogil": True}))


def routine(function: Function, inlined: bool = False) -> Function:
    """Compile a function that only other compiled functions call."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": inlined}
    return cast("Function", Routine(function, targetoptions=options))


def inline(function: Function) -> Function:
    """Compile a routine that is always inlined into its caller."""
    return routine(function, inlined=True)
