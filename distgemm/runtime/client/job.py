"""A job from its start to its result."""

import contextlib
import logging
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distgemm.core.errors import DistgemmError, JobCancelled
from distgemm.core.events import (
    Event,
    JobEnded,
    JobStarted,
    JobSubmitted,
    Listener,
    OperandInfo,
    TaskDone,
    TaskLost,
    TileLayout,
)
from distgemm.core.overflow import report_overflow
from distgemm.core.units import printable
from distgemm.monitor.report import Report, ReportBuilder
from distgemm.operands.common.base import Operand
from distgemm.planning import tile_layouts
from distgemm.planning.plan import Plan
from distgemm.runtime.client.cancellation import Cancellation
from distgemm.runtime.client.execution import Execution
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.client.round_runner import RoundRunner, new_job_id

_log = logging.getLogger("distgemm")


@dataclass(frozen=True)
class Work:
    """What a job is to do, and what its events say of that."""

    op: str
    tasks: int
    inputs: Sequence[Operand]  # which are not freed before the job ends
    do: Callable[[Execution], Any]  # returns the result
    plan: Plan | None = None  # if it is an operation
    turn: int = 0  # jobs with different turns begin on different workers
    operands: Sequence[OperandInfo] = ()
    tile_layouts: Sequence[TileLayout] = ()  # unless there is a plan
    has_drafts: bool = False  # whether it writes hidden files, which a signal must not orphan


class JobRun:
    """Runs some `Work` once, sends its events to the `listeners`, and keeps its outcome."""

    def __init__(
        self,
        pool: WorkerPool,
        work: Work,
        name: str | None,
        listeners: Sequence[Listener],
        job_id: str | None = None,
    ) -> None:
        self.id, self.name, self.plan = job_id or new_job_id(), name, work.plan
        self.has_drafts, self._backend = work.has_drafts, pool.backend
        self._work: Work | None = work  # until it runs, so that a finished job keeps no operand
        self._tally = ReportBuilder(pool.membership.name_of)
        warn = partial(_warn_of_mismatches, pool.membership.name_of)
        self._emit = partial(_broadcast, (self._tally, warn, *listeners))
        self.rounds = RoundRunner(pool, self.id, self._emit, Cancellation(), work.turn)
        with contextlib.ExitStack() as reserved:
            for operand in work.inputs:
                reserved.enter_context(operand.reserved())
            self._reserved = reserved.pop_all()
        self._result: Any = None
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        plan, self._precision = work.plan, work.plan.precision if work.plan else "full"
        summary = (self.id, name, work.op, pool.backend, self._precision, work.operands)
        layout = tile_layouts.of_plan(plan) if plan else work.tile_layouts
        self._emit(JobSubmitted(*summary, layout, plan.predicted_seconds if plan else None))

    @property
    def report(self) -> Report | None:
        """The job's report, or None until it has finished."""
        return self._tally.report

    def done(self) -> bool:
        """Whether the job has finished, failed or been cancelled."""
        return self._done.is_set()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result. Raises the job's error, or TimeoutError after `timeout` seconds."""
        if not self._done.wait(timeout):
            raise TimeoutError(f"the job is still running after {timeout} s")
        if self._error is not None:
            raise _without_traceback(self._error)
        if self._tally.overflowed and self.report is not None:
            report_overflow(self.report.op + (f" ({printable(self.name)})" if self.name else ""))
        return self._result

    def cancel(self, error: JobCancelled | None = None) -> bool:
        """Stop the job, and wait until it writes no more. False if it ended by itself first."""
        self.rounds.cancellation.request(error=error)
        # A signal handler may call this on the job's own thread, which cannot wait for itself.
        if self._thread is not threading.current_thread():
            self._done.wait()
        return isinstance(self._error, JobCancelled)

    def share_cancellation(self, cancellation: Cancellation) -> None:
        """Have a request to `cancellation` stop this job too. Call it before `run`."""
        self.rounds.cancellation.parent = cancellation

    def begin_on(self, worker: str) -> None:
        """Give the job's first task to this worker. Call it before `run`."""
        self.rounds.first_worker = worker

    def run(
        self,
        scope: contextlib.AbstractContextManager[None],
        on_done: Callable[[ReportBuilder], None],
    ) -> None:
        """Do the job on the calling thread, inside `scope`, and keep its outcome for `result`."""
        work, self._work, start = self._work, None, time.perf_counter()
        assert work is not None
        self._thread = threading.current_thread()
        flops, cause = work.plan.op.flops if work.plan else 0, None
        try:
            summary = (self.id, self.name, work.op, self._backend, self._precision)
            checked = bool(work.plan and work.plan.schedule.checked)
            self._emit(JobStarted(*summary, work.tasks, flops, checked))
            with self._reserved, scope:
                self.rounds.cancellation.check()
                self._result = work.do(Execution(self.rounds))
            state = "done"
        except BaseException as error:
            self._error = _without_traceback(error)
            is_cancelled = isinstance(error, JobCancelled | KeyboardInterrupt | SystemExit)
            state, cause = "cancelled" if is_cancelled else "failed", _cause_of(error)
        try:
            by_signal = isinstance(self._error, KeyboardInterrupt | SystemExit)
            self._emit(JobEnded(self.id, state, time.perf_counter() - start, cause, by_signal))
            if self._tally.is_done:
                on_done(self._tally)
        finally:
            self._done.set()


def _cause_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return f"it was stopped by {'a signal' if isinstance(error, SystemExit) else 'Ctrl-C'}"
    return str(error) if isinstance(error, DistgemmError) else f"{type(error).__name__}: {error}"


def _without_traceback(error: BaseException) -> BaseException:
    """Return a copy of the error without its frames, which would keep the job's Residents alive."""
    if not isinstance(error, DistgemmError) and type(error) not in (KeyboardInterrupt, SystemExit):
        return error
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    traceback.clear_frames(error.__traceback__)
    return copy


def _warn_of_mismatches(name_of: Callable[[str], str], event: Event) -> None:
    wrong = isinstance(event, TaskDone) and event.usage.mismatches
    if isinstance(event, TaskDone | TaskLost) and (wrong or getattr(event, "mismatch", False)):
        warnings.warn(
            f"verify found a wrong tile from the worker {name_of(event.worker)}, which has been or "
            "will be recomputed; test that worker's hardware",
            stacklevel=1,
        )


def _broadcast(listeners: Sequence[Listener], event: Event) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            _log.exception("a listener failed, and the job goes on")
