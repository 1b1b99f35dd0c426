"""CUDA streams and events, and strided copies by the copy engines."""

import ctypes
from functools import cache, lru_cache

import cupy
import cupyx
import numpy as np

from distgemm.backends.base import Array
from distgemm.backends.cuda import copy
from distgemm.backends.cuda.driver import CudaDriver
from distgemm.backends.cuda.launch import THREADS
from distgemm.backends.cuda.memory import pitched
from distgemm.core.geometry import Shape
from distgemm.core.regions import Region

_yield_core = ctypes.CDLL(None).sched_yield  # unlike that of `os`, this always frees the GIL


class CudaEvent:
    """A `StreamEvent` whose CUDA event goes back to the driver's spares when it is dropped."""

    def __init__(self, driver: CudaDriver, handle: int) -> None:
        self._driver, self.handle = driver, handle

    def wait(self) -> None:
        self._driver.wait(self.handle)

    def spin(self) -> None:
        while not self._driver.is_reached(self.handle):
            _yield_core()

    def is_reached(self) -> bool:
        return self._driver.is_reached(self.handle)

    def seconds_since(self, earlier: "CudaEvent") -> float:
        return self._driver.seconds_between(earlier.handle, self.handle)

    def __del__(self) -> None:
        if self.handle:
            self._driver.spare_events.append(self.handle)


class Flag:
    """A word of page-locked memory, which kernels set and the host reads."""

    def __init__(self) -> None:
        self._word = cupyx.zeros_pinned(1, np.uint32)
        self.address: int = self._word.ctypes.data

    def is_set(self) -> bool:
        return bool(self._word[0])

    def clear(self) -> None:
        self._word[0] = 0


class CudaStream:
    """A `Stream` that is one non-blocking CUDA stream."""

    def __init__(self) -> None:
        self.raw = cupy.cuda.Stream(non_blocking=True)  # which also makes the context current
        self._driver = _driver()

    def wait_event(self, event: CudaEvent) -> None:
        self._driver.stream_wait_event(self.raw.ptr, event.handle)

    def copy(self, target: Array, source: Array) -> None:
        upload = isinstance(source, np.ndarray)
        if not upload and not isinstance(target, np.ndarray):
            for rows in pitched.calls(target, source, (target.data.ptr, source.data.ptr)):
                self._driver.copy_between_devices(self.raw.ptr, rows.packed(0))
            return
        device, host = (target, source) if upload else (source, target)
        for rows in pitched.calls(device, host, (device.data.ptr, host.ctypes.data)):
            self._driver.copy(self.raw.ptr, upload, *rows)

    def gather(self, target: Array, outer: Region, source: Array, inner: Region) -> None:
        with self.raw:
            prepared = copy.prepare(target, outer, source, inner)
        self._driver.launch(
            self.raw.ptr, prepared.kernel, prepared.blocks, THREADS, prepared.argument, 0
        )

    def record_event(self) -> CudaEvent:
        return CudaEvent(self._driver, self._driver.record(self.raw.ptr))


class DualStream:
    """A `Stream` made of two CUDA streams, so that the halves of a product can run side by side.

    A kernel's last wave of blocks leaves part of the GPU idle, and the other half fills that part.
    Work goes to the first half, except between `fork` and `join`.
    """

    def __init__(self) -> None:
        self.halves = (CudaStream(), CudaStream())
        self._event_stream = CudaStream()  # waits for both halves without holding either up
        self._forked = False
        self._start: CudaEvent | None = None
        self.overflow = Flag()  # set by kernels that round a finite sum to float16's Inf

    def start_event(self) -> CudaEvent:
        """Return an event that is recorded only with the next work, to leave out Python's time."""
        self._start = CudaEvent(_driver(), 0)
        return self._start

    def record_start(self) -> None:
        """Record the pending start event, if there is one. Call this just before queueing work."""
        if start := self._start:
            self._start = None
            recorded = self.record_event()
            start.handle, recorded.handle = recorded.handle, 0

    def launch(
        self, kernel: int, blocks: int, threads: int, argument: bytes, shared_bytes: int = 0
    ) -> None:
        """Launch a kernel after all earlier work of both halves."""
        stream = self.join().raw.ptr
        self.record_start()
        _driver().launch(stream, kernel, blocks, threads, argument, shared_bytes)

    def join(self) -> CudaStream:
        """Make the first half wait for the second, and return it."""
        first, second = self.halves
        if self._forked:
            first.wait_event(second.record_event())
            self._forked = False
        return first

    def fork(self) -> None:
        """Let the halves run independently until `join`, each after all the work so far."""
        first, second = self.halves
        if not self._forked:
            second.wait_event(first.record_event())
            self._forked = True

    def wait_event(self, event: CudaEvent) -> None:
        for half in self.halves[: 1 + self._forked]:
            half.wait_event(event)

    def copy(self, target: Array, source: Array) -> None:
        self.join().copy(target, source)

    def gather(self, target: Array, outer: Region, source: Array, inner: Region) -> None:
        self.join().gather(target, outer, source, inner)

    def record_event(self) -> CudaEvent:
        self.record_start()
        if not self._forked:
            return self.halves[0].record_event()
        for half in self.halves:
            self._event_stream.wait_event(half.record_event())
        return self._event_stream.record_event()


@lru_cache(maxsize=1024)
def tensor_map(address: int, shape: Shape, strides: Shape, box_lines: int) -> bytes:
    """Return `CudaDriver.tensor_map`. Loops come back to the same addresses."""
    return _driver().tensor_map(address, shape, strides, box_lines)


_driver = cache(CudaDriver)
