"""Arithmetic on one stream: products by cuBLAS, everything else by elementwise.cu."""

from importlib import resources

import cupy
import numpy as np

from distgemm import dtypes
from distgemm.backends.base import Array
from distgemm.backends.cuda.cublas import Cublas
from distgemm.backends.cuda.streams import TwinStream
from distgemm.geometry import broadcast_strides, ceil_div, coalesce, round_up
from distgemm.ops.arithmetic import Limb

_THREADS = 256
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(dtypes.SUPPORTED)}  # `enum Type`
_WALK_WORDS = 2 + 4 + 4 + 32 * 5  # `struct Walk`
_WALK = np.dtype([("words", np.int64, (_WALK_WORDS,))])
_WHOLE = Limb()
# Products of 16- and 8-bit factors wait for the link, and smaller ones gain nothing from halving.
_LEAST_HALVED_ROWS, _LEAST_HALVED_ELEMENTS, _BLOCK_ROWS = 2048, 1 << 23, 256


class CudaCalculator:
    def __init__(self) -> None:
        self.stream = TwinStream()
        self._handles = [Cublas(half.raw.ptr) for half in self.stream.halves]
        source = resources.files(__package__).joinpath("elementwise.cu").read_text()
        module = cupy.RawModule(code=source, options=("--std=c++17",))
        self._float = module.get_function("combine_float")
        self._integer = module.get_function("combine_integer")

    def set_workspace(self, buffer: Array) -> None:
        size = buffer.size // 2
        for number, handle in enumerate(self._handles):
            handle.set_workspace(buffer[number * size : (number + 1) * size])

    def multiply(self, out: Array, a: Array, b: Array, add: bool, precision: str) -> None:
        rows = out.shape[-2]
        if a.itemsize < 4 or rows < _LEAST_HALVED_ROWS or out.size < _LEAST_HALVED_ELEMENTS:
            self.stream.whole()
            self._handles[0].multiply(out, a, b, add, precision)
            return
        # Each half adds to the rows that it wrote before, so it need not wait for the other.
        self.stream.part()
        middle = round_up(rows // 2, _BLOCK_ROWS)
        for handle, cut in zip(self._handles, (slice(middle), slice(middle, None)), strict=True):
            handle.multiply(out[..., cut, :], a[..., cut, :], b, add, precision)

    def combine(
        self,
        out: Array,
        x: Array,
        alpha: complex = 1,
        *,
        times: Array = None,
        plus: Array = None,
        beta: complex = 1,
        conjugate: bool = False,
    ) -> None:
        arrays = (out, x, times, plus)
        if dtypes.is_integer(out.dtype):
            self._launch_integer(arrays, int(alpha.real), int(beta.real), _WHOLE)
        else:
            scales = map(np.float64, (alpha.real, alpha.imag, beta.real, beta.imag))
            self._launch(self._float, arrays, (*scales, np.int64(conjugate)))

    def extract(self, out: Array, x: Array, limb: Limb) -> None:
        self._launch_integer((out, x, None, None), 1, 0, limb)

    def fill(self, out: Array, value: int) -> None:
        self.combine(out, None, value)

    def close(self) -> None:
        for handle in self._handles:
            handle.close()

    def _launch_integer(self, arrays: tuple[Array, ...], alpha: int, beta: int, limb: Limb) -> None:
        scales = (np.uint64(alpha % 2**64), np.uint64(beta % 2**64))
        bits = map(np.int64, (limb.shift, limb.mask, limb.offset))
        self._launch(self._integer, arrays, (*scales, *bits))

    def _launch(
        self, kernel: cupy.RawKernel, arrays: tuple[Array, ...], scalars: tuple[np.generic, ...]
    ) -> None:
        out = arrays[0]
        if not out.size:
            return
        absent = (0,) * out.ndim
        strides = (absent if x is None else broadcast_strides(x.shape, x.strides) for x in arrays)
        axes = coalesce(out.shape, *strides)
        words = [
            out.size,
            len(axes),
            *(0 if x is None else x.data.ptr for x in arrays),
            *(0 if x is None else _TYPE_NUMBERS[x.dtype] for x in arrays),
            *(word for length, steps in reversed(axes) for word in (length, *steps)),
        ]
        walk = np.zeros(1, _WALK)
        walk["words"][0, : len(words)] = words
        with self.stream.whole().raw:
            kernel((ceil_div(out.size, _THREADS),), (_THREADS,), (walk, *scalars))
