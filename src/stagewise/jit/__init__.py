"""The one place that sets Numba's options."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

from stagewise.jit.cache import KernelCache

Array = NDArray[Any]
Record = Any
"""One element of a structured array; compiled code reads its fields as attributes."""

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they go without reference counts, which compiles and runs faster.
# There is no fastmath: NaN means missing, and every machine must round alike.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.jit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return cast("Function", dispatcher)


def routine(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast("Function", numba.jit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Compile a small routine that is always merged into its caller's loop."""
    dispatcher = numba.jit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    return cast("Function", dispatcher)
