"""A worker's pipeline: its threads, its working memory, and how tasks take turns in them."""

import contextlib
import functools
import gc
import itertools
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from distgemm.backends.cpu.backend import CpuBackend
from distgemm.core.errors import DistgemmError, JobCancelled, WorkerUnfit
from distgemm.core.events import OUT, PARTS, TILES, Usage
from distgemm.core.units import MiB
from distgemm.ops.common.split_k import addend_ports
from distgemm.planning import shrinking
from distgemm.planning.hardware import Rates
from distgemm.planning.schedule import TileSchedule
from distgemm.runtime.messages import Compute, Copy, Reduce, TaskMessage
from distgemm.runtime.worker.box_mover import BoxMover
from distgemm.runtime.worker.compute_thread import ComputeThread
from distgemm.runtime.worker.panel_exchange import PanelExchange
from distgemm.runtime.worker.recording import Recording
from distgemm.runtime.worker.reducer import Reducer
from distgemm.runtime.worker.steps import Task
from distgemm.runtime.worker.task_progress import StepClock, TaskProgress
from distgemm.runtime.worker.tile_verifier import Slack, TileVerifier
from distgemm.runtime.worker.tile_writer import TileWriter
from distgemm.runtime.worker.tracing import UNTRACED, Tracer
from distgemm.runtime.worker.transfers import Channel, Traffic
from distgemm.runtime.worker.turns import Turns
from distgemm.runtime.worker.working_memory import SLACK, WorkingMemory
from distgemm.runtime.worker.workspace import Stages, Workspace
from distgemm.transport.chunk_store import ChunkStore
from distgemm.transport.fence import Fence, FencedHandle
from distgemm.transport.handle import OperandHandle
from distgemm.transport.ipc_client import IpcClient
from distgemm.transport.mailbox import Mailbox
from distgemm.transport.neighbours.group import Neighbours
from distgemm.transport.task_io import TaskIO
from distgemm.transport.via.neighbour import DirectTransport

_REMEMBERED_CANCELLED, _REMEMBERED_STATES = 1024, 64  # jobs
_SHRINKAGE = 0.75  # of a job's memory limit, each time that memory runs out
_MOST_SHORTAGES = 24  # of those times, before the worker gives the job up
_COLLECTIONS_AFTER_FAILURE = 2  # at the first, Dask may still hold the error
_FULL_BYTES = 64 * MiB  # with less free than this, a library's error is put down to memory


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class TaskHooks:
    """The callbacks with which a task is run, and what records its times and its progress."""

    on_issued: Callable[[], None] = _nothing  # called once the next task may queue its steps
    permit: Callable[[threading.Event], None] = _nothing  # as in `TaskIO`; given the stop event
    report: Callable[[list[int]], None] = _nothing  # is told a journaled job's written tiles
    on_shrunk: Callable[[], None] = _nothing  # called before it computes in less memory
    tracer: Tracer = UNTRACED
    progress: TaskProgress = field(default_factory=TaskProgress)


@dataclass
class _JobState:
    """What a worker remembers of a job from task to task."""

    memory_bytes: int  # the limit, which each shortage lowers
    shortages: int = 0
    cause: str = "the memory limit is too low"  # of the latest shortage
    slack: Slack = field(default_factory=Slack)


@dataclass(eq=False)
class _RunningTask:
    """What `Pipeline.cancel` needs to stop a task."""

    job: str
    fence: Fence = field(default_factory=Fence)
    stop: threading.Event = field(default_factory=threading.Event)  # for a task with no workspace


class _RetrySmaller(Exception):
    """The job's limit has been lowered, and the task should start again."""


class Pipeline:
    """Runs tasks through the stages read, upload, compute, download and write.

    It holds one job's workspace at a time, so that its memory never exceeds the limit. Tasks of
    that job overlap: the next queues its steps while the last one's are still running.
    """

    def __init__(
        self,
        ipc_client: IpcClient,
        mailbox: Mailbox,
        chunk_store: ChunkStore,
        neighbours: Neighbours,
        threads: int,
        buffer_bytes: int,
        turns: Turns | None,
    ) -> None:
        self._turns = turns
        backend, compute = chunk_store.backend, ComputeThread()
        self.stages = Stages(
            backend=backend,
            replicas=chunk_store.replicas,
            exchange=PanelExchange(backend, neighbours, threads),
            uploads=Channel(backend, True, threads, buffer_bytes),
            compute=compute,
            device_ops=compute.submit(backend.device_ops).result(),
            verify=ThreadPoolExecutor(1, "distgemm-verify"),
            downloads=Channel(backend, False, threads, buffer_bytes),
            journal=ThreadPoolExecutor(1, "distgemm-journal"),
        )
        is_cpu = isinstance(backend, CpuBackend)
        self._step_clock = compute.submit(StepClock).result() if is_cpu else None
        self.rates: Rates | None = None  # once they are measured
        self._ipc_client, self._mailbox, self._chunk_store = ipc_client, mailbox, chunk_store
        self._neighbours, self._reducer = neighbours, Reducer(self.stages)
        self.memory = WorkingMemory(chunk_store)
        chunk_store.make_room = [
            functools.partial(self.memory.free_spares, 0),
            neighbours.make_room,
            functools.partial(self.release_if_idle, 0),
        ]
        self._issuing = threading.Lock()  # held while a task queues its steps
        self._changed = threading.Condition()  # guards all below
        self._workspace: Workspace | None = None
        self._running = 0  # tasks in the workspace
        self._tasks: set[_RunningTask] = set()  # also those that wait for it or need none
        self._tasks_ended = 0
        self._idle_since = time.monotonic()
        self._cancelled: deque[str] = deque(maxlen=_REMEMBERED_CANCELLED)
        self._job_states: dict[tuple[str, int], _JobState] = {}  # by job and part
        self._closed, self._collections_due = False, 0
        self.limit_bytes = 0  # of the latest job

    @property
    def working_bytes(self) -> int:
        return self.memory.nbytes

    @property
    def is_near_client(self) -> bool:
        """Whether the client is on this host."""
        return self._ipc_client.reaches_client

    def activity(self) -> list[float] | None:
        """Return numbers that keep changing while tasks advance, or None if there is no task."""
        if self._closed or not self._tasks:
            return None
        stages, workspace = self.stages, self._workspace
        steps = 0 if workspace is None else workspace.steps_advanced
        # One step can take long on a CPU. A thread that waits for a GPU may spin all the same.
        computed = 0 if self._step_clock is None else self._step_clock.seconds()
        moved = stages.uploads.slices_copied + stages.downloads.slices_copied
        return [self._tasks_ended, steps, moved, computed]

    def run(
        self, message: TaskMessage, runs: Sequence[range], hooks: TaskHooks | None = None
    ) -> Usage:
        """Run a task on the calling thread. `runs` are the numbers of its tiles or boxes."""
        hooks = hooks or TaskHooks()
        if self._turns is None or not isinstance(message, Compute):
            return self._run(message, runs, hooks)
        spare_bytes = message.memory_bytes - int(message.schedule.workspace_bytes * SLACK)
        with self._turns.taken(self, spare_bytes, lambda: self._check_open(message.job)):
            return self._run(message, runs, hooks)

    def _run(self, message: TaskMessage, runs: Sequence[range], hooks: TaskHooks) -> Usage:
        with self._counted(message.job) as running:
            if isinstance(message, Compute):
                return self._compute(message, runs, hooks, running.fence)
            return self._copy_or_reduce(message, runs, hooks, running)

    def replay(
        self, job: str, recording_id: Hashable, run: Callable[[Recording, threading.Event], None]
    ) -> None:
        """Call `run` with a recording and a stop event, while no other task uses the memory.

        Raises LookupError if one does, or if the recording has gone.
        """
        # It adds no working memory, so other engines may keep theirs.
        turn = self._turns and self._turns.taken(self, sys.maxsize, lambda: self._check_open(job))
        with turn or contextlib.nullcontext(), self._counted(job) as running:
            with self._changed:
                if self._running:
                    raise LookupError("another job is running")
                recording = self.memory.take_recorded(recording_id)
                self._workspace, self._running = None, 1
            try:
                self.stages.exchange.begin_job()
                run(recording, running.stop)
            finally:
                self._leave()

    @contextlib.contextmanager
    def _counted(self, job: str) -> Iterator[_RunningTask]:
        """Count the block as a task of a job, which `cancel` stops and `close` waits for."""
        with self._changed:
            self._check_open(job)
            self._tasks.add(running := _RunningTask(job))
        try:
            yield running
        except BaseException:
            self._collections_due = _COLLECTIONS_AFTER_FAILURE
            raise
        finally:
            with self._changed:
                self._tasks.remove(running)
                self._tasks_ended += 1
                self._changed.notify_all()

    def task_io(
        self, job: str, stop: threading.Event, permit: Callable[[], None] = _nothing
    ) -> TaskIO:
        ways = (self._ipc_client, self._mailbox, self._chunk_store, self._neighbours)
        return TaskIO(job, stop, *ways, permit)

    def cancel(self, job: str) -> None:
        """Stop a job. Once this returns, its tasks write nothing, but they may not have ended."""
        with self._changed:
            self._cancelled.append(job)
            fences = self._stop(lambda other: other == job, JobCancelled("the job was cancelled"))
        for fence in fences:
            fence.wait()
        self._chunk_store.drop(job)

    def release_if_idle(self, seconds: float) -> bool:
        """Free the working memory if no task has used it for so long. Returns whether it has."""
        with self._changed:
            is_idle = not self._running and time.monotonic() - self._idle_since >= seconds
            return is_idle and self._release()

    def collect_garbage(self) -> None:
        """Free what a failed task has left. Call this every few seconds.

        Its error and its frames refer to each other, and to chunks and to neighbours' memory.
        Python does not see the size of those, and might not collect them for hours.
        """
        if self._collections_due:
            self._collections_due -= 1
            gc.collect()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._stop(lambda _: True, JobCancelled("the engine was closed"))
            self._changed.wait_for(lambda: not self._tasks)
            self._release()
        self.stages.compute.submit(self.stages.device_ops.close)
        for thread in (self.stages.compute, self.stages.verify, self.stages.journal):
            thread.shutdown()
        self._reducer.close()
        self.stages.exchange.close()
        self.stages.uploads.close()
        self.stages.downloads.close()

    def _stop(self, is_stopped: Callable[[str], bool], reason: JobCancelled) -> list[Fence]:
        """Tell the tasks of these jobs to end. Returns their fences, which are closed."""
        tasks = [task for task in self._tasks if is_stopped(task.job)]
        if self._workspace is not None and is_stopped(self._workspace.job):
            self._workspace.fail(reason)
        for task in tasks:
            task.fence.close()
            task.stop.set()
        return [task.fence for task in tasks]

    def _compute(
        self, message: Compute, runs: Sequence[range], hooks: TaskHooks, fence: Fence
    ) -> Usage:
        """Compute tiles, again in less memory if that runs out, and again any that fail a check."""
        state = self._state_of(message)
        verifier, usages, shortages = TileVerifier(state.slack), list[Usage](), 0
        while runs:
            try:
                usage, suspects = self._compute_once(
                    message, runs, hooks, fence, verifier, bool(usages)
                )
            except _RetrySmaller:
                self._collections_due = _COLLECTIONS_AFTER_FAILURE
                shortages += 1
                continue
            usages.append(usage)
            runs = [range(n, n + 1) for n in suspects]
            hooks = replace(hooks, on_issued=_nothing, progress=TaskProgress()) if runs else hooks
        total = functools.reduce(operator.add, usages)
        retries = shortages + verifier.mismatches
        return replace(total, retries=retries, mismatches=verifier.mismatches) if retries else total

    def _compute_once(
        self,
        message: Compute,
        runs: Sequence[range],
        hooks: TaskHooks,
        fence: Fence,
        verifier: TileVerifier,
        is_recheck: bool,
    ) -> tuple[Usage, list[int]]:
        """Go through the tiles once. Returns the usage, and the tiles that failed their check."""
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as issuing:
            issuing.enter_context(self._issuing)
            workspace = self._enter(message)
            opened.callback(self._leave)
            if workspace.shrunk:
                hooks.on_shrunk()
            task_io, handles = opened.enter_context(
                self._opened(message, workspace.stop, hooks, fence)
            )

            def sync() -> None:
                if message.journaled and not self.is_near_client:  # else the client's sync serves
                    handles[-1].sync()

            def report(tiles: list[int]) -> None:
                sync()
                hooks.report(tiles)

            on_written = report if message.journaled else None
            tile_writer = TileWriter(
                self.stages, workspace, handles, verifier, on_written, hooks.tracer
            )
            task = Task(
                self.stages, workspace, message, handles, tile_writer, hooks.tracer, is_recheck
            )
            grid = workspace.schedule.grid
            hooks.progress.begin(self._step_clock, grid.op.flops * sum(map(len, runs)) / grid.tiles)
            try:
                task.issue(runs, hooks.progress)
                issuing.close()
                hooks.on_issued()
                task.finish()
            except BaseException as error:
                cause = workspace.fail(error)
                task.settle()
                raise self._classify(message, workspace.schedule, cause) from None
            sync()
            names = _operand_names(message)
            task_io.transports.update(
                (names[n], DirectTransport.name) for n in task.inputs_from_neighbours
            )
            usage = _usage(
                task_io,
                task.traffic,
                task.kernel_seconds,
                workspace.memory_bytes,
                shrunk=workspace.shrunk,
                native=len(task.native_tiles - tile_writer.suspect_tiles),
                overflowed=self.stages.device_ops.overflowed,
                recomputed=len(tile_writer.suspect_tiles),
            )
            recording = task.recorder and task.recorder.recording(
                workspace, hooks.tracer.flops, usage
            )
            if recording and self.memory.block:
                self.memory.block.add_recording((message.recorded_as, runs[0].start), recording)
                usage = replace(usage, recorded=True)
            return usage, sorted(tile_writer.suspect_tiles)

    def _state_of(self, message: Compute) -> _JobState:
        with self._changed:
            if len(self._job_states) > _REMEMBERED_STATES:
                del self._job_states[next(iter(self._job_states))]
            fresh = _JobState(message.memory_bytes)
            return self._job_states.setdefault((message.job, message.part), fresh)

    def _classify(
        self, message: Compute, schedule: TileSchedule, error: BaseException
    ) -> BaseException:
        """Return the error to raise. If memory ran out, lower the job's limit and ask for a retry.

        Libraries report a lack of memory in many ways, so any error on a full device counts as one.
        """
        out_of_memory = isinstance(error, MemoryError)
        if (
            not out_of_memory
            and isinstance(error, Exception)
            and not isinstance(error, DistgemmError)
        ):
            with contextlib.suppress(Exception):
                out_of_memory = self.stages.backend.device().free_bytes < _FULL_BYTES
        if not out_of_memory:
            return error
        state, lower_bytes = self._state_of(message), int(schedule.workspace_bytes * _SHRINKAGE)
        state.shortages += lower_bytes < state.memory_bytes
        state.memory_bytes = min(state.memory_bytes, lower_bytes)
        state.cause = f"{type(error).__name__}: {error}"
        return _RetrySmaller()

    @contextlib.contextmanager
    def _opened(
        self, message: TaskMessage, stop: threading.Event, hooks: TaskHooks, fence: Fence
    ) -> Iterator[tuple[TaskIO, list[OperandHandle]]]:
        """Open a task's sources and then its sink, which writes only within `fence`."""
        task_io = self.task_io(message.job, stop, functools.partial(hooks.permit, stop))
        with contextlib.ExitStack() as opened:
            refs = zip(_operand_names(message), (*message.sources, message.sink), strict=True)
            *sources, sink = (
                opened.enter_context(contextlib.closing(ref.open(replace(task_io, operand=name))))
                for name, ref in refs
            )
            yield task_io, [*sources, FencedHandle(sink, task_io.permit, fence)]

    def _copy_or_reduce(
        self, message: Copy | Reduce, runs: Sequence[range], hooks: TaskHooks, running: _RunningTask
    ) -> Usage:
        with self._opened(message, running.stop, hooks, running.fence) as (task_io, handles):
            boxes = itertools.chain.from_iterable(map(message.boxes, runs))
            mover = BoxMover(self.stages, task_io, hooks.tracer)
            if isinstance(message, Copy):
                mover.copy(boxes, message.dtype, *handles)
                return _usage(task_io, mover.traffic)
            overflowed = self._reducer.reduce(message, boxes, handles, mover)
            return _usage(task_io, mover.traffic, overflowed=overflowed)

    def _check_open(self, job: str) -> None:
        if self._closed or job in self._cancelled:
            raise JobCancelled("the job is over")

    def _enter(self, message: Compute) -> Workspace:
        """Return the job's workspace, once the tasks of any other have left the pipeline."""

        def current() -> bool:
            workspace, wanted = self._workspace, (message.job, message.part)
            healthy = workspace is not None and workspace.error is None
            return workspace is not None and healthy and (workspace.job, workspace.part) == wanted

        with self._changed:
            self._changed.wait_for(lambda: current() or not self._running)
            self._check_open(message.job)
            if self._workspace is None or not current():
                self._workspace = self._new_workspace(message)
            self._running += 1
            return self._workspace

    def _leave(self) -> None:
        with self._changed:
            self._running -= 1
            if not self._running and self._workspace is not None:
                self._workspace.drop_in_place_panels()
                if self._workspace.error is not None:  # its traceback holds on to resident chunks
                    self._workspace = None
            self._idle_since = time.monotonic()
            self._changed.notify_all()

    def _new_workspace(self, message: Compute) -> Workspace:
        """Lay a job's slots out, in as much memory as its limit allows by now."""
        stages, state = self.stages, self._state_of(message)
        schedule = shrinking.fitted(message.schedule, state.memory_bytes)
        if schedule is None or state.shortages > _MOST_SHORTAGES:
            raise WorkerUnfit(f"it is out of memory even in small steps ({state.cause})")
        self._workspace, self.limit_bytes = None, state.memory_bytes
        stages.exchange.begin_job()
        try:
            block = self.memory.take(schedule.workspace_bytes, state.memory_bytes)
            workspace = Workspace(message, schedule, block, stages)
        except Exception as error:
            raise self._classify(message, schedule, error) from None
        if self._step_clock is not None and self.rates is not None:
            method = schedule.grid.op.method(schedule.capabilities)
            self._step_clock.begin_job(self.rates.flops(method))
        return workspace

    def _release(self) -> bool:
        """Free the working memory, and return whether there was any."""
        self.stages.exchange.table.withdraw_all()
        self._workspace = None
        return self.memory.free()


def _operand_names(message: TaskMessage) -> list[str]:
    """Return the names under which a task's sources, and then its sink, are reported."""
    if isinstance(message, Compute):
        return [*(port.name for port in message.schedule.grid.op.inputs), TILES]
    if isinstance(message, Copy):
        return ["a", OUT]
    addends = [port.name for port in addend_ports(message.op)]
    return [PARTS] * (len(message.sources) - len(addends)) + [*addends, OUT]


def _usage(
    task_io: TaskIO, traffic: Traffic, kernel_seconds: float = 0.0, peak_bytes: int = 0, **rest: Any
) -> Usage:
    transports: dict[str, list[str]] = {}
    for operand, transport in task_io.transports:
        transports.setdefault(operand, []).append(transport)
    return Usage(
        kernel_seconds=kernel_seconds,
        traffic_bytes=traffic.total_bytes,
        upload_bytes=traffic.upload_bytes,
        direct_bytes=traffic.direct_bytes,
        peak_bytes=peak_bytes,
        relayed_bytes=sum(task_io.relayed_sizes),
        peer_bytes=sum(task_io.peer_sizes),
        transports=transports,
        **rest,
    )
