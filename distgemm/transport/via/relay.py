"""The client sends and receives an operand over Dask's connections.

This is the worker's side. Its requests go through its `Mailbox` to the client's `RelayServer`.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from distgemm.core import dtypes
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import HostArray
from distgemm.core.errors import ChunksLost
from distgemm.core.geometry import Box, Shape, shape_of
from distgemm.core.regions import Region, copy_region
from distgemm.transport import wire
from distgemm.transport.base import ClientOperand, RemoteChunk, Transport
from distgemm.transport.chunk_store import Key, as_array, chunk_name
from distgemm.transport.handle import NotServed, OperandHandle
from distgemm.transport.task_io import TaskIO
from distgemm.transport.via.neighbour import HostMemoryTransport
from distgemm.transport.via.peer import PeerTransport

_MOST_LOSSES = 3  # of the holders of one chunk, before a read gives up


@dataclass(frozen=True)
class RelayTransport(Transport):
    """Any operand of the client's, for workers on any host.

    With `chunks`, the client sends each chunk only once. On each host, the first worker to need it
    gets it from the client or from another host, keeps it, and serves it to its neighbours.
    """

    name, is_served_by_client = "relay", True

    export_id: int
    grain: Shape | None
    chunks: Chunks | None

    @classmethod
    def export(cls, operand: ClientOperand, release: contextlib.ExitStack) -> Self:
        return cls(operand.export_id, operand.grain, operand.relay_chunks)

    def open(self, task_io: TaskIO) -> OperandHandle:
        return _RelayHandle(self, task_io)


def relayed_key(job: str, export_id: int, number: int, worker: str) -> Key:
    """Return the Dask key under which a worker keeps a chunk that the client has sent it."""
    return (chunk_name("relayed", f"{job}{export_id:x}"), number, worker)


class _RelayHandle(OperandHandle):
    def __init__(self, transport: RelayTransport, task_io: TaskIO) -> None:
        self._export_id, self._chunks = transport.export_id, transport.chunks
        self._task_io, self.grain = task_io, transport.grain
        self._holders: dict[int, str] = {}  # by chunk

    def read(self, region: Region, target: HostArray) -> None:
        if self._chunks is not None:
            self._chunks.read(region, target, self._read_chunk)
            return
        data = self._request("read", region)
        dtypes.copy_elements(target, data.view(target.dtype).reshape(target.shape))
        self._task_io.relayed_sizes.append(target.nbytes)

    def write(self, box: Box, source: HostArray) -> None:
        self._request("write", box, data=wire.as_bytes(np.array(source, order="C")))
        self._task_io.relayed_sizes.append(source.nbytes)

    def _request(self, verb: str, region: Region, *rest: Any, data: HostArray | None = None) -> Any:
        message, task_io = [verb, self._export_id, wire.pack_region(region), *rest], self._task_io
        return task_io.mailbox.request(task_io.job, task_io.stop, message, data)

    def _read_chunk(self, number: int, region: Region, target: HostArray) -> None:
        for _ in range(_MOST_LOSSES):
            holder = self._holders.get(number) or self._locate(number, lost=None)
            with contextlib.suppress(ChunksLost):
                return self._read_from(holder, number, region, target)
            self._locate(number, lost=holder)
        return self._read_from(self._holders[number], number, region, target)

    def _locate(self, number: int, lost: str | None) -> str:
        """Ask the client who holds a chunk on this host. If only `lost` does, it comes here."""
        assert self._chunks is not None
        box = self._chunks.box(number)
        holder, sent_bytes, peer_bytes = self._request("locate", box, number, lost)
        if peer_bytes:
            self._task_io.peer_sizes.append(peer_bytes)
            self._task_io.record(PeerTransport.name)
        self._holders[number] = holder
        self._task_io.relayed_sizes.append(sent_bytes)
        return self._holders[number]

    def _read_from(self, holder: str, number: int, region: Region, target: HostArray) -> None:
        assert self._chunks is not None
        task_io, chunk_store = self._task_io, self._task_io.chunk_store
        key = relayed_key(task_io.job, self._export_id, number, holder)
        values = chunk_store.find(key, task_io.stop) if holder == chunk_store.address else None
        if values is not None:
            copy_region(target, as_array(values), region)
            return
        chunk = RemoteChunk(key, shape_of(self._chunks.box(number)), holder, target.dtype)
        for kind in (HostMemoryTransport, PeerTransport):
            with contextlib.suppress(NotServed):
                kind(chunk).open(task_io).read(region, target)
                return task_io.record(kind.name)
