"""The client's side of the relay transport, which serves workers on other hosts through Dask.

It polls each worker's `Mailbox` for requests, and answers a few at a time. An operand that is read
more than once goes out in chunks, each to the first worker that asks. The first on each other
host copies it from a worker that has it, and the rest read it from their neighbour.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from distributed.protocol.serialize import to_serialize

from distgemm.core import dask_internals
from distgemm.core.dtypes import HostArray
from distgemm.core.errors import JobFailed
from distgemm.core.geometry import shape_of
from distgemm.core.regions import Region
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.transport import wire
from distgemm.transport.chunk_store import Key
from distgemm.transport.via.relay import relayed_key

_AT_ONCE = 6  # transfers, each of at most one staging buffer
_RETRY_SECONDS = 0.2
_GIVE_UP_SILENCES = 3  # a call is retried for this many times the engine's `silence_seconds`


class RelayServer:
    """Answers the requests of one job's remote workers, and calls `fail` if it cannot.

    Any thread may call `serve`, `drop` and `close`. All else runs on the client's event loop.
    """

    def __init__(self, pool: WorkerPool, job: str, fail: Callable[[BaseException], None]) -> None:
        self._pool, self._job, self._fail = pool, job, fail
        self._used = False
        self._tasks: defaultdict[str, set[asyncio.Task[None]]] = defaultdict(set)
        self._transfer_slots = asyncio.Semaphore(_AT_ONCE)
        self._hosts: dict[str, str] = {}  # by worker
        # Both by export and chunk: who may send it now, and by host the worker that holds it.
        self._chunk_locks: defaultdict[tuple[int, int], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._holders: defaultdict[tuple[int, int], dict[str, tuple[str, Any]]] = defaultdict(dict)

    def serve(self, worker: str) -> None:
        """Start polling a worker for requests."""
        profile = self._pool.membership.profiles.get(worker)
        self._used, self._hosts[worker] = True, profile.host if profile else worker
        self._on_loop(lambda: self._start(worker, self._poll(worker)))

    def drop(self, worker: str) -> None:
        """Stop polling a worker, and abandon its open requests."""
        self._on_loop(lambda: self._cancel(worker))

    def close(self) -> None:
        """Stop serving, and free the chunks that workers were sent."""

        def end() -> None:
            for worker in list(self._tasks):
                self._cancel(worker)
            self._holders.clear()

        self._on_loop(end)

    def _on_loop(self, function: Callable[[], None]) -> None:
        if self._used:
            self._pool.link.soon(function)

    def _cancel(self, worker: str) -> None:
        for task in list(self._tasks[worker]):
            task.cancel()

    def _start(self, worker: str, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks[worker].discard(task)
            if not task.cancelled() and (error := task.exception()):
                cause = f"{type(error).__name__}: {error}"
                name = self._pool.membership.name_of(worker)
                self._fail(JobFailed(f"data cannot be exchanged with {name}: {cause}"))

        task = asyncio.ensure_future(work)
        self._tasks[worker].add(task)
        task.add_done_callback(ended)

    async def _poll(self, worker: str) -> None:
        latest = -1
        while True:
            requests = await self._call(worker, "collect", job=self._job, after=latest)
            if requests is None:  # its context has closed; the driver learns that from its tasks
                return
            for latest, message in requests:
                self._start(worker, self._answer(worker, latest, *message))

    async def _answer(
        self, worker: str, request: int, verb: str, export_id: int, packed_region: Any, *rest: Any
    ) -> None:
        region = wire.unpack_region(packed_region)
        try:
            if verb == "locate":
                value = await self._locate(worker, export_id, region, *rest)
                await self._call(worker, "answer", number=request, value=value, error=None)
                return
            async with self._transfer_slots:
                data = None
                if verb == "read":
                    data = to_serialize(wire.as_bytes(await self._read(export_id, region)))
                elif taken := await self._call(worker, "take", number=request):
                    await self._in_thread(self._write, export_id, region, taken["data"])
                await self._call(worker, "answer", number=request, value=data, error=None)
        except _Refused as refusal:
            await self._call(worker, "answer", number=request, value=None, error=str(refusal))

    async def _locate(
        self, worker: str, export_id: int, region: Region, number: int, lost: str | None
    ) -> tuple[str, int, int]:
        """Return who holds a chunk on the host of `worker`, which gets it if only `lost` does.

        With that come the bytes that the client has sent for it, and those that a worker has.
        """
        async with self._chunk_locks[export_id, number]:
            holders, host = self._holders[export_id, number], self._hosts[worker]
            if host in holders and holders[host][0] != lost:
                return holders[host][0], 0, 0
            holders.pop(host, None)
            key = relayed_key(self._job, export_id, number, worker)
            # The latest holder, so that no one host has to serve all the others.
            source = next((holder for holder, _ in reversed(holders.values())), None)
            peer_bytes = sent_bytes = 0
            if source is not None:
                original = relayed_key(self._job, export_id, number, source)
                copy = {"key": key, "original": original, "holder": source}
                packed = wire.pack_region(tuple(map(range, shape_of(region))))
                peer_bytes = await self._call(worker, "copy", region=packed, **copy) or 0
            if not peer_bytes:
                sent_bytes = await self._send_chunk(worker, key, export_id, region)
            future = dask_internals.new_future(self._pool.client, key)
            sizes = {key: sent_bytes + peer_bytes}
            await dask_internals.announce_data(self._pool.client, worker, sizes)
            holders[host] = (worker, future)
            return worker, sent_bytes, peer_bytes

    async def _send_chunk(self, worker: str, key: Key, export_id: int, region: Region) -> int:
        """Give a worker a chunk to keep, and return its size."""
        async with self._transfer_slots:
            values = await self._read(export_id, region)
            form = {"shape": values.shape, "dtype": values.dtype.name}
            data = to_serialize(wire.as_bytes(values))
            await self._call(worker, "store", key=key, data=data, **form)
            return values.nbytes

    async def _read(self, export_id: int, region: Region) -> HostArray:
        def read() -> HostArray:
            with self._pool.ipc_server.using(export_id) as export:
                values = np.empty(shape_of(region), export.dtype)
                export.handle.read(region, values)
                return values

        values: HostArray = await self._in_thread(read)
        return values

    def _write(self, export_id: int, region: Region, data: HostArray) -> None:
        with self._pool.ipc_server.using(export_id) as export:
            export.write(region, data.view(export.dtype).reshape(shape_of(region)))

    @staticmethod
    async def _in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
        """Read or write an operand in a thread. An error goes to the worker as `_Refused`."""
        try:
            return await asyncio.to_thread(function, *arguments)
        except Exception as error:
            raise _Refused(f"{type(error).__name__}: {error}"[:1000]) from None

    async def _call(self, worker: str, verb: str, **arguments: Any) -> Any:
        """Call a worker's mailbox, retrying after connection errors: every verb can be repeated.

        If the worker has left meanwhile, the driver drops it, which cancels the call.
        """
        deadline = time.monotonic() + _GIVE_UP_SILENCES * self._pool.config.silence_seconds
        while True:
            try:
                return await self._pool.link.send(worker, "distgemm_relay", verb=verb, **arguments)
            except OSError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)


class _Refused(Exception):
    """The operand could not be read or written."""
