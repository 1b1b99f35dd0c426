"""Sending attempts at tasks to the workers, and collecting their outcomes."""

import asyncio
import contextlib
import itertools
import queue
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from distgemm.core import dask_internals
from distgemm.core.events import Advance, Usage
from distgemm.runtime.client.pool.link import background_task
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.messages import BEGIN
from distgemm.runtime.rpc import run_task

_FETCH_SECONDS = 0.3  # ample for a worker that answers
_FETCHES_AT_ONCE = 8  # each takes a connection to the scheduler
_WATCH_SECONDS = 3.0  # Dask has once or twice this long to report an attempt that has ended
# Dask's work on a task takes longer than a short job does, and holds the GIL when that needs it. So
# an attempt that has been sent directly is submitted only if it is still running after this time.
_HEAD_START_SECONDS = 0.1
_MOST_WAITERS = 32  # Dask's tasks, beyond which no further one gets a head start

# An attempt's number, and its progress, result or error. None says that the job is cancelled.
Outcomes: TypeAlias = queue.SimpleQueue[tuple[int, Advance | Usage | BaseException] | None]


@dataclass(eq=False)
class Attempt:
    """One run of a task on one worker."""

    task: int
    worker: str
    token: str  # of the worker's context
    payload: bytes | None  # the pickled message, or None once the worker has it
    spans: list[tuple[int, int]]  # the start and stop of each run of tiles or chunks to do
    more: bool  # whether further tasks are meant for its worker
    stuck_seconds: float  # without progress, after which its worker is given up
    number: int = field(default_factory=itertools.count().__next__)
    waiter: "asyncio.Task[None] | None" = None  # which submits it to Dask and awaits it
    fetching: bool = False  # whether its result has been asked for


class Dispatch:
    """Submits a round's attempts to Dask, and puts their outcomes into a queue.

    Each is pinned to its worker, so Dask never runs it again by itself.
    """

    def __init__(self, pool: WorkerPool, name: str, outcomes: Outcomes) -> None:
        self._pool, self._name, self._outcomes = pool, name, outcomes
        self.in_flight: dict[int, Attempt] = {}
        self._fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)

    def send(self, attempt: Attempt, head_start: bool) -> None:
        """Submit an attempt. With `head_start`, a worker on this host gets it ahead of Dask too."""
        pool, message = self._pool, (BEGIN, attempt.number, attempt.payload, attempt.spans)
        self.in_flight[attempt.number] = attempt
        pool.supervisor.add_attempt(attempt.worker, attempt.number, attempt.stuck_seconds)
        dask_keeps_up = len(pool.link.waiters) < _MOST_WAITERS
        if head_start and dask_keeps_up and pool.ipc_server.send(attempt.worker, *message):
            attempt.payload = None
        may_end_first = attempt.payload is None and not attempt.more
        if not pool.link.soon(self._submit_later if may_end_first else self._submit, attempt):
            self._outcomes.put((attempt.number, ConnectionError("the client has been closed")))

    def end(self, attempt: Attempt, succeeded: bool) -> None:
        """Stop waiting for an attempt, and ignore whatever more is heard of it."""
        self._pool.supervisor.remove_attempt(attempt.worker, attempt.number)
        del self.in_flight[attempt.number]
        if not succeeded:  # `_watch` sees to the others, so that a job ends without waking the loop
            self._pool.link.soon(self._drop, attempt)

    # Dask's client does its work on an event loop, so its futures are handled there.

    def _submit_later(self, attempt: Attempt) -> None:
        asyncio.get_running_loop().call_later(_HEAD_START_SECONDS, self._submit_if_due, attempt)

    def _submit_if_due(self, attempt: Attempt) -> None:
        if attempt.number in self.in_flight:
            self._submit(attempt)
        else:
            self._pool.link.show_work()

    def _submit(self, attempt: Attempt) -> None:
        attempt.waiter = self._pool.link.start(self._await(attempt))
        self._watch(attempt, attempt.waiter, overdue=False)

    async def _await(self, attempt: Attempt) -> None:
        task, future = attempt.task, None
        try:
            future = self._pool.client.submit(
                run_task,
                *(self._pool.engine, attempt.token, attempt.number),
                *(attempt.payload, attempt.spans, attempt.more),
                key=(self._name, task, attempt.number),
                workers=[attempt.worker],
                priority=-task,
            )
            outcome = await self._result(attempt, future)
        except (Exception, asyncio.CancelledError) as error:
            outcome = error
        if outcome is not None and attempt.number in self.in_flight:
            self._outcomes.put((attempt.number, outcome))
        if future is not None:
            future.release()

    async def _result(self, attempt: Attempt, future: Any) -> Any:
        """Return the result of the attempt's future, or None if the attempt is ended first.

        Awaiting the future would fetch it in one request with other workers' results, and then a
        silent worker would hold them all up.
        """
        while True:
            await future.exception()
            if attempt.number not in self.in_flight:
                return None
            if future.status in ("error", "cancelled"):
                return await future  # which raises
            attempt.fetching = True
            if results := await self._fetch(future.key):
                return results[future.key]
            await asyncio.sleep(_FETCH_SECONDS)  # the driver notices if the worker has gone

    async def _fetch(self, key: object) -> Any:
        """Ask the scheduler for a result. A slow request stops counting against the limit."""
        with contextlib.ExitStack() as stack:
            async with self._fetches:
                reply = background_task(dask_internals.fetch_result(self._pool.client, key))
                stack.callback(reply.cancel)
                await asyncio.wait([reply], timeout=_FETCH_SECONDS)
            return await reply

    def _watch(self, attempt: Attempt, waiter: "asyncio.Task[None]", overdue: bool) -> None:
        """Check at intervals whether an attempt has ended, and then drop it one interval later.

        Dask would wait for ever for a task whose worker dies just after telling the client.
        """
        if overdue:
            self._drop(attempt)
            return
        loop, ended = asyncio.get_running_loop(), attempt.number not in self.in_flight
        timer = loop.call_later(_WATCH_SECONDS, self._watch, attempt, waiter, ended)
        waiter.add_done_callback(lambda _: timer.cancel())

    @staticmethod
    def _drop(attempt: Attempt) -> None:
        """Cancel an attempt's waiter, which releases its future."""
        if attempt.waiter is None:
            return
        if attempt.fetching:  # Dask logs an error if the result is released meanwhile
            asyncio.get_running_loop().call_later(_FETCH_SECONDS, attempt.waiter.cancel)
        else:
            attempt.waiter.cancel()
