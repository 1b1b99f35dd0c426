"""A worker's connections to the `IpcServer` of a client on the same host."""

import contextlib
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from distgemm.core.dtypes import HostArray
from distgemm.core.errors import JobFailed
from distgemm.core.geometry import Box, index, shape_of, split
from distgemm.core.regions import Region, subregion
from distgemm.core.units import MiB
from distgemm.transport import wire
from distgemm.transport.segments import Segment, owner_of

_BOUNCE_BUFFER_BYTES = MiB
# Page-locks memory, and returns the function that unlocks it, or None if that was refused.
PageLocker: TypeAlias = Callable[[HostArray], Callable[[], None] | None]


class MappedSegment:
    """A segment of the client's, page-locked if possible for as long as this object lives."""

    def __init__(self, segment: Segment, page_lock: PageLocker) -> None:
        self.segment = segment
        unlock = page_lock(segment.as_bytes())
        self.locked = unlock is not None
        if unlock is not None:
            weakref.finalize(self, unlock).atexit = False


class IpcClient:
    """Asks the client for copies and mappings, and exchanges control messages with it.

    Each staging buffer has its own connection, so that threads copy in parallel.
    """

    def __init__(self, address: str, page_lock: PageLocker) -> None:
        self._address, self._page_lock = address, page_lock
        self._connections: dict[str, socket.socket] = {}  # by the staging buffer's token
        self._mapped: dict[str, MappedSegment] = {}  # by the client's token
        self._bounce_buffer: Segment | None = None
        self._bounce_lock = threading.Lock()
        self._control: socket.socket | None = None
        self._idle: list[socket.socket] = []  # connections that belong to no staging buffer
        self._gpus_with_path: set[int] = set()
        self._watched: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    @property
    def reaches_client(self) -> bool:
        return self._control is not None

    def watch_client(
        self, worker: str, on_message: Callable[..., object], on_exit: Callable[[], object]
    ) -> bool:
        """Open the control connection. Returns False if the client is not on this host.

        `on_message` gets the client's messages, and `on_exit` is called when it closes or dies.
        """
        try:
            connection = wire.connect(self._address)
            _request(connection, ["hello", worker])
        except (OSError, JobFailed):
            return False
        self._watch(connection, on_exit, on_message)
        self._control = connection
        return True

    def send(self, topic: str, *message: Any) -> None:
        """Send the client a message, if it is within reach."""
        if self._control is not None:
            with contextlib.suppress(OSError):
                wire.send(self._control, ["tell", topic, *message])

    def read(self, export_id: int, region: Region, target: HostArray) -> None:
        """Have the client copy a region of its array into `target`."""

        def move(sub_box: Box, buffer: HostArray) -> None:
            self.read(export_id, subregion(sub_box, region), buffer)
            target[index(sub_box)] = buffer

        if not isinstance(owner_of(target), Segment):
            self._bounce(target, move)
            return
        for sub_box in wire.in_messages(region):
            self._copy("read", export_id, subregion(sub_box, region), target[index(sub_box)])

    def write(self, export_id: int, box: Box, source: HostArray) -> None:
        """Have the client copy `source` into a box of its array."""

        def move(sub_box: Box, buffer: HostArray) -> None:
            buffer[...] = source[index(sub_box)]
            self._copy("write", export_id, subregion(sub_box, box), buffer)

        if isinstance(owner_of(source), Segment):
            self._copy("write", export_id, box, source)
        else:
            self._bounce(source, move)

    def has_path_to(self, gpu: int, own_socket: str) -> bool:
        """Whether a GPU of the client's can copy to and from this worker's. The client probes."""
        if gpu not in self._gpus_with_path:
            with contextlib.suppress(JobFailed):
                self._send_on_idle(["probe", own_socket, gpu])()
                self._gpus_with_path.add(gpu)
        return gpu in self._gpus_with_path

    def begin_copy_on_gpu(
        self, verb: str, export_id: int, region: Region, *view: Any
    ) -> Callable[[], None]:
        """Have the client "read" or "write" its tensor, to or from a view of device memory.

        Returns the function that waits for the copy, which must be called.
        """
        return self._send_on_idle(["on_gpu", verb, export_id, wire.pack_region(region), *view])

    def map(self, token: str, export_id: int) -> MappedSegment:
        """Map a segment of the client's.

        Page-locking is slow, so the mapping is kept until the client frees the segment.
        """
        mapped = self._mapped.get(token)
        if mapped is None:
            connection = wire.connect(self._address)
            descriptor = _request(connection, ["map", export_id])
            if descriptor is None:
                raise JobFailed("shared memory did not arrive; raise the limit on open files")
            mapped = self._mapped[token] = MappedSegment(
                Segment.attach(descriptor), self._page_lock
            )
            self._watch(connection, lambda: self._mapped.pop(token, None))
        return mapped

    def close(self) -> None:
        for connection in (*self._connections.values(), *self._idle, *self._watched):
            wire.hang_up(connection)

    def _copy(self, verb: str, export_id: int, region: Region, staged: HostArray) -> None:
        """Request one copy. The first request for a staging buffer carries its descriptor."""
        buffer = owner_of(staged)
        assert isinstance(buffer, Segment)
        descriptor = None
        if buffer.token not in self._connections:
            self._connections[buffer.token], descriptor = (
                wire.connect(self._address),
                buffer.descriptor,
            )
        message = [
            verb,
            export_id,
            wire.pack_region(region),
            buffer.offset_of(staged),
            staged.strides,
        ]
        _request(self._connections[buffer.token], message, descriptor)

    def _send_on_idle(self, message: list[Any]) -> Callable[[], None]:
        """Send a request on a connection of its own. Returns the function that awaits the reply."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = wire.connect(self._address)
        wire.send(connection, message)

        def await_reply() -> None:
            try:
                _reply(connection)
            finally:
                self._idle.append(connection)

        return await_reply

    def _bounce(self, array: HostArray, move: Callable[[Box, HostArray], None]) -> None:
        """Stage an array that is not in shared memory: call `move` with each box and a buffer."""
        with self._bounce_lock:
            self._bounce_buffer = self._bounce_buffer or Segment.create(_BOUNCE_BUFFER_BYTES)
            for sub_box in split(array.shape, _BOUNCE_BUFFER_BYTES // array.itemsize):
                move(sub_box, self._bounce_buffer.array(shape_of(sub_box), array.dtype))

    def _watch(
        self,
        connection: socket.socket,
        on_end: Callable[[], object],
        on_message: Callable[..., object] = lambda: None,
    ) -> None:
        """Start a thread that receives messages until the connection ends."""

        def watch() -> None:
            with contextlib.suppress(OSError), connection:
                while True:
                    on_message(*wire.receive(connection)[0])
            on_end()

        self._watched.add(connection)
        threading.Thread(target=watch, name="distgemm-watch", daemon=True).start()


def _request(
    connection: socket.socket, message: list[Any], descriptor: int | None = None
) -> int | None:
    """Send a request and wait for the reply. Returns its file descriptor, if it has one."""
    wire.send(connection, message, descriptor)
    return _reply(connection)


def _reply(connection: socket.socket) -> int | None:
    (error,), received = wire.receive(connection)
    if error:
        raise JobFailed(f"the client could not serve its array: {error}")
    return received
