"""The functions that a client has Dask run on its workers.

Dask passes the worker itself to a parameter that is named `dask_worker`.
"""

import asyncio
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import get_worker, secede

from distgemm.backends import gpus
from distgemm.backends.host_limits import Cores
from distgemm.core import dask_internals
from distgemm.core.errors import BackendUnavailable, JobCancelled
from distgemm.core.events import Usage
from distgemm.core.version import exact_version
from distgemm.runtime.messages import Copy, Profile, Settings, TaskRanges
from distgemm.runtime.worker.worker_context import WorkerContext, WorkerContexts
from distgemm.transport.chunk_store import Key
from distgemm.transport.neighbours.group import PeerPath
from distgemm.transport.replicas import ChunkId
from distgemm.transport.worker_chunks import chunk_key


@dataclass(frozen=True)
class Survey:
    """What a worker says of itself before a back end is chosen."""

    version: str  # its `exact_version`
    host: str
    cores: Cores
    gpu_problem: str | None  # why the CUDA back end cannot run there
    has_gpu: bool
    dask_limit_bytes: int | None  # near which Dask pauses or kills the worker
    name: str = ""  # by which Dask knows it. The survey of another version may lack this.


class Restarted(Exception):
    """The context that a task was meant for is gone, although its worker's address is in use."""


def survey(dask_worker: Any) -> Survey:
    """Describe a worker, without starting a back end on it."""
    # This adds our handlers even to a worker that goes unused: Dask may move a chunk there.
    contexts = WorkerContexts.of(dask_worker)
    has_gpu, problem = gpus.inspect(os.environ)
    limit_bytes, host = dask_internals.memory_limit_bytes(dask_worker), socket.gethostname()
    cores = Cores.of_this_process()
    problem = contexts.gpu_fault or problem
    return Survey(
        exact_version(), host, cores, problem, has_gpu, limit_bytes, str(dask_worker.name)
    )


async def open_context(by_worker: dict[str, Settings], dask_worker: Any) -> Profile:
    """Start an engine's back end on a worker, in the place of any context that it had there."""
    settings, contexts = by_worker[dask_worker.address], WorkerContexts.of(dask_worker)
    try:
        await contexts.close_context(settings.engine)
        context = await asyncio.to_thread(WorkerContext, contexts, settings)
    except BackendUnavailable:
        raise
    except Exception as error:
        raise BackendUnavailable(
            f"the {settings.backend} back end cannot start: {type(error).__name__}: {error}"
        ) from error
    contexts.closing = False
    return context.profile


async def close_context(engine: str, dask_worker: Any) -> None:
    """Free all that an engine has on a worker."""
    await WorkerContexts.of(dask_worker).close_context(engine)


def set_monitored(engine: str, on: bool, dask_worker: Any) -> None:
    """Switch a worker's sensors and tracing on or off, to measure what they cost."""
    contexts = WorkerContexts.of(dask_worker)
    contexts.replace_sensors(None)
    contexts[engine].set_monitored(on)


async def cancel_job(engine: str, job: str, dask_worker: Any, unwanted: Sequence[Key] = ()) -> None:
    """Stop a job's tasks on a worker, and then free the `unwanted` chunks that they have kept."""
    if context := WorkerContexts.of(dask_worker).get(engine):
        await asyncio.to_thread(context.pipeline.cancel, job)
        if unwanted:
            context.chunk_store.free(list(unwanted))


async def meet_neighbours(
    engine: str, hosts: Sequence[Sequence[str]], most_probes: int, seconds: float, dask_worker: Any
) -> dict[str, PeerPath]:
    """Tell a worker of the workers of each host. Return its paths from `most_probes` neighbours."""
    neighbours = WorkerContexts.of(dask_worker)[engine].neighbours

    def meet() -> dict[str, PeerPath]:
        neighbours.meet(next(workers for workers in hosts if neighbours.address in workers))
        probed = neighbours.prompt()[:most_probes]
        for neighbour in probed:
            neighbour.has_path(seconds)
        return {x.address: x.path for x in probed if x.path is not None}

    return await asyncio.to_thread(meet)


async def replicate(
    engine: str, message: Copy, numbers: Mapping[str, Sequence[int]], dask_worker: Any
) -> None:
    """Have a worker copy its `numbers` of a Resident's chunks into replicas."""
    pipeline = WorkerContexts.of(dask_worker)[engine].pipeline
    runs = [range(number, number + 1) for number in numbers[dask_worker.address]]
    await asyncio.to_thread(pipeline.run, message, runs)


def whole_replicas(engine: str, array: str, numbers: Sequence[int], dask_worker: Any) -> list[int]:
    """Return those of a Resident's chunks of which a worker has a whole replica."""
    return list(WorkerContexts.of(dask_worker)[engine].chunk_store.replicas.whole(array, numbers))


async def restore_chunks(
    engine: str, array: str, name: str, numbers: Mapping[str, Sequence[int]], dask_worker: Any
) -> list[int]:
    """Turn a worker's replicas into chunks of `name`. Return those of its `numbers` that it had."""
    store = WorkerContexts.of(dask_worker)[engine].chunk_store
    whole = store.replicas.whole(array, numbers[store.address])
    for number, chunk in whole.items():
        dask_internals.put_data(dask_worker, chunk_key(name, number, store.address), chunk)
        store.replicas.forget(ChunkId(array, number))
    return list(whole)


def run_task(
    engine: str,
    token: str,
    attempt: int,
    payload: bytes | None,
    ranges: TaskRanges,
    has_successor: bool,
) -> Usage:
    """Run one attempt at a task in the context that `token` names. This is the Dask task.

    `payload` is the pickled TaskMessage. If it is None, the client has sent it directly, and this
    only waits for the outcome. `has_successor` says that more tasks are meant for this worker.
    """
    worker = get_worker()
    contexts, key = WorkerContexts.of(worker), worker.get_current_task()
    context = contexts.get(engine)
    if context is None or context.profile.token != token:
        raise JobCancelled("the worker is closing") if contexts.closing else Restarted()

    def is_wanted() -> bool:
        return dask_internals.is_task_wanted(worker, key)

    # With one thread, the next task could not start while this one waits for its last tiles.
    on_issued = (
        secede if has_successor and dask_internals.thread_count(worker) == 1 else lambda: None
    )
    if payload is not None:
        return context.attempts.run(attempt, payload, ranges, on_issued, is_wanted)
    on_issued()
    return context.attempts.outcome(attempt, is_wanted, is_last=not has_successor)
