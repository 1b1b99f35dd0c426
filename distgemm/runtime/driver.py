"""Seeing one job's tasks through Dask.

Each worker starts with a queue of neighbouring tasks, which share panels. One that runs out takes
from the far end of the longest queue. A task is pinned to its worker, so Dask never runs it again
by itself; the driver does that when the worker leaves.
"""

import asyncio
import itertools
import pickle
import queue
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from distgemm.errors import BackendUnavailable, JobCancelled, JobFailed
from distgemm.events import Listener, TaskDone, TaskLost, Usage
from distgemm.planning.plan import Plan
from distgemm.runtime.crew import Crew
from distgemm.runtime.station import Profile, compute_tiles
from distgemm.runtime.workspace import Assignment

_TASKS_IN_FLIGHT = 2  # on each worker, so that its pipeline never drains
_POLL_SECONDS = 0.5
_MOST_LOSSES = 3  # of one task


@dataclass(eq=False)
class _Attempt:
    number: int
    task: int
    worker: str
    waiter: "asyncio.Task[None] | None" = None  # for as long as it may be cancelled


class Driver:
    def __init__(self, crew: Crew, plan: Plan, needs_client: bool) -> None:
        """`needs_client` says that an operand is in the client's memory."""
        self._crew, self._plan, self._needs_client = crew, plan, needs_client
        self._news: queue.SimpleQueue[tuple[int, Usage | BaseException] | None]
        self._news = queue.SimpleQueue()
        self._queues: dict[str, deque[int]] = {}
        self._unplaced = deque(deque(plan.share(number)) for number in range(plan.workers))
        self._flying: dict[str, list[_Attempt]] = {}
        self._attempts: dict[int, _Attempt] = {}  # those in flight, by number
        self._numbers = itertools.count()
        self._losses: Counter[int] = Counter()

    def check_workers(self) -> None:
        members = self._crew.members()
        if self._plan.tasks and members and not any(map(self._suits, members.values())):
            if self._needs_client and not any(p.reaches_client for p in members.values()):
                raise BackendUnavailable(
                    "an operand or the result is in this process's memory, which only workers of "
                    "the same host and user can reach, and the cluster has none; pass .npy files "
                    "on a file system that the workers share, for out too"
                )
            raise BackendUnavailable("no worker can run this plan any more; plan the job again")

    def cancel(self) -> None:
        """Make `run` stop. Any thread may call this."""
        self._news.put(None)

    def run(self, assignment: Assignment, emit: Listener) -> None:
        """Once this has returned or raised, no worker that answers is working on the job."""
        self._job, self._payload = assignment.job, pickle.dumps(assignment)
        self._emit = emit
        try:
            with self._crew.lender.listen(self._job, self._hear):
                self._drive()
        except BaseException:
            self._crew.cancel(self._job, list(self._flying))
            for attempt in self._attempts.values():
                self._on_loop(self._drop, attempt)
            raise

    def _hear(self, attempt: int, *usage: Any) -> None:
        self._news.put((attempt, Usage(*usage)))

    def _drive(self) -> None:
        left = self._plan.tasks
        polled = staffed = time.monotonic()
        self._place(self._crew.members())
        while left:
            if self._news.empty():
                self._top_up()
            try:
                news = self._news.get(timeout=_POLL_SECONDS)
                if news is None:
                    raise JobCancelled("the job was cancelled")
                left -= self._record(*news)
            except queue.Empty:
                pass
            if left and time.monotonic() - polled >= _POLL_SECONDS:
                self._place(self._members())
                polled = time.monotonic()
                staffed = polled if self._queues else staffed
                if polled - staffed > self._crew.wishes.wait_seconds:
                    raise JobFailed(
                        f"no worker has been available for {polled - staffed:.0f} s, with {left} "
                        "tasks to go; check the workers' logs"
                    )

    def _members(self) -> dict[str, Profile]:
        try:
            return self._crew.members(fresh=True)
        except BackendUnavailable as error:
            raise JobFailed(str(error)) from None

    def _suits(self, profile: Profile) -> bool:
        planned = self._plan.cuts.abilities
        able = profile.abilities & planned == planned
        return able and (profile.reaches_client or not self._needs_client)

    def _place(self, members: dict[str, Profile]) -> None:
        """Take back the tasks of workers that have left, and give a queue to each newcomer."""
        for worker in [worker for worker in self._queues if worker not in members]:
            self._lose(worker)
        for worker, profile in members.items():
            wanted = self._unplaced or self._plan.tasks > len(self._queues)
            if worker not in self._queues and wanted and self._suits(profile):
                self._queues[worker] = self._unplaced.popleft() if self._unplaced else deque()
                self._flying[worker] = []

    def _lose(self, worker: str) -> None:
        tasks = self._queues.pop(worker)
        for attempt in reversed(self._flying.pop(worker)):
            self._on_loop(self._drop, self._attempts.pop(attempt.number))
            self._losses[attempt.task] += 1
            if self._losses[attempt.task] > _MOST_LOSSES:
                raise JobFailed(
                    f"task {attempt.task} lost its worker {_MOST_LOSSES + 1} times, last {worker}; "
                    "if the workers run out of memory, lower memory_limit"
                )
            self._emit(TaskLost(self._job, attempt.task, worker))
            tasks.appendleft(attempt.task)
        self._unplaced.append(tasks)

    def _top_up(self) -> None:
        for depth in range(_TASKS_IN_FLIGHT):
            for worker, tasks in self._queues.items():
                if len(self._flying[worker]) != depth:
                    continue
                if not tasks:
                    longest = max((*self._unplaced, *self._queues.values()), key=len)
                    # A busy worker leaves a last task to its owner, who has its panels.
                    stolen = (len(longest) + (depth == 0)) // 2
                    tasks.extendleft(longest.pop() for _ in range(stolen))
                if tasks:
                    attempt = _Attempt(next(self._numbers), tasks.popleft(), worker)
                    self._attempts[attempt.number] = attempt
                    self._flying[worker].append(attempt)
                    self._on_loop(self._submit, attempt)

    def _record(self, number: int, outcome: Usage | BaseException) -> bool:
        """Whether this finished a task."""
        attempt = self._attempts.get(number)
        if attempt is None:
            return False  # it has been counted already, or given up for lost
        if isinstance(outcome, Usage):
            self._flying[attempt.worker].remove(self._attempts.pop(number))
            self._emit(TaskDone(self._job, attempt.task, attempt.worker, outcome))
            return True
        if isinstance(outcome, JobCancelled):  # not by this driver, so the worker is shutting down
            self._crew.dismiss(attempt.worker, outcome)
        if attempt.worker not in self._members():
            self._lose(attempt.worker)
            return False
        cause = (
            outcome if isinstance(outcome, JobFailed) else f"{type(outcome).__name__}: {outcome}"
        )
        raise JobFailed(f"task {attempt.task} failed on {attempt.worker}: {cause}") from outcome

    def _on_loop(self, function: Any, attempt: _Attempt) -> None:
        """Dask's client does its work on an event loop, so its futures are handled there."""
        try:
            self._crew.client.loop.add_callback(function, attempt)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError) as error:  # the client has been closed
            self._news.put((attempt.number, error))

    def _submit(self, attempt: _Attempt) -> None:
        attempt.waiter = asyncio.ensure_future(self._await(attempt))
        self._crew.waiters.add(attempt.waiter)
        attempt.waiter.add_done_callback(self._crew.waiters.discard)

    async def _await(self, attempt: _Attempt) -> None:
        plan, task, future = self._plan, attempt.task, None
        try:
            future = self._crew.client.submit(
                compute_tiles,
                *(self._crew.engine, self._payload, attempt.number, plan.tiles_of(task)),
                plan.tasks > plan.workers,
                key=(f"{plan.op.name}-{self._job}", task, attempt.number),
                workers=[attempt.worker],
                priority=-task,
            )
            await future.exception()
            # Dask fetches results in shared requests. Cancelling one would fail all later ones.
            attempt.waiter = None
            outcome = await future
        except (Exception, asyncio.CancelledError) as error:
            outcome = error
        self._news.put((attempt.number, outcome))
        if future is not None:
            future.release()

    @staticmethod
    def _drop(attempt: _Attempt) -> None:
        if attempt.waiter is not None:
            attempt.waiter.cancel()
