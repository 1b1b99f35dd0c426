"""A job from its start to its result."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from distgemm.errors import JobCancelled
from distgemm.events import Event, JobEnded, JobStarted, Listener, Report, Tally
from distgemm.planning.plan import Plan
from distgemm.runtime.crew import Crew
from distgemm.runtime.driver import Driver
from distgemm.runtime.workspace import Assignment
from distgemm.storage.operands import Operand
from distgemm.storage.outputs import Output

_log = logging.getLogger("distgemm")


class Job:
    """What `Engine.submit` returns."""

    def __init__(
        self,
        crew: Crew,
        plan: Plan,
        inputs: Sequence[Operand],
        output: Output,
        name: str | None,
        listeners: Sequence[Listener],
    ) -> None:
        self.id, self.name, self.plan = secrets.token_hex(8), name, plan
        self._crew, self._inputs, self._output = crew, inputs, output
        self._tally = Tally()
        self._emit = partial(_broadcast, (self._tally, *listeners))
        needs_client = output.needs_client or any(operand.needs_client for operand in inputs)
        self._driver = Driver(crew, plan, needs_client)
        self._driver.check_workers()
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def report(self) -> Report | None:
        """None until the job has finished."""
        return self._tally.report

    def done(self) -> bool:
        """Whether the job has finished, failed or been cancelled."""
        return self._done.is_set()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result. Raises the job's error, or TimeoutError after `timeout` seconds."""
        if not self._done.wait(timeout):
            raise TimeoutError(f"the job is still running after {timeout} s")
        if self._error is not None:
            raise self._error
        return self._output.result

    def cancel(self) -> bool:
        """Stop the job, and wait until it writes no more. False if it ended by itself first."""
        self._driver.cancel()
        # A signal handler may call this on the job's own thread, which cannot wait for itself.
        if self._thread is not threading.current_thread():
            self._done.wait()
        return isinstance(self._error, JobCancelled)

    def _run(
        self, scope: contextlib.AbstractContextManager[None], on_report: Callable[[Report], None]
    ) -> None:
        """Do the job on the calling thread, and keep its outcome for `result`."""
        plan, start = self.plan, time.perf_counter()
        self._thread = threading.current_thread()
        op, backend = plan.op, plan.hardware.backend
        try:
            self._emit(
                JobStarted(
                    self.id, self.name, op.name, backend, plan.precision, plan.tasks, op.flops
                )
            )
            with scope, contextlib.ExitStack() as opened:
                lender = self._crew.lender
                sources = tuple(opened.enter_context(x.offer(lender)) for x in self._inputs)
                sink = opened.enter_context(self._output.open(lender))
                limit = plan.hardware.memory_bytes
                self._driver.run(Assignment(self.id, plan.cuts, sources, sink, limit), self._emit)
            state = "done"
        except BaseException as error:
            self._error = error
            state = "cancelled" if isinstance(error, JobCancelled | KeyboardInterrupt) else "failed"
        try:
            self._emit(JobEnded(self.id, state, time.perf_counter() - start))
            if self.report is not None:
                on_report(self.report)
        finally:
            self._inputs = ()
            self._done.set()


def _broadcast(listeners: Sequence[Listener], event: Event) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            _log.exception("a listener failed, and the job goes on")
