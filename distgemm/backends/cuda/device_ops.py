"""Arithmetic on one stream: products by cuBLAS, everything else by the kernels of this folder."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from distgemm.backends.arguments import Activation, Limb, Window
from distgemm.backends.base import Array
from distgemm.backends.cuda import (
    depthwise,
    emulation,
    finite,
    grouped,
    im2col,
    implicit,
    launch,
    projection,
    ragged,
    ranking,
    sliding,
    sparse,
    symmetric,
)
from distgemm.backends.cuda.cublas import Cublas, calls_for
from distgemm.backends.cuda.cublas_lt import CublasLt
from distgemm.backends.cuda.defects import Defects
from distgemm.backends.cuda.streams import CudaEvent, DualStream, Flag
from distgemm.core import dtypes
from distgemm.core.geometry import round_up

# As in elementwise.cu, epilogue.cu and runs.cuh.
_FLOAT_SCALARS, _INTEGER_SCALARS = struct.Struct("4d2q"), struct.Struct("2Q3q")
_EPILOGUE_SCALARS, _OPERANDS = struct.Struct("4dq"), struct.Struct("4q4i")
_ADDRESS = struct.Struct("q")

_ALL_BITS = Limb()
# Only large products of wide types run as two halves. Those of 16- and 8-bit factors are bound by
# the transfers anyway, and small ones gain nothing.
_LEAST_HALVED_ROWS, _LEAST_HALVED_ELEMENTS, _BLOCK_ROWS = 2048, 1 << 23, 256


class CudaOps:
    """The `GpuOps` of a CUDA device. Most methods only hand over to the module of their kernel."""

    def __init__(self, hopper: bool, defects: Defects) -> None:
        self._hopper, self._defects = hopper, defects
        self.stream = stream = DualStream()
        self._handles = [
            (
                Cublas(half.raw.ptr, stream.record_start),
                CublasLt(half.raw.ptr, stream.record_start, defects),
            )
            for half in stream.halves
        ]
        self._workspace = (0, 0)  # the address and size of that which the handles have
        self._float_kernel = launch.kernel("elementwise.cu", "combine_float")
        self._integer_kernel = launch.kernel("elementwise.cu", "combine_integer")
        self._overflow_search = finite.OverflowSearch(stream)
        self._answer = Flag()  # for the searches whose answer the host waits for

    @property
    def overflowed(self) -> bool:
        return self.stream.overflow.is_set()

    def start_event(self) -> CudaEvent:
        return self.stream.start_event()

    def forget_overflows(self) -> None:
        self.stream.overflow.clear()

    def begin_job(self, workspace: Array) -> None:
        self.forget_overflows()
        if self._workspace == (place := (workspace.data.ptr, workspace.size)):
            return
        self._workspace, half_bytes = place, workspace.size // 2
        for number, handles in enumerate(self._handles):
            for handle in handles:
                handle.set_workspace(workspace[number * half_bytes : (number + 1) * half_bytes])

    def multiply(self, out: Array, a: Array, b: Array, add: float, precision: str) -> None:
        if self._hopper and add in (0, 1) and ragged.suits(out, a, b):
            ragged.multiply(self.stream, out, a, b, bool(add))
            return
        rows = out.shape[-2]
        large = (
            a.itemsize >= 4 and rows >= _LEAST_HALVED_ROWS and out.size >= _LEAST_HALVED_ELEMENTS
        )
        if not large or self._defects.concurrent_streams:
            self.stream.join()
            self._call_cublas(0, out, a, b, add, precision)
            if out.dtype == dtypes.FLOAT16:
                self._overflow_search.run(out, a, b)
            return
        # Each half adds to the rows that it wrote before, so it need not wait for the other.
        self.stream.fork()
        middle = round_up(rows // 2, _BLOCK_ROWS)
        for half, half_rows in enumerate((slice(middle), slice(middle, None))):
            self._call_cublas(half, out[..., half_rows, :], a[..., half_rows, :], b, add, precision)

    def multiply_finished(
        self,
        out: Array,
        a: Array,
        b: Array,
        alpha: float,
        bias: Array,
        activation: Activation | None,
    ) -> bool:
        by_rows = min(out.shape[-2:]) > 1 and out.strides[-1] == out.itemsize
        is_packed = bias is None or bias.strides[-1] == bias.itemsize
        if not (by_rows and is_packed and launch.finishes_in_single(alpha, bias)):
            return False
        is_ragged = self._hopper and ragged.suits(out, a, b)
        only_adds = activation is None and alpha == 1 and bias is not None
        if only_adds and bias.dtype == out.dtype == a.dtype and not is_ragged:
            # cuBLAS forms the transpose of this result, and its bias follows the rows of that.
            calls = calls_for(out, a, b, "full", not self._defects.zero_batch_stride)
            self.stream.join()
            if self._handles[0][1].run_with_bias(calls, launch.address(bias)):
                if out.dtype == dtypes.FLOAT16:
                    self._overflow_search.run(out, a, b, bias)
                return True
        if not (is_ragged or (self._hopper and ragged.gains_by_finishing(out, a, b))):
            return False
        ragged.multiply_finished(self.stream, out, a, b, alpha, bias, activation)
        return True

    def multiply_scaled(
        self, out: Array, a: Array, b: Array, alpha: complex, scale_a: Array, scale_b: Array
    ) -> bool:
        scales = [x for x in (scale_a, scale_b) if x is not None]
        are_numbers = all(x.size == 1 and x.dtype == dtypes.FLOAT32 for x in scales)
        if not (are_numbers and launch.finishes_in_single(alpha, None)):
            return False
        calls = calls_for(out, a, b, "full", not self._defects.zero_batch_stride)
        addresses = (launch.address(scale_a), launch.address(scale_b))  # in either order
        self.stream.join()
        if not self._handles[0][1].run_scaled(calls, alpha.real, addresses):
            return False
        if out.dtype == dtypes.FLOAT16:
            self._overflow_search.run(out, a, b)
        return True

    def multiply_symmetric(self, *arguments: Any) -> None:
        symmetric.multiply_symmetric(self.stream, self._handles[0][0], *arguments)

    def multiply_groups(self, *arguments: Any) -> None:
        grouped.multiply_groups(self.stream, self.multiply, self._hopper, *arguments)

    def is_finite(self, x: Array) -> bool:
        return self.begin_is_finite(x)()

    def begin_is_finite(self, x: Array) -> Callable[[], bool]:
        self._answer.clear()
        finite.find_nonfinite(self.stream, self._answer.address, x)
        searched = self.stream.record_event()

        def answer() -> bool:
            searched.wait()
            return not self._answer.is_set()

        return answer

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
        if dtypes.is_exact(out.dtype):
            self._launch_integer(arrays, int(alpha.real), int(beta.real), _ALL_BITS)
        else:
            scalars = (alpha.real, alpha.imag, beta.real, beta.imag, conjugate)
            flag = self.stream.overflow.address
            self._launch(self._float_kernel, arrays, _FLOAT_SCALARS.pack(*scalars, flag))

    def scale(self, out: Array, x: Array, rows: Array, columns: Array) -> None:
        flag = _ADDRESS.pack(self.stream.overflow.address)
        self._launch(launch.kernel("elementwise.cu", "scale"), (out, x, rows, columns), flag)

    def finish(
        self,
        out: Array,
        x: Array,
        alpha: complex,
        c: Array,
        beta: complex,
        bias: Array,
        activation: Activation | None,
    ) -> None:
        narrows = out.dtype in dtypes.HALVES and x.dtype == dtypes.FLOAT32 and c is None
        name = "finish_halves" if narrows and launch.finishes_in_single(alpha, bias) else "finish"
        kernel = launch.kernel("epilogue.cu", name, ACTIVATION=launch.activation_number(activation))
        scalars = (alpha.real, alpha.imag, beta.real, beta.imag, self.stream.overflow.address)
        self._launch(kernel, (out, x, c, bias), _EPILOGUE_SCALARS.pack(*scalars))

    def extract(self, out: Array, x: Array, limb: Limb) -> None:
        self._launch_integer((out, x, None, None), 1, 0, limb)

    def fill(self, out: Array, value: int) -> None:
        self.combine(out, None, value)

    def split(self, high: Array, low: Array, lines: Array, x: Array) -> None:
        emulation.split(self.stream, high, low, lines, x)

    def is_sound(self, flag: Array, product: Array, left: Array, right: Array) -> bool:
        self._answer.clear()
        emulation.inspect(self.stream, self._answer.address, flag, product, left, right)
        self.stream.record_event().wait()
        return not self._answer.is_set()

    def rescale(self, out: Array, product: Array, left: Array, right: Array, add: bool) -> None:
        emulation.rescale(self.stream, out, product, left, right, add=add)

    def pack_slab(self, out: Array, x: Array) -> None:
        implicit.pack_slab(self.stream, out, x)

    def pack_weights(self, *arguments: Any) -> None:
        implicit.pack_weights(self.stream, *arguments)

    def convolve(self, *arguments: Any) -> None:
        implicit.convolve(self.stream, *arguments)

    def slide(self, *arguments: Any) -> None:
        sliding.slide(self.stream, *arguments)

    def expand(self, out: Array, x: Array, windows: Sequence[Window], padding: Array) -> None:
        im2col.expand(self.stream, out, x, windows, padding)

    def fold(self, out: Array, x: Array, windows: Sequence[Window], plus: Array) -> None:
        im2col.fold(self.stream, out, x, windows, plus)

    def correlate(
        self,
        out: Array,
        x: Array,
        w: Array,
        windows: Sequence[Window],
        *,
        transposed: bool,
        plus: Array,
        zero_point: Array,
        activation: Activation | None = None,
    ) -> None:
        operands = (out, x, w, windows, transposed, plus)
        if depthwise.suits(*operands):
            depthwise.correlate(self.stream, *operands, activation)
        else:
            im2col.correlate(self.stream, *operands, zero_point, activation)

    def take(self, out: Array, x: Array, segments: Array, columns: Array) -> None:
        sparse.take(self.stream, out, x, segments, columns)

    def add_rows(self, out: Array, x: Array, segments: Array) -> None:
        sparse.add_rows(self.stream, out, x, segments)

    def multiply_rows(self, *arguments: Any) -> None:
        sparse.multiply_rows(self.stream, *arguments)

    def add_entries(
        self, out: Array, blocks: Array, b: Array, segments: Array, columns: Array
    ) -> None:
        sparse.add_entries(self.stream, out, blocks, b, segments, columns)

    def multiply_blocks(
        self, out: Array, blocks: Array, b: Array, segments: Array, columns: Array, add: bool
    ) -> None:
        is_wide = self._hopper and sparse.has_wide_blocks(blocks, b)
        multiply = sparse.multiply_wide_blocks if is_wide else sparse.multiply_blocks
        multiply(self.stream, out, blocks, b, segments, columns, add)

    def project(
        self,
        out: Array,
        x: Array,
        v: Array,
        scale: complex = 1,
        add: bool = False,
        *,
        minus: Array = None,
        conjugate: bool = False,
    ) -> None:
        projection.project(self.stream, out, x, v, scale, add, minus, conjugate)

    def project_blocks(self, *arguments: Any) -> None:
        projection.project_blocks(self.stream, *arguments)

    def judge(self, *arguments: Any) -> None:
        projection.judge(self.stream, *arguments)

    def prepare_vectors(self, *arguments: Any) -> None:
        ranking.prepare_vectors(self.stream, *arguments)

    def search_vectors(self, *arguments: Any) -> None:
        ranking.search_vectors(self.stream, self.multiply, self._hopper, *arguments)

    def score_sample(self, *arguments: Any) -> None:
        ranking.score_sample(self.stream, *arguments)

    def merge_best(self, out: Array, x: Array, y: Array) -> None:
        ranking.merge_best(self.stream, out, x, y)

    def close(self) -> None:
        for handles in self._handles:
            for handle in handles:
                handle.close()

    def _call_cublas(
        self, half: int, out: Array, a: Array, b: Array, add: float, precision: str
    ) -> None:
        """Queue a product on one half of the stream, avoiding the known bugs of cuBLAS."""
        longest, (rows, columns) = self._defects.longest_vector, out.shape[-2:]
        if add and longest and min(rows, columns) == 1 and max(rows, columns) > longest:
            for start in range(0, max(rows, columns), longest):
                section = slice(start, start + longest)
                down, across = (section, slice(None)) if rows > 1 else (slice(None), section)
                parts = (out[..., down, across], a[..., down, :], b[..., across])
                self._call_cublas(half, *parts, add, precision)
            return
        calls = calls_for(out, a, b, precision, not self._defects.zero_batch_stride)
        classic, lt = self._handles[half]
        (classic if calls.gemm.is_typed else lt).run(calls, add)

    def _launch_integer(self, arrays: tuple[Array, ...], alpha: int, beta: int, limb: Limb) -> None:
        scalars = (alpha % 2**64, beta % 2**64, limb.shift, limb.mask, limb.offset)
        self._launch(self._integer_kernel, arrays, _INTEGER_SCALARS.pack(*scalars))

    def _launch(self, kernel: Any, arrays: tuple[Array, ...], scalars: bytes) -> None:
        """Launch a kernel that is built on runs.cuh. `arrays` are `out` and its three operands."""
        out = arrays[0]
        if not out.size:
            return
        walk = launch.elementwise(out.shape, arrays)
        operands = _OPERANDS.pack(*map(launch.address, arrays), *map(launch.type_of, arrays))
        arguments = scalars + operands + walk.packed
        self.stream.launch(kernel.ptr, walk.blocks, launch.THREADS, arguments)
