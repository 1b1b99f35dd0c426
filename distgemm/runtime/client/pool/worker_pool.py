"""The workers that an engine uses, and the hardware that they add up to."""

import contextlib
import functools
import operator
import secrets
import statistics
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client

from distgemm.core import dask_internals
from distgemm.core.errors import BackendUnavailable, ClusterLost
from distgemm.core.units import format_count
from distgemm.planning.hardware import Hardware, Rates
from distgemm.runtime.client.pool.claims import Claims
from distgemm.runtime.client.pool.config import EngineConfig
from distgemm.runtime.client.pool.freed_arrays import FreedArrays
from distgemm.runtime.client.pool.link import Link
from distgemm.runtime.client.pool.membership import Membership
from distgemm.runtime.client.pool.recorded_rounds import RecordedRounds
from distgemm.runtime.client.pool.supervisor import Supervisor
from distgemm.runtime.client.pool.worker_setup import WorkerSetup
from distgemm.runtime.client.resident.budget import Budget
from distgemm.runtime.messages import Profile
from distgemm.transport.ipc_server import IpcServer

_FRESH_SECONDS = 1.0  # how long the list of workers is trusted
_POLL_SECONDS = 0.4  # how often `poll` refreshes it
_SCHEDULER_SILENCES = 2.4  # how long the scheduler may be silent, in units of `silence_seconds`


class WorkerPool:
    """Keeps an engine's workers in step with the scheduler's list, and holds what serves them.

    Workers that are `dedicated` belong to the engine's embedded cluster, so they may use all the
    cores of their host. `members`, `present` and `poll` all return the usable workers by address,
    and differ in what they wait for.
    """

    def __init__(self, client: Client, config: EngineConfig, dedicated: bool) -> None:
        self.client, self.config, self.dedicated = client, config, dedicated
        self.engine = secrets.token_hex(8)  # the id by which workers tell their engines apart
        self.link = Link(client, self.engine, _SCHEDULER_SILENCES * config.silence_seconds)
        self.ipc_server = IpcServer()
        self.budget = Budget(config.memory_bytes)
        self.claims = Claims(self.link, self.ipc_server)
        self.freed_arrays = FreedArrays(self.link)
        self.recorded_rounds = RecordedRounds(self.engine)
        self.membership = Membership(config.backend)
        shared = (config, dedicated, self.link, self.ipc_server, self.membership)
        self.supervisor = Supervisor(*shared)
        self.setup = WorkerSetup(*shared, self.supervisor)
        self._full_hardware: Hardware | None = None  # of a dedicated pool, with none restarting
        self._known_hardware: tuple[object, object, Hardware] | None = None  # after its sources
        self._refreshed_at, self._polling = 0.0, False
        self._outage: BackendUnavailable | None = None  # the error of the last refresh

    @property
    def backend(self) -> str:
        return self.membership.backend

    @property
    def are_all_near(self) -> bool:
        """Whether every member is on the client's host."""
        return all(profile.reaches_client for profile in self.membership.members().values())

    def assemble(self) -> None:
        """Wait for the workers that were asked for, and start the back end on them."""
        wanted, deadline = self.config.workers or 1, time.monotonic() + self.config.wait_seconds
        while len(threads := self.link.call(self.link.threads())) < wanted:
            if time.monotonic() > deadline:
                raise BackendUnavailable(
                    f"the cluster has {format_count(len(threads), 'worker')} after "
                    f"{self.config.wait_seconds:g} s, but {wanted} are needed; start more, or "
                    "raise wait_seconds"
                )
            time.sleep(0.1)
        may_fall_back, membership = self.backend == "auto", self.membership
        if not self.members(fresh=True) and may_fall_back and self.backend == "cuda":
            membership.backend, membership.surveys = "cpu", {}  # each failure has been warned of
            self.members(fresh=True)
        if not membership.profiles:
            raise BackendUnavailable(f"the cluster has no usable worker: {self.setup.last_problem}")

    def members(self, fresh: bool = False) -> dict[str, Profile]:
        """Return the usable workers, after waiting for any that have joined to be set up.

        With `fresh`, it asks the scheduler however recent the list is, and waits without a limit.
        """
        if fresh or time.monotonic() - self._refreshed_at > _FRESH_SECONDS:
            self.refresh()
            self.setup.wait(None if fresh else self.config.silence_seconds)
        return self.membership.members()

    def present(self, fresh: bool = False) -> dict[str, Profile]:
        """Return the workers that are usable now, without waiting for any to join.

        It is for a job that has started, so it raises ClusterLost if the scheduler is gone.
        """
        try:
            if fresh or time.monotonic() - self._refreshed_at > _FRESH_SECONDS:
                self.refresh()
        except BackendUnavailable as error:
            raise ClusterLost(str(error)) from None
        return self.membership.members()

    def poll(self) -> dict[str, Profile]:
        """Return the workers as last seen, and refresh the list in the background if that is due.

        It never waits. It raises ClusterLost if the last refresh failed.
        """
        with self.membership.lock:
            if not self._polling and time.monotonic() - self._refreshed_at > _POLL_SECONDS:
                self._polling = True
                threading.Thread(target=self._poll, name="distgemm-refresh", daemon=True).start()
            if self._outage is not None:
                raise ClusterLost(*self._outage.args)
            return self.membership.members()

    def refresh(self) -> None:
        """Drop the workers that have left, and begin to set up those that have joined."""
        known = list(self.membership.surveys)  # any added meanwhile is newer than the answer
        try:
            threads, self._outage = self.link.call(self.link.threads()), None
        except BackendUnavailable as error:
            self._outage = BackendUnavailable(*error.args)
            raise
        with self.membership.lock:
            self._refreshed_at = time.monotonic()
            for worker in known:
                if worker not in threads:
                    self.supervisor.forget(worker)
            self.setup.begin(threads)

    def expected_count(self) -> int:
        """Return the number of workers, including those that a nanny is restarting."""
        return (self.dedicated and self.config.workers) or len(self.membership.profiles)

    def left_out(self) -> dict[str, str]:
        """Return the workers that cannot be used, each with the reason."""
        surveys, why_unfit = self.membership.surveys.copy(), self.membership.why_unfit
        return {w: reason for w, survey in surveys.items() if (reason := why_unfit(survey))}

    def hardware(self) -> Hardware:
        """Return the hardware to plan for: what every member can do, at their median rates."""
        members = self.members()
        if self._full_hardware is not None and len(members) < self._full_hardware.workers:
            return self._full_hardware  # a restarting worker changes no plan, and so no bits
        if not members:
            self.assemble()
            members = self.members()
        known_members, known_paths, hardware = self._known_hardware or (None, None, None)
        if hardware is not None and known_members is members and known_paths is self.setup.paths:
            return hardware
        profiles, paths = list(members.values()), self.setup.paths
        rates = zip(*(vars(profile.rates).values() for profile in profiles), strict=True)
        medians = Rates(*map(statistics.median, rates))
        hardware = Hardware(
            backend=self.backend,
            device=profiles[0].device.name,
            workers=len(profiles),
            memory_bytes=min(self.budget.working_bytes(self.backend, members).values()),
            capabilities=functools.reduce(
                operator.and_, (profile.capabilities for profile in profiles)
            ),
            rates=replace(medians, direct_bytes=self._direct_rate(members, medians)),
            workers_per_host=min(Counter(profile.host for profile in profiles).values()),
        )
        self._known_hardware = (members, paths, hardware)
        self._full_hardware = hardware if self.dedicated else None
        return hardware

    def holders(self, keys: list[Any]) -> dict[Any, list[str]]:
        """Return the workers that have each of Dask's keys, but for those that were given up."""

        async def ask() -> dict[Any, Sequence[str]]:
            await self.claims.announce_all()
            return await dask_internals.who_has(self.client, keys)

        try:
            by_key = self.link.call(ask())
        except BackendUnavailable as error:
            raise ClusterLost(str(error)) from None
        return {key: [w for w in by_key[key] if not self.membership.is_given_up(w)] for key in keys}

    def close(self) -> None:
        """Free all resident chunks, close the workers' contexts, and stop watching them."""
        self.setup.closed = self.link.is_closing = True
        self.budget.free_all()
        with contextlib.suppress(BackendUnavailable):
            self.link.call(self.link.settle())
            self.setup.undo()
        self.supervisor.heartbeat.close()
        self.recorded_rounds.close()
        self.ipc_server.close()

    def _direct_rate(self, members: Collection[str], rates: Rates) -> float:
        """Return the median rate between neighbours. Without a path, bytes cross two links."""
        through_host = min(rates.link_bytes, rates.staging_bytes) / 2
        paths = (path for w in members for path in self.setup.paths.get(w, {}).values())
        measured = [path.bytes_per_second or through_host for path in paths]
        return statistics.median(measured) if measured else rates.direct_bytes

    def _poll(self) -> None:
        with contextlib.suppress(BackendUnavailable):
            self.refresh()
        self._polling = False
