"""Calls from the client to the scheduler and the workers, none of which waits for ever.

Waits are counted in short intervals and not by the clock, so a client that was suspended does not
blame the cluster for the time that has passed.
"""

import asyncio
import concurrent.futures
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from typing import Any, TypeVar

from distributed import Client, fire_and_forget

from distgemm.core import dask_internals
from distgemm.core.errors import BackendUnavailable

T = TypeVar("T")

_WAIT_SECONDS = 0.25  # the interval in which waits are counted
_DIRECT_SECONDS = 3.0  # to reach a worker, before going through the scheduler
_LISTED_SECONDS = 1.0  # how often the scheduler is asked about a worker that is slow to answer
_SETTLE_SECONDS = 1.0
_SUBMIT_SECONDS = 5.0  # how long Dask may take to send a graph
_SIGN_OF_WORK_SECONDS = 1.0  # how often Dask gets an empty task while short jobs run


def background_task(coroutine: Awaitable[T]) -> "asyncio.Future[T]":
    """Start an asyncio task that may be abandoned without asyncio printing its error."""
    task = asyncio.ensure_future(coroutine)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


class Link:
    """An engine's way of calling the cluster through its Dask client.

    A call raises BackendUnavailable once the scheduler has been silent for `patience_seconds`.
    """

    def __init__(self, client: Client, engine: str, patience_seconds: float) -> None:
        self.client: Any = client
        self.waiters: set[asyncio.Task[None]] = set()  # what `start` has begun, until it ends
        self.is_closing = False  # once the engine is, which then waits for no lease
        self._will_show_work = False
        self.behind_scheduler: dict[str, bool] = {}  # by worker: whether it is closed to this host
        self.engine, self._patience_seconds = engine, patience_seconds
        self._stalled_until = 0.0  # until then calls fail at once, so that cleanup is not slow too

    def call(self, coroutine: Coroutine[Any, Any, T], seconds: float = 0) -> T:
        """Return the result of a coroutine, which may take `seconds` on top of the usual limit."""
        future = None
        try:
            self._check()
            loop = dask_internals.event_loop(self.client)
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
            for _ in range(int((seconds + self._patience_seconds) / _WAIT_SECONDS) + 1):
                if concurrent.futures.wait([future], _WAIT_SECONDS).done:
                    return future.result()
                self._check()
            self._stalled_until = time.monotonic() + self._patience_seconds
            raise TimeoutError(f"it has been silent for {self._patience_seconds:g} s")
        except (OSError, RuntimeError) as error:
            raise BackendUnavailable(
                f"the Dask scheduler does not answer ({type(error).__name__}: {error}); "
                "check that it runs, and start a new engine"
            ) from None
        finally:
            if future is None:
                coroutine.close()

    def soon(self, function: Callable[..., object], *arguments: Any) -> bool:
        """Call a function on the client's event loop. False if the client has been closed."""
        return dask_internals.call_soon(self.client, function, *arguments)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Start a task that `settle` waits for. Call this on the client's event loop."""
        self.waiters.add(waiter := asyncio.ensure_future(coroutine))
        waiter.add_done_callback(self.waiters.discard)
        return waiter

    def show_work(self) -> None:
        """Have Dask get an empty task soon. Work that bypasses it would leave it seeming idle."""

        def submit() -> None:
            self._will_show_work = False
            if self.client.status == "running" and not self.is_closing:
                key = f"distgemm_short_jobs-{secrets.token_hex(8)}"
                fire_and_forget(self.client.submit(int, key=key))

        if not self._will_show_work:
            self._will_show_work = True
            self.soon(lambda: asyncio.get_running_loop().call_later(_SIGN_OF_WORK_SECONDS, submit))

    async def settle(self) -> None:
        """Give the started tasks a moment: Dask warns if workers go while it fetches a result."""
        if self.waiters:
            await asyncio.wait(self.waiters, timeout=_SETTLE_SECONDS)

    async def threads(self) -> dict[str, int]:
        """Return the number of threads of each worker that the scheduler lists."""
        threads = dict(await self.client.nthreads())
        self._stalled_until = 0.0
        return threads

    def run(
        self,
        function: Callable[..., Any],
        workers: Collection[str],
        seconds: float,
        *arguments: Any,
        wanted: Callable[[str], bool] = lambda _: True,
        keywords: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """Call a function on workers, and return each one's result or error.

        A worker gets `seconds` to answer, unless it leaves or ceases to be `wanted` before that.
        `keywords` has further arguments for some of the workers.
        """

        async def on(worker: str) -> Any:
            own = (keywords or {}).get(worker, {})
            reply = background_task(
                self.client.run(function, *arguments, workers=[worker], on_error="return", **own)
            )
            try:
                for _ in range(int(seconds / _LISTED_SECONDS) + 1):
                    if (await asyncio.wait([reply], timeout=_LISTED_SECONDS))[0]:
                        return reply.result()[worker]
                    # The scheduler tries for half a minute to connect to a worker that has died.
                    if not wanted(worker) or worker not in await self.threads():
                        raise ConnectionError("it has left")
                raise TimeoutError(f"it has not answered in {seconds:g} s")
            finally:
                reply.cancel()

        async def on_all() -> list[Any]:
            return await asyncio.gather(*map(on, workers), return_exceptions=True)

        return dict(zip(workers, self.call(on_all(), seconds), strict=True))

    async def send(self, worker: str, handler: str, **arguments: Any) -> Any:
        """Call one of a worker's handlers, directly if its address is open to this host."""
        if worker not in self.behind_scheduler:
            self.behind_scheduler[worker] = not await self._reaches(worker)
        call: Callable[..., Awaitable[Any]] = dask_internals.call_worker
        if self.behind_scheduler.get(worker):
            call = dask_internals.call_worker_via_scheduler
        return await call(self.client, worker, handler, engine=self.engine, **arguments)

    def keep_while_pending(self, kept: object) -> None:
        """Keep an object alive until the futures that the client is about to make are done."""

        def check(keys: Collection[Any] | None, kept: object) -> None:
            waiting = dask_internals.pending_keys(self.client, keys)
            if waiting and self.client.status == "running":
                asyncio.get_running_loop().call_later(_LISTED_SECONDS, check, waiting, kept)

        loop = dask_internals.event_loop(self.client)
        loop.call_soon_threadsafe(loop.call_later, _SUBMIT_SECONDS, check, None, kept)

    async def _reaches(self, worker: str) -> bool:
        """Whether the worker answers at its address, which may be blocked or another's here."""
        try:
            greeting = dask_internals.call_worker(
                self.client, worker, "distgemm_hello", engine=self.engine
            )
            return bool(await asyncio.wait_for(greeting, _DIRECT_SECONDS) == worker)
        except Exception:
            return False

    def _check(self) -> None:
        if self.client.status != "running":
            raise ConnectionError(f"its client is {self.client.status}")
        if time.monotonic() < self._stalled_until:
            raise TimeoutError(f"it has been silent for {self._patience_seconds:g} s")
