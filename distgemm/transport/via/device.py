"""The client copies between a tensor on its GPU and a worker's device memory, which it maps.

So the tensor may come from any allocator, and no other process ever touches it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from distgemm.backends.allocator import Place
from distgemm.backends.base import Array
from distgemm.core.geometry import Box, index
from distgemm.core.regions import Region, as_box, subregion
from distgemm.transport import wire
from distgemm.transport.base import ClientOperand, Transport
from distgemm.transport.handle import OperandHandle
from distgemm.transport.task_io import TaskIO
from distgemm.transport.via.staging import StagingHandle


@dataclass(frozen=True)
class DeviceTransport(Transport):
    """A tensor on a GPU of the client's, for GPU workers on its host to which that has a path."""

    name, is_served_by_client = "device", True

    export_id: int
    gpu: int

    @classmethod
    def export(cls, operand: ClientOperand, release: contextlib.ExitStack) -> Self | None:
        return None if operand.gpu is None else cls(operand.export_id, operand.gpu)

    def is_reachable(self, task_io: TaskIO) -> bool:
        client, is_gpu = task_io.ipc_client, task_io.chunk_store.backend.is_gpu
        is_near = is_gpu and client.reaches_client
        return is_near and client.has_path_to(self.gpu, task_io.neighbours.socket)

    def open(self, task_io: TaskIO) -> OperandHandle:
        return _DeviceHandle(self, task_io)


class _DeviceHandle(StagingHandle):
    """What the worker's host must see, such as the terms of a doubted tile, is still staged."""

    def __init__(self, transport: DeviceTransport, task_io: TaskIO) -> None:
        super().__init__(task_io.ipc_client, transport.export_id, None)
        self._pair = (task_io.neighbours.socket, transport.gpu)
        self._backend = task_io.chunk_store.backend

    def copies_on_device(self, array: Array) -> bool:
        return self._place_of(array) is not None

    def read_on_device(self, region: Region, target: Array) -> None:
        for box in wire.in_messages(region):
            self._begin("read", subregion(box, region), target[index(box)])()

    def begin_read_on_device(self, region: Region, target: Array) -> Callable[[], None]:
        if as_box(region)[1] is not None:  # its indices may take several messages
            return super().begin_read_on_device(region, target)
        return self._begin("read", region, target)

    def write_on_device(self, box: Box, source: Array) -> None:
        self._begin("write", box, source)()

    def _place_of(self, array: Array) -> Place | None:
        return self._backend.allocator.place_of(self._backend.address_of(array))

    def _begin(self, verb: str, region: Region, array: Array) -> Callable[[], None]:
        """Ask the client for a copy, and return the function that waits for it."""
        place = self._place_of(array)
        assert place is not None
        view = (*self._pair, place, array.strides, array.itemsize)
        await_reply = self._ipc_client.begin_copy_on_gpu(verb, self._export_id, region, *view)

        def finish() -> None:
            try:
                await_reply()
            except OSError:  # the client has gone, and a copy that it has queued may still run
                self._backend.allocator.retire(place)
                raise

        return finish
