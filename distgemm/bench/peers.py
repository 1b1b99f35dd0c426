"""What one would use on a GPU instead of distgemm."""

import contextlib
import ctypes
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from distributed import Client

from distgemm.dtypes import HostArray


def cupy_matmul(a: HostArray, b: HostArray) -> Any:
    return (cupy.asarray(a) @ cupy.asarray(b)).get()


def free_cupy_memory() -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextlib.contextmanager
def cublas_xt(
    a: HostArray, b: HostArray, out: HostArray, pinning: bool
) -> Iterator[Callable[[int], HostArray]]:
    """Yields a function of the block size that forms the float32 product in `out`.

    With `pinning`, cuBLASXt page-locks the arrays for the length of each call.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    handle, one, zero = ctypes.c_void_p(), ctypes.c_float(1), ctypes.c_float(0)

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(library, f"cublasXt{name}")(*arguments):
            raise RuntimeError(f"cublasXt{name} returned {status}")

    def matrix(array: HostArray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.shape[1])

    def multiply(block: int) -> HostArray:
        call("SetBlockDim", handle, block)
        # By columns, the same memory holds the transposes.
        sizes = map(ctypes.c_size_t, (b.shape[1], *a.shape))
        scaled = (ctypes.byref(one), *matrix(b), *matrix(a), ctypes.byref(zero), *matrix(out))
        call("Sgemm", handle, 0, 0, *sizes, *scaled)
        return out

    call("Create", ctypes.byref(handle))
    try:
        call("DeviceSelect", handle, 1, (ctypes.c_int * 1)(0))
        call("SetPinningMemMode", handle, int(pinning))
        yield multiply
    finally:
        call("Destroy", handle)


@contextlib.contextmanager
def dask_array(client: Client, a: HostArray, b: HostArray) -> Iterator[Callable[[int], HostArray]]:
    """Yields a function of the chunk edge that multiplies with dask.array and CuPy on the workers.

    Operands and result are files in memory, which the workers map: Dask's own transfers from and
    to the client would be several times slower.
    """
    import dask.array as da

    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="distgemm-") as directory:
        paths = [os.path.join(directory, f"{name}.npy") for name in "abc"]
        np.save(paths[0], a)
        np.save(paths[1], b)
        out = np.lib.format.open_memmap(paths[2], "w+", a.dtype, (len(a), b.shape[1]))
        meta = cupy.empty((0, 0), a.dtype)

        def multiply(edge: int) -> HostArray:
            left, right = (
                da.map_blocks(
                    partial(_load_block, path),
                    chunks=da.core.normalize_chunks(edge, x.shape),
                    meta=meta,
                    name=f"load-{uuid.uuid4().hex}",  # so that no earlier result is reused
                )
                for path, x in zip(paths, (a, b), strict=False)
            )
            product = left @ right
            stored = product.map_blocks(partial(_store_block, paths[2]), meta=np.empty((0, 0)))
            client.gather(client.compute(list(stored.to_delayed().flat)))
            return out

        yield multiply
    client.run(free_cupy_memory)


def _block(place: dict[str, Any]) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in place["array-location"])


def _load_block(path: str, block_info: Any = None) -> Any:
    return cupy.asarray(np.load(path, "r")[_block(block_info[None])])


def _store_block(path: str, block: Any, block_info: Any = None) -> HostArray:
    np.load(path, "r+")[_block(block_info[0])] = block.get()
    return np.empty((0, 0))
