"""The block of memory in which a job's slots lie, and those of the jobs just before it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from distgemm.backends.base import Array
from distgemm.transport.chunk_store import ChunkStore

SLACK = 1.05  # a block serves a job if it is at most this much too large
_SPARE_SECONDS, _MOST_SPARES = 1.0, 8
_MOST_VIEWS = 256  # of a block, that are remembered for the next job with the same slots
_MOST_RECORDINGS = 32  # of a block


class Block:
    """Working memory, of which `part(start, stop)` returns a view."""

    def __init__(self, array: Array) -> None:
        self.array, self.nbytes = array, int(array.nbytes)
        self.part: Callable[[int, int], Array] = lru_cache(_MOST_VIEWS)(
            lambda start, stop: array[start:stop]
        )
        self.recordings: dict[
            Hashable, Any
        ] = {}  # of tasks whose slots lie in it, the oldest first

    def add_recording(self, recording_id: Hashable, recording: object) -> None:
        self.recordings[recording_id] = recording
        if len(self.recordings) > _MOST_RECORDINGS:
            del self.recordings[next(iter(self.recordings))]


class _Spare(NamedTuple):
    block: Block
    since: float


class WorkingMemory:
    """Gives each job a block of nearly its size.

    Allocating and freeing take milliseconds. So the blocks of recent jobs are kept for a moment,
    within the memory limit, and a loop over unlike jobs finds each one's again.
    """

    def __init__(self, chunk_store: ChunkStore) -> None:
        self._chunk_store, self._backend = chunk_store, chunk_store.backend
        self.block: Block | None = None  # of the latest job
        self._spares: deque[_Spare] = deque()  # the oldest first
        self._lock = threading.RLock()  # guards the spares

    @property
    def nbytes(self) -> int:
        blocks = (self.block, *(spare.block for spare in self._spares.copy()))
        return sum(block.nbytes for block in blocks if block is not None)

    def take(self, needed_bytes: int, limit_bytes: int) -> Block:
        """Return the next job's block. No task may be using the last job's any more."""
        most_bytes, now = min(needed_bytes * SLACK, limit_bytes), time.monotonic()
        with self._lock:
            if self.block is not None:
                self._spares.append(_Spare(self.block, now))
            sizes = enumerate(spare.block.nbytes for spare in self._spares)
            at = max((at for at, size in sizes if needed_bytes <= size <= most_bytes), default=None)
            self.block = None if at is None else self._spares[at].block
            if at is not None:
                del self._spares[at]
            lacking_bytes = needed_bytes if at is None else 0
            while self._spares and (
                len(self._spares) > _MOST_SPARES or self.nbytes + lacking_bytes > limit_bytes
            ):
                self._backend.free(self._spares.popleft().block.array)
            self.free_spares(_SPARE_SECONDS)
        if self.block is None:
            allocate = partial(self._backend.allocate, needed_bytes)
            self.block = Block(self._chunk_store.allocating(allocate))
        return self.block

    def take_recorded(self, recording_id: Hashable) -> Any:
        """Do as `take` for the block that has a recording, and return that, or raise KeyError."""
        with self._lock:
            for at, spare in enumerate(self._spares):
                if recording_id in spare.block.recordings:
                    del self._spares[at]
                    if self.block is not None:
                        self._spares.append(_Spare(self.block, time.monotonic()))
                    self.block = spare.block
                    break
        return (self.block.recordings if self.block else {})[recording_id]

    def free_spares(self, seconds: float = _SPARE_SECONDS) -> bool:
        """Free the earlier jobs' blocks that have been unused for so long. Returns whether any."""
        with self._lock:
            count, due = len(self._spares), time.monotonic() - seconds
            while self._spares and self._spares[0].since <= due:
                self._backend.free(self._spares.popleft().block.array)
            return len(self._spares) < count

    def free(self) -> bool:
        """Free all the blocks, and return whether there were any."""
        block, self.block = self.block, None
        if block is not None:
            self._backend.free(block.array)
        return self.free_spares(0) or block is not None
