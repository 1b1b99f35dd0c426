"""What a job does: offer its operands, run its rounds, and put its result in place."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from distgemm.chunks import Chunks
from distgemm.dtypes import DType
from distgemm.errors import BackendUnavailable, JobCancelled, PiecesLost
from distgemm.events import Listener, TaskLost
from distgemm.locations import Location, Road
from distgemm.ops import parts
from distgemm.planning.plan import Plan
from distgemm.runtime.claims import Claimed, Claims, Holding, claim
from distgemm.runtime.crew import Crew
from distgemm.runtime.driver import MOST_LOSSES, Driver, News
from distgemm.runtime.feeds import addend_of, cells_like, cells_of, feeds_of
from distgemm.runtime.orders import Assignment, Copy, Order, Total
from distgemm.runtime.rounds import Batch, Round
from distgemm.storage.base import Store
from distgemm.storage.operands import Desk, Operand
from distgemm.storage.outputs import Output
from distgemm.storage.shelf import piece_name


class Kept:
    """In the place of an `Output`, for a result that stays on the workers."""

    location = Location(Road.RESIDENT)

    def __init__(self, handle: Callable[[Holding], Any]) -> None:
        self.handle = handle


class Execution:
    def __init__(self, crew: Crew, job: str, emit: Listener, turn: int = 0) -> None:
        """Jobs with different `turn`s begin on different workers."""
        self._crew, self._job, self._emit, self._turn = crew, job, emit, turn
        self._news: News = queue.SimpleQueue()
        self._cancelled = False
        self._made: list[Claims] = []
        self._tickets = (f"{job}{number:06x}" for number in itertools.count())

    def cancel(self) -> None:
        """Any thread may call this."""
        self._cancelled = True
        self._news.put(None)

    def compute(self, plan: Plan, inputs: Sequence[Operand], output: Output | Kept) -> Any:
        feeds, ticket = feeds_of(plan, inputs), next(self._tickets)
        addend = addend_of(plan, inputs) if plan.split else []
        cells = {x: cells_like(x.spec.shape, x.spec) for x in addend}
        wanted = {feed.operand: number for part in feeds for number, feed in enumerate(part)}
        offers = {x: cells_of(plan, number, x.spec) for x, number in wanted.items()} | cells

        def run(stores: dict[Operand, Store], sink: Store | Claims) -> None:
            wide = parts.wide_type(plan.op)
            kept = [self._claims("part", part.tiling, wide) for part in plan.parts if plan.split]
            sinks: Sequence[Store | Claims] = kept or [sink]
            batches = []
            for number, (part, own) in enumerate(zip(plan.parts, feeds, strict=True)):
                sources = tuple(feed.seen(stores[feed.operand]) for feed in own)
                limit = plan.hardware.memory_bytes
                order = Assignment(ticket, sources, _store(sinks[number]), part.cuts, limit, number)
                shares = [part.share(worker) for worker in range(part.workers)]
                batches.append(Batch(order, part.tasks, part.tiles_of, shares))
            task_seconds = plan.predicted_seconds * plan.workers / max(1, plan.tasks)
            per_byte = 1 / (plan.hardware.rates.network_bytes * task_seconds) if plan.tasks else 0
            products = Round(plan.op.name, batches, tasks_per_byte=per_byte)
            if kept:
                self._add_up(plan, products, kept, [stores[x] for x in addend], sink)
            else:
                self._complete(products, sinks)

        return self._between(offers, output, plan.tiling, plan.op.output.dtype, run)

    def copy(self, name: str, source: Operand, chunks: Chunks, output: Output | Kept) -> Any:
        """Each chunk is a task. They go where the chunks are, or else evenly to all workers."""

        def run(stores: dict[Operand, Store], sink: Store | Claims) -> None:
            ticket, dtype = next(self._tickets), source.spec.dtype
            order = Copy(ticket, (stores[source],), _store(sink), chunks, dtype)
            resident = source.location.road is Road.RESIDENT
            shares = chunks.count if resident else len(self._crew.members())
            self._complete(Round(name, [_box_by_box(order, chunks, shares)], stays=True), [sink])

        return self._between({source: None}, output, chunks, source.spec.dtype, run)

    def _between(
        self,
        offers: dict[Operand, Chunks | None],
        output: Output | Kept,
        tiling: Chunks,
        dtype: DType,
        run: Callable[[dict[Operand, Store], Store | Claims], None],
    ) -> Any:
        """The output is touched only once the inputs are ready, and put in place only once they
        have been found unchanged."""
        with self._tidying(), contextlib.ExitStack() as writing, contextlib.ExitStack() as reading:
            desk = Desk(self._crew.lender, self._crew.client, self._check)
            stores = {
                operand: reading.enter_context(operand.offer(replace(desk, cells=cells)))
                for operand, cells in offers.items()
            }
            if isinstance(output, Kept):
                claims = self._claims("resident", tiling, dtype)
                run(stores, claims)
                reading.close()
                return output.handle(self._crew.budget.add(claims.holding()))
            run(stores, writing.enter_context(output.open(desk, tiling)))
        return output.result

    def _add_up(
        self,
        plan: Plan,
        products: Round,
        kept: Sequence[Claims],
        addend: Sequence[Store],
        sink: Store | Claims,
    ) -> None:
        """Parts that are lost before they have been added are formed again."""
        for tries_left in reversed(range(MOST_LOSSES + 1)):
            self._complete(products, kept)
            sources = (*(claims.store() for claims in kept), *addend)
            finish = parts.finish_of(plan.op)
            order = Total(next(self._tickets), sources, _store(sink), plan.tiling, finish)
            batch = _box_by_box(order, plan.tiling, plan.workers)
            try:
                return self._complete(Round("total", [batch], products.tasks.stop), [sink])
            except PiecesLost:
                gone = set(products.done.values()) - set(self._crew.members(fresh=True))
                if not gone or not tries_left:
                    raise
            for worker in gone:
                for task in products.undo(worker):
                    self._emit(TaskLost(self._job, task, worker))
            if isinstance(sink, Claims):  # the totals that were formed go, since all are redone
                self._crew.cancel(sink.sink.name, list(self._crew.members()))
                sink.sink = replace(sink.sink, name=self._name("resident"))

    def _complete(self, tasks: Round, sinks: Sequence[Store | Claims]) -> None:
        self._check()
        pairs = zip(tasks.batches, sinks, strict=True)
        claimed = {batch: sink for batch, sink in pairs if isinstance(sink, Claims)}
        tasks.keeps = bool(claimed)
        Driver(self._crew, self._job, tasks, self._news, self._emit).run(self._ranked(tasks.keeps))
        if claimed:
            self._claim(tasks, claimed)

    def _claim(self, tasks: Round, claimed: dict[Batch, Claims]) -> None:
        """Nothing has to wait for the scheduler to learn of the pieces."""
        by_worker: dict[str, list[Claimed]] = {}
        for task, worker in tasks.done.items():
            batch, numbers = tasks.locate(task)
            found = claimed[batch].add(self._crew.client, worker, batch.order.boxes(numbers))
            by_worker.setdefault(worker, []).extend(found)
        for worker, pieces in by_worker.items():
            self._crew.start(claim(self._crew.client, worker, pieces))

    def _ranked(self, by_room: bool) -> list[str]:
        """The workers from the one whose turn it is, or from the one that holds least."""
        members = list(self._crew.members())
        start = self._turn % max(1, len(members))
        members = members[start:] + members[:start]
        if by_room:
            members.sort(key=self._crew.budget.held_bytes().__getitem__)
        return members

    def _claims(self, kind: str, tiling: Chunks, dtype: DType) -> Claims:
        self._made.append(Claims(self._name(kind), tiling, dtype))
        return self._made[-1]

    def _name(self, kind: str) -> str:
        return piece_name(kind, self._crew.engine + next(self._tickets))

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        """No piece outlives the job, unless a `Holding` has it."""
        try:
            yield
        except BaseException:
            if self._made:
                with contextlib.suppress(BackendUnavailable):
                    self._crew.cancel(self._job, list(self._crew.members()))
            raise
        finally:
            while self._made:
                self._made.pop().close()

    def _check(self) -> None:
        if self._cancelled:
            raise JobCancelled("the job was cancelled")


def _store(sink: Store | Claims) -> Store:
    return sink.sink if isinstance(sink, Claims) else sink


def _box_by_box(order: Order, chunks: Chunks, shares: int) -> Batch:
    count, shares = chunks.count, max(1, shares)
    runs = [range(count * n // shares, count * (n + 1) // shares) for n in range(shares)]
    return Batch(order, count, lambda task: range(task, task + 1), runs)
