"""What one engine keeps inside one Dask worker, and the functions that Dask runs there."""

import asyncio
import contextlib
import os
import pickle
import socket
import threading
from dataclasses import dataclass
from typing import Any

import threadpoolctl
from dask.system import cpu_count
from distributed import get_worker, secede

from distgemm.backends.base import Device
from distgemm.backends.table import open_backend
from distgemm.errors import BackendUnavailable, JobCancelled
from distgemm.events import Usage
from distgemm.ops.base import Abilities
from distgemm.planning.hardware import Rates
from distgemm.runtime import calibration, gpus
from distgemm.runtime.pipeline import Pipeline
from distgemm.runtime.transfers import LEAST_HOST_BYTES, size_staging
from distgemm.storage.borrower import Borrower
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
            self.pipeline = Pipeline(backend, borrower, threads, buffer_bytes)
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

    @classmethod
    def of(cls, worker: Any) -> "Stations":
        stations: Stations = worker.extensions.setdefault("distgemm", cls())
        return stations

    def close(self) -> None:
        for station in list(self.values()):
            station.close()


def survey(dask_worker: Any) -> Survey:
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


def compute_tiles(engine: str, payload: bytes, attempt: int, tiles: range, more: bool) -> Usage:
    """The Dask task. `more` says that further tasks of the job are meant for this worker."""
    worker = get_worker()
    station = Stations.of(worker).get(engine)
    if station is None:
        raise JobCancelled("the engine has been closed")
    # With one thread, the next task could not start while this one waits for its last tiles.
    on_issued = secede if more and worker.state.nthreads == 1 else lambda: None
    assignment = pickle.loads(payload)
    usage = station.pipeline.run(assignment, tiles, on_issued)
    # A client on this host hears at once, about 5 ms before Dask brings it the same news.
    station.borrower.tell(assignment.job, attempt, *vars(usage).values())
    return usage
