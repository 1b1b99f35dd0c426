"""Chunks in device memory, as values that Dask can move and spill."""

import functools
from typing import Any

from distgemm.backends.base import Array, Backend
from distgemm.backends.registry import open_backend
from distgemm.core import dask_internals, dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.errors import BackendUnavailable
from distgemm.core.geometry import Shape


def is_cupy(value: Any) -> bool:
    """Return whether `value` is a CuPy array, without importing CuPy."""
    return type(value).__module__.partition(".")[0] == "cupy" and hasattr(value, "data")


class DeviceChunk:
    """A chunk in device memory, as a value in a worker's data. Dask pickles it to move or spill."""

    def __init__(
        self, backend: Backend, buffer: Array, shape: Shape, dtype: DType, strides: Shape
    ) -> None:
        self._buffer = buffer
        self.array = backend.view(buffer, shape, dtype, strides)

    @property
    def __cuda_array_interface__(self) -> Any:
        """The attribute by which dask-cuda recognises a value that takes GPU memory."""
        return self._buffer.__cuda_array_interface__

    def __sizeof__(self) -> int:
        return int(self._buffer.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        array, on_gpu = self.array, is_cupy(self._buffer)
        data = self._buffer.get() if on_gpu else self._buffer
        return _unpickle_chunk, (data, on_gpu, array.shape, array.dtype, array.strides)


def _unpickle_chunk(data: HostArray, on_gpu: bool, *view: Any) -> DeviceChunk:
    """Unpickle a `DeviceChunk`. It stays in host memory if there is no GPU, or that is full."""
    if on_gpu:
        try:
            buffer = _backend("cuda").allocate_resident(data.nbytes)
        except (BackendUnavailable, MemoryError):
            pass
        else:
            import cupy

            buffer.set(data)
            cupy.cuda.get_current_stream().synchronize()
            return DeviceChunk(_backend("cuda"), buffer, *view)
    return DeviceChunk(_backend("cpu"), data, *view)


def _lost_type(value: Any) -> str | None:
    """Name the type of a CuPy array that would arrive as voids: Dask sends only a type's code."""
    return value.dtype.name if is_cupy(value) and value.dtype in dtypes.BITS_OF else None


_backend = functools.cache(open_backend)
dask_internals.wrap_serializers(_lost_type, lambda array, name: array.view(name))
