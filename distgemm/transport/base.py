"""The interfaces through which a worker reaches an operand.

A task carries an `OperandRef` for each operand, and opens it to get an `OperandHandle`. If the data
is in another process or in a file, opening the ref picks the fastest `Transport` that reaches it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self

from distgemm.backends.base import Array
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType
from distgemm.core.geometry import Shape
from distgemm.transport.chunk_store import Key
from distgemm.transport.handle import OperandHandle
from distgemm.transport.ipc_server import IpcServer
from distgemm.transport.replicas import ChunkId
from distgemm.transport.task_io import TaskIO


class OperandRef(Protocol):
    """A small, picklable description of where an operand is. It travels with each task.

    One that tasks can be replayed on has a `form`, and perhaps a `replay_name`: see `form_of`.
    """

    @property
    def transposed(self) -> bool:
        """Whether the last two axes are stored swapped."""

    def open(self, task_io: TaskIO) -> OperandHandle: ...


def form_of(ref: OperandRef) -> Hashable | None:
    """Return what decides how a task reads or writes an operand, or None if none is replayed on it.

    A task that was recorded on one operand can be replayed on another of the same form.
    """
    return getattr(ref, "form", None)


def replay_name_of(ref: OperandRef) -> str | None:
    """Return all that a replay must know of an operand beside its form, if it need not be opened.

    That is the name of its chunks, or "" if the form says it all.
    """
    return getattr(ref, "replay_name", None)


@dataclass(frozen=True)
class ClientOperand:
    """What a transport may use to export one of the client's operands."""

    ipc_server: IpcServer
    export_id: int  # under which `ipc_server` reads and writes it at a worker's request
    writable: bool
    grain: Shape | None  # as in `OperandHandle`
    array: Array  # the NumPy array in the client's memory, if it is one
    direct_ref: OperandRef | None  # opens it without the client, if it is in a file
    relay_chunks: Chunks | None  # the units in which it goes to other hosts, if it is read twice
    gpu: int | None = None  # the number of the client's GPU that it is on, if it is a tensor there


class RemoteChunk(NamedTuple):
    """A chunk that another worker holds as Dask's data."""

    key: Key
    shape: Shape
    holder: str  # the address of the worker that had it last
    dtype: DType
    chunk_id: ChunkId | None = None  # if it is a Resident's, of which workers keep replicas


class Transport(ABC):
    """One way to move an operand's bytes to and from a worker.

    An instance stands for one operand or chunk, and holds what a worker needs to reach it this way.
    A subclass overrides `export`, `for_chunk` or both, and is listed in `selection.TRANSPORTS`.
    """

    name: ClassVar[str]  # as `Report.transports` shows it
    is_served_by_client: ClassVar[bool] = False  # so that nothing reaches it once its export ends

    @property
    def maps_memory(self) -> bool:
        """Whether a worker writes the caller's memory itself, so that only its end stops that."""
        return False

    @classmethod
    def export(cls, operand: ClientOperand, release: contextlib.ExitStack) -> Self | None:
        """On the client, make an operand available, or return None if this way cannot carry it.

        The instance is pickled into each task. `release` is closed when the job ends.
        """
        return None

    @classmethod
    def for_chunk(cls, chunk: RemoteChunk) -> Self | None:
        """On a worker, address another worker's chunk, or return None if this way cannot."""
        return None

    def is_reachable(self, task_io: TaskIO) -> bool:
        """Return whether this worker can use it. False is no error, and is not logged."""
        return True

    @abstractmethod
    def open(self, task_io: TaskIO) -> OperandHandle:
        """Return the handle that reads and writes. If this raises, the next transport is tried.

        A chunk's handle can also pass a single read on to the next one, by raising `NotServed`.
        """
