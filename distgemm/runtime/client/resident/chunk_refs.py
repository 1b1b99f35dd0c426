"""The client's references to the chunks that tasks have left on the workers."""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from distributed import Future

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType, Spec
from distgemm.core.geometry import Box, shape_of
from distgemm.core.locations import Location, MemoryKind
from distgemm.runtime.client.resident.lineage import Lineage
from distgemm.transport.chunk_store import Key
from distgemm.transport.worker_chunks import KeptChunksRef, WorkerChunksRef, chunk_key


class Claim:
    """Keeps some chunks on one worker for as long as it lives. `pool/claims.py` makes it."""

    def __init__(self) -> None:
        self.futures: dict[Key, Future[Any]] = {}  # empty until the scheduler is told

    def is_lost(self, key: Key) -> bool:
        """Whether the scheduler has said that a chunk is gone."""
        future = self.futures.get(key)
        return future is not None and future.status in ("lost", "cancelled", "error")


# Returns the claim to some chunks, given their worker, its context's token, and their sizes.
ClaimMaker: TypeAlias = Callable[[str, str, Mapping[Key, int]], Claim]


class ChunkRefs:
    """Keeps the chunks of one array on the workers for as long as it lives, or until `free`.

    `claims` has that of each chunk by its number, and a chunk without one is lost.
    """

    def __init__(self, ref: WorkerChunksRef, claims: dict[int, Claim], lineage: Lineage) -> None:
        self.lineage, self.freed = lineage, False
        self.spec = Spec(ref.chunks.shape, ref.dtype)
        self.has_kept_steps = False  # whether workers keep steps of it, as of a sparse matrix
        self.recomputing = threading.Lock()  # held by the job that recomputes lost chunks
        self._users, self._lock = 0, threading.RLock()
        self._claims: dict[int, Claim] = {}
        self.weak = WeakChunkRefs(ref, lineage, weakref.ref(self))
        self._on_free: Callable[[], object] | None = None
        self.update(ref, claims)
        counts = ref.chunks.counts
        axes = range(len(counts) if len(self.bytes_by_worker) > 1 else 0)
        varying = [axis for axis in axes if np.diff(ref.holders.reshape(counts), axis=axis).any()]
        # The location stays as it is when chunks move, so that no loss changes a plan.
        self.location = Location(
            MemoryKind.RESIDENT,
            grain=shape_of(ref.chunks.box(0)) if ref.chunks.count else None,
            holders=len(self.bytes_by_worker),
            sharded_axis=varying[0] if len(varying) == 1 else None,
        )

    def update(self, ref: WorkerChunksRef, claims: dict[int, Claim]) -> None:
        """Adopt new places for the chunks. `claims` replace those of the same numbers."""
        held: Counter[str] = Counter()
        for holder, size in ref.bytes_by_holder(tuple(map(range, ref.chunks.shape))):
            held[holder] += size
        self.ref, self.bytes_by_worker = ref, held
        self._claims = self._claims | claims

    def missing(
        self, members: Collection[str], find_holders: Callable[[list[Any]], dict[Any, list[str]]]
    ) -> set[int]:
        """Return the chunks that no usable worker has.

        Dask may have moved those of a former member, so `find_holders` is asked for their keys.
        """
        ref = self.ref
        alive = {n for n, x in self._claims.items() if not (x.futures and x.is_lost(ref.key(n)))}
        lost = set(range(ref.chunks.count)) - alive
        if moved := [number for number in alive if ref.holder(number) not in members]:
            holders = find_holders(list(map(ref.key, moved)))
            lost.update(number for number in moved if not holders[ref.key(number)])
        return lost

    @property
    def may_have_replicas(self) -> bool:
        return self._on_free is not None

    def when_freed(self, drop_replicas: Callable[[], object]) -> None:
        """Call a function once, when the chunks are released or this object is dropped."""
        finalizer = self._on_free = weakref.finalize(self, drop_replicas)
        finalizer.atexit = False

    def free(self) -> None:
        """Release the chunks, as soon as no job has them reserved."""
        with self._lock:
            self.freed = True
            if not self._users:
                self._claims, self.bytes_by_worker = {}, Counter()
                if self._on_free is not None:
                    self._on_free()

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Put off `free` until the block ends."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self.freed:
                    self.free()


@dataclass
class WeakChunkRefs:
    """Weak reference to a `ChunkRefs`, with all that is needed to recompute its chunks."""

    ref: WorkerChunksRef
    lineage: Lineage
    target: "weakref.ref[ChunkRefs]"

    def resolve(self) -> ChunkRefs:
        """Return the array. If that has been freed, return one whose chunks are all lost."""
        chunk_refs = self.target()
        if chunk_refs is None or chunk_refs.freed:
            chunk_refs = ChunkRefs(self.ref, {}, self.lineage)
            self.target = weakref.ref(chunk_refs)
        return chunk_refs


class PendingChunks:
    """The chunks of a result that is being computed, and the workers that have made them."""

    def __init__(self, name: str, chunks: Chunks, dtype: DType, make_claim: ClaimMaker) -> None:
        self.sink, self._dtype, self._make_claim = KeptChunksRef(name, chunks), dtype, make_claim
        self.wanted: set[int] | None = None  # if only these chunks are to be computed
        self._makers: dict[int, str] = {}  # of those that are claimed, by number
        self._claims: dict[int, Claim] = {}
        self._strays: list[Claim] = []

    def add(self, worker: str, token: str, boxes: Iterable[Box]) -> None:
        """Claim the chunks that a worker has made, in its context with this token."""
        sizes = {}
        for box in boxes:
            number = self.sink.chunks.number(box)
            wanted = self.wanted is None or number in self.wanted
            if wanted and self._makers.get(number) != worker:
                self._makers[number] = worker
                sizes[number] = math.prod(shape_of(box)) * self._dtype.itemsize
        if sizes:
            self._claims |= dict.fromkeys(sizes, self._claim(worker, token, sizes))

    def add_stray(self, worker: str, token: str, boxes: Iterable[Box]) -> None:
        """Claim the chunks that a failed attempt may have left, so that they are freed."""
        sizes = dict.fromkeys(map(self.sink.chunks.number, boxes), 0)
        self._strays.append(self._claim(worker, token, sizes))

    def forget(self, worker: str) -> None:
        """Forget a lost worker's chunks, which a new one at the same address may make again."""
        self._makers = {n: maker for n, maker in self._makers.items() if maker != worker}

    def ref(
        self, earlier: WorkerChunksRef | None = None, is_resident: bool = False
    ) -> WorkerChunksRef:
        """Return where the chunks are. Any that were not made here are where `earlier` says."""
        name, chunks = self.sink.name, self.sink.chunks
        places = [
            (name, self._makers[number])
            if earlier is None or number in self._makers
            else (earlier.key(number)[0], earlier.holder(number))
            for number in range(chunks.count)
        ]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        holders = np.array([numbers[place] for place in places], np.min_scalar_type(len(numbers)))
        names, workers = (tuple(place[side] for place in numbers) for side in (0, 1))
        name = earlier.name if earlier else name
        return WorkerChunksRef(
            name, chunks, self._dtype, workers, holders, names=names, is_resident=is_resident
        )

    def hand_over(self, origin: ChunkRefs | Lineage) -> ChunkRefs:
        """Give the chunks to the array that had lost them, or to a new one with this lineage."""
        if isinstance(origin, Lineage):
            return ChunkRefs(self.ref(is_resident=True), dict(self._claims), origin)
        origin.update(self.ref(origin.ref, is_resident=True), self._claims)
        return origin

    def close(self) -> None:
        """Release the chunks, which frees those that were not handed over."""
        self._claims.clear()
        self._strays.clear()

    def _claim(self, worker: str, token: str, sizes: Mapping[int, int]) -> Claim:
        by_key = {chunk_key(self.sink.name, n, worker): size for n, size in sizes.items()}
        return self._make_claim(worker, token, by_key)
