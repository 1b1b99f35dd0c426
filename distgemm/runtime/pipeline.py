"""A worker's pipeline: its threads, its memory, and the turns that tasks take in it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from distgemm.backends.base import Array
from distgemm.errors import JobCancelled
from distgemm.events import Usage
from distgemm.runtime import moves
from distgemm.runtime.orders import Assignment, Copy, Order, Total
from distgemm.runtime.steps import Stages, Task
from distgemm.runtime.transfers import Channel
from distgemm.runtime.workspace import Workspace
from distgemm.storage.base import Access
from distgemm.storage.borrower import Borrower
from distgemm.storage.mailbox import Mailbox
from distgemm.storage.shelf import Shelf
from distgemm.storage.site import Site

_REUSE_SLACK = 1.05  # memory is kept for the next job if it is at most this much too large
_REMEMBERED_JOBS = 1024


class Pipeline:
    """Holds one job's workspace at a time, so that its memory never exceeds one plan's."""

    def __init__(
        self, borrower: Borrower, mailbox: Mailbox, shelf: Shelf, threads: int, buffer_bytes: int
    ) -> None:
        backend, compute = shelf.backend, ThreadPoolExecutor(1, "distgemm-compute")
        self.stages = Stages(
            backend=backend,
            uploads=Channel(backend, True, threads, buffer_bytes),
            compute=compute,
            calculator=compute.submit(backend.calculator).result(),
            downloads=Channel(backend, False, threads, buffer_bytes),
        )
        self._borrower, self._mailbox, self._shelf = borrower, mailbox, shelf
        shelf.release_idle = lambda: self.release_if_idle(0)
        self._turn = threading.Lock()  # held while a task queues its steps
        self._changed = threading.Condition()  # guards all below
        self._memory: Array = None
        self._workspace: Workspace | None = None
        self._running = 0  # tasks in the workspace
        self._moving: dict[threading.Event, str] = {}  # the job of each other task, by its stop
        self._idle_since = time.monotonic()
        self._cancelled: deque[str] = deque(maxlen=_REMEMBERED_JOBS)
        self._closed = False

    def run(self, order: Order, numbers: range, on_issued: Callable[[], None]) -> Usage:
        """The next task's steps follow this one's without a gap, from `on_issued` on."""
        if not isinstance(order, Assignment):
            return self._move(order, numbers)
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as turn:
            turn.enter_context(self._turn)
            workspace = self._enter(order)
            opened.callback(self._leave)
            site, (*sources, sink) = opened.enter_context(self._opened(order, workspace.stop))
            task = Task(self.stages, workspace, order, sources, sink)
            try:
                task.issue(numbers)
                turn.close()
                on_issued()
                task.finish()
            except BaseException as error:
                cause = workspace.fail(error)
                task.settle()
                raise cause from None
            return _usage(site, task.kernel_seconds, task.traffic_bytes, self._memory.nbytes)

    def site(self, job: str, stop: threading.Event) -> Site:
        return Site(job, stop, self._borrower, self._mailbox, self._shelf)

    def cancel(self, job: str) -> None:
        """Stop a job. Once this returns, none of its tasks writes anything here."""
        with self._changed:
            self._cancelled.append(job)
            self._stop(lambda other: other == job, JobCancelled("the job was cancelled"))
        self._shelf.drop(job)

    def release_if_idle(self, seconds: float) -> None:
        with self._changed:
            if not self._running and time.monotonic() - self._idle_since >= seconds:
                self._release()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._stop(lambda _: True, JobCancelled("the engine was closed"))
            self._release()
        self.stages.compute.submit(self.stages.calculator.close)
        self.stages.compute.shutdown()
        self.stages.uploads.close()
        self.stages.downloads.close()

    def _stop(self, is_meant: Callable[[str], bool], reason: JobCancelled) -> None:
        stops = [stop for stop, job in self._moving.items() if is_meant(job)]
        for stop in stops:
            stop.set()
        workspace = self._workspace
        if workspace is not None and is_meant(workspace.job):
            workspace.fail(reason)
            self._changed.wait_for(lambda: self._workspace is not workspace or not self._running)
        self._changed.wait_for(lambda: not any(stop in self._moving for stop in stops))

    @contextlib.contextmanager
    def _opened(self, order: Order, stop: threading.Event) -> Iterator[tuple[Site, list[Access]]]:
        """Its sources, and then its sink."""
        site = self.site(order.job, stop)
        with contextlib.ExitStack() as opened:
            stores = (*order.sources, order.sink)
            yield site, [opened.enter_context(contextlib.closing(s.open(site))) for s in stores]

    def _move(self, order: Copy | Total, numbers: range) -> Usage:
        stop = threading.Event()
        with self._changed:
            self._check_open(order.job)
            self._moving[stop] = order.job
        try:
            with self._opened(order, stop) as (site, accesses):
                return _usage(site, 0.0, moves.move(self.stages, site, order, numbers, accesses), 0)
        finally:
            with self._changed:
                del self._moving[stop]
                self._changed.notify_all()

    def _check_open(self, job: str) -> None:
        if self._closed or job in self._cancelled:
            raise JobCancelled("the job is over")

    def _enter(self, assignment: Assignment) -> Workspace:
        def current() -> bool:
            workspace, wanted = self._workspace, (assignment.job, assignment.part)
            return workspace is not None and (workspace.job, workspace.part) == wanted

        with self._changed:
            self._changed.wait_for(lambda: current() or not self._running)
            self._check_open(assignment.job)
            if self._workspace is None or not current():
                self._workspace = self._new_workspace(assignment)
            self._running += 1
            return self._workspace

    def _leave(self) -> None:
        with self._changed:
            self._running -= 1
            if not self._running and self._workspace is not None:
                self._workspace.let_go()
            self._idle_since = time.monotonic()
            self._changed.notify_all()

    def _new_workspace(self, assignment: Assignment) -> Workspace:
        stages, needed = self.stages, assignment.cuts.workspace_bytes
        most = min(needed * _REUSE_SLACK, assignment.memory_bytes)
        if self._memory is None or not needed <= self._memory.size <= most:
            self._release()
            self._memory = self._shelf.allocating(lambda: stages.backend.allocate(needed))
        workspace = Workspace(assignment, self._memory, stages.backend, stages.calculator)

        def adopt() -> None:
            try:
                stages.calculator.set_workspace(workspace.library)
            except BaseException as error:
                workspace.fail(error)

        stages.compute.submit(adopt)  # which every step follows
        return workspace

    def _release(self) -> None:
        memory, self._memory, self._workspace = self._memory, None, None
        if memory is not None:
            self.stages.backend.free(memory)


def _usage(site: Site, kernel_seconds: float, traffic_bytes: int, peak_bytes: int) -> Usage:
    return Usage(kernel_seconds, traffic_bytes, peak_bytes, sum(site.relayed), sum(site.from_peers))
