"""Having workers replay a short round that they have recorded, in place of running a `Driver`.

A replay is only a quicker way to the same bits. If a worker declines it, fails or is slow, the
replay is abandoned and the round runs in the usual way, which alone handles faults.

A replay from Residents to a Resident touches nothing else. So its job goes on meanwhile: it sends
its next stage, builds its result, and waits only at its end. If such a replay fails, the job starts
again, and gives its chunks new names.
"""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from distgemm.core.events import Listener, TaskDone, TaskSent, Usage
from distgemm.runtime.client.pool.recorded_rounds import (
    RecordedRound,
    RecordedTask,
    ReplayRequest,
    key_of,
)
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.client.resident.chunk_refs import Claim
from distgemm.runtime.client.rounds import Round
from distgemm.runtime.messages import DROP, MOST_REPLAYED_SECONDS
from distgemm.transport import wire
from distgemm.transport.chunk_store import Key

T = TypeVar("T")

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 10 * MOST_REPLAYED_SECONDS  # for each answer

_recording_numbers = itertools.count()


class NotReplayed(Exception):
    """A replay that the job has counted on has not taken place."""


class Replays:
    """The replays of one job. Its rounds are recorded and replayed only within `allowed`."""

    def __init__(self, pool: WorkerPool, job: str) -> None:
        self._pool, self.job = pool, job
        self._check: Callable[[], None] | None = None  # set within `allowed`
        self._may_start_again = True  # until the job has done anything but send replays
        self._has_failed = self._has_run = False
        self._connections: dict[str, socket.socket] = {}  # by the token of a worker's context
        self._sent: list[ReplayRequest] = []  # that have not been waited for
        self._emits: list[Listener] = []  # for each of those, once its round has come
        self._claims: list[tuple[Claim, str, str, Mapping[Key, int]]] = []  # to their chunks
        self.first_request: ReplayRequest | None = None  # that replays the job's first round

    def send_ahead(self, request: ReplayRequest) -> None:
        """Send what the job's first round is expected to ask for, before the job has begun.

        If that round turns out to be another, the replay is abandoned.
        """
        if self._is_ready(request.recorded):
            self._send(request)

    def allowed(self, do: Callable[[], T], check: Callable[[], None]) -> T:
        """Return `do()`, whose rounds may be replayed. `check` raises if the job is cancelled."""
        self._check = check
        with contextlib.suppress(NotReplayed), contextlib.closing(self):
            return self._waited_for(do())
        # The chunks get other names from here on, which no later job would give them.
        self._has_failed, self._has_run, self.first_request = True, True, None
        return do()

    def run(
        self,
        round_: Round,
        emit: Listener,
        preferred: Callable[[], Sequence[str]],
        drive: Callable[[], None],
    ) -> None:
        """Replay a round if possible. Otherwise call `drive`, with the workers recording it.

        `preferred` returns the workers in the order in which `drive` would use them.
        """
        rounds = self._pool.recorded_rounds
        key = key_of(round_, preferred) if self._check else None
        recorded = None if key is None or self._has_failed else rounds.get(key)
        is_first, self._has_run = not self._has_run, True
        if recorded is None or not self._replay(round_, recorded, emit):
            self.wait()
            self._pool.claims.free_dropped()
            if key is not None:
                round_.record_as(next(_recording_numbers))
            drive()
            recorded = None if key is None else rounds.add(key, round_, self._pool.poll())
        if is_first and recorded is not None and round_.keeps_results:
            self.first_request = ReplayRequest.of(round_, recorded)

    def claim(self, worker: str, token: str, sizes: Mapping[Key, int]) -> Claim:
        """Return the claim to chunks. If a replay is still making them, it takes effect later."""
        entry = (Claim(), worker, token, sizes)
        if self._sent:
            self._claims.append(entry)
        else:
            self._pool.claims.add(*entry)
        return entry[0]

    def wait(self) -> None:
        """Wait for the replays that have been sent, and report their tasks, or raise NotReplayed.

        Call it before the job does anything that it cannot do again.
        """
        self._may_start_again = False
        if not self._sent:
            return
        try:
            answers = self._receive_all()
        except (NotReplayed, OSError):
            for request in self._sent:
                request.recorded.has_failed = True
            raise NotReplayed from None
        self._pool.claims.hold_dropped()
        for entry in self._claims:
            self._pool.claims.add(*entry)
        self._sent, self._emits, self._claims = [], [], []
        while self._connections:
            self._pool.recorded_rounds.give_back(*self._connections.popitem())
        name_of, now = self._pool.membership.name_of, time.monotonic()
        for emit, (task, worker, _, _), usage, received_at in answers:
            if usage.trace:  # the dashboard counts back from the moment of the event
                usage.trace["seconds"] += now - received_at
            emit(TaskSent(self.job, task, worker, name_of(worker)))
            emit(TaskDone(self.job, task, worker, usage))

    def close(self) -> None:
        """Abandon the replays that have not been waited for, and have their chunks freed.

        A worker frees them by itself if it finishes after the hang-up.
        """
        while self._connections:
            wire.hang_up(self._connections.popitem()[1])
        for recorded, _, sink in self._sent:
            for task in recorded.tasks if isinstance(sink, str) else ():
                self._pool.ipc_server.send(task.worker, DROP, sink)
        self._sent, self._emits, self._claims = [], [], []

    def _waited_for(self, result: T) -> T:
        self.wait()
        return result

    def _is_ready(self, recorded: RecordedRound) -> bool:
        """Whether a round's workers are likely to replay it at once."""
        is_occupied = self._pool.supervisor.is_occupied
        is_usable = recorded.is_usable(self._pool.membership.members())
        return is_usable and not any(is_occupied(task.worker) for task in recorded.tasks)

    def _replay(self, round_: Round, recorded: RecordedRound, emit: Listener) -> bool:
        """Have a round replayed, and mark its tasks as done. Returns False if it must be driven."""
        request = ReplayRequest.of(round_, recorded)
        if not round_.keeps_results:
            self.wait()
        elif not self._may_start_again:
            return False
        if len(self._sent) > len(self._emits):
            if request != self._sent[-1]:
                return False
        elif self._is_ready(recorded):
            self._send(request)
        else:
            return False
        self._emits.append(emit)
        self._pool.link.show_work()
        if not round_.keeps_results:
            try:
                self.wait()
            except NotReplayed:
                self.close()
                return False
        elif not request.is_on_workers:
            self.wait()  # the client serves its arrays only for as long as the round runs
        for task, worker, profile, _ in recorded.tasks:
            round_.done[task], round_.tokens[worker] = worker, profile.token
        return True

    def _send(self, request: ReplayRequest) -> None:
        """Send each worker its request. One that does not arrive is noticed by `wait`."""
        self._sent.append(request)
        recorded, sources, sink = request
        recorded.used_at = time.monotonic()
        with contextlib.suppress(OSError):
            for task in recorded.tasks:
                token, dropped = task.profile.token, []
                if token not in self._connections:
                    self._connections[token] = self._pool.recorded_rounds.take_connection(task)
                    dropped = self._pool.claims.take_dropped(token)
                message = [self.job, task.recording_id, sources, sink, dropped]
                if not wire.try_send(self._connections[token], message):
                    wire.hang_up(self._connections.pop(token))
                    return

    def _receive_all(self) -> list[tuple[Listener, RecordedTask, Usage, float]]:
        """Return each task that has been sent, with its usage and the time of its answer."""
        if len(self._emits) < len(self._sent):
            raise NotReplayed
        # Spinning would slow a CPU worker, and the threads that serve the client's arrays.
        spins = self._pool.backend == "cuda" and all(x.is_on_workers for x in self._sent)
        return [
            (emit, task, self._receive(task, spins), time.monotonic())
            for request, emit in zip(self._sent, self._emits, strict=True)
            for task in request.recorded.tasks
        ]

    def _receive(self, task: RecordedTask, spins: bool) -> Usage:
        connection = self._connections.get(task.profile.token)
        if connection is None or self._check is None:
            raise NotReplayed
        for _ in range(round(_PATIENCE_SECONDS / _POLL_SECONDS)):
            self._check()
            if values := wire.receive_within(connection, _POLL_SECONDS, spins):
                return Usage(*values)
            if values is not None:  # it has declined
                break
            spins = False
        raise NotReplayed
