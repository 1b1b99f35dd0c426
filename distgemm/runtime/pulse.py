"""The client's watch over its workers, which renews their leases and notices the silent ones.

Dask itself takes five minutes to notice a worker that is frozen or cut off.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from distgemm.runtime.lease import PULSES
from distgemm.runtime.link import Link, begun


class Pulse:
    """`watch`, `drop` and `close` are for any thread. All else runs on the client's event loop."""

    def __init__(
        self,
        link: Link,
        silence_seconds: float,
        on_silence: Callable[[str], None],
        on_vacancy: Callable[[str], None],
    ) -> None:
        """`on_vacancy` hears of a worker that answers, but has no station any more."""
        self._link, self._seconds = link, silence_seconds / PULSES
        self._on_silence, self._on_vacancy = on_silence, on_vacancy
        self._watches: dict[str, asyncio.Task[None]] = {}

    def watch(self, worker: str) -> None:
        def begin() -> None:
            self._end(worker)
            self._watches[worker] = asyncio.ensure_future(self._watch(worker))

        self._link.soon(begin)

    def drop(self, worker: str) -> None:
        self._link.soon(self._end, worker)

    def close(self) -> None:
        self._link.soon(lambda: list(map(self._end, list(self._watches))))

    def _end(self, worker: str) -> None:
        if watch := self._watches.pop(worker, None):
            watch.cancel()
        self._link.behind_scheduler.pop(worker, None)

    async def _watch(self, worker: str) -> None:
        stamp, turns, given_up = None, 1, False  # turns since its last answer
        while self._link.client.status == "running":
            # One that comes back has its station closed, so that none of its old tasks goes on.
            message = self._link.send(worker, "distgemm_pulse", stamp=stamp, vacate=given_up)
            call = begun(message)
            try:
                while not await self._succeeds(call):
                    turns += 1
                    if turns >= PULSES and not given_up and await self._scheduler_answers():
                        self._on_silence(worker)
                        given_up = True
                    if call.done():
                        break
                else:
                    if call.result() is None:
                        self._on_vacancy(worker)
                        return
                    (stamp, lasts), turns = call.result(), 0
                    if lasts and not given_up:
                        await asyncio.sleep(self._seconds)
                        turns = 1
            finally:
                call.cancel()

    async def _scheduler_answers(self) -> bool:
        """If it does not, the silence may be its own."""
        return await self._succeeds(begun(self._link.threads()))

    async def _succeeds(self, call: "asyncio.Future[Any]") -> bool:
        """Within a turn. A failure takes a whole one too."""
        if not (await asyncio.wait([call], timeout=self._seconds))[0]:
            return False
        if call.cancelled() or call.exception():
            await asyncio.sleep(self._seconds)
            return False
        return True
