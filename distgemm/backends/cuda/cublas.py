"""Strided arrays turned into cuBLAS calls."""

from collections.abc import Callable
from functools import cache

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath.bindings import cublas

from distgemm import dtypes
from distgemm.backends.base import Array
from distgemm.geometry import batches, offsets

# cudaDataType
_TYPES = {
    dtypes.FLOAT32: 0,
    dtypes.FLOAT16: 2,
    dtypes.INT8: 3,
    dtypes.COMPLEX64: 4,
    dtypes.INT32: 10,
    dtypes.BFLOAT16: 14,
}
_TYPED = {
    dtypes.FLOAT32: cublas.sgemm_strided_batched,
    dtypes.FLOAT64: cublas.dgemm_strided_batched,
    dtypes.COMPLEX64: cublas.cgemm_strided_batched,
    dtypes.COMPLEX128: cublas.zgemm_strided_batched,
}


def library_path() -> str:
    return str(load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    """One handle, tied to one stream. Not for use by several threads."""

    def __init__(self, stream: int, before_call: Callable[[], None] = lambda: None) -> None:
        self._before_call = before_call
        self._handle = cublas.create()
        cublas.set_stream(self._handle, stream)
        # Otherwise a split sum may be added up in the output's type, and overflow float16.
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def set_workspace(self, buffer: Array) -> None:
        cublas.set_workspace(self._handle, buffer.data.ptr, buffer.size)

    def multiply(self, out: Array, a: Array, b: Array, add: float, precision: str) -> None:
        if _matrix(out)[0]:  # cuBLAS writes by columns, so form the transpose: b.T @ a.T
            out, a, b = out.swapaxes(-1, -2), b.swapaxes(-1, -2), a.swapaxes(-1, -2)
        m, n = out.shape[-2:]
        (trans_a, lda), (trans_b, ldb), (_, ldc) = _matrix(a), _matrix(b), _matrix(out)
        arrays = (out, a, b)
        batch, (count, strides) = batches(out.shape[:-2], [(x.shape, x.strides) for x in arrays])
        looped = precision == "3m" and out.dtype == dtypes.COMPLEX128
        if looped:  # this routine has no batched form
            batch.append((count, strides))
        step_c, step_a, step_b = (s // x.itemsize for s, x in zip(strides, arrays, strict=True))

        scalar = dtypes.FLOAT32 if out.dtype in dtypes.HALVES else out.dtype
        (one, _), (beta, _) = _scalar(1, scalar), _scalar(add, scalar)
        head = (self._handle, trans_a, trans_b, m, n, a.shape[-1], one)
        for c_at, a_at, b_at in offsets(batch, tuple(x.data.ptr for x in arrays)):
            self._before_call()
            if looped:
                cublas.zgemm3m(*head, a_at, lda, b_at, ldb, beta, c_at, ldc)
            elif a.dtype in _TYPED and precision != "tf32":
                three = precision == "3m" and a.dtype == dtypes.COMPLEX64
                routine = cublas.cgemm3m_strided_batched if three else _TYPED[a.dtype]
                routine(*head, a_at, lda, step_a, b_at, ldb, step_b, beta, c_at, ldc, step_c, count)
            else:
                cublas.gemm_strided_batched_ex(
                    *head,
                    *(a_at, _TYPES[a.dtype], lda, step_a),
                    *(b_at, _TYPES[b.dtype], ldb, step_b),
                    *(beta, c_at, _TYPES[out.dtype], ldc, step_c),
                    count,
                    _compute_type(a, precision),
                    cublas.GemmAlgo.DEFAULT,
                )

    def close(self) -> None:
        cublas.destroy(self._handle)


@cache
def _scalar(value: float, dtype: dtypes.DType) -> tuple[int, dtypes.HostArray]:
    """The address through which cuBLAS reads it, and what keeps that valid."""
    held = np.array(value, dtype)
    return held.ctypes.data, held


def _matrix(array: Array) -> tuple[int, int]:
    """cuBLAS's operation (0 as stored by columns, 1 by rows) and leading dimension."""
    rows, columns = array.shape[-2:]
    down, across = (stride // array.itemsize for stride in array.strides[-2:])
    if rows == 1 or down == 1:
        return 0, across if columns > 1 else rows
    assert columns == 1 or across == 1, "a matrix needs one contiguous axis"
    return 1, down


def _compute_type(factor: Array, precision: str) -> int:
    if factor.dtype == dtypes.INT8:
        return int(cublas.ComputeType.COMPUTE_32I)
    if precision == "tf32":
        return int(cublas.ComputeType.COMPUTE_32F_FAST_TF32)
    return int(cublas.ComputeType.COMPUTE_32F)
