"""A result as a Dask array, of which each chunk is a tile that Dask computes when it is asked to.

Any scheduler may run the graph. On one of the engine's workers a tile goes through that worker's
pipeline, and in the engine's own process it is sent to a worker. Anywhere else, and after the
engine has closed, it is computed on the CPU by the thread that Dask gave it to.
"""

import contextlib
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, futures_of

from distgemm.chunks import Chunks
from distgemm.dtypes import DType, HostArray, Spec
from distgemm.errors import JobFailed
from distgemm.formats.dask_arrays import DaskOperand
from distgemm.geometry import Box, shape_of
from distgemm.ops import parts
from distgemm.ops.spmm import Spmm
from distgemm.planning.plan import Plan, Shares
from distgemm.runtime import inline, moves, station
from distgemm.runtime.feeds import Feed, addend_of, feeds_of
from distgemm.runtime.orders import Assignment
from distgemm.storage.arrays import ArrayAccess, to_cupy
from distgemm.storage.base import Access, Store
from distgemm.storage.operands import Desk, Operand
from distgemm.storage.outputs import Output
from distgemm.storage.pieces import GivenChunks, PiecesStore
from distgemm.storage.views import Block, Narrowed


class Host(Protocol):
    """An engine."""

    @property
    def client(self) -> Client: ...

    @property
    def _closed(self) -> bool: ...

    @property
    def _id(self) -> str: ...

    def _run_tile(
        self, plan: Plan, inputs: Sequence[Operand], output: Output, turn: int
    ) -> None: ...


def lazy_result(engine: Host | None, plan: Plan, inputs: Sequence[Operand]) -> Any:
    arrays = [operand for operand in inputs if isinstance(operand, DaskOperand)]
    output, on_gpu = plan.op.output, any(operand.on_gpu for operand in arrays)
    meta = np.empty((0,) * len(output.shape), output.dtype)
    meta = to_cupy(meta) if on_gpu else meta
    if not output.nbytes:
        return dask.array.zeros_like(arrays[0].array, output.dtype, shape=output.shape, chunks=-1)
    name, graph = f"{plan.op.name}-{secrets.token_hex(16)}", {}
    if plan.split is None:
        graph = _tiles(name, engine, plan, feeds_of(plan, inputs)[0], on_gpu)
    else:
        sources = []
        for number, (part, feeds) in enumerate(
            zip(plan.parts, feeds_of(plan, inputs), strict=True)
        ):
            sources.append(_Chunked(f"part-{name}{number:x}", part.tiling, part.op.output.dtype))
            graph |= _tiles(sources[-1].name, engine, part, feeds, on_gpu=False)
        addend = [_source(Feed(operand)) for operand in addend_of(plan, inputs)]
        adding = _Adding(engine, [*sources, *addend], on_gpu, parts.finish_of(plan.op))
        graph |= adding.tasks(name, plan.tiling, map(plan.tiling.box, range(plan.tiling.count)))
    layers = HighLevelGraph.from_collections(name, graph, [operand.array for operand in arrays])
    owner = next((future.client for x in arrays for future in futures_of(x.array)), None)
    return _kind(owner)(layers, name, plan.tiling.lengths, meta=meta)


def _kind(owner: Client | None) -> Any:
    """Chunks that are on a cluster already can be computed only there, whatever the default."""
    if owner is None:
        return dask.array.Array
    return type("Array", (dask.array.Array,), {"__dask_scheduler__": staticmethod(owner.get)})


def _tiles(name: str, engine: Host | None, plan: Plan, feeds: Sequence[Feed], on_gpu: bool) -> Any:
    work = _Multiplying(engine, list(map(_source, feeds)), on_gpu, plan)
    return work.tasks(name, plan.tiling, range(plan.cuts.grid.tiles))


@dataclass(frozen=True)
class _Chunked:
    """A Dask array, whose chunks the tasks are given."""

    name: str
    chunks: Chunks
    dtype: DType
    narrowing: parts.Narrowing | None = None

    def needed(self, box: Box) -> list[int]:
        region = box if self.narrowing is None or not all(box) else self.narrowing.widened(box)
        return [meeting.number for meeting in self.chunks.meetings(region)]


def _source(feed: Feed) -> "_Chunked | Feed":
    if not isinstance(operand := feed.operand, DaskOperand):
        return feed
    return _Chunked(operand.array.name, operand.chunks, operand.spec.dtype, feed.narrowing)


class _Work:
    """What all the tasks of one layer share. Away from the client its operands become stores."""

    def __init__(self, engine: Host | None, sources: Sequence[Any], on_gpu: bool) -> None:
        self._engine, self._engine_id = engine, None if engine is None else engine._id
        self._sources, self._on_gpu = sources, on_gpu

    def __getstate__(self) -> dict[str, Any]:
        sources = [
            x.seen(x.operand.portable()) if isinstance(x, Feed) else x for x in self._sources
        ]
        return {**vars(self), "_engine": None, "_sources": sources}

    def tasks(self, name: str, tiling: Chunks, items: Any) -> dict[Any, Any]:
        own = f"plan-{name}"
        graph: dict[Any, Any] = {own: DataNode(own, self)}
        for item in items:
            key = (name, *tiling.position(tiling.number(self._box(item))))
            chunks = (
                TaskRef((source.name, *source.chunks.position(number)))
                for source, box in zip(self._sources, self._regions(item), strict=True)
                if isinstance(source, _Chunked)
                for number in source.needed(box)
            )
            graph[key] = Task(key, _Work.compute, TaskRef(own), item, *chunks)
        return graph

    def compute(self, item: Any, *chunks: Any) -> Any:
        given, feeds = iter(chunks), []
        for source, box in zip(self._sources, self._regions(item), strict=True):
            if isinstance(source, _Chunked):
                own = {number: next(given) for number in source.needed(box)}
                access = GivenChunks(source.name, source.chunks, source.dtype, own)
                source = Feed(
                    _Opened(access, Spec(source.chunks.shape, source.dtype)), source.narrowing
                )
            feeds.append(source)
        values = self._values(item, feeds)
        return to_cupy(values) if self._on_gpu else values

    def _box(self, item: Any) -> Box:
        raise NotImplementedError

    def _regions(self, item: Any) -> list[Box]:
        raise NotImplementedError

    def _values(self, item: Any, feeds: Sequence[Feed | Store]) -> HostArray:
        raise NotImplementedError


class _Multiplying(_Work):
    def __init__(
        self, engine: Host | None, sources: Sequence[Any], on_gpu: bool, plan: Plan
    ) -> None:
        super().__init__(engine, sources, on_gpu)
        self._plan = plan

    def _tile(self, number: int) -> Box:
        return next(self._plan.cuts.boxes(range(number, number + 1)))

    def _box(self, item: int) -> Box:
        return self._plan.op.region(self._plan.op.output, self._tile(item), range(0))

    def _regions(self, item: int) -> list[Box]:
        op, tile = self._plan.op, self._tile(item)
        dense = op.dense if isinstance(op, Spmm) else op
        terms = range(dense.depth)
        return [op.region(port, tile, terms) if port in dense.inputs else () for port in op.inputs]

    def _values(self, item: int, feeds: Sequence[Feed | Store]) -> HostArray:
        plan, box = self._plan, self._box(item)
        values = np.empty(shape_of(box), plan.op.output.dtype)
        sink = Block(box, ArrayAccess(values))
        if self._engine is not None and not self._engine._closed:
            alone = replace(plan, workers=1, tasks=1, shares=Shares((item, item + 1), (0, 1), 1.0))
            inputs = [_Fed(feed) for feed in feeds if isinstance(feed, Feed)]
            self._engine._run_tile(alone, inputs, _Into(sink, plan.op.output), item)
        elif here := station.of_this_worker(self._engine_id):
            stores = tuple(_Direct(_as_store(feed)) for feed in feeds)
            limit = plan.hardware.memory_bytes
            order = Assignment(secrets.token_hex(8), stores, sink, plan.cuts, limit)
            here.pipeline.run(order, range(item, item + 1), lambda: None)
        else:
            with _all_open(feeds, None) as sources:
                return inline.compute(plan.op, sources, self._tile(item), plan.cuts.grid.step)
        return values


class _Adding(_Work):
    def __init__(
        self, engine: Host | None, sources: Sequence[Any], on_gpu: bool, finish: parts.Finish
    ) -> None:
        super().__init__(engine, sources, on_gpu)
        self._finish = finish

    def _box(self, item: Box) -> Box:
        return item

    def _regions(self, item: Box) -> list[Box]:
        addend = [self._finish.region(item)] if self._finish.addend else []
        return [*[item] * (len(self._sources) - len(addend)), *addend]

    def _values(self, item: Box, feeds: Sequence[Feed | Store]) -> HostArray:
        with _all_open(feeds, station.of_this_worker(self._engine_id)) as sources:
            return moves.add_up(self._finish, sources, item)


@dataclass(frozen=True)
class _Direct:
    """A store for which no client can stand in."""

    store: Store

    @property
    def transposed(self) -> bool:
        return self.store.transposed

    def open(self, site: Any) -> Access:
        try:
            return self.store.open(site)
        except (OSError, JobFailed) as error:
            raise JobFailed(
                f"{error}; the tasks of a lazy result must see its files as they were, so put the "
                "operand on the engine, or give out or keep"
            ) from None


def _as_store(feed: Feed | Store) -> Store:
    return feed.seen(feed.operand.portable()) if isinstance(feed, Feed) else feed


@contextlib.contextmanager
def _all_open(
    feeds: Sequence[Feed | Store], here: station.Station | None
) -> Iterator[list[Access]]:
    site: Any = here and here.pipeline.site("", threading.Event())

    def opened(feed: Feed | Store) -> Access:
        if isinstance(feed, Feed):
            access = feed.operand.open()
            return access if feed.narrowing is None else Narrowed(access, feed.narrowing)
        if site is None and isinstance(getattr(feed, "whole", feed), PiecesStore):
            raise JobFailed("a Resident is read only on its engine's workers; use engine.client")
        return _Direct(feed).open(site)

    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(opened(feed))) for feed in feeds]


class _Opened(Operand):
    def __init__(self, access: GivenChunks | Block, spec: Spec) -> None:
        self._access, self.spec = access, spec

    def open(self, writable: bool = False) -> Access:
        return self._access

    def portable(self) -> Store:
        return self._access


class _Fed(Operand):
    def __init__(self, feed: Feed) -> None:
        self._feed, self.spec = feed, feed.operand.spec

    def open(self, writable: bool = False) -> Access:
        raise AssertionError("it is only offered")

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        return self._feed.operand.reserved()

    @contextlib.contextmanager
    def offer(self, desk: Desk, writable: bool = False) -> Iterator[Store]:
        with self._feed.operand.offer(replace(desk, cells=None)) as store:
            yield self._feed.seen(store)


class _Into(Output):
    result = None

    def __init__(self, block: Block, port: Any) -> None:
        self._target = _Opened(block, Spec(port.shape, port.dtype))

    def target(self, tiling: Chunks) -> contextlib.AbstractContextManager[Operand]:
        return contextlib.nullcontext(self._target)
