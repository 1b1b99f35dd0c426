"""What each engine keeps inside a Dask worker, and the handlers by which clients reach it."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import threadpoolctl
from distributed import get_worker

from distgemm.backends.registry import open_backend
from distgemm.core import dask_internals
from distgemm.core.dtypes import HostArray, for_dask
from distgemm.core.errors import WorkerBroken
from distgemm.core.events import HEARTBEAT_KEY, Reading
from distgemm.core.geometry import Shape
from distgemm.runtime.messages import (
    BEGIN,
    DROP,
    FREE,
    IDLE_SECONDS,
    LEAST_HOST_BYTES,
    Profile,
    Settings,
    replay_socket_of,
    topic_of,
)
from distgemm.runtime.worker import calibration, heap
from distgemm.runtime.worker.attempts import Attempts
from distgemm.runtime.worker.lease import Lease
from distgemm.runtime.worker.pipeline import Pipeline
from distgemm.runtime.worker.replay_server import ReplayServer
from distgemm.runtime.worker.sensors import Sensors
from distgemm.runtime.worker.transfers import size_staging
from distgemm.runtime.worker.turns import Turns
from distgemm.transport import wire
from distgemm.transport.chunk_store import ChunkStore, Key, serve_chunk
from distgemm.transport.ipc_client import IpcClient
from distgemm.transport.mailbox import Mailbox
from distgemm.transport.neighbours.group import Neighbours

_log = logging.getLogger("distgemm")

_EXIT_DELAY_SECONDS = 1.0  # for the error of a broken worker to reach the scheduler


class WorkerContext:
    """One engine's back end, pipeline, connections and lease on one worker.

    Creating it measures the worker's rates, so do that off the event loop. It closes when the
    client asks it to or goes away, or with the worker.
    """

    def __init__(self, contexts: "WorkerContexts", settings: Settings) -> None:
        self._contexts, self._settings, worker = contexts, settings, contexts.worker
        self._close_lock = threading.Lock()
        self._closed = threading.Event()
        self.lease = Lease(settings.silence_seconds)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(
                contexts.pop, settings.engine, None
            )  # last, so others wait for `close`
            backend = self._backend = open_backend(settings.backend)
            ipc_client = self._ipc_client = IpcClient(settings.ipc_server, backend.page_lock)
            cleanup.callback(ipc_client.close)
            threads, buffer_bytes = size_staging(
                settings.backend,
                settings.cores,
                settings.host_memory_bytes or _default_staging_bytes(settings.dask_limit_bytes),
            )
            self.mailbox = Mailbox(dask_internals.event_loop(worker))
            chunk_store = self.chunk_store = ChunkStore(worker, backend, settings.silence_seconds)
            cleanup.callback(chunk_store.drop, settings.engine)
            cleanup.callback(chunk_store.replicas.close)
            self.neighbours = Neighbours(settings.engine, chunk_store, settings.silence_seconds)
            cleanup.callback(self.neighbours.table.close)
            cleanup.callback(self.neighbours.close)
            turns = contexts.turns if settings.takes_turns else None
            self.pipeline = Pipeline(
                ipc_client, self.mailbox, chunk_store, self.neighbours, threads, buffer_bytes, turns
            )
            self.attempts = Attempts(
                self.pipeline,
                self.lease,
                self._notify_client,
                self._check_device,
                contexts.read_sensors,
            )
            cleanup.callback(self.attempts.close)
            cleanup.callback(self.pipeline.close)
            with contextlib.suppress(OSError):  # without the socket, tasks only begin later
                replay_server = ReplayServer(
                    replay_socket_of(settings.engine, worker.address),
                    self.pipeline,
                    chunk_store,
                    self.attempts.new_tracer,
                    contexts.read_sensors,
                )
                cleanup.callback(replay_server.close)
            stages = self.pipeline.stages
            if settings.backend == "cpu":  # OpenMP keeps its count per thread
                limits = stages.compute.submit(
                    threadpoolctl.threadpool_limits, settings.cores, "blas"
                )
                cleanup.callback(limits.result().restore_original_limits)
            rates = self.pipeline.rates = stages.compute.submit(
                calibration.measure, settings.backend, backend, stages.device_ops, threads
            ).result()
            device = backend.device()
            if turns is not None:  # the other engines give their memory up when this one needs it
                free_bytes = min(device.total_bytes, device.free_bytes + turns.working_bytes)
                device = replace(device, free_bytes=free_bytes)
            self._cleanup = cleanup.pop_all()
        contexts[settings.engine] = self
        self.profile = Profile(
            secrets.token_hex(8),
            device,
            backend.capabilities,
            rates,
            ipc_client.watch_client(worker.address, self._on_message, self.close),
            settings.dask_limit_bytes,
            wire.host_identity(),
        )
        self.set_monitored(settings.monitored)
        threading.Thread(target=self._upkeep, name="distgemm-upkeep", daemon=True).start()

    def set_monitored(self, on: bool) -> None:
        """Switch tracing on or off, and start the worker's sensors if they are needed.

        The sensors outlast this context, so that an idle cluster still shows its GPUs.
        """
        contexts, settings = self._contexts, self._settings
        self.attempts.traced = on
        if on and (contexts.sensors is None or contexts.sensors.backend != settings.backend):
            with contextlib.suppress(Exception):  # as when no thread can be started
                name, device = str(contexts.worker.name), self.profile.device
                contexts.replace_sensors(Sensors(name, settings.backend, device, settings.cores))

    def close(self) -> None:
        with self._close_lock:
            self._closed.set()
            self._cleanup.close()
            self.pipeline.collect_garbage()

    def _on_message(self, kind: str, *arguments: Any) -> None:
        """Act on what the client has sent over its socket."""
        actions: dict[str, Callable[..., None]] = {
            BEGIN: self.attempts.begin,
            FREE: self._free,
            DROP: self.chunk_store.drop,
        }
        actions[kind](*arguments)

    def _free(self, token: str, keys: list[list[Any]]) -> None:
        """Free chunks that the scheduler has not heard of, unless another context made them."""
        if token == self.profile.token:
            self.chunk_store.free(list(map(tuple, keys)))

    def _notify_client(self, *message: Any) -> None:
        """Send the client a message: over its socket if that is in reach, or else through Dask."""
        if self._ipc_client.reaches_client:
            self._ipc_client.send(*message)
        else:
            self._contexts.worker.log_event(topic_of(self._settings.engine), message)

    def _check_device(self, job: str) -> None:
        """Raise WorkerBroken if a task's failure has left the device unusable.

        Some CUDA errors stick to a process. It then exits, if there is a nanny to replace it.
        """
        try:
            self._backend.synchronize()
        except Exception as error:
            cause = self._contexts.gpu_fault = (
                f"its GPU has failed ({type(error).__name__}: {error})"
            )
            self.pipeline.cancel(job)
            self.neighbours.close()  # its memory may be at fault
            if dask_internals.has_nanny(self._contexts.worker):
                _log.error("this worker restarts, because %s", cause)
                threading.Timer(_EXIT_DELAY_SECONDS, os._exit, [1]).start()
            raise WorkerBroken(cause) from None

    def _upkeep(self) -> None:
        """Until closed, free idle memory, and close this context if its client has gone."""
        while not self._closed.wait(min(IDLE_SECONDS / 2, self.lease.heartbeat_seconds)):
            if self._contexts.gpu_fault is None:
                self.pipeline.release_if_idle(IDLE_SECONDS)
                self.pipeline.memory.free_spares()
                self.chunk_store.replicas.trim()
            self.pipeline.collect_garbage()
            heap.trim()
            if self.lease.misses_heartbeats and self._client_has_gone():
                self.close()

    def _client_has_gone(self) -> bool:
        """Ask the scheduler, since a client that is only suspended keeps its resident chunks."""
        worker = self._contexts.worker
        question = dask_internals.has_client_left(worker, self._settings.client)
        try:
            answer = asyncio.run_coroutine_threadsafe(question, dask_internals.event_loop(worker))
            return answer.result(self.lease.heartbeat_seconds)
        except (OSError, RuntimeError, concurrent.futures.CancelledError):
            return False


def _default_staging_bytes(dask_limit_bytes: int | None) -> int | None:
    """Return a quarter of Dask's memory limit for the worker, if it has one."""
    return dask_limit_bytes and max(LEAST_HOST_BYTES, dask_limit_bytes // 4)


class WorkerContexts(dict[str, WorkerContext]):
    """A worker's contexts by engine id. It is a Dask extension, and so closes with the worker."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.closing = False  # whether the worker itself is shutting down
        self.gpu_fault: str | None = None  # why its GPU can no longer be used
        self.sensors: Sensors | None = None
        self.turns = Turns()
        dask_internals.add_handlers(
            worker,
            distgemm_hello=self._hello,
            distgemm_relay=self._relay,
            distgemm_chunk=self._serve_chunk,
            distgemm_drop_replicas=self._drop_replicas,
            distgemm_heartbeat=self._heartbeat,
        )
        dask_internals.add_metric(worker, HEARTBEAT_KEY, self.read_sensors)

    @classmethod
    def of(cls, worker: Any) -> "WorkerContexts":
        """Return the worker's one instance, which the first call installs."""
        contexts: WorkerContexts = dask_internals.extension(worker, "distgemm", cls)
        return contexts

    def close(self) -> None:
        self.closing = True
        self.replace_sensors(None)
        for context in list(self.values()):
            context.close()

    def replace_sensors(self, sensors: Sensors | None) -> None:
        old, self.sensors = self.sensors, sensors
        if old is not None:
            old.close()

    def read_sensors(self) -> Reading:
        """Return the latest sample, with what the contexts hold and have probed, and any fault."""
        if (sensors := self.sensors) is None:
            return Reading()
        reading, contexts = sensors.read(), list(self.values())
        pipelines = [context.pipeline for context in contexts]
        reading["replica_bytes"] = sum(context.chunk_store.replicas.nbytes for context in contexts)
        if contexts and (peer_rates := contexts[-1].neighbours.rates()):
            reading["peer_rates"] = peer_rates
        if limit_bytes := max((pipeline.limit_bytes for pipeline in pipelines), default=0):
            reading["working_bytes"] = sum(pipeline.working_bytes for pipeline in pipelines)
            reading["limit_bytes"] = max(
                limit_bytes, sum(p.limit_bytes for p in pipelines if p.working_bytes)
            )
        return (reading | Reading(fault=self.gpu_fault)) if self.gpu_fault else reading

    async def close_context(self, engine: str) -> None:
        if context := self.get(engine):
            await asyncio.to_thread(context.close)

    def _hello(self, engine: str) -> str | None:
        """Answer with this worker's address, by which a client knows that it has the right one."""
        return self.worker.address if engine in self else None

    async def _heartbeat(self, engine: str, stamp: float | None, given_up: bool) -> Any:
        """Renew an engine's lease, and report its progress. Answer None if it has no context.

        A client that has given this worker up passes `given_up`, so that none of its old tasks goes
        on.
        """
        if given_up and self.gpu_fault is None:
            await self.close_context(engine)
        if given_up or (context := self.get(engine)) is None:
            return None
        return (*context.lease.renew(stamp), context.pipeline.activity())

    async def _serve_chunk(self, key: Key, region: list[Any], on_gpu: bool) -> dict[str, Any]:
        """Answer another worker's request for a region of a chunk, or say why none is served."""
        if self.gpu_fault:
            return {"fault": self.gpu_fault}
        return await serve_chunk(self.worker, key, region, on_gpu)

    def _drop_replicas(self, engine: str, arrays: list[str]) -> None:
        """Take the client's word that these Residents have been freed."""
        if context := self.get(engine):
            for array in arrays:
                context.chunk_store.replicas.drop_array(array)

    async def _relay(self, engine: str, verb: str, **arguments: Any) -> Any:
        """Answer a call from the client's RelayServer. Answer None if its context has closed."""
        if engine not in self:
            return None
        mailbox = self[engine].mailbox
        verbs: dict[str, Callable[..., Awaitable[Any]]] = {
            "collect": mailbox.collect,
            "take": mailbox.take,
            "answer": mailbox.answer,
            "store": self._store_chunk,
            "copy": self[engine].chunk_store.copy,
        }
        return await verbs[verb](**arguments)

    async def _store_chunk(self, key: Key, data: HostArray, shape: Shape, dtype: str) -> None:
        """Keep a chunk that the client has relayed, for other workers to fetch."""
        dask_internals.put_data(self.worker, key, for_dask(data.view(dtype).reshape(shape)))


def of_this_worker(engine: str | None) -> WorkerContext | None:
    """Return an engine's context on the worker that runs this task. There may be none."""
    try:
        return WorkerContexts.of(get_worker()).get(engine or "")
    except ValueError:
        return None
