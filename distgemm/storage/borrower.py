"""The worker's end of the `Lender`'s socket."""

import contextlib
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from distgemm.dtypes import HostArray
from distgemm.errors import JobFailed
from distgemm.geometry import Box
from distgemm.storage import wire
from distgemm.storage.segments import Segment, owner_of

# Page-locks memory, and returns how to undo that, or None if it was refused.
Lock: TypeAlias = Callable[[HostArray], Callable[[], None] | None]


class Mapped:
    """A segment of the client's, page-locked if possible for as long as this object lives."""

    def __init__(self, segment: Segment, lock: Lock) -> None:
        self.segment = segment
        unlock = lock(segment.as_bytes())
        self.locked = unlock is not None
        if unlock is not None:
            weakref.finalize(self, unlock).atexit = False


class Borrower:
    def __init__(self, address: str, lock: Lock) -> None:
        self._address, self._lock = address, lock
        self._connections: dict[str, socket.socket] = {}  # by staging buffer
        self._mapped: dict[str, Mapped] = {}  # by the client's token
        self._lifeline: socket.socket | None = None
        self._watched: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def watch_client(self, on_exit: Callable[[], object]) -> bool:
        """Call `on_exit` when the client closes or dies. False if it is out of reach."""
        try:
            connection = self._connect()
            _ask(connection, ["hello"])
        except (OSError, JobFailed):
            return False
        self._watch(connection, on_exit)
        self._lifeline = connection
        return True

    def tell(self, topic: str, *message: Any) -> None:
        """Send the client a message, if it is within reach."""
        if self._lifeline is not None:
            with contextlib.suppress(OSError):
                wire.send(self._lifeline, ["tell", topic, *message])

    def copy(self, verb: str, loan: int, box: Box, staged: HostArray) -> None:
        """Have the client "read" `box` into `staged`, or "write" it from there."""
        buffer = owner_of(staged)
        assert isinstance(buffer, Segment)
        descriptor = None
        if buffer.token not in self._connections:
            self._connections[buffer.token], descriptor = self._connect(), buffer.descriptor
        message = [verb, loan, [(r.start, r.stop) for r in box], staged.strides]
        _ask(self._connections[buffer.token], message, descriptor)

    def map(self, token: str, loan: int) -> Mapped:
        """Locking is slow, so a mapping is kept until the client drops the segment."""
        mapped = self._mapped.get(token)
        if mapped is None:
            connection = self._connect()
            descriptor = _ask(connection, ["map", loan])
            if descriptor is None:
                raise JobFailed("shared memory did not arrive; raise the limit on open files")
            mapped = self._mapped[token] = Mapped(Segment.attach(descriptor), self._lock)
            self._watch(connection, lambda: self._mapped.pop(token, None))
        return mapped

    def close(self) -> None:
        for connection in (*self._connections.values(), *self._watched):
            wire.hang_up(connection)

    def _connect(self) -> socket.socket:
        connection = wire.new_socket()
        try:
            connection.connect(self._address)
            if not wire.is_same_user(connection):
                raise PermissionError("the client belongs to another user")
        except OSError:
            connection.close()
            raise
        return connection

    def _watch(self, connection: socket.socket, on_end: Callable[[], object]) -> None:
        def watch() -> None:
            wire.wait_for_end(connection)
            on_end()

        self._watched.add(connection)
        threading.Thread(target=watch, name="distgemm-watch", daemon=True).start()


def _ask(
    connection: socket.socket, message: list[Any], descriptor: int | None = None
) -> int | None:
    wire.send(connection, message, descriptor)
    (error,), received = wire.receive(connection)
    if error:
        raise JobFailed(f"the client could not serve its array: {error}")
    return received
