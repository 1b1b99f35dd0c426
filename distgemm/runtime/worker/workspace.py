"""One job's memory on one device, divided into the slots that its schedule asks for."""

import itertools
import math
import threading
import zlib
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgemm.backends.base import Array, Backend, DeviceOps, StreamEvent
from distgemm.core.geometry import Shape
from distgemm.core.regions import PanelId, Region
from distgemm.ops.common import projection
from distgemm.ops.common.activation_record import ActivationRecord
from distgemm.ops.common.checker import Checker
from distgemm.ops.common.kernel import KernelContext
from distgemm.ops.registry import make_checker, make_kernel
from distgemm.planning.schedule import TileSchedule, aligned
from distgemm.runtime.messages import Compute
from distgemm.runtime.worker.compute_thread import ComputeThread
from distgemm.runtime.worker.panel_exchange import PanelExchange
from distgemm.runtime.worker.transfers import NO_TRANSFER, Channel, Traffic, Transfer
from distgemm.runtime.worker.working_memory import Block
from distgemm.transport.arrays import ArrayHandle
from distgemm.transport.handle import ReplicaTarget
from distgemm.transport.replicas import ReplicaStore


@dataclass(frozen=True)
class Stages:
    """The threads and copy channels of a worker's pipeline, in the order that data passes them."""

    backend: Backend
    replicas: ReplicaStore
    exchange: PanelExchange
    uploads: Channel
    compute: ComputeThread  # only its calls may use `device_ops`
    device_ops: DeviceOps
    verify: ThreadPoolExecutor  # one thread, which reads the result of each tile's check
    downloads: Channel
    journal: ThreadPoolExecutor  # one thread, which tells the client of written tiles

    def kept_panel(self, name: PanelId, shape: Shape, strides: Shape, job: str) -> Array:
        """Return the panel that an earlier job has kept under this name, or None."""
        flat = self.replicas.find(name, None, (range(math.prod(shape)),), job)
        return None if flat is None else self.backend.restride(flat, shape, strides)


@dataclass(frozen=True)
class LaunchedStep:
    """A step whose kernels have been queued, between two events on the compute stream."""

    start: StreamEvent
    end: StreamEvent
    download: Transfer  # of the tile, if this is its last step
    traffic: Traffic  # of the panels that no earlier step has used


class ReplicaFill(NamedTuple):
    """A region of a panel that is kept in a replica, such as that of another worker's chunk."""

    replica: ReplicaTarget
    in_replica: Region
    view: Array  # of the panel's slot
    in_view: Region


@dataclass(eq=False)
class Panel:
    """A slot for one input, and the panel that it holds."""

    buffer: Array  # the slot's memory for the upload
    spare: Array  # and its memory for `prepared`
    array: Array = None  # the panel as it was uploaded
    upload: Transfer = NO_TRANSFER
    prepared: Array = None  # the panel in the kernel's layout and type, once a step has made that
    last_use: Future[LaunchedStep] | None = None  # the slot is free when this step ends
    in_place: bool = False  # whether `array` is part of a resident chunk, and not in `buffer`
    fills: Sequence[ReplicaFill] = ()  # for its first step to make


@dataclass(eq=False)
class OutputSlot:
    """A slot in which a tile is summed. It is free again when `download` has ended."""

    buffer: Array
    verdict: Array  # the result of the tile's check, with `verify`
    download: Transfer = NO_TRANSFER


@dataclass
class _FirstError:
    """The error that has stopped a workspace.

    Kernels are given its `check`. One of the workspace's own would make a cycle, and then its
    memory would wait for Python's garbage collector.
    """

    error: BaseException | None = None

    def check(self) -> None:
        if self.error is not None:
            raise self.error


class Workspace:
    """The slots, kernel and checker that all tasks of one job and part share on a worker.

    Panels stay cached from task to task. An error in one task therefore stops all of them.
    """

    def __init__(
        self, message: Compute, schedule: TileSchedule, memory: Block, stages: Stages
    ) -> None:
        """`schedule` is the message's, or one that computes the same tiles in less memory."""
        self.job, self.part, self.schedule = message.job, message.part, schedule
        self.memory_bytes = memory.nbytes
        self.shrunk = message.shrunk or schedule is not message.schedule
        self.has_begun = False  # whether a step has told the device's libraries of this job
        self.steps_advanced = 0  # counts each step at its launch, its end and its download's end
        self._empty_keys = itertools.count()
        self.stop = threading.Event()
        self._first = _FirstError()

        used_bytes = 0

        def take(nbytes: int) -> Array:
            nonlocal used_bytes
            start, used_bytes = used_bytes, used_bytes + aligned(nbytes)
            assert used_bytes <= memory.nbytes, "the plan's workspace is too small"
            return memory.part(start, start + nbytes)

        sizes = schedule.footprint
        self.library = take(schedule.library_bytes)
        # By input, the panels by region, least recently used first. An empty slot's key is an int.
        self.panels: list[OrderedDict[Region | int, Panel]] = [
            OrderedDict(
                (next(self._empty_keys), Panel(take(raw), take(spare))) for _ in range(slots)
            )
            for slots, raw, spare in zip(
                schedule.panel_slots, sizes.panels, sizes.prepared, strict=True
            )
        ]

        def verdict() -> Array:
            words, size = projection.VERDICT_WORDS, projection.LANE_BYTES
            return backend.view(take(words * size), (words,), np.dtype(np.uint64), (size,))

        backend, grid = stages.backend, schedule.grid
        self.outputs = deque(
            OutputSlot(take(sizes.output), verdict() if schedule.checked else None)
            for _ in range(schedule.output_slots)
        )
        scratch = [take(size) for size in sizes.scratch]
        record = None
        if schedule.checked:
            weights, between, before, after, *sums = map(take, schedule.check_buffers)
            if grid.op.epilogue.activation is not None:
                record = ActivationRecord(grid.op, backend, stages.device_ops, (before, after))
        context = KernelContext(
            schedule.capabilities,
            schedule.shape,
            grid.step,
            backend,
            stages.device_ops,
            scratch,
            self._first.check,
            record,
        )
        self.kernel = make_kernel(grid.op, context)
        self.checker: Checker | None = None
        self.sums: deque[Array] = deque([None])  # the checksums of the tiles that are under way
        if schedule.checked:
            self.checker, self.sums = make_checker(grid.op, context, weights, between), deque(sums)
            self._draw_weights(stages.uploads, self.checker.weights)

    @property
    def error(self) -> BaseException | None:
        return self._first.error

    def drop_in_place_panels(self) -> None:
        """Forget the panels that are views of resident chunks, so that those can be freed."""
        for panels in self.panels:
            for region, panel in list(panels.items()):
                if panel.in_place:
                    del panels[region]
                    panels[number := next(self._empty_keys)] = Panel(panel.buffer, panel.spare)
                    panels.move_to_end(number, last=False)

    def invalidate_panels(self) -> None:
        """Empty the cache, so that each panel is read again when it is next needed."""
        for panels in self.panels:
            for region in list(panels):
                panels[next(self._empty_keys)] = panels.pop(region)

    def fail(self, error: BaseException) -> BaseException:
        """Stop every task that uses these slots. Returns the first error, which is the cause."""
        self._first.error = cause = self._first.error or error
        self.stop.set()
        return cause

    def check(self) -> None:
        """Raise the error that has stopped this workspace, if there is one."""
        self._first.check()

    def _draw_weights(self, uploads: Channel, weights: Array) -> None:
        """Upload the random weights of the checks, which are the same on all of a job's workers."""
        seed = zlib.crc32(self.job.encode())
        drawn = ArrayHandle(projection.weights(self.schedule.grid.op, len(weights), seed))
        uploads.start(drawn, tuple(map(range, weights.shape)), weights, None, self.stop).wait()
