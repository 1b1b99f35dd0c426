"""The client's Unix socket, through which the workers of its host reach its operands.

A worker shares a page-locked staging buffer, or for a tensor on a GPU its device memory, and asks
for a box to be copied into it or out of it. Since only the client touches the client's memory, a
stray task cannot write there once the export has ended. The socket also hands out shared memory,
and carries control messages ahead of Dask.
"""

import contextlib
import itertools
import os
import secrets
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from distgemm.backends.host_limits import core_count
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import shape_of
from distgemm.core.regions import Region, as_box
from distgemm.transport import streaming, wire
from distgemm.transport.copy_threads import CopyThreads
from distgemm.transport.handle import OperandHandle
from distgemm.transport.listener import Listener
from distgemm.transport.neighbours.worker_memory import WorkerMemory
from distgemm.transport.segments import Segment

_LAST_READ_SECONDS = 1.0  # how long the end of an export waits for reads that are under way


@dataclass(frozen=True)
class Export:
    """An operand that the client reads or writes at the workers' request."""

    handle: OperandHandle
    dtype: DType
    writable: bool
    segment: Segment | None = None  # the shared memory that holds it, if workers may map that

    def check_writable(self) -> None:
        if not self.writable:
            raise PermissionError("an input cannot be written")

    def write(self, region: Region, source: HostArray) -> None:
        self.check_writable()
        self.handle.write(as_box(region)[0], source)


class IpcServer:
    """Serves exports and control messages, with one thread for each connection."""

    def __init__(self) -> None:
        self.address = f"\0distgemm-{secrets.token_hex(16)}"
        self._changed = threading.Condition()
        self._export_ids = itertools.count()
        self._exports: dict[int, Export] = {}
        self._listeners: dict[str, Callable[..., None]] = {}
        self._copying: Counter[int] = Counter()  # by export: the copies that are under way
        self._controls: dict[str, socket.socket] = {}  # by worker
        self._has_hidden_worker = False  # whether one has connected from another PID namespace
        self._worker_memory = WorkerMemory()
        self._copy_threads = CopyThreads(core_count())
        self._listener = Listener(self.address, self._serve, "distgemm-copy")

    @contextlib.contextmanager
    def serving(self, export: Export) -> Iterator[int]:
        """Serve an export until the block ends, and yield its id.

        After the block no copy of it starts, and none writes to it. A read that hangs is left
        behind, so that it cannot keep the job from ending.
        """
        with self._changed:
            export_id = next(self._export_ids)
            self._exports[export_id] = export
        try:
            yield export_id
        finally:
            with self._changed:
                del self._exports[export_id]
                seconds = None if export.writable else _LAST_READ_SECONDS
                self._changed.wait_for(lambda: not self._copying[export_id], seconds)

    @contextlib.contextmanager
    def listen(self, topic: str, on_message: Callable[..., None]) -> Iterator[None]:
        """Pass workers' messages under `topic` to `on_message`, until the block ends."""
        self._listeners[topic] = on_message
        try:
            yield
        finally:
            del self._listeners[topic]

    def dispatch(self, topic: str, *message: Any) -> None:
        """Give a worker's message to the topic's listener, whichever way it has come."""
        if listener := self._listeners.get(topic):
            listener(*message)

    def send(self, worker: str, *message: Any) -> bool:
        """Send a worker a message without blocking. Returns whether that was possible."""
        control = self._controls.get(worker)
        return control is not None and wire.try_send(control, list(message))

    def process_of(self, worker: str) -> int | None:
        """Return a worker's process id. None if it is remote, hidden, or this very process."""
        with contextlib.suppress(KeyError, OSError):
            process, _ = wire.peer_of(self._controls[worker])
            return None if process in (0, os.getpid()) else process
        return None

    @property
    def sees_all_processes(self) -> bool:
        """Whether no worker on this host is in a container that hides its process."""
        return not self._has_hidden_worker

    def hang_up(self, worker: str) -> None:
        """End a local worker's control connection, at which it closes its `WorkerContext`."""
        if (control := self._controls.pop(worker, None)) is not None:
            wire.hang_up(control)

    def close(self) -> None:
        self._listener.close()
        self._worker_memory.close()
        self._copy_threads.close()

    def _serve(self, connection: socket.socket) -> None:
        """Answer one connection's requests, each with None or the text of an error."""
        staging: Segment | None = None
        streaming.copy_threads.set(self._copy_threads)
        with contextlib.suppress(OSError), connection, contextlib.ExitStack() as ending:
            while True:
                (verb, *arguments), descriptor = wire.receive(connection)
                if verb == "tell":
                    self.dispatch(*arguments)
                    continue
                try:
                    if descriptor is not None:
                        staging = Segment.attach(descriptor)
                    if verb == "map":
                        self._send_segment(connection, *arguments)
                        continue
                    if verb == "hello":
                        self._controls[arguments[0]] = connection
                        self._has_hidden_worker |= not wire.peer_of(connection)[0]
                        ending.callback(self._forget, arguments[0], connection)
                    elif verb == "probe":
                        self._worker_memory.check_path(*arguments)
                    elif verb == "on_gpu":
                        self._copy_on_gpu(*arguments)
                    else:
                        self._copy(staging, verb, *arguments)
                except Exception as error:
                    wire.send(connection, [f"{type(error).__name__}: {error}"[:1000]])
                else:
                    wire.send(connection, [None])

    def _forget(self, worker: str, control: socket.socket) -> None:
        if self._controls.get(worker) is control:
            self._controls.pop(worker, None)

    def _send_segment(self, connection: socket.socket, export_id: int) -> None:
        """Send an export's segment. The connection ends when that is freed, to have it unmapped."""
        with self.using(export_id) as export:
            segment = export.segment
            assert segment is not None
            weakref.finalize(segment, wire.hang_up, connection).atexit = False
            wire.send(connection, [None], segment.descriptor)

    def _copy(
        self,
        staging: Segment | None,
        verb: str,
        export_id: int,
        packed_region: Any,
        offset: int,
        strides: Any,
    ) -> None:
        if staging is None:
            raise OSError("the staging buffer did not arrive; raise the limit on open files")
        with self.using(export_id) as export:
            region = wire.unpack_region(packed_region)
            buffer = staging.array(shape_of(region), export.dtype, offset, tuple(strides))
            (export.handle.read if verb == "read" else export.write)(region, buffer)

    def _copy_on_gpu(
        self, verb: str, export_id: int, packed_region: Any, worker: str, gpu: int, *view: Any
    ) -> None:
        """Copy between a tensor on the client's `gpu` and a view of a worker's device memory."""
        region = wire.unpack_region(packed_region)
        theirs = self._worker_memory.view(worker, gpu, shape_of(region), *view)
        with self.using(export_id) as export:
            if verb == "read":
                export.handle.read_on_device(region, theirs)
            else:
                export.check_writable()
                export.handle.write_on_device(as_box(region)[0], theirs)

    @contextlib.contextmanager
    def using(self, export_id: int) -> Iterator[Export]:
        """Look an export up, and count the block as a copy that its end waits for."""
        with self._changed:
            if export_id not in self._exports:
                raise LookupError("the job is over")
            export = self._exports[export_id]
            self._copying[export_id] += 1
        try:
            yield export
        finally:
            with self._changed:
                self._copying[export_id] -= 1
                if not self._copying[export_id]:
                    del self._copying[export_id]
                self._changed.notify_all()
