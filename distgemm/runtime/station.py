"""What one engine keeps inside one Dask worker, and the functions that Dask runs there."""

import asyncio
import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import threadpoolctl
from dask.system import cpu_count
from distributed import get_worker, secede

from distgemm.backends.base import Device
from distgemm.backends.table import open_backend
from distgemm.dtypes import HostArray
from distgemm.errors import BackendUnavailable, JobCancelled
from distgemm.events import Usage
from distgemm.geometry import Shape
from distgemm.ops.base import Abilities
from distgemm.planning.hardware import Rates
from distgemm.runtime import calibration, gpus
from distgemm.runtime.pipeline import Pipeline
from distgemm.runtime.transfers import LEAST_HOST_BYTES, size_staging
from distgemm.storage.borrower import Borrower
from distgemm.storage.mailbox import Mailbox
from distgemm.storage.shelf import Key, Shelf, serve_piece
from distgemm.version import VERSION

_IDLE_SECONDS = 10.0  # after which a worker gives its working memory back
_MOST_COPY_THREADS = {"cpu": 4, "cuda": 16}


@dataclass(frozen=True)
class Survey:
    """What a worker says of itself before a back end is chosen."""

    version: str
    host: str
    cores: int
    gpu_problem: str | None  # why the CUDA back end cannot run there
    has_gpu: bool
    dask_limit_bytes: int | None  # near which Dask pauses or kills the worker


@dataclass(frozen=True)
class Settings:
    engine: str
    backend: str
    lender: str
    cores: int  # this worker's part of its host
    host_memory_bytes: int | None
    dask_limit_bytes: int | None


@dataclass(frozen=True)
class Profile:
    device: Device
    abilities: Abilities
    rates: Rates
    reaches_client: bool
    dask_limit_bytes: int | None


class Restarted(Exception):
    """The worker is a new process under an address that the engine knows."""


class Station:
    def __init__(self, stations: "Stations", settings: Settings) -> None:
        self._closing = threading.Lock()
        self._closed = threading.Event()
        with contextlib.ExitStack() as cleanup:
            backend = open_backend(settings.backend)
            borrower = self.borrower = Borrower(settings.lender, backend.lock)
            cleanup.callback(borrower.close)
            threads, buffer_bytes = size_staging(
                min(settings.cores, _MOST_COPY_THREADS[settings.backend]),
                settings.host_memory_bytes or _default_staging_bytes(settings.dask_limit_bytes),
            )
            worker = stations.worker
            self.mailbox, shelf = Mailbox(worker.loop.asyncio_loop), Shelf(worker, backend)
            cleanup.callback(shelf.drop, settings.engine)
            self.pipeline = Pipeline(borrower, self.mailbox, shelf, threads, buffer_bytes)
            cleanup.callback(self.pipeline.close)
            stages = self.pipeline.stages
            if settings.backend == "cpu":  # OpenMP keeps its count per thread
                limits = stages.compute.submit(
                    threadpoolctl.threadpool_limits, settings.cores, "blas"
                )
                cleanup.callback(limits.result().restore_original_limits)
            rates = stages.compute.submit(
                calibration.measure, settings.backend, backend, stages.calculator, threads
            ).result()
            device = backend.device()
            self._cleanup = cleanup.pop_all()
        stations[settings.engine] = self
        stations.known.add(settings.engine)
        self._cleanup.callback(stations.pop, settings.engine, None)
        self.profile = Profile(
            device,
            backend.abilities,
            rates,
            borrower.watch_client(self.close),
            settings.dask_limit_bytes,
        )
        threading.Thread(target=self._tidy, name="distgemm-tidy", daemon=True).start()

    def close(self) -> None:
        with self._closing:
            self._closed.set()
            self._cleanup.close()

    def _tidy(self) -> None:
        while not self._closed.wait(_IDLE_SECONDS / 2):
            self.pipeline.release_if_idle(_IDLE_SECONDS)


def _default_staging_bytes(dask_limit_bytes: int | None) -> int | None:
    return dask_limit_bytes and max(LEAST_HOST_BYTES, dask_limit_bytes // 4)


class Stations(dict[str, Station]):
    """A worker's stations by engine. Dask closes it with the worker, as an extension."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.known: set[str] = set()  # every engine that has had one
        worker.handlers.update(
            distgemm_hello=self._hello,
            distgemm_mail=self._mail,
            distgemm_piece=self._piece,
        )

    @classmethod
    def of(cls, worker: Any) -> "Stations":
        if "distgemm" not in worker.extensions:
            worker.extensions["distgemm"] = cls(worker)
        stations: Stations = worker.extensions["distgemm"]
        return stations

    def close(self) -> None:
        for station in list(self.values()):
            station.close()

    def _hello(self, engine: str) -> str | None:
        return self.worker.address if engine in self else None

    async def _piece(self, key: Key, region: list[Any]) -> dict[str, Any]:
        return await serve_piece(self.worker, key, region)

    async def _mail(self, engine: str, verb: str, **arguments: Any) -> Any:
        """A courier's call. A station that has closed answers None."""
        if engine not in self:
            return None
        mailbox = self[engine].mailbox
        verbs: dict[str, Callable[..., Awaitable[Any]]] = {
            "collect": mailbox.collect,
            "take": mailbox.take,
            "answer": mailbox.answer,
            "store": self._store,
        }
        return await verbs[verb](**arguments)

    async def _store(self, key: Key, data: HostArray, shape: Shape, dtype: str) -> None:
        self.worker.update_data({key: data.view(dtype).reshape(shape)})


def survey(dask_worker: Any) -> Survey:
    Stations.of(dask_worker)  # any worker may come to hold a chunk that others need
    present, problem = gpus.inspect(os.environ)
    limit = dask_worker.memory_manager.memory_limit
    return Survey(VERSION, socket.gethostname(), cpu_count(), problem, present, limit)


async def open_station(settings: dict[str, Settings], dask_worker: Any) -> Profile:
    mine = settings[dask_worker.address]
    try:
        station = await asyncio.to_thread(Station, Stations.of(dask_worker), mine)
    except BackendUnavailable:
        raise
    except Exception as error:
        raise BackendUnavailable(
            f"the {mine.backend} back end cannot start: {type(error).__name__}: {error}"
        ) from error
    return station.profile


async def close_station(engine: str, dask_worker: Any) -> None:
    if station := Stations.of(dask_worker).get(engine):
        await asyncio.to_thread(station.close)


async def cancel_job(engine: str, job: str, dask_worker: Any) -> None:
    if station := Stations.of(dask_worker).get(engine):
        await asyncio.to_thread(station.pipeline.cancel, job)


def of_this_worker(engine: str | None) -> Station | None:
    """For a task that may be running anywhere."""
    try:
        return Stations.of(get_worker()).get(engine or "")
    except ValueError:
        return None


def run_task(engine: str, attempt: int, payload: bytes, numbers: range, more: bool) -> Usage:
    """The Dask task. `more` says that further tasks of the job are meant for this worker."""
    worker = get_worker()
    stations = Stations.of(worker)
    station = stations.get(engine)
    if station is None:
        raise JobCancelled("the worker is closing") if engine in stations.known else Restarted()
    # With one thread, the next task could not start while this one waits for its last tiles.
    on_issued = secede if more and worker.state.nthreads == 1 else lambda: None
    order = pickle.loads(payload)
    usage = station.pipeline.run(order, numbers, on_issued)
    # A client on this host hears at once, about 5 ms before Dask brings it the same news.
    station.borrower.tell(order.job, attempt, *vars(usage).values())
    return usage
