"""The CPU as a device: NumPy's BLAS, and streams that finish each call before they return."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distgemm.backends import host_limits
from distgemm.backends.allocator import Allocator
from distgemm.backends.arguments import Activation, Limb, Window
from distgemm.backends.base import Device
from distgemm.backends.capabilities import Capabilities
from distgemm.backends.cpu import activations, im2col, memory, projection, ranking, sparse
from distgemm.core import dtypes
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Shape, index, is_transposed, split
from distgemm.core.regions import Region, copy_region, fill_region

# Elementwise work goes in batches, so that its temporaries stay in cache and under 1 MiB.
_BATCH_ELEMENTS = 1 << 14
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class CpuEvent:
    """A `StreamEvent` that is reached as soon as it is made."""

    seconds: float = field(default_factory=time.perf_counter)

    def wait(self) -> None:
        pass

    def spin(self) -> None:
        pass

    def is_reached(self) -> bool:
        return True

    def seconds_since(self, earlier: "CpuEvent") -> float:
        return self.seconds - earlier.seconds


class CpuStream:
    """A `Stream` that finishes its work before each call returns."""

    def wait_event(self, event: CpuEvent) -> None:
        pass

    def copy(self, target: HostArray, source: HostArray) -> None:
        dtypes.copy_elements(target, source)

    def gather(self, target: HostArray, outer: Region, source: HostArray, inner: Region) -> None:
        fill_region(target, outer, lambda part: copy_region(part, source, inner))

    def record_event(self) -> CpuEvent:
        return CpuEvent()


class CpuOps:
    """The `DeviceOps` of the CPU, in NumPy."""

    stream = CpuStream()
    overflowed = False

    def start_event(self) -> CpuEvent:
        return CpuEvent()

    def begin_job(self, workspace: HostArray) -> None:
        self.forget_overflows()

    def forget_overflows(self) -> None:
        self.overflowed = False

    @np.errstate(all="ignore")
    def multiply(
        self, out: HostArray, a: HostArray, b: HostArray, add: float, precision: str
    ) -> None:
        assert not add, "NumPy's product cannot add to its output"
        np.matmul(a, b, out=out)

    def multiply_symmetric(self, out: HostArray, a: HostArray, add: bool) -> None:
        self.multiply(out, a, a.T, add, "full")  # in which NumPy recognises a case for SYRK

    def multiply_finished(self, *arguments: Any) -> bool:
        return False

    def multiply_groups(
        self, out: HostArray, a: HostArray, b: HostArray, ends: HostArray, add: bool, precision: str
    ) -> None:
        for matrix, (start, stop) in zip(b, itertools.pairwise((0, *ends.tolist())), strict=True):
            self.multiply(out[start:stop], a[start:stop], matrix, add, precision)

    def combine(
        self,
        out: HostArray,
        x: HostArray,
        alpha: complex = 1,
        *,
        times: HostArray | None = None,
        plus: HostArray | None = None,
        beta: complex = 1,
        conjugate: bool = False,
    ) -> None:
        with self._noting_overflow(out.dtype):
            self._combine(out, x, alpha, times, plus, beta, conjugate)

    @np.errstate(all="ignore")
    def scale(
        self, out: HostArray, x: HostArray, rows: HostArray | None, columns: HostArray | None
    ) -> None:
        scales = [scale for scale in (rows, columns) if scale is not None]
        for target, (values, *factors) in _batches(out, x, *scales):
            wide = _as_doubles(values)
            for part in (wide.real, wide.imag) if dtypes.is_complex(wide.dtype) else (wide,):
                for factor in factors:
                    part *= factor.real
            with self._noting_overflow(out.dtype):
                dtypes.copy_elements(target, wide)

    @np.errstate(all="ignore")
    def finish(
        self,
        out: HostArray,
        x: HostArray,
        alpha: complex,
        c: HostArray | None,
        beta: complex,
        bias: HostArray | None,
        activation: Activation | None,
    ) -> None:
        for target, (x_part, c_part, bias_part) in _batches(out, x, c, bias):
            value = _as_doubles(x_part, alpha)
            if c is not None:
                value = value + _as_doubles(c_part, beta)
            if bias is not None:
                value = value + _as_doubles(bias_part)
            if activation is not None:
                value = activations.activated(value, activation)
            with self._noting_overflow(out.dtype):
                dtypes.copy_elements(target, value)

    def _noting_overflow(self, result: DType) -> np.errstate:
        """Return a context in which NumPy is silent, and an overflow of float16 is noted."""
        over: Any = "call" if result == dtypes.FLOAT16 else "ignore"
        return np.errstate(all="ignore", over=over, call=self._note_overflow)

    def _note_overflow(self, *_: object) -> None:
        self.overflowed = True

    @staticmethod
    def _combine(
        out: HostArray,
        x: HostArray,
        alpha: complex,
        times: HostArray | None,
        plus: HostArray | None,
        beta: complex,
        conjugate: bool,
    ) -> None:
        exact = dtypes.is_exact(out.dtype)
        if alpha == beta == 1 and times is None and not conjugate and not exact:
            if plus is None:
                dtypes.copy_elements(out, x)
                return
            is_double = out.dtype in (dtypes.FLOAT64, dtypes.COMPLEX128)
            if (
                plus.dtype == out.dtype
                and (is_double or x.dtype == out.dtype)
                and np.can_cast(x.dtype, out.dtype)
            ):
                np.add(x, plus, out=out)
                return

        def widen(values: HostArray, scale: complex = 1) -> HostArray:
            """Return `values * scale` as uint64 for an integer `out`, else as doubles."""
            if exact:
                wide = values.astype(np.int64).view(np.uint64)
                return wide * np.uint64(int(scale.real) % 2**64)
            return _as_doubles(values, scale)

        for target, (x_part, times_part, plus_part) in _batches(out, x, times, plus):
            value = widen(x_part.conj() if conjugate else x_part, alpha)
            if times is not None:
                value = value * widen(times_part)
            if plus is not None:
                value = value + widen(plus_part, beta)
            dtypes.copy_elements(target, value)

    def is_finite(self, x: HostArray) -> bool:
        return all(np.isfinite(part).all() for part, _ in _batches(x))

    def extract(self, out: HostArray, x: HostArray, limb: Limb) -> None:
        if limb == Limb():
            dtypes.copy_elements(out, x)
            return
        for target, (values,) in _batches(out, x):
            bits = (values.astype(np.int64) >> limb.shift) & limb.mask
            dtypes.copy_elements(target, bits - limb.offset)

    def fill(self, out: HostArray, value: int) -> None:
        out[...] = value

    def expand(
        self, out: HostArray, x: HostArray, windows: Sequence[Window], padding: HostArray | None
    ) -> None:
        im2col.expand(out, x, windows, 0 if padding is None else padding.flat[0])

    def fold(
        self, out: HostArray, x: HostArray, windows: Sequence[Window], plus: HostArray | None
    ) -> None:
        if plus is None:
            self.fill(out, 0)
        elif plus is not out:
            self.combine(out, plus)
        im2col.fold(out, x, windows)

    take = staticmethod(sparse.take)
    add_rows = staticmethod(sparse.add_rows)
    multiply_rows = staticmethod(sparse.multiply_rows)
    add_entries = staticmethod(sparse.add_entries)
    project = staticmethod(projection.project)
    project_blocks = staticmethod(projection.project_blocks)
    judge = staticmethod(projection.judge)
    prepare_vectors = staticmethod(ranking.prepare_vectors)
    search_vectors = staticmethod(ranking.search_vectors)
    score_sample = staticmethod(ranking.score_sample)
    merge_best = staticmethod(ranking.merge_best)

    def close(self) -> None:
        pass


def _as_doubles(values: HostArray, scale: complex = 1) -> HostArray:
    """Return a copy of `values * scale` in double precision."""
    wide = values.astype(dtypes.promote(values.dtype, dtypes.FLOAT64))
    if scale.imag or not dtypes.is_complex(wide.dtype):
        return wide if scale == 1 else wide * scale
    # The parts stay apart, so that an infinity in one does not spoil the other.
    wide.real *= scale.real
    wide.imag *= scale.real
    return wide


def _batches(
    out: HostArray, *operands: HostArray | None
) -> Iterator[tuple[HostArray, list[HostArray]]]:
    """Yield small matching views of `out` and the operands. `out` stands in for a None."""
    broadcast = [out if x is None else np.broadcast_to(x, out.shape) for x in operands]
    for box in split(out.shape, _BATCH_ELEMENTS, is_transposed(out.shape, out.strides)):
        at = index(box)
        yield out[at], [x[at] for x in broadcast]


def private_buffer(size_bytes: int) -> HostArray:
    """Return a buffer from NumPy's heap that is aligned as a worker's are."""
    spacious = np.empty(size_bytes + _ALIGNMENT_BYTES, np.uint8)
    return spacious[-spacious.ctypes.data % _ALIGNMENT_BYTES :][:size_bytes]


class CpuBackend:
    """The `Backend` whose device memory is the host's memory."""

    capabilities, is_gpu = Capabilities(), False

    @property
    def allocator(self) -> Allocator:
        return memory.host_allocator()

    def device(self) -> Device:
        return Device.in_host_memory("CPU", host_limits.memory_identity())

    def allocate(self, size_bytes: int) -> HostArray:
        allocation = self.allocator.allocate_block(size_bytes)
        return memory.as_buffer(allocation.address, size_bytes, allocation)

    def free(self, buffer: HostArray) -> None:
        """Leave it to the last view, since touching unmapped memory would end the process."""

    def allocate_resident(self, size_bytes: int) -> HostArray:
        allocation = self.allocator.allocate(size_bytes)
        return memory.as_buffer(allocation.address, size_bytes, allocation)

    def as_buffer(self, address: int, size_bytes: int, owner: object) -> HostArray:
        return memory.as_buffer(address, size_bytes, owner)

    def address_of(self, array: HostArray) -> int:
        return int(array.ctypes.data)

    def is_on_device(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def reads_in_place(self, panel: HostArray, input_number: int) -> bool:
        """Refuse the right factor: NumPy uses SYRK for a matrix times its own transpose."""
        return input_number != 1 and not panel.ctypes.data % _ALIGNMENT_BYTES

    def view(self, buffer: HostArray, shape: Shape, dtype: DType, strides: Shape) -> HostArray:
        return np.ndarray(shape, dtype, buffer, strides=strides)

    def restride(self, array: HostArray, shape: Shape, strides: Shape) -> HostArray:
        return dtypes.restrided(array, shape, strides)

    def page_lock(self, memory: HostArray) -> Callable[[], None]:
        return lambda: None

    def copies_directly(self, other: HostArray, own: HostArray) -> bool:
        return True

    def stream(self) -> CpuStream:
        return CpuStream()

    def device_ops(self) -> CpuOps:
        return CpuOps()

    def synchronize(self) -> None:
        pass
