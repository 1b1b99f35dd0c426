"""Doing a recorded task again, on other operands.

A replay handles no fault. It raises at whatever is not as it was recorded, and the client then runs
the job in the usual way.
"""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property

from distgemm.backends.base import Array, StreamEvent
from distgemm.core.events import Reading, Usage
from distgemm.runtime.messages import ReplayOperand
from distgemm.runtime.worker.recording import (
    Gathered,
    InChunk,
    Kept,
    RecordedPanel,
    RecordedStep,
    Recording,
)
from distgemm.runtime.worker.tracing import Tracer
from distgemm.runtime.worker.transfers import NO_TRAFFIC, Transfer
from distgemm.runtime.worker.workspace import Stages
from distgemm.transport.chunk_store import Key
from distgemm.transport.handle import OperandHandle
from distgemm.transport.replicas import ChunkId
from distgemm.transport.task_io import TaskIO
from distgemm.transport.worker_chunks import KeptChunksRef, ReplayedChunksHandle, chunk_key

# Dask takes a chunk in within this time. Behind a longer step, that does not delay the job's end.
_STORING_SECONDS = 0.0005


class Replay:
    """One run of a recording."""

    def __init__(
        self, stages: Stages, recording: Recording, task_io: TaskIO, tracer: Tracer
    ) -> None:
        self._stages, self._recording, self._backend = stages, recording, stages.backend
        self._task_io, self._tracer = task_io, tracer
        self._handles: list[OperandHandle] = []
        self._transfers: list[Transfer] = []
        self._prepared: list[Array] = []  # the panels, which keep their chunks alive
        self._chunks: dict[Key, Array] = {}
        self._launched: list[tuple[RecordedStep, StreamEvent, StreamEvent]] = []
        self._native_tiles: set[object] = set()
        self._has_ended = False

    def launch(self, sources: Sequence[ReplayOperand], sink: ReplayOperand) -> None:
        """Queue every step."""
        self._sources = [self._open(x) if isinstance(x, bytes) else x for x in sources]
        self._sink_operand = sink
        compute = self._stages.compute
        # BLAS on a CPU has its number of threads only on the compute thread.
        submit = compute.run_here_if_idle if self._backend.is_gpu else compute.submit
        submit(self._launch_steps).result()

    def finish(self, read_sensors: Callable[[], Reading]) -> Usage:
        """Wait for the steps, and deliver each tile."""
        recording, tracer, sink = self._recording, self._tracer, self._sink
        reading, kernel_seconds = read_sensors() if tracer.is_recording else Reading(), 0.0
        self._task_io.chunk_store.used(self._chunks)
        tracer.flops, last_end = recording.flops, self._launched[-1][2]
        for recorded, start, end in self._launched:
            end.spin()
            if recorded.slot is not None:
                self._download(recorded)
            elif recorded.step.last:
                sink.commit_chunk(recorded.tile)
            kernel_seconds += (seconds := end.seconds_since(start))
            tracer.add_step(end, seconds)
            if seconds > _STORING_SECONDS and not last_end.is_reached():
                self._task_io.chunk_store.wake()
        self._has_ended = True
        self.close()
        traffic = sum((transfer.traffic for transfer in self._transfers), NO_TRAFFIC)
        return Usage(
            kernel_seconds,
            traffic.total_bytes,
            recording.peak_bytes,
            relayed_bytes=0,
            peer_bytes=0,
            trace=tracer.finish(lambda: reading),
            native=len(self._native_tiles),
            overflowed=self._stages.device_ops.overflowed,
            transports=recording.transports,
            upload_bytes=traffic.upload_bytes,
            direct_bytes=traffic.direct_bytes,
        )

    def close(self) -> None:
        """Close the operands. After a failure, first wait until nothing works for this task."""
        if not self._has_ended:
            for transfer in self._transfers:
                transfer.settle()
            with contextlib.suppress(Exception):  # the usual run finds a broken device
                self._backend.synchronize()
        while self._handles:
            self._handles.pop().close()

    def _open(self, pickled: bytes) -> OperandHandle:
        self._handles.append(pickle.loads(pickled).open(self._task_io))
        return self._handles[-1]

    @cached_property
    def _sink(self) -> OperandHandle:
        """The result's handle. One of the client's is opened only once the kernels run."""
        sink, recorded = self._sink_operand, self._recording.message.sink
        if isinstance(sink, bytes):
            return self._open(sink)
        assert isinstance(recorded, KeptChunksRef)
        return ReplayedChunksHandle(KeptChunksRef(sink, recorded.chunks), self._task_io)

    def _launch_steps(self) -> None:
        device_ops, kernel = self._stages.device_ops, self._recording.kernel
        dtype, tiles = self._recording.message.schedule.grid.op.output.dtype, {}
        device_ops.begin_job(self._recording.library)
        for recorded in self._recording.steps:
            step, new_panels, places, tile, strides, out = recorded
            if out is None:
                if step.first:
                    tiles[tile] = self._sink.allocate_chunk(tile, dtype, strides)
                out = tiles[tile]
            arrays = list(map(self._load, new_panels))
            for transfer in self._transfers:
                if event := transfer.join():
                    device_ops.stream.wait_event(event)
            start = device_ops.start_event()
            for panel, array in zip(new_panels, arrays, strict=True):
                self._prepared.append(kernel.prepare(panel.input_number, array, panel.spare))
            kernel.step(step, out, [None if at is None else self._prepared[at] for at in places])
            self._launched.append((recorded, start, device_ops.stream.record_event()))
            if kernel.fell_back:
                self._native_tiles.add(tile)

    def _load(self, panel: RecordedPanel) -> Array:
        """Return a panel, after starting any copies that it needs."""
        number, source, _ = panel
        operand, stages, task_io = self._sources[number], self._stages, self._task_io
        if isinstance(source, InChunk):
            if not self._backend.reads_in_place(view := self._view(operand, source), number):
                raise LookupError("a chunk is not aligned")
            return view
        if isinstance(source, Kept):
            if (kept := stages.kept_panel(*source, task_io.job)) is None:
                raise LookupError("a kept panel has been dropped")
            return kept
        if isinstance(source, Gathered):
            for target, outer, part, inner in source.copies:
                stages.device_ops.stream.gather(target, outer, self._view(operand, part), inner)
        elif isinstance(operand, OperandHandle):
            ends = (operand, source.region, source.slot)
            self._transfers.append(stages.uploads.start(*ends, None, task_io.stop, self._tracer))
        else:
            raise LookupError("the request has no way to an input")
        return source.slot

    def _view(self, name: object, part: InChunk) -> Array:
        """Return a view of a chunk of the Resident with this name."""
        assert isinstance(name, str)
        store, restride = self._task_io.chunk_store, self._backend.restride
        key = chunk_key(name, part.number, part.holder)
        chunk = store.find_unspilled(key)
        if chunk is None:
            chunk = store.replicas.find(
                ChunkId(name, part.number), key, part.region, self._task_io.job
            )
        if not self._backend.is_on_device(chunk) or chunk.strides != part.chunk_strides:
            raise LookupError("a chunk is not on the device as it was")
        self._chunks[key] = chunk
        if part.offset:
            chunk = restride(chunk, (part.offset + 1,), (chunk.itemsize,))[part.offset :]
        elif (chunk.shape, chunk.strides) == (part.shape, part.strides):
            return chunk
        return restride(chunk, part.shape, part.strides)

    def _download(self, recorded: RecordedStep) -> None:
        ends = (self._sink, recorded.tile, recorded.slot)
        download = self._stages.downloads.start(*ends, None, self._task_io.stop, self._tracer)
        self._transfers.append(download)
        download.wait()
