"""Hashes all that a kernel's machine code depends on, so that no other change compiles it again.

That is its bytecode, the constants and routines that it names, and the fields of its arguments.
"""

import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stagewise.jit.references import ReferenceType


@functools.cache
def fingerprint(function: FunctionType) -> str:
    """Return a hash of a `function` and of all that it uses."""
    code, scope = function.__code__, function.__globals__
    used = [scope[name] for name in code.co_names if name in scope]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    parts = _describe((code, function.__defaults__, *used), code.co_names)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def describe_type(kind: Any) -> str:
    """Describe one of Numba's types. Its own name omits the fields of a named tuple."""
    if isinstance(kind, ReferenceType):
        return f"Reference({describe_type(kind.target)})"
    if (fields := getattr(kind, "fields", None)) and hasattr(kind, "instance_class"):
        return f"{kind.instance_class.__name__}{fields}({', '.join(map(describe_type, kind))})"
    return str(kind)


def _describe(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    """Describe a `value` that a function uses. Of a module, it can use only these `names`."""
    if isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__.startswith("stagewise."):
            used = [getattr(value, name) for name in names if hasattr(value, name)]
            yield from _describe(tuple(used), ())
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names, value.co_argcount))
        yield from _describe(value.co_consts, names)
    elif isinstance(value, tuple):
        yield repr((len(value), getattr(value, "_fields", None)))
        for member in value:
            yield from _describe(member, names)
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif hasattr(value, "py_func"):
        yield repr((fingerprint(value.py_func), value.targetoptions))
    elif callable(value):  # A class, or a machine operation, which the cache's folder covers.
        yield repr((value.__name__, getattr(value, "_fields", None)))
    else:
        yield repr(value)
