"""Making the client the owner, in Dask, of the chunks that its tasks have left on the workers.

A task puts a chunk into its worker's data, and the client then *claims* it from the scheduler. From
there on it is like scattered data: the scheduler counts it, and frees it when its future is
released or its client goes. That costs more than a short job does. So a claim waits a moment, and a
worker of the client's host is told directly to free the chunks that are dropped before then.
"""

import asyncio
import itertools
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from distributed import Future

from distgemm.core import dask_internals
from distgemm.runtime.client.pool.link import Link
from distgemm.runtime.client.resident.chunk_refs import Claim
from distgemm.runtime.messages import FREE
from distgemm.transport.chunk_store import Key
from distgemm.transport.ipc_server import IpcServer

_WAIT_SECONDS = 0.05  # a claim waits once or twice this long
_MOST_TAKEN = 200  # keys, which fit into a replay's message


class _Waiting(NamedTuple):
    """A `Claim` that the scheduler has not been told of. It does not keep that alive."""

    worker: str
    token: str  # of the worker's context that has the chunks
    sizes: Mapping[Key, int]
    futures: dict[Key, Future[Any]]  # the claim's
    since: float

    def with_futures(self, client: Any) -> tuple[str, Mapping[Key, int]]:
        """Give the claim its futures, and return what the scheduler is to be told."""
        self.futures.update((key, dask_internals.new_future(client, key)) for key in self.sizes)
        return self.worker, self.sizes


class Claims:
    """Makes an engine's claims. Any thread may call `add`."""

    def __init__(self, link: Link, ipc_server: IpcServer) -> None:
        self._link, self._ipc_server, self._pid = link, ipc_server, os.getpid()
        # Whoever pops an entry sees to it. A lock would not do, since finalizers pop too.
        self._waiting: dict[int, _Waiting] = {}
        self._dropped: dict[int, _Waiting] = {}  # whose workers have not been told yet
        self._holds_dropped_until = 0.0
        self._numbers, self._is_due_to_run = itertools.count(), False

    def add(self, claim: Claim, worker: str, token: str, sizes: Mapping[Key, int]) -> None:
        """Have a claim keep chunks, of so many bytes each, that a worker's context has made."""
        number = next(self._numbers)
        self._put(number, _Waiting(worker, token, sizes, claim.futures, time.monotonic()))
        weakref.finalize(claim, self._free, number).atexit = False

    def hold_dropped(self) -> None:
        """Have the chunks that are dropped in the next moment wait for a replay to take them along.

        A message of their own would set Dask to work just when that replay needs the worker's GIL.
        """
        self._holds_dropped_until = time.monotonic() + _WAIT_SECONDS

    def take_dropped(self, token: str) -> list[Key]:
        """Return chunks of a worker's context that are to be freed, for a replay to take along."""
        keys: list[Key] = []
        for number, dropped in self._dropped.copy().items():
            fits = len(keys) + len(dropped.sizes) <= _MOST_TAKEN
            if dropped.token == token and fits and self._dropped.pop(number, None) is not None:
                keys += dropped.sizes
        return keys

    def free_dropped(self) -> None:
        """Tell the workers now to free the chunks that have been dropped."""
        for number in self._dropped.copy():
            if (dropped := self._dropped.pop(number, None)) is not None:
                self._send_free(number, dropped)

    def hasten(self) -> None:
        """Have the scheduler told now of all that waits, without waiting for that."""
        self._link.soon(lambda: self._link.start(self.announce_all()))

    async def announce_all(self) -> None:
        await self._announce(self._waiting.copy())

    def _put(self, number: int, waiting: _Waiting) -> None:
        self._waiting[number] = waiting
        self._run_soon()

    def _run_soon(self) -> None:
        if not self._is_due_to_run:
            self._is_due_to_run = True
            self._link.soon(self._run_later)

    def _free(self, number: int) -> None:
        """Free the chunks of a dropped claim, unless their futures have taken that over."""
        if os.getpid() != self._pid or (waiting := self._waiting.pop(number, None)) is None:
            return
        if time.monotonic() < self._holds_dropped_until:
            self._dropped[number] = waiting
            self._run_soon()
        else:
            self._send_free(number, waiting)

    def _send_free(self, number: int, dropped: _Waiting) -> None:
        if not self._ipc_server.send(dropped.worker, FREE, dropped.token, list(dropped.sizes)):
            self._put(number, dropped)  # to be claimed, and released at once
            self.hasten()

    def _run_later(self) -> None:
        asyncio.get_running_loop().call_later(_WAIT_SECONDS, self._run)

    def _run(self) -> None:
        self._is_due_to_run = False
        self.free_dropped()
        waiting, latest = self._waiting.copy(), time.monotonic() - _WAIT_SECONDS
        if due := [number for number, x in waiting.items() if x.since <= latest]:
            self._link.start(self._announce(due))
        if len(due) < len(waiting):
            self._run_soon()

    async def _announce(self, numbers: Iterable[int]) -> None:
        """Tell the scheduler of these claims. The futures of a worker that has left are lost."""
        client, by_worker = self._link.client, dict[str, dict[Key, int]]()
        if client.status != "running":
            return
        taken = [x for number in numbers if (x := self._waiting.pop(number, None))]
        for worker, sizes in (x.with_futures(client) for x in taken):
            by_worker.setdefault(worker, {}).update(sizes)
        try:
            await asyncio.gather(
                *(dask_internals.announce_data(client, *item) for item in by_worker.items())
            )
        finally:
            taken.clear()  # Dask's error would keep the futures in a cycle with this frame
