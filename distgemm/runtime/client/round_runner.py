"""Running the rounds of one job, and keeping track of the chunks that they leave on workers."""

import contextlib
import copy
import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from distgemm.core.chunks import Chunks
from distgemm.core.dtypes import DType
from distgemm.core.errors import ClusterLost
from distgemm.core.events import Event, Listener
from distgemm.core.geometry import Box
from distgemm.runtime.client.cancellation import Cancellation
from distgemm.runtime.client.driver import Driver
from distgemm.runtime.client.pool.worker_pool import WorkerPool
from distgemm.runtime.client.replays import Replays
from distgemm.runtime.client.resident.chunk_refs import PendingChunks
from distgemm.runtime.client.rounds import Batch, Round
from distgemm.transport.base import OperandRef
from distgemm.transport.chunk_store import chunk_name
from distgemm.transport.worker_chunks import WorkerChunksRef

# Where a round's results go: into an operand, or into chunks that stay on the workers.
Sink: TypeAlias = OperandRef | PendingChunks


def new_job_id() -> str:
    return secrets.token_hex(8)


class RoundRunner:
    """Runs a job's rounds, each by a `Driver` or a replay, and holds what they have in common."""

    def __init__(
        self, pool: WorkerPool, job: str, emit: Listener, cancellation: Cancellation, turn: int = 0
    ) -> None:
        self.pool, self.job, self.emit, self.cancellation = pool, job, emit, cancellation
        self.replays = Replays(pool, job)
        self.turn = turn  # jobs with different turns begin on different workers
        self.first_worker: str | None = None  # to begin on, whatever the turn
        self.has_stray_writers = False  # whether a worker that is out of reach may finish a write
        # For each resident operand: a function that recomputes its lost chunks and locates all.
        self.locators: list[Callable[[], WorkerChunksRef]] = []
        self._pending: list[PendingChunks] = []
        self._serials = itertools.count()

    def check(self) -> None:
        """Raise if the job has been cancelled or the cluster is lost."""
        self.cancellation.check()
        self.pool.poll()

    def translating(self, translate: Callable[[Event], Event]) -> "RoundRunner":
        """Return a runner for one stage of the same job, whose events pass through `translate`."""
        runner = copy.copy(self)  # which shares the serial numbers, so that ids stay unique
        runner.emit = lambda event: self.emit(translate(event))
        return runner

    def new_id(self) -> str:
        """Return a unique id for a round or an array. It begins with the job's id."""
        return f"{self.job}{next(self._serials):06x}"

    def new_chunks(self, kind: str, tiling: Chunks, dtype: DType) -> PendingChunks:
        """Return a sink that keeps its chunks on the workers, until `releasing_chunks` ends."""
        name = chunk_name(kind, self.pool.engine + self.new_id())
        self._pending.append(PendingChunks(name, tiling, dtype, self.replays.claim))
        return self._pending[-1]

    @contextlib.contextmanager
    def releasing_chunks(self) -> Iterator[None]:
        """When the block ends, free the chunks that the job has made, but for a `ChunkRefs`'s."""
        try:
            yield
        except BaseException:
            if self._pending:
                with contextlib.suppress(ClusterLost):
                    self.pool.supervisor.cancel(self.job, list(self.pool.present()))
            raise
        finally:
            self.locators.clear()
            while self._pending:
                self._pending.pop().close()

    def run(
        self,
        round_: Round,
        sinks: Sequence[Sink],
        recompute_parts: Callable[[], Sequence[WorkerChunksRef]] = list,
    ) -> None:
        """Run a round to its end. `sinks` has one for each of its batches.

        A round that adds up parts calls `recompute_parts` if some are lost, and gets their places.
        """

        def recompute_inputs() -> None:
            self.pool.present(fresh=True)
            round_.relocate([*(locate() for locate in self.locators), *recompute_parts()])

        def drive() -> None:
            driver = Driver(self.pool, self.job, round_, self.emit, recompute_inputs)
            driver.run(self._preferred_workers(round_), self.cancellation)
            self.has_stray_writers |= driver.has_stray_writers

        pairs = zip(round_.batches, sinks, strict=True)
        kept = {batch: sink for batch, sink in pairs if isinstance(sink, PendingChunks)}
        round_.keeps_results = bool(kept)
        for batch, pending in kept.items():
            if pending.wanted is not None:
                chunks = pending.sink.chunks
                round_.skip(batch, chunks, set(range(chunks.count)) - pending.wanted)
        self.replays.run(round_, self.emit, partial(self._preferred_workers, round_), drive)
        if kept:
            self._claim(round_, kept)

    def _preferred_workers(self, round_: Round) -> list[str]:
        """Return the workers from the one whose turn it is, or from the one that holds least.

        Results that are spread evenly over all workers are always kept in the same order, so that
        the corresponding chunks of two Residents lie together.
        """
        workers = list(self.pool.present())
        turn = workers.index(self.first_worker) if self.first_worker in workers else self.turn
        start = turn % max(1, len(workers))
        workers = workers[start:] + workers[:start]
        shares = [len(share) for batch in round_.batches for share in batch.shares]
        is_even = len(shares) == len(workers) and len(set(shares)) == 1
        if round_.keeps_results and not is_even:
            workers.sort(key=self.pool.budget.held_bytes().__getitem__)
        return workers

    def _claim(self, round_: Round, kept: dict[Batch, PendingChunks]) -> None:
        """Claim the chunks that a round has left, and those that its failed attempts may have."""
        for (batch, worker), boxes in _boxes_of(round_, round_.done.items()).items():
            kept[batch].add(worker, round_.tokens[worker], boxes)
        strays = round_.abandoned - round_.done.items()
        for (batch, worker), boxes in _boxes_of(round_, strays).items():
            kept[batch].add_stray(worker, round_.tokens[worker], boxes)


def _boxes_of(
    round_: Round, attempts: Iterable[tuple[int, str]]
) -> dict[tuple[Batch, str], list[Box]]:
    """Return the boxes of these pairs of a task and its worker, by batch and worker."""
    boxes: defaultdict[tuple[Batch, str], list[Box]] = defaultdict(list)
    for task, worker in attempts:
        if worker:  # a skipped task has none
            batch, numbers = round_.locate(task)
            boxes[batch, worker] += batch.message.boxes(numbers)
    return boxes


def ref_of(sink: Sink) -> OperandRef:
    """Return what a task's message says of a sink."""
    return sink.sink if isinstance(sink, PendingChunks) else sink
