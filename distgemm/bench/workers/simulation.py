"""Simulated workers, on which the client's real code runs a round in simulated time.

The driver, the dispatch with its coroutines, the supervisor's accounts, the report and the
dashboard's board are real. Dask's client and the workers are not, so no data moves.
"""

import asyncio
import heapq
import itertools
import math
import queue
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from distgemm.backends.base import Device
from distgemm.core import events
from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType
from distgemm.core.events import Event, Usage
from distgemm.core.geometry import Shape, ceil_div
from distgemm.monitor.board import Board
from distgemm.monitor.report import ReportBuilder
from distgemm.planning import tile_layouts
from distgemm.planning.hardware import Hardware
from distgemm.planning.plan import Plan
from distgemm.runtime.client.cancellation import Cancellation
from distgemm.runtime.client.clock import Clock
from distgemm.runtime.client.driver import Driver
from distgemm.runtime.client.pool.config import EngineConfig
from distgemm.runtime.client.pool.link import Link
from distgemm.runtime.client.pool.membership import Membership
from distgemm.runtime.client.pool.supervisor import Supervisor
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.client.resident.budget import Budget
from distgemm.runtime.client.rounds import Round, product_round
from distgemm.runtime.messages import Profile
from distgemm.transport.base import OperandRef
from distgemm.transport.ipc_server import IpcServer
from distgemm.transport.worker_chunks import KeptChunksRef, WorkerChunksRef

T = TypeVar("T")

_JOB = "simulated"
_SILENCE_SECONDS, _WAIT_SECONDS = 25.0, 120.0  # an engine's defaults
_LOOP_TURNS = 3  # in which an attempt that has been sent reaches `submit`
_USAGE = Usage(0.0, 0, 0, 0, 0)


def resident(shape: Shape, dtype: DType, holders: Sequence[str]) -> WorkerChunksRef:
    """Return a matrix in equal slabs of rows, one on each of the `holders`."""
    chunks = Chunks.regular(shape, (ceil_div(shape[0], len(holders)), shape[1]))
    return WorkerChunksRef("resident", chunks, dtype, tuple(holders), np.arange(chunks.count))


def round_of(plan: Plan, task_seconds: float, held: Sequence[OperandRef | None] = ()) -> Round:
    """Return a plan's round of products, whose first inputs are `held` on workers unless None."""
    sinks = [KeptChunksRef("out", part.tiling) for part in plan.parts]
    pairs = itertools.zip_longest(plan.op.inputs, held)
    absent = KeptChunksRef("in", Chunks((), ()))  # stands for any input that no worker holds
    sources = tuple(ref or absent for _, ref in pairs)
    round_ = product_round(plan, _JOB, [sources] * len(sinks), sinks)
    return replace(round_, task_seconds=task_seconds)


class Simulation(Clock):
    """A cluster for one round. `hosts` has each worker's host.

    A worker does one task at a time, in `seconds(worker, task)`, which may be infinite.
    """

    def __init__(
        self, hardware: Hardware, hosts: Mapping[str, str], seconds: Callable[[str, int], float]
    ) -> None:
        self.events: list[Event] = []
        self._seconds, self._now, self._serials = seconds, 0.0, itertools.count()
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []  # a heap, by time
        self._free_at = dict.fromkeys(hosts, 0.0)
        self._loop = asyncio.new_event_loop()
        self._pool = _Pool(_Client(self._submit), self._loop, hardware, hosts)
        self._report, self._board = ReportBuilder(), Board()

    def lose(self, worker: str, at: float) -> None:
        """Have a worker leave the cluster at that time."""
        self._schedule(at, lambda: self._pool.membership.remove(worker))

    def run(self, plan: Plan, round_: Round, preferred: Sequence[str] = ()) -> None:
        """Run the round of a plan to its end. This can be called once."""
        summary = (_JOB, None, plan.op.name, plan.hardware.backend, plan.precision)
        try:
            self._emit(events.JobSubmitted(*summary, (), tile_layouts.of_plan(plan), None))
            self._emit(events.JobStarted(*summary, plan.tasks, plan.op.flops))
            driver = Driver(self._pool, _JOB, round_, self._emit, lambda: None, self)
            driver.run(preferred, Cancellation())
            self._emit(events.JobEnded(_JOB, "done", self._now))
        finally:
            for waiter in self._pool.link.waiters:
                waiter.cancel()
            self._run_loop()
            self._loop.close()
            self._pool.ipc_server.close()

    def now(self) -> float:
        return self._now

    def wait(self, items: "queue.SimpleQueue[T]", seconds: float) -> T:
        """Let up to `seconds` of simulated time pass, until there is an item."""
        deadline = self._now + seconds
        self._run_loop()
        while items.empty() and self._agenda and self._agenda[0][0] <= deadline:
            self._now, _, action = heapq.heappop(self._agenda)
            action()
        if items.empty():
            self._now = deadline
        return items.get_nowait()

    def _emit(self, event: Event) -> None:
        self.events.append(event)
        self._report(event)
        self._board.add_event(event, self._now, "client")

    def _run_loop(self) -> None:
        """Run the dispatch's coroutines, on this thread."""
        self._loop.run_until_complete(_turns())

    def _schedule(self, at: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (at, next(self._serials), action))

    def _submit(self, worker: str, task: int, attempt: int) -> "_Future":
        future, pool = _Future(self._loop.create_future()), self._pool

        def finish() -> None:
            if pool.membership.is_member(worker):
                pool.supervisor.stuck_seconds(worker)  # as for a heartbeat
                pool.ipc_server.dispatch(_JOB, "done", attempt, list(vars(_USAGE).values()))
                if not future.ended.cancelled():
                    future.ended.set_result(None)

        end = max(self._now, self._free_at[worker]) + self._seconds(worker, task)
        self._free_at[worker] = end
        if end < math.inf:
            self._schedule(end, finish)
        return future


async def _turns() -> None:
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)


@dataclass
class _Future:
    """Stands for Dask's future of a task whose worker reports ahead of Dask."""

    ended: "asyncio.Future[None]"

    async def exception(self) -> None:
        await self.ended

    def release(self) -> None:
        pass


@dataclass
class _Client:
    """Stands for Dask's client, and passes each attempt's worker, task and number on."""

    on_attempt: Callable[[str, int, int], _Future]

    def submit(self, *_: Any, key: tuple[str, int, int], workers: list[str], **__: Any) -> _Future:
        return self.on_attempt(workers[0], *key[1:])


class _Link(Link):
    """A link to workers that answer every call at once."""

    def __init__(self, client: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(client, _JOB, _WAIT_SECONDS)
        self._loop = loop

    def soon(self, function: Callable[..., object], *arguments: Any) -> bool:
        self._loop.call_soon(function, *arguments)
        return True

    def run(self, function: Any, workers: Collection[str], *_: Any, **__: Any) -> dict[str, Any]:
        return dict.fromkeys(workers)


class _Pool(WorkerPool):
    """A pool whose members are given, and which never asks a scheduler."""

    def __init__(
        self,
        client: Any,
        loop: asyncio.AbstractEventLoop,
        hardware: Hardware,
        hosts: Mapping[str, str],
    ) -> None:
        backend, memory = hardware.backend, hardware.memory_bytes
        self.config = EngineConfig(
            backend, None, memory, None, _WAIT_SECONDS, _SILENCE_SECONDS, monitored=True
        )
        self.client, self.dedicated, self.engine = client, False, _JOB
        self.link, self.ipc_server = _Link(client, loop), IpcServer()
        self.budget, self.membership = Budget(memory), Membership(backend)
        self.supervisor = Supervisor(
            self.config, self.dedicated, self.link, self.ipc_server, self.membership
        )
        self.membership.profiles = {
            worker: Profile(
                token=worker,
                device=Device(hardware.device, worker, 2 * memory, 2 * memory),
                capabilities=hardware.capabilities,
                rates=hardware.rates,
                reaches_client=True,
                dask_limit_bytes=None,
                host=host,
            )
            for worker, host in hosts.items()
        }

    def present(self, fresh: bool = False) -> dict[str, Profile]:
        return self.membership.members()

    def poll(self) -> dict[str, Profile]:
        return self.membership.members()
