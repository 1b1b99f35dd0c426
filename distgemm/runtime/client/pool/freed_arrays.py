"""Telling workers which Residents have been freed, so that they drop their replicas of those.

A loop frees Residents faster than Dask makes calls, and a call for each would take a connection of
its own and starve the heartbeats. So each worker has one call at a time, with all names so far.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from distgemm.runtime.client.pool.link import Link, background_task

_PAUSE_SECONDS, _ANSWER_SECONDS = 0.05, 30.0


class FreedArrays:
    """Sends the names without waiting. A worker that misses one drops it when it needs room."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # For each worker that is being told, the names that wait. Only the event loop uses it.
        self._unsent: dict[str, list[str]] = {}

    def add(self, array: str, workers: Iterable[str]) -> None:
        """Have these workers told of an array. Any thread, and any finalizer, may call this."""
        if workers := list(workers):
            self._link.soon(self._add, array, workers)

    def _add(self, array: str, workers: list[str]) -> None:
        for worker in workers:
            if worker not in self._unsent:
                background_task(self._tell(worker))
            self._unsent.setdefault(worker, []).append(array)

    async def _tell(self, worker: str) -> None:
        while arrays := self._unsent[worker]:
            self._unsent[worker] = []
            with contextlib.suppress(Exception):
                call = self._link.send(worker, "distgemm_drop_replicas", arrays=arrays)
                await asyncio.wait_for(call, _ANSWER_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)
        del self._unsent[worker]
