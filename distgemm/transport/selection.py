"""The list of transports, and the choice among them."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from distgemm.core.dtypes import HostArray
from distgemm.core.errors import JobCancelled
from distgemm.core.geometry import Shape
from distgemm.core.regions import Region
from distgemm.core.units import printable
from distgemm.transport.base import ClientOperand, RemoteChunk, Transport
from distgemm.transport.handle import Fetched, NotServed, OperandHandle
from distgemm.transport.task_io import TaskIO
from distgemm.transport.via import device, file, neighbour, peer, relay, shared_memory, staging

_log = logging.getLogger("distgemm")

# Fastest first. A chunk that the worker holds itself needs none: see `worker_chunks`.
TRANSPORTS: tuple[type[Transport], ...] = (
    device.DeviceTransport,
    neighbour.DirectTransport,
    shared_memory.SharedMemoryTransport,
    file.FileTransport,
    staging.StagingTransport,
    neighbour.HostMemoryTransport,
    peer.PeerTransport,
    relay.RelayTransport,
)


@dataclass(frozen=True)
class ExportedRef:
    """The `OperandRef` of one of the client's operands: each transport that can carry it."""

    transports: tuple[Transport, ...]  # fastest first
    transposed: bool
    grain: Shape | None

    @property
    def maps_memory(self) -> bool:
        """Whether workers may access the client's memory directly."""
        return any(transport.maps_memory for transport in self.transports)

    @property
    def form(self) -> Hashable | None:
        """None if workers may reach it by themselves, as an abandoned replay then could too."""
        if not all(transport.is_served_by_client for transport in self.transports):
            return None
        return self.transposed, self.grain, tuple(map(type, self.transports))

    def open(self, task_io: TaskIO) -> OperandHandle:
        return _open_fastest(self.transports, task_io)


@contextlib.contextmanager
def exported(operand: ClientOperand, transposed: bool) -> Iterator[ExportedRef]:
    """On the client, export an operand by every transport that can, until the block ends."""
    with contextlib.ExitStack() as release:
        transports = (kind.export(operand, release) for kind in TRANSPORTS)
        yield ExportedRef(tuple(filter(None, transports)), transposed, operand.grain)


def open_chunk(chunk: RemoteChunk, task_io: TaskIO) -> OperandHandle:
    """On a worker, open a chunk that another worker holds."""
    transports = (kind.for_chunk(chunk) for kind in TRANSPORTS)
    reachable = [x for x in filter(None, transports) if x.is_reachable(task_io)]
    return _FastestForEachRead([(x.name, x.open(task_io)) for x in reachable], task_io)


@dataclass(eq=False)
class _FastestForEachRead(OperandHandle):
    """Another worker's chunk. Which way serves a region can change with each read."""

    handles: Sequence[tuple[str, OperandHandle]]  # with their transports' names, fastest first
    task_io: TaskIO

    def fetch(self, region: Region) -> Fetched | None:
        for name, handle in self.handles:
            if fetched := handle.fetch(region):
                self.task_io.record(name)
                return fetched
        return None

    def read(self, region: Region, target: HostArray) -> None:
        for name, handle in self.handles:
            with contextlib.suppress(NotServed):
                handle.read(region, target)
                return self.task_io.record(name)
        raise AssertionError("the transport over Dask's connections serves every read, or fails")

    def close(self) -> None:
        for _, handle in self.handles:
            handle.close()


def _open_fastest(transports: Sequence[Transport], task_io: TaskIO) -> OperandHandle:
    """Open the first transport that is reachable and works, and record it for the report.

    Only the last one's error is raised. If the data itself is at fault, the client meets the same
    fault when it serves the operand, and reports it.
    """
    reachable = [transport for transport in transports if transport.is_reachable(task_io)]
    for transport in reachable:
        try:
            handle = transport.open(task_io)
        except Exception as error:
            if isinstance(error, JobCancelled) or transport is reachable[-1]:
                raise
            warn_of_slower_way(task_io, transport.name, error)
        else:
            task_io.record(transport.name)
            return handle
    raise AssertionError("the transports over Dask's connections are always reachable")


def warn_of_slower_way(task_io: TaskIO, transport: str, error: Exception) -> None:
    """Log that a transport has failed for an operand, unless a task of this job has done so."""
    if not next(_failures(task_io.job, task_io.operand, transport)):
        cause = printable(f"{type(error).__name__}: {error}")
        message = "%s cannot go via %s, so a slower way is tried: %s"
        _log.warning(message, task_io.operand, transport, cause)


@functools.lru_cache(maxsize=256)
def _failures(job: str, operand: str, transport: str) -> Iterator[int]:
    """Return the counter of a transport's failures for one operand of a job, which starts at 0."""
    return itertools.count()
