"""Seeing one round of tasks through Dask.

Each worker starts with a queue of neighbouring tasks, which share panels. One that runs out takes
from the far end of the longest queue, unless their resident data would take longer to follow. A
task is pinned to its worker, so Dask never runs it again by itself; the driver does that when the
worker leaves.
"""

import asyncio
import itertools
import queue
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from distgemm.errors import BackendUnavailable, JobCancelled, JobFailed, PiecesLost
from distgemm.events import Listener, TaskDone, TaskLost, Usage
from distgemm.runtime.courier import Courier
from distgemm.runtime.crew import Crew
from distgemm.runtime.rounds import Batch, Round
from distgemm.runtime.station import Profile, Restarted, run_task

_TASKS_IN_FLIGHT = 2  # on each worker, so that its pipeline never drains
_POLL_SECONDS = 0.5
_REPORT_SECONDS = 5.0
MOST_LOSSES = 3  # of one task

# What became of an attempt, by its number. None cancels the job.
News: TypeAlias = queue.SimpleQueue[tuple[int, Usage | BaseException] | None]


@dataclass(eq=False)
class _Attempt:
    number: int
    task: int
    worker: str
    arguments: tuple[bytes, range]
    waiter: "asyncio.Task[None] | None" = None
    fetched: Any = None  # Dask's future, once its result is being fetched


class Driver:
    _numbers = itertools.count()  # over all rounds, which can hear of one another's attempts

    def __init__(self, crew: Crew, job: str, tasks: Round, news: News, emit: Listener) -> None:
        self._crew, self._job, self._round, self._news, self._emit = crew, job, tasks, news, emit
        self._courier = Courier(crew, tasks.job, lambda error: news.put((-1, error)))
        self._payloads: dict[str, dict[Batch, bytes]] = {}
        self._memory: dict[str, int] = {}
        self._queues: dict[str, deque[int]] = {}
        self._unplaced: deque[int] = deque()
        self._backlog = 0.0
        self._flying: dict[str, list[_Attempt]] = {}
        self._attempts: dict[int, _Attempt] = {}  # those in flight, by number
        self._losses: Counter[int] = Counter()

    def run(self, preferred: Sequence[str]) -> None:
        """Do the tasks that are not done yet, on the `preferred` workers if few are needed.

        Once this has returned or raised, no worker that answers is working on the round.
        """
        try:
            with self._crew.lender.listen(self._round.job, self._hear):
                self._drive(preferred)
        except BaseException:
            self._crew.cancel(self._round.job, list(self._flying))
            for attempt in self._attempts.values():
                self._on_loop(self._drop, attempt)
            raise
        finally:
            self._courier.close()

    def _hear(self, attempt: int, *usage: Any) -> None:
        self._news.put((attempt, Usage(*usage)))

    def _drive(self, preferred: Sequence[str]) -> None:
        polled = staffed = time.monotonic()
        if self._round.left:
            self._start(preferred)
        while self._round.left:
            if self._news.empty():
                self._top_up()
            try:
                news = self._news.get(timeout=_POLL_SECONDS)
                if news is None:
                    raise JobCancelled("the job was cancelled")
                self._record(*news)
            except queue.Empty:
                pass
            # A worker that finished early may have left with its pieces since.
            last_look = self._round.keeps and not self._round.left and len(self._queues) > 1
            if last_look or (self._round.left and time.monotonic() - polled >= _POLL_SECONDS):
                self._follow(self._members())
                polled = time.monotonic()
                staffed = polled if self._queues else staffed
                if polled - staffed > self._crew.wishes.wait_seconds:
                    raise JobFailed(
                        f"no worker has been available for {polled - staffed:.0f} s, with "
                        f"{self._round.left} tasks to go; check the workers' logs"
                    )

    def _members(self) -> dict[str, Profile]:
        try:
            return self._crew.members(fresh=True)
        except BackendUnavailable as error:
            raise JobFailed(str(error)) from None

    def _start(self, preferred: Sequence[str]) -> None:
        members = self._crew.members()
        ordered = dict.fromkeys((*(worker for worker in preferred if worker in members), *members))
        able = [worker for worker in ordered if self._suits(worker, members)]
        if members and not able:
            raise BackendUnavailable("no worker can run this plan any more; plan the job again")
        if not able:
            self._unplaced.extend(t for t in self._round.tasks if t not in self._round.done)
            return
        queues, self._backlog = self._round.placement(able)
        for worker, tasks in queues.items():
            self._take_on(worker, members[worker])
            self._queues[worker].extend(tasks)
        self._follow(members)

    def _suits(self, worker: str, members: dict[str, Profile]) -> bool:
        if worker not in self._payloads:
            if worker not in self._memory:
                self._memory = self._crew.budget.working_bytes(self._crew.backend, members)
            able = (members[worker].abilities, self._memory[worker])
            found = {batch: batch.payload(*able) for batch in self._round.batches}
            self._payloads[worker] = {batch: found[batch] or b"" for batch in found}
        return all(self._payloads[worker].values())

    def _take_on(self, worker: str, profile: Profile) -> None:
        self._queues[worker], self._flying[worker] = deque(), []
        if not profile.reaches_client:
            self._courier.serve(worker)

    def _follow(self, members: dict[str, Profile]) -> None:
        """Take back the tasks of workers that have left, and give a queue to each newcomer."""
        for worker in [worker for worker in self._queues if worker not in members]:
            self._lose(worker)
        for worker, profile in members.items():
            wanted = self._unplaced or len(self._round.tasks) > len(self._queues)
            if worker not in self._queues and wanted and self._suits(worker, members):
                self._take_on(worker, profile)

    def _lose(self, worker: str) -> None:
        tasks = self._queues.pop(worker)
        self._courier.drop(worker)
        for attempt in reversed(self._flying.pop(worker)):
            self._on_loop(self._drop, self._attempts.pop(attempt.number))
            self._count_loss(attempt.task, worker)
            self._emit(TaskLost(self._job, attempt.task, worker))
            tasks.appendleft(attempt.task)
        self._unplaced.extend(tasks)
        self._payloads.pop(worker)
        if self._round.keeps:
            for task in self._round.undo(worker):
                self._emit(TaskLost(self._job, task, worker))
                self._count_loss(task, worker)
                self._unplaced.append(task)

    def _count_loss(self, task: int, worker: str) -> None:
        self._losses[task] += 1
        if self._losses[task] > MOST_LOSSES:
            raise JobFailed(
                f"task {task} lost its worker {MOST_LOSSES + 1} times, last {worker}; if the "
                "workers run out of memory, lower memory_limit, or keep less on them"
            )

    def _top_up(self) -> None:
        for depth in range(_TASKS_IN_FLIGHT):
            for worker, tasks in self._queues.items():
                if len(self._flying[worker]) != depth:
                    continue
                if not tasks:
                    tasks.extendleft(self._stolen(idle=depth == 0))
                if tasks:
                    task = tasks.popleft()
                    batch, numbers = self._round.locate(task)
                    arguments = (self._payloads[worker][batch], numbers)
                    attempt = _Attempt(next(self._numbers), task, worker, arguments)
                    self._attempts[attempt.number] = attempt
                    self._flying[worker].append(attempt)
                    self._on_loop(self._submit, attempt)

    def _stolen(self, idle: bool) -> list[int]:
        """Last first. A busy worker leaves a last task to its owner, who has its panels."""
        if self._unplaced:
            return [self._unplaced.pop() for _ in range((len(self._unplaced) + 1) // 2)]
        longest = max(self._queues.values(), key=len)
        # The thief needs `backlog` more for each task, in units of the owner's time for one.
        count = int((len(longest) + idle) / (2 + self._backlog))
        if not count and idle and len(longest) > self._backlog:
            count = 1
        return [longest.pop() for _ in range(count)]

    def _record(self, number: int, outcome: Usage | BaseException) -> None:
        if number < 0 and isinstance(outcome, BaseException):
            raise outcome
        attempt = self._attempts.get(number)
        if attempt is None:
            return  # it has been counted already, or given up for lost
        if isinstance(outcome, Usage):
            self._flying[attempt.worker].remove(self._attempts.pop(number))
            self._round.done[attempt.task] = attempt.worker
            self._emit(TaskDone(self._job, attempt.task, attempt.worker, outcome))
            self._on_loop(self._drop_later, attempt)
            return
        if isinstance(outcome, JobCancelled):  # not by this driver, so the worker is shutting down
            self._crew.dismiss(attempt.worker, outcome)
        if isinstance(outcome, Restarted):
            self._crew.forget(attempt.worker)
        members = self._members()
        if isinstance(outcome, Restarted) or attempt.worker not in members:
            self._lose(attempt.worker)
            self._follow(members)
            return
        cause = (
            outcome if isinstance(outcome, JobFailed) else f"{type(outcome).__name__}: {outcome}"
        )
        kind = PiecesLost if isinstance(outcome, PiecesLost) else JobFailed
        raise kind(f"task {attempt.task} failed on {attempt.worker}: {cause}") from outcome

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
        task, future = attempt.task, None
        try:
            future = self._crew.client.submit(
                run_task,
                *(self._crew.engine, attempt.number, *attempt.arguments),
                len(self._round.tasks) > len(self._queues),
                key=(f"{self._round.name}-{self._job}", task, attempt.number),
                workers=[attempt.worker],
                priority=-task,
            )
            await future.exception()
            attempt.fetched = future
            outcome = await future if attempt.number in self._attempts else None
        except (Exception, asyncio.CancelledError) as error:
            outcome = error
        if outcome is not None:
            self._news.put((attempt.number, outcome))
        if future is not None:
            future.release()

    def _drop_later(self, attempt: _Attempt) -> None:
        """Dask would wait for ever for a task whose worker dies just after telling the client."""
        if attempt.waiter is not None:
            timer = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._drop, attempt)
            attempt.waiter.add_done_callback(lambda _: timer.cancel())

    @staticmethod
    def _drop(attempt: _Attempt) -> None:
        # Dask fetches results in shared requests. Cancelling one would fail all later ones.
        if attempt.fetched is not None:
            attempt.fetched.release()
        elif attempt.waiter is not None:
            attempt.waiter.cancel()
