"""Giving up the workers that are silent or stuck, and making sure that they write no more."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import psutil

from distgemm.core.errors import BackendUnavailable
from distgemm.runtime import rpc
from distgemm.runtime.client.pool import processes
from distgemm.runtime.client.pool.config import EngineConfig
from distgemm.runtime.client.pool.heartbeat import Heartbeat
from distgemm.runtime.client.pool.link import Link
from distgemm.runtime.client.pool.membership import Membership
from distgemm.transport.chunk_store import Key
from distgemm.transport.ipc_server import IpcServer

_log = logging.getLogger("distgemm")

# In units of `silence_seconds`:
STUCK_SILENCES = 8  # the least time without progress after which a worker is given up
_CANCEL_SILENCES = 0.1  # how long a worker is given to confirm that it has stopped writing


class Cancelled(NamedTuple):
    """What came of telling some workers to stop a job's tasks."""

    stopped: bool  # False if one of them may yet finish a write
    answered: Collection[str] = ()  # those that confirmed at once that they had stopped


class Supervisor:
    """Acts on the heartbeat's findings, and stops workers' tasks, by force if need be."""

    def __init__(
        self,
        config: EngineConfig,
        dedicated: bool,
        link: Link,
        ipc_server: IpcServer,
        membership: Membership,
    ) -> None:
        self._silence_seconds, self._dedicated = config.silence_seconds, dedicated
        self._link, self._ipc_server, self._membership = link, ipc_server, membership
        # The `stuck_seconds` of the attempts of all the engine's jobs, by worker and number.
        self._attempts: dict[str, dict[int, float]] = {}
        self._attempts_lock = threading.RLock()
        self.heartbeat = Heartbeat(link, config.silence_seconds, self)
        self._given_up: dict[str, psutil.Process | None] = {}  # with the process, if it was killed

    def watch(self, worker: str) -> None:
        """Begin to watch a worker that has just been set up."""
        self._given_up.pop(worker, None)
        self.heartbeat.watch(worker)

    def forget(self, worker: str, token: str | None = None) -> None:
        """Drop a worker, so that it is set up anew if the scheduler still lists it.

        With a `token`, nothing happens if the worker has a newer context than that one.
        """
        with self._membership.lock:
            if self._membership.remove(worker, token):
                self.heartbeat.drop(worker)

    def add_attempt(self, worker: str, number: int, stuck_seconds: float) -> None:
        """Note that a worker has an attempt, which may make no progress for `stuck_seconds`."""
        with self._attempts_lock:
            self._attempts.setdefault(worker, {})[number] = stuck_seconds

    def remove_attempt(self, worker: str, number: int) -> None:
        with self._attempts_lock:
            attempts = self._attempts.get(worker, {})
            attempts.pop(number, None)
            if not attempts:
                self._attempts.pop(worker, None)

    def is_occupied(self, worker: str) -> bool:
        """Whether a worker has a task of any job of this engine."""
        return worker in self._attempts

    async def is_busy(self, worker: str) -> bool:
        return await processes.is_busy(self._link, worker, self._ipc_server.process_of(worker))

    def stuck_seconds(self, worker: str) -> float:
        limits = self._attempts.get(worker, {}).copy().values()
        return max(limits, default=STUCK_SILENCES * self._silence_seconds)

    def give_up(self, worker: str, reason: str) -> None:
        """Stop using a worker. One on this host might wake in mid-write, so it is killed too."""
        _log.warning(
            "the worker %s is given up, because %s", self._membership.name_of(worker), reason
        )
        self._disconnect(worker, kill=self._dedicated or self.is_occupied(worker))
        self._membership.dismiss(worker, TimeoutError(reason))

    def has_stopped(self, worker: str) -> bool:
        """Whether a former member is sure to write no more. It waits for a killed one to exit."""
        if worker not in self._given_up:
            return True
        process = self._given_up[worker]
        return process is not None and processes.await_exit(process)

    def cancel(
        self,
        job: str,
        workers: Collection[str],
        shared_memory: bool = False,
        unwanted: Mapping[str, list[Key]] | None = None,
    ) -> Cancelled:
        """Stop a job's tasks on these workers, each of which then frees its `unwanted` chunks.

        If they write to the client's `shared_memory`, those of this host are stopped at any price.
        """
        ask = partial(self._ask_to_cancel, job, unwanted or {})
        try:
            answers = ask(workers, _CANCEL_SILENCES * self._silence_seconds)
            late = _timed_out(answers)
            near = [w for w in late if shared_memory and self._ipc_server.process_of(w) is not None]
            while near := _timed_out(ask(near, self._silence_seconds)):
                for worker in near:
                    if not self._is_known_to_be_busy(worker):
                        self.give_up(worker, "it does not stop writing when it is told to")
        except BackendUnavailable:
            return Cancelled(self._stop_without_scheduler(workers))
        answered = [w for w, answer in answers.items() if not isinstance(answer, BaseException)]
        return Cancelled(self._have_stopped(workers) and not late, answered)

    def _have_stopped(self, workers: Collection[str]) -> bool:
        """Whether all have stopped. Unlike `all`, this waits for every one that was killed."""
        return sum(map(self.has_stopped, workers)) == len(workers)

    def _ask_to_cancel(
        self, job: str, unwanted: Mapping[str, list[Key]], workers: Collection[str], seconds: float
    ) -> dict[str, Any]:
        """Return the answer or the error of each of the workers that is still a member."""
        link, is_member = self._link, self._membership.is_member
        if not (members := list(filter(is_member, workers))):
            return {}
        keywords = {worker: {"unwanted": keys} for worker, keys in unwanted.items()}
        arguments = (link.engine, job)
        return link.run(
            rpc.cancel_job, members, seconds, *arguments, wanted=is_member, keywords=keywords
        )

    def _is_known_to_be_busy(self, worker: str) -> bool:
        with contextlib.suppress(KeyError):  # it has left
            return self._link.call(self.is_busy(worker))
        return False

    def _stop_without_scheduler(self, workers: Collection[str]) -> bool:
        """Kill the writers on this host, and let the leases of the others run out.

        Return whether all of them are known to have stopped.
        """
        self.heartbeat.close()
        writers = set(filter(self.is_occupied, workers))
        for worker in self._membership.members():
            self.forget(worker)
        for worker in writers:
            self._disconnect(worker, kill=True)
        stopped = self._have_stopped(writers)
        time.sleep(0 if stopped or self._link.is_closing else self._silence_seconds)
        return stopped

    def _disconnect(self, worker: str, kill: bool) -> None:
        """Close a worker's IPC connections, after killing it if that is asked for and possible."""
        pid, self._given_up[worker] = self._ipc_server.process_of(worker), None
        if kill and pid is not None:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                process.kill()
                self._given_up[worker] = process
        self._ipc_server.hang_up(worker)


def _timed_out(answers: dict[str, Any]) -> list[str]:
    return [worker for worker, answer in answers.items() if isinstance(answer, TimeoutError)]
