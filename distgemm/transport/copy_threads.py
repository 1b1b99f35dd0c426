"""The threads among which the client divides its copies to and from staging buffers.

Workers ask for two dozen copies at once. If each ran on its own thread, all would end late, and
they would take every core from the Python threads that queue the next. Here the oldest ends first.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from distgemm.core.units import MiB

_SMALLEST_PIECE_BYTES = 4 * MiB
# Each piece takes the GIL once. So more threads get larger pieces, and take it no more often.
_PIECE_BYTES_PER_THREAD = MiB // 3

Piece: TypeAlias = Callable[[], None]
_Errors: TypeAlias = queue.SimpleQueue[Exception | None]


class CopyThreads:
    """Runs the pieces of copies in the order of their arrival. The first copy starts its threads.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, while a program's
    other threads and its `atexit` functions may still run jobs.
    """

    def __init__(self, cores: int) -> None:
        self._count = cores - cores // 4
        self.piece_bytes = max(_SMALLEST_PIECE_BYTES, self._count * _PIECE_BYTES_PER_THREAD)
        self._pieces: queue.SimpleQueue[tuple[Piece, _Errors] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # held while a copy's pieces are queued; guards all below
        self._started, self._closed = 0, False

    def run(self, pieces: Sequence[Piece]) -> None:
        """Return or raise only once all these pieces have ended."""
        errors: _Errors = queue.SimpleQueue()
        with self._lock:
            if self._closed:
                raise RuntimeError("the engine is closed")
            while self._started < self._count:
                threading.Thread(target=self._work, name="distgemm-piece", daemon=True).start()
                self._started += 1
            for piece in pieces:
                self._pieces.put((piece, errors))
        for error in [errors.get() for _ in pieces]:
            if error is not None:
                raise error

    def close(self) -> None:
        """Have the threads end after the pieces that are queued."""
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._pieces.put(None)

    def _work(self) -> None:
        for piece, errors in iter(self._pieces.get, None):
            try:
                piece()
            except Exception as error:
                errors.put(error)
            else:
                errors.put(None)
