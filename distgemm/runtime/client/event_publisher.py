"""An engine's events on their way to two boards: its own, and the scheduler's.

A job only appends to a queue. All else happens on another thread, so no fault here can reach it.
The scheduler answers a batch with the jobs that `distgemm cancel` has named, and whether it stops.
"""

import asyncio
import concurrent.futures
import itertools
import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from distgemm.core import dask_internals
from distgemm.core.errors import ClusterLost, JobCancelled
from distgemm.core.events import Event, Reading
from distgemm.core.version import exact_version
from distgemm.monitor import server, wire
from distgemm.monitor.board import Board
from distgemm.monitor.extension import CLUSTER_STOPPED
from distgemm.runtime.client.cancellation import Cancellation
from distgemm.runtime.client.pool.worker_pool import WorkerPool

T = TypeVar("T")

_log = logging.getLogger("distgemm")

CANCELLED_BY_COMMAND = "the job was cancelled by `distgemm cancel`"
# Each batch holds the GIL for a millisecond or more, which the client's copying threads wait for.
_BATCH_SECONDS = 0.5
_BATCH_EVENTS = 250  # so that the scheduler's loop is never held for long
_MOST_UNSENT = 1024  # batches; beyond that the oldest are dropped
_ANSWER_SECONDS, _CLOSE_SECONDS, _POLL_SECONDS = 20.0, 1.0, 0.25


class EventPublisher:
    """The listener that feeds the dashboard, whose address is `url` if there is one."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._client = pool, pool.link.client
        self._board, self._lock = Board(window_seconds=math.inf), threading.Lock()
        self._queue: deque[wire.Stamped] = deque()
        self._unsent: deque[tuple[int, bytes]] = deque(maxlen=_MOST_UNSENT)
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._woken, self._closed = threading.Event(), threading.Event()
        self._deadline = math.inf
        self._lag = 0.0  # by how many seconds this host's clock is behind the scheduler's
        self._cancellations = weakref.WeakValueDictionary[str, Cancellation]()  # by job
        self.cancel_requests: Sequence[str] = ()  # the ids of open jobs, of any client
        self.url: str | None = None
        try:
            self.url = server.page_url(self._client, *self._ask(self._install()))
            self._unsent.append((next(self._numbers), wire.pack([])))  # to learn the lag first
        except Exception as error:
            _log.warning("there is no dashboard, because the scheduler refuses it: %r", error)
        self._thread = threading.Thread(target=self._run, name="distgemm-events", daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        self._queue.append((wire.now(), event))
        if not self._woken.is_set():
            self._woken.set()

    def allow_cancelling(self, job_id: str, cancellation: Cancellation) -> None:
        """Pass on to `cancellation` a request that the scheduler gets for this job."""
        self._cancellations[job_id] = cancellation

    def read_board(self, view: Callable[[Board], T]) -> T:
        """Return a `view` of the engine's own board, which has every event so far."""
        self._drain()
        self._woken.set()  # to send the new batches
        with self._lock:
            return view(self._board)

    def flush(self) -> None:
        """Wait until the scheduler has every event so far."""
        self._drain()
        self._send()

    def keep_ended_jobs(self, jobs: int) -> None:
        """Have the engine's own board keep at least so many ended jobs."""
        self._board.max_ended_jobs = max(self._board.max_ended_jobs, jobs)

    def close(self) -> None:
        self._deadline = time.monotonic() + _CLOSE_SECONDS
        self._closed.set()
        self._woken.set()
        if self._thread is not threading.current_thread():
            self._thread.join(2 * _CLOSE_SECONDS)

    def _run(self) -> None:
        closed = False
        while not closed:
            if not (self._unsent or self._has_open_jobs()):
                self._woken.wait()
            self._closed.wait(_BATCH_SECONDS)
            self._woken.clear()
            closed = self._closed.is_set()
            try:
                self._drain()
                with self._lock:
                    if self.url and not self._unsent and self._board.has_open_jobs:
                        self._unsent.append((next(self._numbers), wire.pack([])))  # for the answer
                self._send()
            except Exception:
                _log.debug("the dashboard is behind", exc_info=True)

    def _has_open_jobs(self) -> bool:
        with self._lock:
            return self._board.has_open_jobs

    def _drain(self) -> None:
        """Give the queued events to the engine's board, and pack them for the scheduler's."""
        with self._lock:
            while count := min(len(self._queue), _BATCH_EVENTS):
                taken = [self._queue.popleft() for _ in range(count)]
                batch = [(at, wire.redact_event(event)) for at, event in taken]
                for at, event in batch:
                    self._board.add_event(event, at, self._client.id)
                if self.url is not None:
                    self._unsent.append((next(self._numbers), wire.pack(batch)))
            if not self._closed.is_set():
                membership = self._pool.membership
                present = {
                    worker: Reading(name=membership.name_of(worker), device=profile.device.name)
                    for worker, profile in membership.members().items()
                }
                self._board.update_members(present, [self._client.id], wire.now())

    def _send(self) -> None:
        with self._sending:
            while self._unsent and self._client.status == "running":
                self._cancel(*self._ask(self._deliver(*(oldest := self._unsent[0]))))
                with self._lock:
                    if self._unsent[0] is oldest:
                        self._unsent.popleft()

    def _cancel(self, job_ids: Sequence[str], is_stopping: bool) -> None:
        """Cancel those of these jobs that are this engine's, and all if the cluster is stopping."""
        self.cancel_requests = job_ids
        for job_id in self.cancel_requests:
            if cancellation := self._cancellations.get(job_id):
                cancellation.request(error=JobCancelled(CANCELLED_BY_COMMAND))
        for reference in self._cancellations.valuerefs() if is_stopping else ():
            if cancellation := reference():
                cancellation.request(error=ClusterLost(CLUSTER_STOPPED))

    async def _install(self) -> Any:
        return await self._client.run_on_scheduler(server.install, client_version=exact_version())

    async def _deliver(self, number: int, batch: bytes) -> tuple[Sequence[str], bool]:
        """Send a batch. Return the ids of the jobs to cancel, and whether the cluster is stopping.

        The lag is corrected only if the time of its arrival proves that wrong. Any other correction
        would follow the delays of the network, and make times jump.
        """
        sent = wire.now()
        arrived, job_ids, is_stopping = await dask_internals.call_scheduler(
            self._client,
            "distgemm_events",
            engine=self._pool.engine,
            client=self._client.id,
            number=number,
            lag=self._lag,
            batch=batch,
        )
        self._lag = min(max(self._lag, arrived - wire.now()), arrived - sent)
        return job_ids, is_stopping

    def _ask(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of a call to the scheduler.

        It avoids the engine's `Link`, where a timeout would make the calls of jobs fail too.
        """
        try:
            loop = dask_internals.event_loop(self._client)
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        except BaseException:
            coroutine.close()
            raise
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if time.monotonic() > min(deadline, self._deadline):
                future.cancel()
                raise TimeoutError("it does not answer")
        return future.result()
