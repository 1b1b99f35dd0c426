"""A worker's pipeline: its threads, its memory, and the turns that tasks take in it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from distgemm.backends.base import Array, Backend
from distgemm.errors import JobCancelled
from distgemm.events import Usage
from distgemm.runtime.steps import Stages, Task
from distgemm.runtime.transfers import Channel
from distgemm.runtime.workspace import Assignment, Workspace
from distgemm.storage.base import Access
from distgemm.storage.borrower import Borrower

_REUSE_SLACK = 1.05  # memory is kept for the next job if it is at most this much too large
_REMEMBERED_JOBS = 1024


class Pipeline:
    """Holds one job's workspace at a time, so that its memory never exceeds one plan's."""

    def __init__(
        self, backend: Backend, borrower: Borrower, threads: int, buffer_bytes: int
    ) -> None:
        compute = ThreadPoolExecutor(1, "distgemm-compute")
        self.stages = Stages(
            backend=backend,
            uploads=Channel(backend, True, threads, buffer_bytes),
            compute=compute,
            calculator=compute.submit(backend.calculator).result(),
            downloads=Channel(backend, False, threads, buffer_bytes),
        )
        self._borrower = borrower
        self._turn = threading.Lock()  # held while a task queues its steps
        self._changed = threading.Condition()  # guards all below
        self._memory: Array = None
        self._workspace: Workspace | None = None
        self._running = 0
        self._idle_since = time.monotonic()
        self._cancelled: deque[str] = deque(maxlen=_REMEMBERED_JOBS)
        self._closed = False

    def run(self, assignment: Assignment, tiles: range, on_issued: Callable[[], None]) -> Usage:
        """Compute and write `tiles`. The next task's steps follow this one's without a gap."""
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as turn:
            turn.enter_context(self._turn)
            workspace = self._enter(assignment)
            opened.callback(self._leave)
            *sources, sink = (
                self._closed_by(opened, store.open(self._borrower))
                for store in (*assignment.sources, assignment.sink)
            )
            task = Task(self.stages, workspace, assignment, sources, sink)
            try:
                task.issue(tiles)
                turn.close()
                on_issued()
                task.finish()
            except BaseException as error:
                cause = workspace.fail(error)
                task.settle()
                raise cause from None
            return Usage(task.kernel_seconds, task.traffic_bytes, self._memory.nbytes)

    def cancel(self, job: str) -> None:
        """Stop a job. Once this returns, none of its tasks writes anything here."""
        with self._changed:
            self._cancelled.append(job)
            workspace = self._workspace
            if workspace is not None and workspace.job == job:
                workspace.fail(JobCancelled("the job was cancelled"))
                self._changed.wait_for(
                    lambda: self._workspace is not workspace or not self._running
                )

    def release_if_idle(self, seconds: float) -> None:
        with self._changed:
            if not self._running and time.monotonic() - self._idle_since >= seconds:
                self._release()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self._workspace is not None:
                self._workspace.fail(JobCancelled("the engine was closed"))
            self._changed.wait_for(lambda: not self._running)
            self._release()
        self.stages.compute.submit(self.stages.calculator.close)
        self.stages.compute.shutdown()
        self.stages.uploads.close()
        self.stages.downloads.close()

    @staticmethod
    def _closed_by(stack: contextlib.ExitStack, access: Access) -> Access:
        stack.callback(access.close)
        return access

    def _enter(self, assignment: Assignment) -> Workspace:
        def current() -> bool:
            return self._workspace is not None and self._workspace.job == assignment.job

        with self._changed:
            self._changed.wait_for(lambda: current() or not self._running)
            if self._closed or assignment.job in self._cancelled:
                raise JobCancelled("the job is over")
            if self._workspace is None or not current():
                self._workspace = self._new_workspace(assignment)
            self._running += 1
            return self._workspace

    def _leave(self) -> None:
        with self._changed:
            self._running -= 1
            self._idle_since = time.monotonic()
            self._changed.notify_all()

    def _new_workspace(self, assignment: Assignment) -> Workspace:
        stages, needed = self.stages, assignment.cuts.workspace_bytes
        most = min(needed * _REUSE_SLACK, assignment.memory_bytes)
        if self._memory is None or not needed <= self._memory.size <= most:
            self._release()
            self._memory = stages.backend.allocate(needed)
        workspace = Workspace(assignment, self._memory, stages.backend, stages.calculator)
        stages.compute.submit(stages.calculator.set_workspace, workspace.library).result()
        return workspace

    def _release(self) -> None:
        memory, self._memory, self._workspace = self._memory, None, None
        if memory is not None:
            self.stages.backend.free(memory)
