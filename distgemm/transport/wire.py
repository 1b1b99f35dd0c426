"""Messages between the processes of one host, over Unix sockets.

A socket has an abstract name, so it leaves nothing behind. Each end talks only to processes of
its own user.
"""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from distgemm.core.dtypes import HostArray
from distgemm.core.geometry import Box, shape_of
from distgemm.core.regions import Indices, Region, as_box

_LONGEST_MESSAGE_BYTES = 1 << 16
_MOST_PLACES = 8000  # single indices of a region that fit one message


def new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)  # whatever default the application has set
    return connection


def connect(address: str) -> socket.socket:
    """Return a connection to a process of this user. Raises OSError if there is none."""
    connection = new_socket()
    try:
        connection.connect(address)
        if not is_same_user(connection):
            raise PermissionError("the socket belongs to another user")
    except OSError:
        connection.close()
        raise
    return connection


def host_identity() -> str:
    """Return a text that is equal for processes which can talk over these sockets.

    They share a running kernel, a network namespace and a user.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"


def is_same_user(connection: socket.socket) -> bool:
    return peer_of(connection)[1] == os.geteuid()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the other end's process id and user id. The first is 0 across PID namespaces."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    process, user, _ = struct.unpack("iII", credentials)
    return process, user


def try_send(connection: socket.socket, message: list[Any]) -> bool:
    """Send a message if it is short enough and can go without blocking. Returns whether it went."""
    packed = msgpack.packb(message)
    try:
        return len(packed) <= _LONGEST_MESSAGE_BYTES and bool(
            connection.send(packed, socket.MSG_DONTWAIT)
        )
    except OSError:
        return False


def send(connection: socket.socket, message: list[Any], descriptor: int | None = None) -> None:
    if descriptor is None:
        connection.send(msgpack.packb(message))
    else:
        socket.send_fds(connection, [msgpack.packb(message)], [descriptor])


def receive(connection: socket.socket) -> tuple[list[Any], int | None]:
    """Wait for a message. Returns it, and the file descriptor that came with it, if any."""
    data, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE_BYTES, 1)
    return _unpack(data), descriptors[0] if descriptors else None


def receive_within(connection: socket.socket, seconds: float, spins: bool) -> list[Any] | None:
    """Wait so long for a message without a file descriptor, and return it or None.

    If it `spins`, it keeps its core awake, which takes the message in about 0.1 ms sooner.
    """
    arrivals, deadline = select.poll(), time.monotonic() + seconds
    arrivals.register(connection, select.POLLIN)
    while not arrivals.poll(0 if spins else 1000 * seconds):
        if time.monotonic() >= deadline:
            return None
        os.sched_yield()  # the other process may have been woken on this very core
    return _unpack(connection.recv(_LONGEST_MESSAGE_BYTES))


def _unpack(data: bytes) -> list[Any]:
    if not data:
        raise ConnectionError("the other end has closed the connection")
    message: list[Any] = msgpack.unpackb(data)
    return message


def in_messages(region: Region) -> Iterator[Box]:
    """Cut a region into boxes, counted from its corner, whose indices fit in one message each."""
    whole, indexed = tuple(map(range, shape_of(region))), as_box(region)[1]
    if indexed is None:
        yield whole
        return
    for start in range(0, len(indexed.indices), _MOST_PLACES):
        span = whole[indexed.axis][start : start + _MOST_PLACES]
        yield (*whole[: indexed.axis], span, *whole[indexed.axis + 1 :])


def pack_region(region: Region) -> list[Any]:
    """Return a region in types that msgpack can carry."""
    return [
        (span.start, span.stop)
        if isinstance(span, range)
        else span.values.astype(np.int64).tobytes()
        for span in region
    ]


def unpack_region(packed: list[Any]) -> Region:
    return tuple(
        Indices(np.frombuffer(span, np.int64)) if isinstance(span, bytes) else range(*span)
        for span in packed
    )


def as_bytes(array: HostArray) -> HostArray:
    """Return a contiguous array as flat bytes. Dask would pickle some element types."""
    return array.reshape(-1).view(np.uint8)


def hang_up(connection: socket.socket) -> None:
    """End a connection for every thread and forked process that holds it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
