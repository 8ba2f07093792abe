"""Arrays that are already on a GPU, such as CuPy's and Torch's."""

from typing import Any

import numpy as np

from stagewise.jit import Array

_ON_CUDA = 2, 13  # DLPack's numbers for plain and managed device memory.


def is_on_gpu(data: Any) -> bool:
    """Say whether this is an array in a CUDA device's memory."""
    return hasattr(type(data), "__dlpack_device__") and data.__dlpack_device__()[0] in _ON_CUDA


def import_cupy() -> Any:
    """Return CuPy, which holds a GPU's memory and launches its kernels."""
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'Using a GPU needs CuPy. In the stagewise checkout, run: pip install ".[cuda]"',
            name=error.name,
        ) from error
    return cupy


class GpuArray:
    """An array that stays where it is. Indexing it copies just that part to the host."""

    def __init__(self, data: Any) -> None:
        # A tensor that records gradients cannot be shared, but its values can.
        self.native = import_cupy().from_dlpack(data.detach() if hasattr(data, "detach") else data)
        self.native.device.synchronize()  # Whatever stream writes it must have finished.
        self.shape, self.dtype = self.native.shape, np.dtype(self.native.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        return self.native[index].get()

    def floats(self, rows: slice | Array) -> Any:
        """Return some rows as a CuPy array of float32 or float64, ready for any stream to read."""
        values = self.native[rows]
        values = values if self.dtype in (np.float32, np.float64) else values.astype(np.float64)
        import_cupy().cuda.get_current_stream().synchronize()
        return values


def on_host(values: Any) -> Any:
    """Return a copy of an array that is on a GPU, or anything else as it is."""
    return GpuArray(values)[...] if is_on_gpu(values) else values
