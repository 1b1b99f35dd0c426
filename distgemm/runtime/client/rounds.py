"""Tasks that can all run at once, and the messages that describe them to workers.

A job is one round, or two if its sum is split across workers.
"""

import bisect
import itertools
import math
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from distgemm.backends.capabilities import Capabilities
from distgemm.core.chunks import Chunks
from distgemm.core.geometry import Box
from distgemm.planning import slots
from distgemm.planning.hardware import Rates
from distgemm.planning.plan import Plan
from distgemm.runtime.messages import Compute, TaskMessage
from distgemm.transport.base import OperandRef
from distgemm.transport.chunk_store import Key
from distgemm.transport.views import PartialRef
from distgemm.transport.worker_chunks import KeptChunksRef, WorkerChunksRef, chunk_key


@dataclass(eq=False)
class Batch:
    """Tasks that share one message: those of one part of a sum, or all those of a copy.

    Each task does a range of the message's numbered items, which are tiles or chunks.
    """

    message: TaskMessage
    tasks: int
    numbers_of: Callable[[int], range]  # the items of a task
    shares: Sequence[range]  # runs of tasks that are best done by one worker
    skipped: set[int] = field(default_factory=set)  # items that need no computing
    _payloads: dict[float, bytes | None] = field(default_factory=dict)  # by memory limit
    _on_written: Callable[[Iterable[Box]], None] | None = None

    def report_tiles_to(self, on_written: Callable[[Iterable[Box]], None]) -> None:
        """Have workers report each tile once it is written, and pass it to `on_written`."""
        assert isinstance(self.message, Compute)
        self.message, self._on_written = replace(self.message, journaled=True), on_written

    def mark_written(self, numbers: Iterable[int]) -> None:
        """Report these tiles as written, and skip them in any retry. Any thread may call this."""
        if self._on_written is None:
            return
        boxes, new = self.message.boxes, [n for n in numbers if n not in self.skipped]
        self.skipped.update(new)
        self._on_written(box for n in new for box in boxes(range(n, n + 1)))

    def spans(self, numbers: range) -> list[tuple[int, int]]:
        """Return the start and stop of each run of these items that is not skipped."""
        if not self.skipped:
            return [(numbers.start, numbers.stop)]
        groups = itertools.groupby(numbers, self.skipped.__contains__)
        runs = (list(run) for skipped, run in groups if not skipped)
        return [(run[0], run[-1] + 1) for run in runs]

    def relocate(self, refs: Mapping[str, WorkerChunksRef]) -> None:
        """Replace the message's sources by those `refs` that have the same names."""
        sources = tuple(_relocated(ref, refs) for ref in self.message.sources)
        self.message = replace(self.message, sources=sources)
        self._payloads.clear()

    def payload(self, capabilities: Capabilities, memory_bytes: float) -> bytes | None:
        """Return the pickled message for such a worker, or None if that cannot run it."""
        message = self.message
        if not isinstance(message, Compute):
            memory_bytes = math.inf
        elif not message.schedule.suit(capabilities):
            return None
        elif memory_bytes >= message.memory_bytes:
            memory_bytes = math.inf
        if memory_bytes not in self._payloads:
            fitted = _fitted(message, memory_bytes)
            self._payloads[memory_bytes] = None if fitted is None else pickle.dumps(fitted)
        return self._payloads[memory_bytes]


@dataclass(eq=False)
class Round:
    """Tasks that can all run at once. They are numbered through its batches, from `first` on."""

    name: str
    batches: Sequence[Batch]
    first: int = 0
    # By which the cost of stealing a task is judged. Without them tasks are pinned.
    rates: Rates | None = None
    task_seconds: float = 0.0  # as planned
    keeps_results: bool = False  # whether results stay on their workers, and are lost with them
    done: dict[int, str] = field(default_factory=dict)  # by which worker; "" if skipped
    tokens: dict[str, str] = field(default_factory=dict)  # of the contexts of its workers
    # The task and the worker of each attempt that failed or was overtaken.
    abandoned: set[tuple[int, str]] = field(default_factory=set)
    recorded: set[int] = field(default_factory=set)  # the tasks that their workers can replay
    _suited: dict[tuple[Capabilities, int], bool] = field(default_factory=dict)

    @property
    def pinned(self) -> bool:
        """Whether tasks stay with their worker unless they are overdue."""
        return self.rates is None

    @property
    def id(self) -> str:
        """What workers know it by, and cancel it by."""
        return self.batches[0].message.job

    @cached_property
    def tasks(self) -> range:
        return range(self.first, self.first + sum(batch.tasks for batch in self.batches))

    @cached_property
    def firsts(self) -> dict[Batch, int]:
        """The number of each batch's first task."""
        counts = (batch.tasks for batch in self.batches)
        return dict(
            zip(self.batches, itertools.accumulate(counts, initial=self.first), strict=False)
        )

    @property
    def left(self) -> int:
        return len(self.tasks) - len(self.done)

    @property
    def writes_shared_memory(self) -> bool:
        """Whether workers write straight into memory that the client has mapped."""
        return any(getattr(batch.message.sink, "maps_memory", False) for batch in self.batches)

    def change_id(self, round_id: str) -> None:
        """Give it a new id, so that it can run again on workers that have cancelled the old one."""
        for batch in self.batches:
            batch.message = replace(batch.message, job=round_id)
            batch.relocate({})

    def record_as(self, number: int) -> None:
        """Ask the workers to record its tasks under a number, so that they can be replayed."""
        for batch in self.batches:
            assert isinstance(batch.message, Compute)
            batch.message = replace(batch.message, recorded_as=number)

    def skip(self, batch: Batch, tiling: Chunks, present: Collection[int]) -> None:
        """Leave out the work for those chunks of the batch's result that are `present` already."""
        for task in range(batch.tasks) if present else ():
            numbers = batch.numbers_of(task)
            boxes = zip(numbers, batch.message.boxes(numbers), strict=True)
            batch.skipped.update(n for n, box in boxes if tiling.number(box) in present)
            if not batch.spans(numbers):
                self.done[self.firsts[batch] + task] = ""

    def relocate(self, refs: Iterable[WorkerChunksRef]) -> None:
        """Have its tasks read these resident arrays where they are now."""
        by_name = {ref.name: ref for ref in refs}
        for batch in self.batches:
            batch.relocate(by_name)

    def kept_keys(self, task: int, worker: str) -> list[Key]:
        """Return the keys of the chunks that a task leaves on a worker, if it keeps its result."""
        batch, numbers = self.locate(task)
        if not isinstance(sink := batch.message.sink, KeptChunksRef):
            return []
        boxes = batch.message.boxes(numbers)
        return [chunk_key(sink.name, sink.chunks.number(box), worker) for box in boxes]

    def undo(self, worker: str) -> list[int]:
        """Mark the tasks that a worker has done as not done, and return them."""
        tasks = [task for task, maker in self.done.items() if maker == worker]
        for task in tasks:
            del self.done[task]
        return tasks

    def locate(self, task: int) -> tuple[Batch, range]:
        """Return a task's batch and items."""
        at = bisect.bisect_right(self.batches, task, key=self.firsts.__getitem__) - 1
        batch = self.batches[at]
        return batch, batch.numbers_of(task - self.firsts[batch])

    def suits(self, capabilities: Capabilities, memory_bytes: int) -> bool:
        """Whether a worker with these capabilities and this working memory can run every task."""
        kind = (capabilities, min(memory_bytes, self._planned_bytes))
        if kind not in self._suited:
            self._suited[kind] = all(batch.payload(*kind) for batch in self.batches)
        return self._suited[kind]

    @cached_property
    def _planned_bytes(self) -> int:
        """The working memory beyond which all workers get the same messages."""
        messages = (batch.message for batch in self.batches)
        return max((x.memory_bytes for x in messages if isinstance(x, Compute)), default=0)


def product_round(
    plan: Plan,
    round_id: str,
    sources: Sequence[tuple[OperandRef, ...]],
    sinks: Sequence[OperandRef],
) -> Round:
    """Return the round that computes a plan's tiles. `sources` and `sinks` are by part."""
    batches, limit = [], plan.hardware.memory_bytes
    for number, part in enumerate(plan.parts):
        ends = (sources[number], sinks[number])
        message = Compute(round_id, *ends, part.schedule, limit, number, workers=part.workers)
        shares = [part.share(worker) for worker in range(part.workers)]
        batches.append(Batch(message, part.tasks, part.tiles_of, shares))
    task_seconds = plan.predicted_seconds * plan.workers / max(1, plan.tasks)
    return Round(plan.op.name, batches, rates=plan.hardware.rates, task_seconds=task_seconds)


def chunk_batch(message: TaskMessage, chunks: Chunks, shares: int) -> Batch:
    """Return a batch with a task for each chunk, in so many equal shares."""
    count, shares = chunks.count, max(1, shares)
    runs = [range(count * n // shares, count * (n + 1) // shares) for n in range(shares)]
    return Batch(message, count, lambda task: range(task, task + 1), runs)


def _relocated(ref: OperandRef, refs: Mapping[str, WorkerChunksRef]) -> OperandRef:
    if isinstance(ref, PartialRef):
        return replace(ref, whole=_relocated(ref.whole, refs))
    return refs.get(ref.name, ref) if isinstance(ref, WorkerChunksRef) else ref


def _fitted(message: TaskMessage, memory_bytes: float) -> TaskMessage | None:
    """Return the message with few enough slots for a worker's memory, or None if none fits."""
    if not isinstance(message, Compute) or memory_bytes == math.inf:
        return message
    for schedule in (message.schedule, *slots.leaner(message.schedule)):
        if schedule.workspace_bytes <= memory_bytes:
            shrunk = schedule is not message.schedule
            return replace(
                message, schedule=schedule, memory_bytes=int(memory_bytes), shrunk=shrunk
            )
    return None
