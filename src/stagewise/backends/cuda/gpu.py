"""A GPU's memory and launches, through CuPy."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.backends.cuda.arguments import DeviceArray, Layout, Shared, type_of
from stagewise.backends.cuda.blocks import THREADS
from stagewise.backends.cuda.ptx import find_ptx
from stagewise.data.on_gpu import import_cupy
from stagewise.jit import Array

Launch = Callable[[int], None]
"""Queues a kernel, whose arguments are set, on so many blocks."""

_OUT_OF_MEMORY, _OLDEST_CHIP, _BLOCKS_PER_PROCESSOR = 2, 75, 8


class Gpu:
    """A queue of work on the GPU. Only `fetch` and `wait` wait for it."""

    def __init__(self) -> None:
        self._cuda = import_cupy().cuda
        self._runtime = self._cuda.runtime
        self.n_processors, self.shared_bytes = _describe_gpu()
        self._stream = self._cuda.Stream(non_blocking=True)

    def empty(self, dtype: Any, *shape: int) -> DeviceArray:
        """Allocate an array. It goes back to the driver, not to a pool, once it is unused."""
        form = Shared(shape, np.dtype(dtype))
        try:
            memory = self._cuda.Memory(form.nbytes)
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            free, total = self._runtime.memGetInfo()
            raise MemoryError(
                f"The GPU has too little memory: {form.nbytes / 1e6:,.0f} MB more are needed, but "
                f"{free / 1e6:,.0f} of its {total / 1e6:,.0f} MB are free. Free some, use fewer "
                'rows or columns, or set device="cpu".'
            ) from None
        return DeviceArray(shape, form.dtype, memory.ptr, memory)

    def put(self, values: Array) -> DeviceArray:
        """Return a copy of an array."""
        array = self.empty(values.dtype, *values.shape)
        self.send(array, np.ascontiguousarray(values))
        return array

    def put_each(self, arrays: Any) -> Any:
        """Return a copy of a named tuple of arrays."""
        return arrays._make(map(self.put, arrays))

    def get(self, array: DeviceArray) -> Array:
        """Return a copy of an array on the host."""
        values = np.empty(array.shape, array.dtype)
        self.fetch(values, array)
        return values

    def send(self, target: DeviceArray, values: Array) -> None:
        """Copy contiguous values to the start of an array. They may be changed straight after."""
        self._copy(target.address, values.ctypes.data, values.nbytes)

    def fetch(self, values: Array, source: DeviceArray) -> None:
        """Fill contiguous values from the start of an array."""
        self._copy(values.ctypes.data, source.address, values.nbytes)
        self.wait()

    def clear(self, array: DeviceArray) -> None:
        """Fill an array with zeros."""
        self._runtime.memsetAsync(array.address, 0, array.nbytes, self._stream.ptr)

    def wait(self) -> None:
        """Let the queued work finish."""
        self._stream.synchronize()

    def count_blocks(self, n_items: int) -> int:
        """Return the blocks that give each item a thread, or enough to fill the GPU."""
        return max(1, min(-(-n_items // THREADS), _BLOCKS_PER_PROCESSOR * self.n_processors))

    def bind(self, function: Any, *arguments: Any, threads: int = THREADS) -> Launch:
        """Prepare to launch a kernel. Its arrays stay allocated as long as the result does."""
        layout, kinds = Layout(arguments), tuple(map(type_of, arguments))
        kernel = _load(function, kinds, tuple(layout.fixed.items()), threads, layout.shared_bytes)
        # CuPy passes an array of one record by value.
        words = np.array([(layout.words,)], [("words", np.int64, (len(layout.words),))])
        stream, shared_bytes = self._stream, layout.shared_bytes

        def launch(n_blocks: int, kept: object = arguments) -> None:
            with stream:
                kernel((n_blocks,), (threads,), (words,), shared_mem=shared_bytes)

        return launch

    def _copy(self, target: int, source: int, size: int) -> None:
        self._runtime.memcpyAsync(
            target, source, size, self._runtime.memcpyDefault, self._stream.ptr
        )


def _describe_gpu() -> tuple[int, int]:
    """Return its count of processors, and the shared memory that a block may have."""
    cuda = import_cupy().cuda
    try:
        number = cuda.runtime.getDevice()
        chip, n_processors, shared_bytes = _read_attributes()
    except cuda.runtime.CUDARuntimeError as error:
        raise ValueError(
            f'device="cuda" needs an NVIDIA GPU and its driver, but CUDA reports: {error}. '
            'Set device="cpu" to go without.'
        ) from None
    if number:  # Each thread has its own current device, and new ones start with the first.
        raise ValueError(
            f"GPU {number} is current, but stagewise uses GPU 0. Choose with CUDA_VISIBLE_DEVICES."
        )
    if chip < _OLDEST_CHIP:
        raise ValueError(
            f"The GPU has compute capability {chip / 10}, but stagewise needs {_OLDEST_CHIP / 10}."
        )
    return n_processors, shared_bytes


@functools.cache
def _read_attributes() -> tuple[int, int, int]:
    device = import_cupy().cuda.Device(0)
    own = device.attributes
    chip = int(device.compute_capability)
    return chip, own["MultiProcessorCount"], own["MaxSharedMemoryPerBlockOptin"]


@functools.cache
def _load(
    function: Any, kinds: tuple[Any, ...], fixed: tuple[Any, ...], threads: int, shared_bytes: int
) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # CuPy reads PTX only from a file.
        path = Path(folder, "kernel.ptx")
        path.write_text(find_ptx(function, kinds, dict(fixed), threads))
        kernel = import_cupy().RawModule(path=str(path)).get_function(function.__name__)
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel
