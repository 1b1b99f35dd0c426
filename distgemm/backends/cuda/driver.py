"""The few calls into the CUDA driver that every copy and every step makes.

CuPy releases the GIL around each of them. With dozens of copying threads, handing the GIL over
costs several times as much as a call that only queues work, so here those calls keep it.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_size_t, c_uint, c_void_p
from typing import Any

from distgemm.core.geometry import Shape, round_up

_NOT_READY = 600
_BLOCKING_SYNC = 1
_HOST, _DEVICE = 1, 2
# CUDA_MEMCPY2D: for the source and then the target (x, y, kind of memory, host address, device
# address, array, pitch), and last the width in bytes and the height.
_COPY_2D = struct.Struct("16Q")
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_UINT16, _SWIZZLE_128, _PROMOTE_128 = 1, 3, 2  # of the enums of a CUtensorMap


class CudaDriver:
    """The CUDA driver API through ctypes. Streams, events and kernels are raw handles.

    Calls from any thread run in the context that was current when this object was made.
    """

    def __init__(self) -> None:
        self._library = ctypes.PyDLL("libcuda.so.1")
        self._thread = threading.local()
        self._context = c_void_p()
        self._check(self._library.cuCtxGetCurrent(byref(self._context)))
        self._record = self._bind("cuEventRecord", c_void_p, c_void_p)
        self._query = self._bind("cuEventQuery", c_void_p)
        self._elapsed = self._bind("cuEventElapsedTime", c_void_p, c_void_p, c_void_p)
        self._stream_wait = self._bind("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
        self._upload = self._bind("cuMemcpyHtoDAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
        self._download = self._bind("cuMemcpyDtoHAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
        self._copy_2d = self._bind("cuMemcpy2DAsync_v2", c_char_p, c_void_p)
        self._copy_3d = self._bind("cuMemcpy3DAsync_v2", c_char_p, c_void_p)
        self._launch = self._bind("cuLaunchKernel", c_void_p, *[c_uint] * 7, *[c_void_p] * 3)
        self._encode = self._bind(
            "cuTensorMapEncodeTiled", c_void_p, c_uint, c_uint, *[c_void_p] * 5, *[c_uint] * 4
        )
        self._create = self._bind("cuEventCreate", c_void_p, c_uint)
        self._synchronize = self._bind("cuEventSynchronize", c_void_p, blocks=True)
        self.spare_events: list[int] = []

    def record(self, stream: int) -> int:
        """Record an event at the end of `stream`. Append it to `spare_events` when done with it."""
        try:
            event = self.spare_events.pop()
        except IndexError:
            created = c_void_p()
            self._create(byref(created), _BLOCKING_SYNC)  # waiters sleep: the cores are for copying
            event = created.value or 0
        self._record(event, stream)
        return event

    def is_reached(self, event: int) -> bool:
        return self._query(event) != _NOT_READY

    def wait(self, event: int) -> None:
        if not self.is_reached(event):
            self._synchronize(event)

    def stream_wait_event(self, stream: int, event: int) -> None:
        self._stream_wait(stream, event, 0)

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self._elapsed(byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def copy(
        self,
        stream: int,
        upload: bool,
        addresses: tuple[int, ...],
        pitches: tuple[int, ...],
        width: int,
        height: int,
    ) -> None:
        """Copy `height` rows of `width` bytes. `addresses` and `pitches` are (device, host)."""
        order = 1 if upload else -1
        if height == 1:
            (self._upload if upload else self._download)(*addresses[::order], width, stream)
            return
        device = (0, 0, _DEVICE, 0, addresses[0], 0, pitches[0])
        host = (0, 0, _HOST, addresses[1], 0, 0, pitches[1])
        target, source = (device, host)[::order]
        self._copy_2d(_COPY_2D.pack(*source, *target, width, height), stream)

    def copy_between_devices(self, stream: int, argument: bytes) -> None:
        """Make the copy that a packed CUDA_MEMCPY3D describes, from this GPU or from a peer."""
        self._copy_3d(argument, stream)

    def launch(
        self,
        stream: int,
        kernel: int,
        blocks: int,
        threads: int,
        argument: bytes,
        shared_bytes: int,
    ) -> None:
        """Launch a kernel whose only parameter is the struct packed in `argument`."""
        padded = c_char_p(argument + bytes(-len(argument) % 8))  # as the struct's size is
        self._launch(kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, byref(padded), None)

    def tensor_map(self, address: int, shape: Shape, strides: Shape, box_lines: int) -> bytes:
        """Return the `TensorMap` of a batch of 16-bit matrices, for boxes of 64 elements a line.

        The axes are the matrices, their lines, and a line's contiguous elements.
        """
        room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        target = round_up(ctypes.addressof(room), _MAP_ALIGNMENT)
        lists = [struct.pack("3Q", *shape[::-1]), struct.pack("2Q", *strides[1::-1])]
        lists += [struct.pack("3I", 64, box_lines, 1), struct.pack("3I", 1, 1, 1)]
        self._encode(target, _UINT16, 3, address, *lists, 0, _SWIZZLE_128, _PROMOTE_128, 0)
        return ctypes.string_at(target, _MAP_BYTES)

    def _bind(self, name: str, *types: Any, blocks: bool = False) -> Callable[..., int]:
        """Return a driver function that checks its status. Only one that `blocks` frees the GIL."""
        function = getattr(ctypes.CDLL("libcuda.so.1") if blocks else self._library, name)
        function.argtypes = types

        def call(*arguments: Any) -> int:
            if not hasattr(self._thread, "bound"):
                self._thread.bound = self._check(self._library.cuCtxSetCurrent(self._context))
            return self._check(function(*arguments))

        return call

    def _check(self, status: int) -> int:
        if status and status != _NOT_READY:
            text = c_char_p(b"unknown error")
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error {status}: {(text.value or b'').decode()}")
        return status
