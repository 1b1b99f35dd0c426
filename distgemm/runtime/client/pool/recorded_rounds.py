"""The short rounds that an engine's workers have recorded, and the sockets for replaying them."""

import contextlib
import pickle
import socket
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distgemm.runtime.client.rounds import Round
from distgemm.runtime.messages import (
    IDLE_SECONDS,
    MOST_REPLAYED_SECONDS,
    Compute,
    Profile,
    ReplayOperand,
    replay_socket_of,
)
from distgemm.transport import wire
from distgemm.transport.base import OperandRef, form_of, replay_name_of

_MOST_ROUNDS = 256


class RecordedTask(NamedTuple):
    task: int
    worker: str
    profile: Profile
    recording_id: tuple[int, int]  # as the worker knows it: `Compute.recorded_as`, and a tile


@dataclass(eq=False)
class RecordedRound:
    """A round with one task for each of its workers, of which each has a recording."""

    schedule: object  # is kept, since the round's key has its `id`
    tasks: Sequence[RecordedTask]
    used_at: float = field(default_factory=time.monotonic)
    has_failed: bool = False

    def is_usable(self, members: Mapping[str, Profile]) -> bool:
        """Whether its workers are likely to have their recordings still."""
        is_recent = time.monotonic() - self.used_at < IDLE_SECONDS
        are_members = all(members.get(task.worker) is task.profile for task in self.tasks)
        return is_recent and are_members and not self.has_failed


class ReplayRequest(NamedTuple):
    """A recorded round, and the operands to replay it on."""

    recorded: RecordedRound
    sources: Sequence[ReplayOperand]
    sink: ReplayOperand

    @property
    def is_on_workers(self) -> bool:
        """Whether the replay needs nothing of the client's."""
        return bytes not in map(type, (*self.sources, self.sink))

    @classmethod
    def of(cls, round_: Round, recorded: RecordedRound) -> "ReplayRequest":
        message = round_.batches[0].message
        return cls(recorded, list(map(_operand, message.sources)), _operand(message.sink))


def _operand(ref: OperandRef) -> ReplayOperand:
    name = replay_name_of(ref)
    return pickle.dumps(ref) if name is None else name


def key_of(round_: Round, preferred: Callable[[], Sequence[str]]) -> Hashable | None:
    """Return all that decides a round's steps, where their panels lie, and which workers do them.

    Tasks go to the Residents that they read, and otherwise to the first of the `preferred` workers.

    It is None for a round that is never replayed: a long one, one that is journaled or verified,
    one with a split sum, and one with an operand that has no `form`.
    """
    batch, message = round_.batches[0], round_.batches[0].message
    if len(round_.batches) > 1 or not isinstance(message, Compute):
        return None
    is_short = 0 < batch.tasks <= message.workers and round_.task_seconds <= MOST_REPLAYED_SECONDS
    if not is_short or message.journaled or message.schedule.checked:
        return None
    forms = tuple(map(form_of, (*message.sources, message.sink)))
    if None in forms:
        return None
    reads_only_residents = None not in map(replay_name_of, message.sources)
    workers = () if reads_only_residents else tuple(preferred()[: batch.tasks])
    return id(message.schedule), message.memory_bytes, forms, workers


class RecordedRounds:
    """An engine's latest recorded rounds, by `key_of`. Any thread may use it."""

    def __init__(self, engine: str) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._rounds: dict[Hashable, RecordedRound] = {}
        self._idle: dict[str, socket.socket] = {}  # by the token of a worker's context

    def get(self, key: Hashable) -> RecordedRound | None:
        return self._rounds.get(key)

    def add(
        self, key: Hashable, round_: Round, members: Mapping[str, Profile]
    ) -> RecordedRound | None:
        """Remember a round that has run, and return it, if its workers have recorded all of it."""
        batch, tasks = round_.batches[0], []
        assert isinstance(batch.message, Compute) and batch.message.recorded_as is not None
        for task, worker in round_.done.items():
            profile, first_tile = members.get(worker), round_.locate(task)[1].start
            is_same = profile is not None and profile.token == round_.tokens[worker]
            if profile and is_same and profile.reaches_client and task in round_.recorded:
                recording_id = (batch.message.recorded_as, first_tile)
                tasks.append(RecordedTask(task, worker, profile, recording_id))
        with self._lock:
            self._rounds.pop(key, None)
            if len({task.worker for task in tasks}) < batch.tasks:
                return None
            recorded = self._rounds[key] = RecordedRound(batch.message.schedule, tasks)
            if len(self._rounds) > _MOST_ROUNDS:
                del self._rounds[next(iter(self._rounds))]
            for token in self._idle.keys() - {profile.token for profile in members.values()}:
                self._hang_up(token)
        return recorded

    def take_connection(self, task: RecordedTask) -> socket.socket:
        """Return a connection to a task's worker, which no other job uses. May raise OSError."""
        connection = self._idle.pop(task.profile.token, None)
        return connection or wire.connect(replay_socket_of(self._engine, task.worker))

    def give_back(self, token: str, connection: socket.socket) -> None:
        """Keep a connection on which every request has been answered."""
        if self._idle.setdefault(token, connection) is not connection:
            wire.hang_up(connection)

    def close(self) -> None:
        for token in list(self._idle):
            self._hang_up(token)

    def _hang_up(self, token: str) -> None:
        with contextlib.suppress(KeyError):
            wire.hang_up(self._idle.pop(token))
