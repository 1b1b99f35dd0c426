"""The workers that an engine uses, and the hardware that they add up to."""

import asyncio
import contextlib
import functools
import operator
import secrets
import statistics
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client

from distgemm.errors import BackendUnavailable
from distgemm.planning.hardware import Hardware, Rates
from distgemm.runtime import station
from distgemm.runtime.budget import Budget
from distgemm.runtime.station import Profile, Settings, Survey
from distgemm.storage.lender import Lender
from distgemm.units import format_count
from distgemm.version import VERSION

T = TypeVar("T")

_FRESH_SECONDS = 1.0  # how long the list of workers is trusted
_SCHEDULER_SECONDS = 60.0  # how long a scheduler may take to answer
_SETTLE_SECONDS = 1.0
_SUBMIT_SECONDS = 5.0  # how long Dask may take to send a graph
_STOP_SECONDS = 30.0  # how long a worker may take to stop a job


@dataclass(frozen=True)
class Wishes:
    """An engine's arguments."""

    backend: str
    workers: int | None
    memory_bytes: int | None
    host_memory_bytes: int | None
    wait_seconds: float


class Crew:
    def __init__(self, client: Client, wishes: Wishes, dedicated: bool) -> None:
        """Workers that are `dedicated` to this engine may use all the cores of their host."""
        self.client, self.wishes, self.dedicated = client, wishes, dedicated
        self.backend = wishes.backend
        self.engine = secrets.token_hex(8)
        self.lender = Lender()
        self.waiters: set[asyncio.Task[None]] = set()  # for Dask's futures, on the client's loop
        self.behind_scheduler: dict[str, bool] = {}  # whether a worker is closed to this host
        self.budget = Budget(wishes.memory_bytes)
        self._lock = threading.RLock()
        self._surveys: dict[str, Survey | BaseException] = {}
        self._members: dict[str, Profile] = {}
        self._problem = "no worker has joined it"
        self._refreshed = 0.0

    def assemble(self) -> None:
        """Wait for the workers that were asked for, and start the back end on them."""
        wanted, deadline = self.wishes.workers or 1, time.monotonic() + self.wishes.wait_seconds
        while len(threads := self._threads()) < wanted:
            if time.monotonic() > deadline:
                raise BackendUnavailable(
                    f"the cluster has {format_count(len(threads), 'worker')} after "
                    f"{self.wishes.wait_seconds:g} s, but {wanted} are needed; start more, or "
                    "raise wait_seconds"
                )
            time.sleep(0.1)
        first_choice = self.backend == "auto"
        if not self.members(fresh=True) and first_choice and self.backend == "cuda":
            self.backend, self._surveys = "cpu", {}  # each worker's trouble has been warned of
            self.members(fresh=True)
        if not self._members:
            raise BackendUnavailable(f"the cluster has no usable worker: {self._problem}")

    def members(self, fresh: bool = False) -> dict[str, Profile]:
        """The usable workers by address. Any that have joined since the last look are set up."""
        with self._lock:
            if fresh or time.monotonic() - self._refreshed > _FRESH_SECONDS:
                threads = self._threads()
                self._surveys = {a: s for a, s in self._surveys.items() if a in threads}
                self._members = {a: p for a, p in self._members.items() if a in threads}
                if new := [address for address in threads if address not in self._surveys]:
                    self._surveys |= self._run(station.survey, new, self.wishes.wait_seconds)
                self._recruit(threads)
                self._refreshed = time.monotonic()
            return dict(self._members)

    def hardware(self) -> Hardware:
        """What every member can do, at their median rates."""
        if not self.members():
            self.assemble()
        members = self.members()
        profiles = list(members.values())
        rates = zip(*(vars(profile.rates).values() for profile in profiles), strict=True)
        return Hardware(
            backend=self.backend,
            device=profiles[0].device.name,
            workers=len(profiles),
            memory_bytes=min(self.budget.working_bytes(self.backend, members).values()),
            abilities=functools.reduce(operator.and_, (profile.abilities for profile in profiles)),
            rates=Rates(*map(statistics.median, rates)),
        )

    def dismiss(self, worker: str, reason: BaseException) -> None:
        """Stop using a worker, although Dask still lists it."""
        with self._lock:
            self._members.pop(worker, None)
            self._surveys[worker] = reason

    def forget(self, worker: str) -> None:
        """Set it up anew at the next look."""
        with self._lock:
            self._members.pop(worker, None)
            self._surveys.pop(worker, None)

    def cancel(self, job: str, workers: Collection[str]) -> None:
        """Returns once no worker that answers is working on the job."""
        with contextlib.suppress(BackendUnavailable):
            self._run(station.cancel_job, workers, _STOP_SECONDS, self.engine, job)

    def close(self) -> None:
        async def settle() -> None:
            """Dask logs a warning if its workers go while it is fetching a result."""
            if self.waiters:
                await asyncio.wait(self.waiters, timeout=_SETTLE_SECONDS)

        self.budget.free_all()
        with contextlib.suppress(BackendUnavailable):
            self.call(settle())
        if not self.dedicated:
            with contextlib.suppress(BackendUnavailable):
                self._run(station.close_station, self._members, _STOP_SECONDS, self.engine)
        self.lender.close()

    def call(self, coroutine: Coroutine[Any, Any, T], seconds: float = _SCHEDULER_SECONDS) -> T:
        """Run a coroutine on the client's event loop."""
        try:
            if self.client.status != "running":
                coroutine.close()
                raise ConnectionError(f"its client is {self.client.status}")
            loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result(seconds)
        except (OSError, RuntimeError) as error:
            raise BackendUnavailable(
                f"the Dask scheduler does not answer ({type(error).__name__}: {error}); "
                "check that it runs, and start a new engine"
            ) from None

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """The same without waiting. Closing the engine gives it a moment to finish."""

        def begin() -> None:
            self.waiters.add(waiter := asyncio.ensure_future(coroutine))
            waiter.add_done_callback(self.waiters.discard)

        self.client.loop.add_callback(begin)  # type: ignore[union-attr]

    def outlast_pending(self, kept: object) -> None:
        """Keep an object alive until the futures that the client is about to make are done."""
        futures = self.client.futures

        def look(keys: Collection[Any], kept: object) -> None:
            waiting = [k for k in list(keys) if k in futures and futures[k].status == "pending"]
            if waiting and self.client.status == "running":
                asyncio.get_running_loop().call_later(_FRESH_SECONDS, look, waiting, kept)

        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        loop.call_soon_threadsafe(loop.call_later, _SUBMIT_SECONDS, look, futures, kept)

    def _threads(self) -> dict[str, int]:
        async def ask() -> dict[str, int]:
            return dict(await self.client.nthreads())

        return self.call(ask())

    def _run(
        self,
        function: Callable[..., Any],
        workers: Collection[str],
        seconds: float,
        *arguments: Any,
    ) -> dict[str, Any]:
        """Each worker's result, or its error."""

        async def on(worker: str) -> Any:
            call = self.client.run(function, *arguments, workers=[worker], on_error="return")
            reply = asyncio.ensure_future(asyncio.wait_for(call, seconds))
            # The scheduler tries for half a minute to connect to a worker that has died.
            while not (await asyncio.wait([reply], timeout=_FRESH_SECONDS))[0]:
                if worker not in await self.client.nthreads():
                    reply.cancel()
                    raise ConnectionError("it has left")
            return reply.result()[worker]

        async def on_all() -> list[Any]:
            return await asyncio.gather(*map(on, workers), return_exceptions=True)

        return dict(zip(workers, self.call(on_all(), seconds + _SCHEDULER_SECONDS), strict=True))

    def _recruit(self, threads: dict[str, int]) -> None:
        surveys = {a: s for a, s in sorted(self._surveys.items()) if isinstance(s, Survey)}
        if self.backend == "auto" and surveys:
            self._choose_backend(list(surveys.values()))
        for address, found in self._surveys.items():
            if problem := self._unfit(found):
                self._problem = f"{address}: {problem}"
        fit = [address for address, found in surveys.items() if not self._unfit(found)]
        room = (self.wishes.workers or len(fit)) - len(self._members)
        new = [address for address in fit if address not in self._members][: max(0, room)]
        if not new:
            return
        neighbours = Counter(surveys[address].host for address in fit)
        if self.dedicated:  # some may be restarting
            neighbours = Counter(dict.fromkeys(neighbours, self.wishes.workers or 1))
        settings = {}
        for address in new:
            found = surveys[address]
            cores = max(1, found.cores // neighbours[found.host])
            if self.backend == "cpu" and not self.dedicated:
                cores = min(cores, threads[address])
            settings[address] = Settings(
                self.engine,
                self.backend,
                self.lender.address,
                cores,
                self.wishes.host_memory_bytes,
                found.dask_limit_bytes,
            )
        opened = self._run(station.open_station, new, self.wishes.wait_seconds, settings)
        for address, profile in opened.items():
            if isinstance(profile, Profile):
                self._members[address] = profile
            else:
                self._surveys[address] = profile
                self._problem = f"{address}: {self._unfit(profile)}"
                warnings.warn(f"not using the worker {self._problem}", stacklevel=2)

    def _choose_backend(self, surveys: list[Survey]) -> None:
        self.backend = "cuda" if any(found.gpu_problem is None for found in surveys) else "cpu"
        for found in surveys:
            if found.has_gpu and found.gpu_problem:
                warnings.warn(
                    f"not using the GPU of {found.host}: {found.gpu_problem}", stacklevel=2
                )

    def _unfit(self, found: Survey | BaseException) -> str | None:
        if isinstance(found, ImportError):
            return f"{found}; install distgemm {VERSION} for the workers too"
        if isinstance(found, BaseException):
            return f"{type(found).__name__}: {found}"
        if found.version != VERSION:
            return f"it has distgemm {found.version}; install {VERSION}, as the client has"
        return found.gpu_problem if self.backend == "cuda" else None
