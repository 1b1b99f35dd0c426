"""The client's hold on pieces that tasks have left on the workers.

A claimed piece is what scattered data is to Dask: the scheduler counts it, and frees it when its
future is released or its client goes.
"""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future

from distgemm.chunks import Chunks
from distgemm.dtypes import DType
from distgemm.geometry import Box, shape_of
from distgemm.locations import Location, Road
from distgemm.storage.pieces import KeptStore, PiecesStore, piece_key


class Claimed(NamedTuple):
    future: Future[Any]
    size: int


async def claim(client: Client, worker: str, pieces: Sequence[Claimed]) -> None:
    """Tell the scheduler of pieces on a worker. If that has left, their futures are lost."""
    sizes = {piece.future.key: piece.size for piece in pieces}
    try:
        await client.scheduler.update_data(  # type: ignore[union-attr]
            who_has={key: [worker] for key in sizes}, nbytes=sizes, client=client.id
        )
    except (KeyError, OSError):
        for key in sizes:
            client._handle_lost_data(key)


class Holding:
    """Keeps the pieces of one array on the workers for as long as it lives, or until `free`."""

    def __init__(self, store: PiecesStore, futures: list[Future[Any]]) -> None:
        self.store, self._futures = store, futures
        self.freed = False
        self._users, self._lock = 0, threading.RLock()
        self.bytes_by_worker: Counter[str] = Counter()
        for holder, size in store.bytes_by_holder(tuple(map(range, store.chunks.shape))):
            self.bytes_by_worker[holder] += size
        holders = store.holders.reshape(store.chunks.counts)
        varying = [axis for axis in range(holders.ndim) if np.diff(holders, axis=axis).any()]
        self.location = Location(
            Road.RESIDENT,
            grain=shape_of(store.chunks.box(0)) if store.chunks.count else None,
            holders=len(self.bytes_by_worker),
            spread=varying[0] if len(varying) == 1 else None,
        )

    @property
    def lost(self) -> bool:
        return any(future.status in ("lost", "cancelled", "error") for future in self._futures)

    def free(self) -> None:
        """Jobs that have reserved it finish first."""
        with self._lock:
            self.freed = True
            if not self._users:
                self._futures, self.bytes_by_worker = [], Counter()

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self.freed:
                    self.free()


class Claims:
    """Collects the pieces of one result, from the workers that made them."""

    def __init__(self, name: str, chunks: Chunks, dtype: DType) -> None:
        self.sink, self._dtype = KeptStore(name, chunks), dtype
        self._makers: dict[int, str] = {}  # of those that are claimed, by number
        self._futures: dict[int, Future[Any]] = {}

    def add(self, client: Client, worker: str, boxes: Iterable[Box]) -> Iterator[Claimed]:
        """Yields those that are new, and still to be claimed."""
        for box in boxes:
            number = self.sink.chunks.number(box)
            if self._makers.get(number) != worker:
                self._makers[number] = worker
                future: Future[Any] = Future(piece_key(self.sink.name, number, worker), client)
                self._futures[number] = future
                yield Claimed(future, math.prod(shape_of(box)) * self._dtype.itemsize)

    def store(self) -> PiecesStore:
        workers = tuple(dict.fromkeys(self._makers.values()))
        numbers = {worker: number for number, worker in enumerate(workers)}
        holders = [numbers[self._makers[number]] for number in range(self.sink.chunks.count)]
        found = np.array(holders, np.min_scalar_type(len(workers)))
        return PiecesStore(self.sink.name, self.sink.chunks, self._dtype, workers, found)

    def holding(self) -> Holding:
        return Holding(self.store(), list(self._futures.values()))

    def close(self) -> None:
        self._futures.clear()
