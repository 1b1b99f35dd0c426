"""Serving a client's requests to replay recorded tasks."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from distgemm.core.events import Reading
from distgemm.runtime.messages import ReplayOperand
from distgemm.runtime.worker.pipeline import Pipeline
from distgemm.runtime.worker.recording import Recording
from distgemm.runtime.worker.replay import Replay
from distgemm.runtime.worker.tracing import Tracer
from distgemm.transport import wire
from distgemm.transport.chunk_store import ChunkStore
from distgemm.transport.listener import Listener

_log = logging.getLogger("distgemm")

_LOOP_SECONDS = 0.002  # in which a loop's next request is expected


class ReplayServer:
    """A worker's socket for replays. Each connection's thread does its requests one by one.

    The answer to each is the task's `Usage`, or nothing if it is declined. A client that no longer
    waits hangs up, and what cannot be reported to it is freed.
    """

    def __init__(
        self,
        address: str,
        pipeline: Pipeline,
        chunk_store: ChunkStore,
        new_tracer: Callable[[], Tracer],
        read_sensors: Callable[[], Reading],
    ) -> None:
        self._pipeline, self._chunk_store = pipeline, chunk_store
        self._new_tracer, self._read_sensors = new_tracer, read_sensors
        self.close = Listener(address, self._serve, "distgemm-replay").close

    def _serve(self, connection: socket.socket) -> None:
        is_gpu = self._chunk_store.backend.is_gpu  # a CPU worker needs its cores
        with contextlib.suppress(OSError), connection:
            while True:
                if (request := wire.receive_within(connection, _LOOP_SECONDS, is_gpu)) is None:
                    self._chunk_store.wake()
                    request = wire.receive(connection)[0]
                self._answer(connection, *request)

    def _answer(
        self,
        connection: socket.socket,
        job: str,
        recording_id: Sequence[int],
        sources: Sequence[ReplayOperand],
        sink: ReplayOperand,
        dropped: list[list[Any]],
    ) -> None:
        """Replay a task, and free the `dropped` chunks while its kernels run."""

        def run(recording: Recording, stop: threading.Event) -> None:
            task_io = self._pipeline.task_io(job, stop)
            replay = Replay(self._pipeline.stages, recording, task_io, self._new_tracer())
            with contextlib.closing(replay):
                replay.launch(sources, sink)
                self._free(dropped)
                wire.send(connection, list(vars(replay.finish(self._read_sensors)).values()))

        try:
            self._pipeline.replay(job, tuple(recording_id), run)
        except Exception:
            _log.debug("a task is not replayed, or not reported", exc_info=True)
            self._free(dropped)
            if isinstance(sink, str):
                self._chunk_store.drop(sink)
            wire.send(connection, [])

    def _free(self, keys: list[list[Any]]) -> None:
        """Have Dask take in the last results and free the chunks in a list, and empty that."""
        if keys:
            self._chunk_store.free(list(map(tuple, keys)))
            keys.clear()
        else:
            self._chunk_store.wake()
