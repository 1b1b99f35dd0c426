"""The chunks that a worker holds as Dask's data, and its requests for those of other workers.

Only the event loop touches the worker's data, as in Dask itself. Regions travel over Dask's own
connections, and so by its protocol and under its encryption.
"""

import asyncio
import concurrent.futures
import math
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from distributed.protocol.serialize import to_serialize

from distgemm.backends.base import Array, Backend
from distgemm.core import dask_internals, dtypes
from distgemm.core.dtypes import DType
from distgemm.core.errors import ChunksLost, JobCancelled, JobFailed
from distgemm.core.geometry import Shape, shape_of
from distgemm.core.regions import Region
from distgemm.transport import wire
from distgemm.transport.arrays import cut_out_on_gpu, read_array, to_cupy
from distgemm.transport.device_chunk import DeviceChunk, is_cupy
from distgemm.transport.replicas import ReplicaStore, drop_any

T = TypeVar("T")
Key: TypeAlias = tuple[Any, ...]

_STOP_SECONDS = 0.1  # how often a waiting thread checks whether its task has been stopped
_ASK_SCHEDULER_SECONDS = 1.0  # how often, while a holder is silent
_MOST_TRIES = 5
_MOST_USED = 1024  # used keys that Dask has not yet been told of


class ChunkStore:
    """Lets a task's threads find, store and fetch chunks. A wait ends when its `stop` is set."""

    def __init__(self, worker: Any, backend: Backend, silence_seconds: float) -> None:
        """A holder that is silent for longer than its client would wait counts as lost."""
        self._most_polls = math.ceil(silence_seconds / _ASK_SCHEDULER_SECONDS) + 1
        self.address: str = worker.address
        self.backend = backend
        self.replicas = ReplicaStore(backend, dask_internals.memory_limit_bytes(worker))
        self.sends_device_memory = backend.is_gpu and self.address.startswith("ucx")
        self.make_room: list[Callable[[], bool]] = []  # each frees some memory, if it can
        self._worker, self._loop = worker, dask_internals.event_loop(worker)
        self._storing: concurrent.futures.Future[None] | None = None
        self._used: deque[Key] = deque(maxlen=_MOST_USED)
        # The chunks that are not spilled, to find them without the event loop, one turn of which
        # can take longer than a step.
        self._unspilled: weakref.WeakValueDictionary[Key, DeviceChunk] = (
            weakref.WeakValueDictionary()
        )

    def find(self, key: Key, stop: threading.Event) -> Any:
        """Return a chunk, unspilling it if need be, or None if it is not on this worker."""
        value = self._unspilled.get(key)
        if value is None:
            value = self._wait(_look_up(self._worker, key), stop)
        if isinstance(value, DeviceChunk):
            self._unspilled[key] = value
        return value

    def find_unspilled(self, key: Key) -> Array:
        """Return the array of a chunk that can be had without waiting, or else None."""
        chunk = self._unspilled.get(key)
        return None if chunk is None else chunk.array

    def used(self, keys: Collection[Key]) -> None:
        """Note that chunks were used, so that Dask spills them last.

        Dask is told only before it next has to spill. Waking it now would delay a job's end.
        """
        self._used.extend(keys)

    def keep(self, key: Key, chunk: DeviceChunk, stop: threading.Event) -> None:
        """Add a chunk to the worker's data. The scheduler learns of it at the client's claim."""
        self._unspilled[key] = chunk
        stored: concurrent.futures.Future[None] = concurrent.futures.Future()

        def add() -> None:
            try:
                self._add(key, chunk)
            finally:
                stored.set_result(None)

        self._loop.call_soon_threadsafe(add)  # so it runs before any request for the chunk
        previous, self._storing = self._storing, stored
        if previous and not previous.done():  # storing may spill others, and must then slow the job
            self._finish(previous, stop)

    def keep_quietly(self, key: Key, chunk: DeviceChunk) -> None:
        """Do as `keep`, but leave Dask's work on the chunk until `wake` or its next message."""
        self._unspilled[key] = chunk
        dask_internals.call_when_awake(self._loop, partial(self._add, key, chunk))

    def wake(self) -> None:
        """Have Dask take in the chunks that were kept quietly."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: None)

    def allocating(self, allocate: Callable[[], T]) -> T:
        """Return `allocate()`. On a full device, free what costs least to have again, and retry.

        That is CuPy's cache, replicas, whatever `make_room` frees, and last the chunks, which are
        spilled.
        """
        ways = (self._empty_cupy_pool, drop_any, *self.make_room, self._spill_one)
        blocks_before = self.backend.allocator.blocks_created
        while True:
            try:
                allocated = allocate()
            except MemoryError:
                if not any(way() for way in ways):
                    raise
            else:
                if self.backend.allocator.blocks_created != blocks_before:  # asking takes time
                    self.replicas.trim()
                return allocated

    def fetch(
        self,
        key: Key,
        holder: str,
        regions: Sequence[Region],
        on_device: bool,
        stop: threading.Event,
    ) -> list[tuple[str, dict[str, Any]]]:
        """Ask another worker for regions of a chunk, all at once, and return its `serve_chunk`s.

        Each comes with the worker that had it: `holder`, unless Dask has moved the chunk.
        """

        async def fetch_all() -> list[tuple[str, dict[str, Any]]]:
            tasks = [asyncio.ensure_future(self._fetch(key, holder, x, on_device)) for x in regions]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return self._wait(fetch_all(), stop)

    async def copy(self, key: Key, original: Key, holder: str, region: list[Any]) -> int:
        """Keep a region of another worker's chunk under `key`. Returns its size, or 0 if lost."""
        wanted = wire.unpack_region(region)
        try:
            _, reply = await self._fetch(original, holder, wanted, on_device=False)
        except ChunksLost:
            return 0
        values = reply["data"].view(reply["dtype"]).reshape(shape_of(wanted))
        dask_internals.put_data(self._worker, key, dtypes.for_dask(values))
        return int(values.nbytes)

    def free(self, keys: list[Key]) -> None:
        """Free chunks that the client has not claimed."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(dask_internals.free_data, self._worker, keys)

    def drop(self, owner: str) -> None:
        """Free the chunks of a job or engine, whether or not the client has claimed them."""

        def free() -> None:
            known = dask_internals.known_keys(self._worker)
            keys = [k for k in known if isinstance(k, tuple) and is_chunk_of(str(k[0]), owner)]
            dask_internals.free_data(self._worker, keys)

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(free)

    def _add(self, key: Key, chunk: DeviceChunk) -> None:
        self._touch()
        dask_internals.put_data(self._worker, key, chunk)

    def _touch(self) -> None:
        """Look the used chunks up, since Dask spills the least recently used first."""
        for key in [self._used.popleft() for _ in range(len(self._used))]:
            if key in self._unspilled and key in dask_internals.known_keys(self._worker):
                dask_internals.get_data(self._worker, key)

    def _empty_cupy_pool(self) -> bool:
        """Free what Dask's tasks have left cached in CuPy's pool. Returns whether there was any."""
        if not self.backend.is_gpu:
            return False
        import cupy

        pool = cupy.get_default_memory_pool()
        before = pool.total_bytes()
        pool.free_all_blocks()
        return bool(pool.total_bytes() < before)

    def _spill_one(self) -> bool:
        return self._wait(self._spill(), threading.Event())

    async def _spill(self) -> bool:
        """Move one chunk off the device. Returns False if there is none to move."""
        self._touch()
        return dask_internals.spill_from_device(self._worker)

    async def _fetch(
        self, key: Key, holder: str, region: Region, on_device: bool
    ) -> tuple[str, dict[str, Any]]:
        """Ask `holder`, and then any other worker that the scheduler names for the chunk."""
        packed, silences, faults = wire.pack_region(region), Counter[str](), dict[str, str]()
        for _ in range(_MOST_TRIES):
            request = asyncio.ensure_future(
                dask_internals.call_worker(
                    self._worker, holder, "distgemm_chunk", key=key, region=packed, on_gpu=on_device
                )
            )
            try:
                # Dask tries for half a minute to connect to a worker that has died.
                while not (await asyncio.wait([request], timeout=_ASK_SCHEDULER_SECONDS))[0]:
                    silences[holder] += 1
                    if silences[holder] > self._most_polls or holder not in await self._holders(
                        key
                    ):
                        break
                else:
                    if "fault" in (reply := request.result()):
                        faults[holder] = reply["fault"]
                    elif reply:
                        return holder, reply
            except OSError:
                await asyncio.sleep(_STOP_SECONDS)
            finally:
                request.cancel()
            listed = (w for w in await self._holders(key) if w not in faults)
            holders = [w for w in listed if silences[w] <= self._most_polls]
            if not holders:
                break
            holder = holder if holder in holders else holders[0]
        raise _lost(key, holder, faults)

    async def _holders(self, key: Key) -> list[str]:
        return list((await dask_internals.who_has(self._worker, [key]))[key])

    def _wait(self, work: Coroutine[Any, Any, T], stop: threading.Event) -> T:
        """Run a coroutine on the worker's event loop, and wait for its result."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return self._finish(future, stop)
        finally:
            future.cancel()

    def _finish(self, future: concurrent.futures.Future[T], stop: threading.Event) -> T:
        while not concurrent.futures.wait([future], _STOP_SECONDS).done:
            if stop.is_set() or not self._loop.is_running():
                raise JobCancelled("the job has stopped")
        return future.result()


def _lost(key: Key, holder: str, faults: dict[str, str]) -> ChunksLost:
    error = ChunksLost(f"a chunk of {key[0]} was lost with the worker {holder}")
    error.broken_holders = tuple(faults.items())
    return error


def chunk_name(kind: str, owner: str) -> str:
    """Return the first part of the keys of a job's or engine's chunks. Dask displays `kind`."""
    return f"distgemm_{kind}-{owner}"


def is_chunk_of(name: str, owner: str) -> bool:
    return name.startswith("distgemm_") and owner in name


def as_array(value: Any) -> Array:
    """Return the array in a value of Dask's data: a `DeviceChunk`, or a Dask array's chunk."""
    if isinstance(value, DeviceChunk):
        return value.array
    if is_cupy(value):
        import cupy

        cupy.cuda.get_current_stream().synchronize()  # Dask does not wait for a task's kernels
        return value.view(dtypes.as_stored(value.dtype))  # Dask alone sends bfloat16 as voids
    if isinstance(value, np.ma.MaskedArray) or not isinstance(
        value, np.ndarray | np.generic | int | float | complex
    ):
        raise JobFailed(f"a chunk is a {type(value).__name__}; use chunks of NumPy or CuPy")
    array = np.asarray(value)
    return array.view(dtypes.as_stored(array.dtype))


def check_chunk(key: Key, shape: Shape, dtype: Any, declared: Shape, wanted: DType) -> None:
    """Raise unless a chunk has the shape and type that its array declares. Dask does not check.

    `dtype` may be the name of a type.
    """
    if wanted != dtype or declared != shape:
        raise JobFailed(
            f"the chunk {key} is {shape} {dtype}, but its array declares {declared} "
            f"{wanted}; correct the chunks and dtype of that array"
        )


async def serve_chunk(worker: Any, key: Key, region: list[Any], on_gpu: bool) -> dict[str, Any]:
    """Answer another worker's `fetch`, with bytes on the host or `on_gpu`.

    The answer is empty if the chunk is not here.
    """
    value = await _look_up(worker, key)
    if value is None:
        return {}

    def cut_out() -> dict[str, Any]:
        array, wanted = as_array(value), wire.unpack_region(region)
        if on_gpu and is_cupy(array):
            values = cut_out_on_gpu(array, wanted)
        else:
            values = np.empty(shape_of(wanted), dtypes.supported("a chunk", array.dtype))
            read_array(array, wanted, values)
            values = to_cupy(values) if on_gpu else values
        data = to_serialize(wire.as_bytes(values))
        return {"data": data, "shape": array.shape, "dtype": str(values.dtype)}

    return await asyncio.to_thread(cut_out)


async def _look_up(worker: Any, key: Key) -> Any:
    return dask_internals.get_data(worker, key)
