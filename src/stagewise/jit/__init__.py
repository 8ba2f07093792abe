"""The one place that sets Numba's options."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from stagewise.jit.compiler import Kernel, Routine

Array = NDArray[Any]
Record = Any
"""One element of a structured array; compiled code reads its fields as attributes."""

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they go without reference counts, which compiles and runs faster.
# There is no fastmath: NaN means missing, and every machine must round alike.
_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cast("Function", Kernel(function, targetoptions={**_OPTIONS, "nogil": True}))


def routine(function: Function, merged: bool = False) -> Function:
    """Compile a function that only other compiled functions call."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": merged}
    return cast("Function", Routine(function, targetoptions=options))


def inline(function: Function) -> Function:
    """Compile a routine that is always merged into its caller."""
    return routine(function, merged=True)


def bypass_dispatch(function: Function) -> Function:
    """Return the only compiled form of a kernel, for arguments like those it was just called with.

    Checking the types of large tuples anew can take longer than the call itself, and `specialise`
    would spend a tenth of a small fit on finding them.
    """
    return cast("Function", cast("Kernel", function).only_entry_point() or function)


def specialise(function: Function, *arguments: Any) -> Function:
    """Return a kernel's compiled form for arguments of these types, which it will not check."""
    return cast("Function", cast("Kernel", function).entry_point_for(arguments))


def address_of(function: Function, *arguments: Any) -> int:
    """Return where a kernel's form for such arguments lies, for `intrinsics.call_at`."""
    return cast("Kernel", function).address_for(arguments)
