"""The one thread of a worker that queues its kernels."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ComputeThread:
    """Runs calls one at a time, in the order in which they are given."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "distgemm-compute")
        self._lock = threading.Lock()  # held while a call is submitted, or runs on another thread
        self._submitted = self._ended = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        with self._lock:
            future = self._executor.submit(self._run, function, *arguments)
            self._submitted += 1
        return future

    def run_here_if_idle(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Do as `submit`, but make the call on this thread if no other is waiting or running.

        That saves waking the compute thread, and keeps the two from competing for the GIL. An error
        of a call that is made here is raised here.
        """
        with self._lock:
            if self._ended == self._submitted:
                future: Future[T] = Future()
                future.set_result(function(*arguments))
                return future
        return self.submit(function, *arguments)

    def shutdown(self) -> None:
        self._executor.shutdown()

    def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return function(*arguments)
        finally:
            self._ended += 1
