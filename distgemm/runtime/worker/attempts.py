"""A worker's attempts at tasks, from the message that asks for one to the report of its end.

A client on the worker's host sends its first task directly, because Dask takes some milliseconds to
deliver it. The Dask task for that attempt only waits for the outcome, and a short one has none.
"""

import concurrent.futures
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from distgemm.core.errors import JobCancelled
from distgemm.core.events import Reading, Usage
from distgemm.runtime.messages import Compute, TaskRanges
from distgemm.runtime.worker.lease import Lease
from distgemm.runtime.worker.pipeline import Pipeline, TaskHooks
from distgemm.runtime.worker.task_progress import ProgressReporter
from distgemm.runtime.worker.tracing import Tracer

_POLL_SECONDS = 0.1
# The client has heard of a direct attempt's end, and is likely to begin its next job at once.
# Dask's work on the end of its own task would take the GIL, here and there, when that job needs it.
_DASK_DELAY_SECONDS = 0.006
_MOST_DIRECT_ATTEMPTS = 8  # that run at once
_MOST_OUTCOMES = 256  # that are kept, since Dask's task may never come to collect one


class Attempts:
    """Runs attempts through one context's pipeline. The client numbers them.

    `check_device(job)` is called after a failure, and raises if the device itself is broken.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        lease: Lease,
        notify_client: Callable[..., None],
        check_device: Callable[[str], None],
        read_sensors: Callable[[], Reading],
    ) -> None:
        self._pipeline, self._lease = pipeline, lease
        self._notify_client, self._check_device = notify_client, check_device
        self._clock, self._read_sensors = pipeline.stages.uploads.clock(), read_sensors
        self.traced = False
        self._reporter = ProgressReporter(pipeline.activity, notify_client)
        self._threads = ThreadPoolExecutor(_MOST_DIRECT_ATTEMPTS, "distgemm-attempt")
        self._outcomes: dict[int, Future[Usage | BaseException]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def begin(self, attempt: int, payload: bytes, ranges: TaskRanges) -> None:
        """Start an attempt that the client has sent directly, on another thread."""

        def run() -> None:
            try:
                outcome.set_result(self.run(attempt, payload, ranges))
            except BaseException as error:
                outcome.set_result(_without_frames(error))

        outcome = self._future_of(attempt)
        with self._lock:
            if not self._closed:
                self._threads.submit(run)

    def outcome(self, attempt: int, is_wanted: Callable[[], bool], is_last: bool) -> Usage:
        """Wait for an attempt that `begin` starts, and return its usage or raise its error.

        `is_last` says that no further task of its job is meant for this worker.
        """
        outcome = self._future_of(attempt)
        is_ahead = not outcome.done()  # if Dask lags behind already, it is not delayed further
        try:
            while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
                if self._closed or not is_wanted():
                    raise JobCancelled("the job is over")
        finally:
            with self._lock:
                self._outcomes.pop(attempt, None)
        if isinstance(result := outcome.result(), BaseException):
            raise result
        time.sleep(_DASK_DELAY_SECONDS if is_ahead and is_last else 0)
        return result

    def run(
        self,
        attempt: int,
        payload: bytes,
        ranges: TaskRanges,
        on_issued: Callable[[], None] = lambda: None,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Usage:
        """Run an attempt on this thread. `on_issued` is called once the next one may start."""
        message, tracer = pickle.loads(payload), self.new_tracer()

        def permit(stop: threading.Event) -> None:
            """Wait until the worker may write."""
            while is_wanted() and not stop.is_set():
                if self._lease.is_valid:
                    return
                time.sleep(_POLL_SECONDS)
            raise JobCancelled("the job has stopped")

        def report(tiles: list[int]) -> None:
            self._notify_client(message.job, "tiles", attempt, tiles)

        def on_shrunk() -> None:
            self._notify_client(message.job, "shrunk", attempt, [])

        runs = [range(*bounds) for bounds in ranges]
        workers = message.workers if isinstance(message, Compute) else 1
        try:
            with self._reporter.watching(message.job, attempt, workers) as progress:
                hooks = TaskHooks(on_issued, permit, report, on_shrunk, tracer, progress)
                usage = self._pipeline.run(message, runs, hooks)
        except Exception:
            self._check_device(message.job)
            raise
        if trace := tracer.finish(self._read_sensors):
            usage = replace(usage, trace=trace)
        if self._pipeline.is_near_client:  # this is some milliseconds faster than Dask
            self._notify_client(message.job, "done", attempt, list(vars(usage).values()))
        return usage

    def new_tracer(self) -> Tracer:
        return Tracer(self._clock if self.traced else None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._reporter.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _future_of(self, attempt: int) -> Future[Usage | BaseException]:
        """Return the future that `begin` and `outcome` share. Either may come first."""
        with self._lock:
            if len(self._outcomes) > _MOST_OUTCOMES:
                ended = (number for number, outcome in self._outcomes.items() if outcome.done())
                self._outcomes.pop(next(ended, -1), None)
            return self._outcomes.setdefault(attempt, Future())


def _without_frames(error: BaseException) -> BaseException:
    """Strip an error's tracebacks, which would keep a job's buffers and chunks alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
