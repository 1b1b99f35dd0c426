"""Seeing one round of tasks through, whatever happens to the workers.

Each worker is kept supplied from the round's `Queues`. One with nothing left takes over the overdue
tasks of others, and the first result wins. Only the start, the loss of a worker and a poll four
times a second look at every worker; sending a task and taking its outcome do not.
"""

import contextlib
import logging
import queue
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distgemm.core.errors import (
    BackendUnavailable,
    ChunksLost,
    ClusterLost,
    JobCancelled,
    JobFailed,
    WorkerBroken,
    WorkerUnfit,
    WrongResult,
)
from distgemm.core.events import (
    Advance,
    Listener,
    TaskAdvanced,
    TaskDone,
    TaskLost,
    TaskOvertaken,
    TaskSent,
    TasksShrunk,
    Usage,
)
from distgemm.core.units import printable
from distgemm.runtime.client.cancellation import Cancellation
from distgemm.runtime.client.clock import Clock
from distgemm.runtime.client.dispatch import Attempt, Dispatch, Outcomes
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.client.relay_server import RelayServer
from distgemm.runtime.client.retries import Failure, Retries, TaskTimes
from distgemm.runtime.client.rounds import Round
from distgemm.runtime.client.scheduling.overdue import Overdue
from distgemm.runtime.client.scheduling.placement import place
from distgemm.runtime.client.scheduling.queues import Queues
from distgemm.runtime.client.scheduling.stealing import Stealing
from distgemm.runtime.messages import Profile
from distgemm.runtime.rpc import Restarted
from distgemm.transport.chunk_store import Key

_log = logging.getLogger("distgemm")

TASKS_IN_FLIGHT = 2  # on each worker, so that its pipeline never drains
_POLL_SECONDS = 0.25
_MOST_ERRORS = 3  # of one worker in a round
_NO_ATTEMPT = -1  # in the place of an attempt's number, for an error that fails the whole round


@dataclass(eq=False)
class _WorkerState:
    """A worker's attempts and errors in one round."""

    profile: Profile
    memory_bytes: int
    in_flight: list[Attempt] = field(default_factory=list)
    busy_since: float = 0.0  # when it began the first of those, as far as the client can tell
    errors: int = 0


class Driver:
    """Places the tasks of one round on workers, and retries those that fail or are lost.

    `recompute_inputs` restores the lost chunks that the round reads, and updates its messages.
    """

    def __init__(
        self,
        pool: WorkerPool,
        job: str,
        round_: Round,
        emit: Listener,
        recompute_inputs: Callable[[], None],
        clock: Clock | None = None,
    ) -> None:
        self._pool, self._job, self._round, self._emit = pool, job, round_, emit
        self._recompute_inputs, self._clock = recompute_inputs, clock or Clock()
        self._name_of = pool.membership.name_of
        outcomes: Outcomes = queue.SimpleQueue()
        self._outcomes = outcomes
        self._dispatch = Dispatch(pool, f"{round_.name}-{job}", outcomes)
        self._relay = RelayServer(pool, round_.id, lambda error: outcomes.put((_NO_ATTEMPT, error)))
        self._workers: dict[str, _WorkerState] = {}  # those that take part in the round
        self._memory_bytes: dict[str, int] = {}  # the working memory of each member
        self._members: dict[str, Profile] = {}  # as they were when last looked through
        # A worker that has had too many errors has no queue, and gets no more tasks.
        self._queues = Queues(Stealing(round_), round_.task_seconds, round_.pinned)
        self._to_supply: dict[str, _WorkerState] = {}  # those that may be able to take a task
        self._attempts: dict[int, list[Attempt]] = {}  # in flight, by task, unless that is done
        # Tasks with an attempt in less memory. One that never finished may have written tiles too.
        self._shrunk: set[int] = set()
        self._retries = Retries()
        self._times = TaskTimes(round_.task_seconds, pool.config.silence_seconds, round_.pinned)
        self._overdue = Overdue(self._queues, self._attempts)
        self._seconds_without_workers = 0.0
        self.has_stray_writers = False  # whether a worker that is out of reach may finish a write

    def run(self, preferred: Sequence[str], cancellation: Cancellation) -> None:
        """Do the tasks that are not done yet, on the `preferred` workers if few are needed.

        Once this has returned or raised, no worker begins a write for the round. Unless
        `has_stray_writers` is set, none is in the middle of one either.
        """
        try:
            with (
                cancellation.waking(self._outcomes),
                self._pool.ipc_server.listen(self._round.id, self._on_report),
            ):
                self._loop(preferred, cancellation)
                self._cancel_overtaken()
            if self._shrunk:
                self._emit(TasksShrunk(self._job, len(self._shrunk)))
        except BaseException:
            self._cancel(list(self._workers))
            raise
        finally:
            self._relay.close()

    def _loop(self, preferred: Sequence[str], cancellation: Cancellation) -> None:
        round_, polled_at = self._round, self._clock.now()
        if round_.left:
            self._place_tasks(preferred)
        while round_.left:
            if self._outcomes.empty():
                self._top_up()
            with contextlib.suppress(queue.Empty):
                outcome = self._clock.wait(self._outcomes, _POLL_SECONDS if round_.left else 0)
                if outcome is None:
                    cancellation.check()
                else:
                    self._on_outcome(*outcome)
            if round_.left:
                must_poll = self._clock.now() - polled_at >= _POLL_SECONDS
            else:  # a worker that finished early may have left with its chunks since
                must_poll = round_.keeps_results and len(self._workers) > 1
            if must_poll:
                self._poll()
                polled_at = self._clock.now()

    def _poll(self) -> None:
        """Look for workers that have left, joined or fallen behind. Raise if none comes in time."""
        self._sync_workers(self._pool.poll())
        due = self._clock.now() - self._times.overdue_seconds()
        busy = self._workers.items()
        self._overdue.reset(w for w, state in busy if state.in_flight and state.busy_since < due)
        if self._overdue:
            self._add_workers_for_overdue()
        if self._queues:
            self._seconds_without_workers = 0.0
            return
        self._seconds_without_workers += _POLL_SECONDS
        if self._seconds_without_workers > self._pool.config.wait_seconds:
            cause = self._retries.last_failure and f" ({self._retries.last_failure})"
            raise ClusterLost(
                f"no worker has been available for {self._seconds_without_workers:.0f} s, with "
                f"{self._round.left} tasks to go{cause}; check the workers' logs"
            )

    def _cancel_overtaken(self) -> None:
        """Stop the attempts that are still running although all tasks are done."""
        if overtaken := list(self._dispatch.in_flight.values()):
            answered = self._cancel({attempt.worker for attempt in overtaken})
            for attempt in overtaken:
                if attempt.worker not in answered:
                    self._count_as_retry(attempt, "it has stopped answering")

    def _cancel(self, workers: Collection[str]) -> Collection[str]:
        """Stop the round on these workers, and return those that confirmed it at once.

        Each then frees what its attempts in flight have kept, perhaps long after the job's end.
        """
        round_, unwanted = self._round, defaultdict[str, list[Key]](list)
        for attempt in self._dispatch.in_flight.values():
            if round_.done.get(attempt.task) != attempt.worker:
                unwanted[attempt.worker] += round_.kept_keys(attempt.task, attempt.worker)
        try:
            stopped, answered = self._pool.supervisor.cancel(
                round_.id, workers, round_.writes_shared_memory, unwanted
            )
            self.has_stray_writers |= not stopped
            return answered
        finally:
            for attempt in list(self._dispatch.in_flight.values()):
                self._dispatch.end(attempt, succeeded=False)

    # Workers that join and leave

    def _place_tasks(self, preferred: Sequence[str]) -> None:
        """Fill the workers' queues at the start."""
        members = self._pool.present()
        ordered = dict.fromkeys((*(worker for worker in preferred if worker in members), *members))
        hosts = {w: members[w].host for w in ordered if self._can_run(w, members)}
        if members and not hosts:
            raise BackendUnavailable("no worker can run this plan any more; plan the job again")
        if not hosts:
            self._queues.add_unowned(t for t in self._round.tasks if t not in self._round.done)
            return
        placement, self._members = place(self._round, hosts), members
        self._queues.stealing = Stealing(self._round, placement.local_bytes)
        for worker, tasks in placement.queues.items():
            self._add_worker(worker, tasks)
        self._add_useful_workers(placement.spare)

    def _can_run(self, worker: str, members: dict[str, Profile]) -> bool:
        """Whether a worker has the capabilities and the memory for the round's tasks."""
        if worker not in self._memory_bytes:
            self._memory_bytes = self._pool.budget.working_bytes(self._pool.backend, members)
        return self._round.suits(members[worker].capabilities, self._memory_bytes[worker])

    def _add_worker(self, worker: str, tasks: Sequence[int] = ()) -> None:
        profile = self._members[worker]
        state = _WorkerState(profile, self._memory_bytes[worker])
        self._workers[worker] = self._to_supply[worker] = state
        self._queues.add_worker(worker, profile.host, tasks)
        self._round.tokens[worker] = profile.token
        if not profile.reaches_client:
            self._relay.serve(worker)

    def _add_useful_workers(self, members: Iterable[str]) -> None:
        """Give an empty queue to further members, as long as there are tasks for them to steal."""
        for worker in members:
            if not self._queues.unowned and len(self._round.tasks) <= len(self._workers):
                return
            if worker not in self._workers and self._can_run(worker, self._members):
                self._add_worker(worker)

    def _add_workers_for_overdue(self) -> None:
        """Give overdue tasks to idle members that have had no part in the round."""
        self._top_up()  # those that have a part come first
        for worker in self._members:
            is_new = worker not in self._workers and not self._pool.supervisor.is_occupied(worker)
            if self._overdue and is_new and self._can_run(worker, self._members):
                self._add_worker(worker)
                self._top_up()

    def _sync_workers(self, members: dict[str, Profile]) -> None:
        """Take back the tasks of workers that have left, and add those that have joined.

        All get another chance to steal.
        """
        self._members = members
        for worker, state in list(self._workers.items()):
            if members.get(worker) is not state.profile:
                self._remove_worker(worker, self._pool.membership.why_gone(worker))
        self._add_useful_workers(members)
        self._to_supply = self._workers.copy()

    def _remove_worker(self, worker: str, cause: str) -> None:
        """Queue again what a lost worker was to do, was doing, and had done if it kept that."""
        state = self._workers.pop(worker)
        self._memory_bytes.pop(worker, None)
        self._overdue.discard(worker)
        self._relay.drop(worker)
        if state.in_flight:
            self.has_stray_writers |= not self._pool.supervisor.has_stopped(worker)
        lost = []
        for attempt in state.in_flight:
            if self._end_attempt(attempt, succeeded=False):
                lost.append(attempt.task)
            else:
                self._count_as_retry(attempt, cause)
        if self._round.keeps_results:
            lost += self._round.undo(worker)
        self._queues.remove_worker(worker, lost)
        for task in lost:
            event = TaskLost(self._job, task, worker, cause, is_worker_lost=True)
            self._retry(event, Failure.WORKER_LOST)

    # Sending tasks

    def _top_up(self) -> None:
        """Send tasks until each worker has enough in flight. All get one before any gets two."""
        workers = [item for item in self._to_supply.items() if item[0] in self._queues]
        self._to_supply = {}
        for depth in range(TASKS_IN_FLIGHT):
            for worker, state in workers:
                while len(state.in_flight) == depth:
                    if (task := self._queues.next_task(worker, is_idle=depth == 0)) is None:
                        break
                    self._send_if_waiting(task, worker, state)
        for worker, state in workers:
            if self._overdue and not self._pool.supervisor.is_occupied(worker):
                self._take_over(worker, state)

    def _take_over(self, worker: str, state: _WorkerState) -> None:
        """Give an idle worker a task of an overdue one: from its queue, or else in flight."""
        while not state.in_flight and (task := self._overdue.take_queued()) is not None:
            self._send_if_waiting(task, worker, state)
        if not state.in_flight and (task := self._overdue.take_begun()) is not None:
            _log.info("task %d is overdue, and is repeated on %s", task, self._name_of(worker))
            self._send(task, worker, state)

    def _send_if_waiting(self, task: int, worker: str, state: _WorkerState) -> None:
        """Send a task from a queue, unless a repetition has finished it or is still running."""
        if task not in self._round.done and task not in self._attempts:
            self._send(task, worker, state)

    def _send(self, task: int, worker: str, state: _WorkerState) -> None:
        batch, numbers = self._round.locate(task)
        if not (spans := batch.spans(numbers)):  # its worker was lost just after the last tile
            self._finish_task(task, worker, Usage(0, 0, 0, 0, 0))
            return
        payload = batch.payload(state.profile.capabilities, state.memory_bytes)
        more = len(self._round.tasks) > len(self._workers)
        stuck_seconds = self._times.stuck_seconds(self._retries.counts[task, Failure.WORKER_LOST])
        attempt = Attempt(task, worker, state.profile.token, payload, spans, more, stuck_seconds)
        if not state.in_flight:
            state.busy_since = self._clock.now()
        state.in_flight.append(attempt)
        self._attempts.setdefault(task, []).append(attempt)
        self._dispatch.send(attempt, head_start=len(state.in_flight) == 1)
        self._emit(TaskSent(self._job, task, worker, self._name_of(worker)))

    # What comes back

    def _on_report(self, kind: str, number: int, values: Sequence[Any]) -> None:
        """Take a worker's report that an attempt has shrunk, advanced, written tiles or ended.

        It is called on any thread.
        """
        if kind == "done":
            self._outcomes.put((number, Usage(*values)))
        elif kind == "advanced":
            self._outcomes.put((number, Advance(*values)))
        elif attempt := self._dispatch.in_flight.get(number):
            if kind == "shrunk":
                self._shrunk.add(attempt.task)
            else:
                self._round.locate(attempt.task)[0].mark_written(values)

    def _on_outcome(self, number: int, outcome: Advance | Usage | BaseException) -> None:
        if number == _NO_ATTEMPT and isinstance(outcome, BaseException):
            raise outcome
        attempt = self._dispatch.in_flight.get(number)
        if attempt is None:
            return  # it has been counted already, or given up for lost
        if isinstance(outcome, Advance):
            self._emit(TaskAdvanced(self._job, attempt.task, attempt.worker, outcome))
            return
        if isinstance(outcome, JobCancelled | WorkerBroken | Restarted):
            self._on_worker_gone(attempt, outcome)
            return
        state, now = self._workers[attempt.worker], self._clock.now()
        self._to_supply[attempt.worker] = state
        self._overdue.discard(attempt.worker)
        state.in_flight.remove(attempt)
        seconds, state.busy_since = now - state.busy_since, now
        if not self._end_attempt(attempt, succeeded=isinstance(outcome, Usage)):
            return
        if isinstance(outcome, Usage):
            self._times.add(seconds)
            self._queues.add_time(attempt.worker, seconds)
            self._finish_task(attempt.task, attempt.worker, outcome)
        else:
            self._on_task_error(attempt.task, attempt.worker, outcome)

    def _end_attempt(self, attempt: Attempt, succeeded: bool) -> bool:
        """Stop waiting for an attempt. Return False if another had finished its task first."""
        self._dispatch.end(attempt, succeeded)
        if attempt not in (copies := self._attempts.get(attempt.task, [])):
            return False
        copies.remove(attempt)
        if not copies:
            del self._attempts[attempt.task]
        return True

    def _finish_task(self, task: int, worker: str, usage: Usage) -> None:
        batch, numbers = self._round.locate(task)
        batch.mark_written(numbers)
        self._round.done[task] = worker
        if usage.recorded:
            self._round.recorded.add(task)
        if usage.shrunk:  # a report from another host may still be on its way
            self._shrunk.add(task)
        self._emit(TaskDone(self._job, task, worker, usage))
        for other in self._attempts.pop(task, []):
            self._round.abandoned.add((task, other.worker))
            self._emit(TaskOvertaken(self._job, task, other.worker))

    def _on_worker_gone(self, attempt: Attempt, error: Exception) -> None:
        """Handle an error which says that the worker has restarted, is broken or is closing."""
        worker = attempt.worker
        if isinstance(error, Restarted):
            self._pool.supervisor.forget(worker, attempt.token)
        else:  # this driver has cancelled nothing, so JobCancelled means that the worker is closing
            self._pool.membership.dismiss(worker, error, attempt.token)
        cause = str(error) if isinstance(error, WorkerBroken) else "it has left"
        self._remove_worker(worker, cause)
        self._sync_workers(self._pool.poll())

    def _dismiss_holders(self, faults: Sequence[tuple[str, str]]) -> None:
        """Drop workers that have told a reader of their failed GPU. They may never tell us."""
        for holder, fault in faults:
            if profile := self._members.get(holder):
                self._pool.membership.dismiss(holder, WorkerBroken(fault), profile.token)
        if faults:
            self._sync_workers(self._pool.poll())

    def _on_task_error(self, task: int, worker: str, error: BaseException) -> None:
        """Retry a failed task or fail the job, and exclude the worker if that is to blame."""
        state, is_diagnosed = self._workers[worker], isinstance(error, JobFailed)
        cause = str(error) if is_diagnosed else f"{type(error).__name__}: {error}"
        name, cause = self._name_of(worker), self._pool.membership.with_names(cause)
        failure = f"task {task} failed on {name}: {cause}"
        if is_diagnosed and not isinstance(error, ChunksLost | WorkerUnfit):
            # It is the data's fault, or a disk's, which no retry cures.
            raise JobFailed(failure) from error
        if self._pool.client.status != "running":
            raise ClusterLost("the Dask scheduler has gone; start a new engine") from error
        self._queues.put_first(worker, [task])
        self._round.abandoned.add((task, worker))
        event = TaskLost(self._job, task, worker, cause, isinstance(error, WrongResult))
        if isinstance(error, ChunksLost):
            self._retry(event, Failure.CHUNKS_LOST, error)
            self._dismiss_holders(error.broken_holders)
            self._recompute_inputs()
            return
        self._retry(event, Failure.ERROR, error)
        state.errors += 1
        has_queue = worker in self._queues
        others_excluded = len(self._workers) - len(self._queues) - (not has_queue)
        is_last = others_excluded + 1 >= self._pool.expected_count()
        is_unfit = isinstance(error, WorkerUnfit)
        if is_unfit and is_last:
            raise JobFailed(failure) from error
        if has_queue and (is_unfit or (state.errors >= _MOST_ERRORS and not is_last)):
            _log.warning("the job goes on without %s: %s", name, printable(cause))
            self._queues.remove_worker(worker)
        members = self._pool.poll()
        if members is not self._members or worker not in self._queues:
            self._sync_workers(members)

    def _retry(self, event: TaskLost, kind: Failure, error: BaseException | None = None) -> None:
        """Report that a task will be tried again, or raise if it has been tried too often."""
        self._retries.add(event, self._name_of(event.worker), kind, error)
        self._emit(event)

    def _count_as_retry(self, overtaken: Attempt, cause: str) -> None:
        """Report that an overtaken attempt's worker has turned out to be lost, not just slow."""
        task, worker = overtaken.task, overtaken.worker
        self._emit(TaskLost(self._job, task, worker, cause, overtaken=True, is_worker_lost=True))
