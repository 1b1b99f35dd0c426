"""Arrays whose chunks the workers hold: Residents, the parts of split K, and Dask arrays."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distgemm.backends.base import Array
from distgemm.core import dtypes
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType, HostArray
from distgemm.core.geometry import Box, Shape, shape_of
from distgemm.core.pickling import PickledOnce
from distgemm.core.regions import Region
from distgemm.transport.arrays import read_array
from distgemm.transport.base import RemoteChunk
from distgemm.transport.chunk_store import Key, as_array, check_chunk
from distgemm.transport.device_chunk import DeviceChunk, is_cupy
from distgemm.transport.handle import Fetched, Fragment, HeldChunks, OperandHandle, Origin
from distgemm.transport.replicas import ChunkId, Replica
from distgemm.transport.selection import open_chunk
from distgemm.transport.task_io import TaskIO

# In `Report.transports`: a chunk that never leaves its worker, and a copy that a worker has kept.
_LOCAL, _REPLICA = "local", "replica"


@dataclass(frozen=True, eq=False)
class WorkerChunksRef(PickledOnce):
    """An input whose chunks are Dask's data on the workers, and which worker has each."""

    name: str
    chunks: Chunks
    dtype: DType
    workers: tuple[str, ...]
    holders: HostArray  # by chunk: the index in `workers` of the one that had it last
    of_dask: bool = False  # whether the keys are a Dask array's
    transposed: bool = False
    names: tuple[str, ...] = ()  # parallel to `workers`; replaces `name` after a recomputation
    is_resident: bool = False  # whether workers keep replicas of what they fetch

    @cached_property
    def form(self) -> Hashable | None:
        """None if it is not a Resident's, or if some of its chunks have been recomputed."""
        if not self.is_resident or any(name != self.name for name in self.names):
            return None
        return self.chunks, self.dtype, self.transposed, self.workers, self.holders.tobytes()

    @property
    def replay_name(self) -> str:
        return self.name

    def chunk_id(self, number: int) -> ChunkId | None:
        return ChunkId(self.name, number) if self.is_resident else None

    def holder(self, number: int) -> str:
        return self.workers[int(self.holders.item(number))]

    def key(self, number: int) -> Key:
        at = self.holders.item(number)
        name = self.names[at] if self.names else self.name
        if self.of_dask:
            return (name, *self.chunks.position(number))
        return chunk_key(name, number, self.workers[at])

    def bytes_by_holder(self, box: Box) -> Iterator[tuple[str, int]]:
        """Yield, for each chunk that `box` meets, its worker and the bytes of the overlap."""
        for number, outer, _ in self.chunks.intersections(box):
            yield self.holder(number), math.prod(shape_of(outer)) * self.dtype.itemsize

    def open(self, task_io: TaskIO) -> OperandHandle:
        return _WorkerChunksHandle(self, task_io)


def chunk_key(name: str, number: int, maker: str) -> Key:
    """Return the Dask key of a chunk that the worker `maker` has computed.

    A chunk that is recomputed after a loss so gets a new key, which no late message can free.
    """
    return (name, number, maker)


class _WorkerChunksHandle(OperandHandle):
    """Reads this worker's chunks and replicas in place, and the others by the fastest transport.

    A local chunk is looked up at each use, since holding on to it would keep Dask from spilling it.
    """

    def __init__(self, ref: WorkerChunksRef, task_io: TaskIO) -> None:
        self._ref, self._task_io, self.held = ref, task_io, HeldChunks(ref.chunks, ref.dtype)
        self._remote: dict[int, _OtherWorkersChunk] = {}
        # CuPy reuses a bare array's memory as soon as Dask spills it, even while it is read.
        self._in_use: dict[int, Array] = {}
        self._used_keys: set[Key] = set()

    def fragments(self, region: Region) -> Iterator[Fragment]:
        for number, outer, inner in self._ref.chunks.intersections(region):
            if (array := self._local(number, inner)) is None:
                yield Fragment(outer, None, inner, self._remote[number])
            else:
                origin = Origin(number, self._ref.holder(number), inner, array)
                yield Fragment(outer, array, inner, origin=origin)

    def read(self, region: Region, target: HostArray) -> None:
        self._ref.chunks.read(region, target, self._read_chunk)

    def close(self) -> None:
        self._in_use.clear()
        self._task_io.chunk_store.used(self._used_keys)
        for remote in self._remote.values():
            remote.handle.close()

    def _read_chunk(self, number: int, region: Region, target: HostArray) -> None:
        if (array := self._local(number, region)) is not None:
            read_array(array, region, target)
        else:
            self._remote[number].handle.read(region, target)

    def _local(self, number: int, region: Region) -> Array:
        """Return an array on this worker with a region of a chunk, or None and open `_remote`."""
        ref, task_io, key = self._ref, self._task_io, self._ref.key(number)
        store, chunk_id = task_io.chunk_store, ref.chunk_id(number)
        array = chunk_id and store.replicas.find(chunk_id, key, region, task_io.job)
        if array is not None:
            task_io.record(_REPLICA)
        if array is not None or number in self._remote:
            return array
        value, box = store.find(key, task_io.stop), ref.chunks.box(number)
        if value is None:
            chunk = RemoteChunk(key, shape_of(box), ref.holder(number), ref.dtype, chunk_id)
            remote = _OtherWorkersChunk(chunk, task_io, not ref.of_dask)
            if self._remote.setdefault(number, remote) is not remote:  # another thread was first
                remote.handle.close()
            return None
        if not self._used_keys:
            task_io.record(_LOCAL)
        self._used_keys.add(key)
        if is_cupy(value):
            self._in_use[number] = value
        return _checked(key, value, box, ref.dtype)


class _OtherWorkersChunk:
    """An open chunk that this worker does not hold."""

    def __init__(self, chunk: RemoteChunk, task_io: TaskIO, is_on_device: bool) -> None:
        self._chunk, self._task_io, self._is_on_device = chunk, task_io, is_on_device
        self.handle, self._may_have_room = open_chunk(chunk, task_io), True

    @property
    def is_near(self) -> bool:
        holder = self._is_on_device and self._task_io.neighbours.get(self._chunk.holder)
        return bool(holder and (holder.path is None or holder.path.bytes_per_second))

    def fetch(self, region: Region) -> Fetched | None:
        return self.handle.fetch(region)

    def replica(self) -> Replica | None:
        (key, shape, _, dtype, chunk_id), task_io = self._chunk, self._task_io
        if chunk_id is None or not self._may_have_room:
            return None
        replica = task_io.chunk_store.replicas.to_fill(chunk_id, key, shape, dtype, task_io.job)
        self._may_have_room = replica is not None
        return replica


class GivenChunks(OperandHandle):
    """Those chunks of a Dask array that a task got as its arguments. It is its own ref."""

    transposed = False

    def __init__(self, name: str, chunks: Chunks, dtype: DType, given: Mapping[int, Any]) -> None:
        self._chunks = chunks
        self._arrays = {
            number: _checked((name, *chunks.position(number)), value, chunks.box(number), dtype)
            for number, value in given.items()
        }

    def open(self, task_io: object = None) -> OperandHandle:
        return self

    def fragments(self, region: Region) -> Iterator[Fragment]:
        for number, outer, inner in self._chunks.intersections(region):
            yield Fragment(outer, self._arrays[number], inner)

    def read(self, region: Region, target: HostArray) -> None:
        self._chunks.read(region, target, lambda n, *rest: read_array(self._arrays[n], *rest))


def _checked(key: Key, value: Any, box: Box, dtype: DType) -> Array:
    """Return a chunk's array in native byte order. Raises unless it has this shape and type."""
    array = as_array(value)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    check_chunk(key, array.shape, native, shape_of(box), dtype)
    if native == array.dtype:
        return array
    return np.asarray(array, dtypes.supported("a chunk", native))


@dataclass(frozen=True)
class KeptChunksRef:
    """A result whose chunks stay on the devices that compute them."""

    name: str
    chunks: Chunks
    transposed: bool = False

    @property
    def form(self) -> Hashable:
        return self.chunks, self.transposed

    @property
    def replay_name(self) -> str:
        return self.name

    def open(self, task_io: TaskIO) -> OperandHandle:
        task_io.record(_LOCAL)
        return _KeptChunksHandle(self, task_io)


class _KeptChunksHandle(OperandHandle):
    def __init__(self, ref: KeptChunksRef, task_io: TaskIO) -> None:
        self._ref, self._task_io = ref, task_io
        self._uncommitted: dict[Box, DeviceChunk] = {}

    def read(self, region: Region, target: HostArray) -> None:
        raise AssertionError("a result is not read")

    def allocate_chunk(self, box: Box, dtype: DType, strides: Shape) -> Array:
        chunk_store, shape = self._task_io.chunk_store, shape_of(box)
        nbytes = shape[0] * strides[0] if shape else dtype.itemsize  # with the last row's padding
        buffer = self._allocate(nbytes)
        self._uncommitted[box] = DeviceChunk(chunk_store.backend, buffer, shape, dtype, strides)
        return self._uncommitted[box].array

    def commit_chunk(self, box: Box) -> None:
        ref, chunk_store = self._ref, self._task_io.chunk_store
        key = chunk_key(ref.name, ref.chunks.number(box), chunk_store.address)
        self._keep(key, self._uncommitted.pop(box))

    def close(self) -> None:
        self._uncommitted.clear()

    def _allocate(self, nbytes: int) -> Array:
        chunk_store = self._task_io.chunk_store
        return chunk_store.allocating(lambda: chunk_store.backend.allocate_resident(nbytes))

    def _keep(self, key: Key, chunk: DeviceChunk) -> None:
        self._task_io.chunk_store.keep(key, chunk, self._task_io.stop)


class ReplayedChunksHandle(_KeptChunksHandle):
    """The kept result of a replay, which does not wake Dask.

    It spills nothing to make room, since chunks that the client has dropped may not be free yet.
    """

    def _allocate(self, nbytes: int) -> Array:
        return self._task_io.chunk_store.backend.allocate_resident(nbytes)

    def _keep(self, key: Key, chunk: DeviceChunk) -> None:
        self._task_io.chunk_store.keep_quietly(key, chunk)


@dataclass(frozen=True)
class ReplicasRef:
    """A result that is the worker's replicas of a Resident."""

    resident: WorkerChunksRef
    transposed: bool = False

    def open(self, task_io: TaskIO) -> OperandHandle:
        return _ReplicasHandle(self.resident, task_io)


class _ReplicasHandle(OperandHandle):
    def __init__(self, ref: WorkerChunksRef, task_io: TaskIO) -> None:
        self._ref, self._task_io = ref, task_io
        self._unfilled: dict[Box, Replica] = {}

    def read(self, region: Region, target: HostArray) -> None:
        raise AssertionError("a result is not read")

    def allocate_chunk(self, box: Box, dtype: DType, strides: Shape) -> Array:
        ref, number, store = self._ref, self._ref.chunks.number(box), self._task_io.chunk_store
        form = (ref.key(number), shape_of(box), dtype)
        replica = store.replicas.to_fill(ChunkId(ref.name, number), *form, self._task_io.job)
        if replica is None:
            raise MemoryError("there is no room for a replica")
        self._unfilled[box] = replica
        return replica.chunk.array

    def commit_chunk(self, box: Box) -> None:
        self._unfilled.pop(box).fill(tuple(map(range, shape_of(box))), None)

    def close(self) -> None:
        self._unfilled.clear()
