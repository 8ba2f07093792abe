"""Stands in for a GPU, so that its kernels and engine are tested where there is none.

It runs the same kernels on the CPU: one block after another, each on two real threads.
"""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
from llvmlite import binding

from stagewise.backends.cuda import gpu
from stagewise.backends.cuda.arguments import DeviceArray, Layout, Shared, type_of
from stagewise.backends.cuda.blocks import BARRIER, Place
from stagewise.jit.compiler import Kernel, KernelCompiler

_THREADS = 2
_barrier, _one_launch = threading.Barrier(_THREADS), threading.Lock()
_meet = ctypes.CFUNCTYPE(None)(lambda: _barrier.wait(60) and None)
binding.add_symbol(BARRIER, ctypes.cast(_meet, ctypes.c_void_p).value)
_partner = ThreadPoolExecutor(_THREADS - 1)
BOUND = set()
"""Every form in which a kernel has been bound."""


def _call(function, arguments):
    function(*arguments)


_options = {"nopython": True, "nogil": True, "_nrt": False, "no_cfunc_wrapper": True}
_call = Kernel(_call, targetoptions=_options, pipeline_class=KernelCompiler)


def _garbage(form):
    return np.full(form.nbytes + 16, 0xA5, np.uint8)


def _on_host(value):
    if isinstance(value, DeviceArray):
        offset = value.address - value.owner.ctypes.data
        return np.ndarray(value.shape, value.dtype, value.owner, offset)
    if isinstance(value, Shared):
        return np.ndarray(value.shape, value.dtype, _garbage(value))
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_on_host, value))
    return value


class _Array:
    """As much of a CuPy array as is used. Like one, it refuses to become NumPy's unasked."""

    device = SimpleNamespace(synchronize=lambda: None)

    def __init__(self, values):
        self._values, self.data = values, SimpleNamespace(ptr=values.ctypes.data)
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return _Array(self._values[index])

    def astype(self, kind):
        return _Array(self._values.astype(kind))

    def get(self):
        return self._values.copy()

    T = property(lambda self: _Array(self._values.T))


def emulate(patch):
    """Make every `Gpu` the stand-in, and CuPy's arrays too."""
    cuda = SimpleNamespace(get_current_stream=lambda: _Array.device)
    cupy = SimpleNamespace(asarray=_Array, from_dlpack=lambda array: array, cuda=cuda)
    patch.setitem(sys.modules, "cupy", cupy)

    def start(self):
        self.n_processors, self.shared_bytes = 3, 227 * 1024

    def empty(self, dtype, *shape):
        memory = _garbage(Shared(shape, np.dtype(dtype)))
        return DeviceArray(shape, np.dtype(dtype), memory.ctypes.data, memory)

    def bind(self, function, *arguments, threads=gpu.THREADS):
        kinds = tuple(map(type_of, arguments))
        layout = Layout(arguments)
        BOUND.add((function, kinds, tuple(layout.fixed.items()), threads, len(layout.words)))
        own = _on_host(arguments)
        all_kinds = numba.types.Tuple([type_of(Place(0, 0, 0, 0)), *kinds])
        compiled = _call.compile((numba.typeof(function), all_kinds))

        def run(thread, n_blocks):
            for block in range(n_blocks):
                compiled(function, (Place(thread, _THREADS, block, n_blocks), *own))
                _barrier.wait(60)

        def launch(n_blocks):
            with _one_launch:
                other = _partner.submit(run, 1, n_blocks)
                run(0, n_blocks)
                other.result()

        return launch

    for name, method in {
        "__init__": start,
        "empty": empty,
        "bind": bind,
        "clear": lambda self, array: ctypes.memset(array.address, 0, array.nbytes),
        "wait": lambda self: None,
        "count_blocks": lambda self, n_items: 1 + (n_items > 1000),
        "_copy": lambda self, target, source, size: ctypes.memmove(target, source, size),
    }.items():
        patch.setattr(gpu.Gpu, name, method)
