"""CUDA streams and events, and strided copies by the copy engines."""

import math

import cupy
import numpy as np
from cupy.cuda import runtime

from distgemm.backends.base import Array
from distgemm.dtypes import HostArray
from distgemm.geometry import Shape, coalesce, offsets
from distgemm.units import KiB

_LONGEST_PITCH_BYTES = 2**31 - 1
# Below these sizes, gathering on the host first is faster than a direct copy.
_SHORTEST_ROW_BYTES = 256
_SMALLEST_CALL_BYTES = 256 * KiB


class CudaMark:
    def __init__(self, stream: cupy.cuda.Stream) -> None:
        self.event = cupy.cuda.Event(block=True)  # waiting threads sleep: the cores are for copying
        self.event.record(stream)

    def wait(self) -> None:
        self.event.synchronize()

    def seconds_since(self, earlier: "CudaMark") -> float:
        return float(cupy.cuda.get_elapsed_time(earlier.event, self.event)) / 1000


class CudaStream:
    def __init__(self) -> None:
        self.raw = cupy.cuda.Stream(non_blocking=True)

    def after(self, mark: CudaMark) -> None:
        self.raw.wait_event(mark.event)

    def copy(self, target: Array, source: Array) -> None:
        upload = isinstance(source, np.ndarray)
        device, host = (target, source) if upload else (source, target)
        kind = runtime.memcpyHostToDevice if upload else runtime.memcpyDeviceToHost
        order = 1 if upload else -1  # turns (device, host) into (target, source)
        outer, width = _rows(device, host)
        height, pitches = outer.pop() if outer else (1, (width, width))
        to_pitch, from_pitch = pitches[::order]
        for addresses in offsets(outer, (device.data.ptr, host.ctypes.data)):
            to, start = addresses[::order]
            if height == 1:
                runtime.memcpyAsync(to, start, width, kind, self.raw.ptr)
            else:
                runtime.memcpy2DAsync(
                    to, to_pitch, start, from_pitch, width, height, kind, self.raw.ptr
                )

    def mark(self) -> CudaMark:
        return CudaMark(self.raw)


def copies_directly(host: HostArray, device: Array) -> bool:
    outer, width = _rows(device, host)
    if host.dtype != device.dtype:
        return False
    if not outer:
        return True
    _, (_, pitch) = outer.pop()
    calls = math.prod(length for length, _ in outer)
    few_calls = calls == 1 or host.nbytes >= calls * _SMALLEST_CALL_BYTES
    return few_calls and _SHORTEST_ROW_BYTES <= width <= pitch <= _LONGEST_PITCH_BYTES


def _rows(device: Array, host: HostArray) -> tuple[list[tuple[int, Shape]], int]:
    """The axes over rows that are contiguous in both arrays, and the bytes in a row."""
    itemsize = device.dtype.itemsize
    axes = coalesce(device.shape, device.strides, host.strides)
    if axes and axes[-1][1] == (itemsize, itemsize):
        return axes[:-1], axes[-1][0] * itemsize
    return axes, itemsize
