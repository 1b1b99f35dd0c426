"""Copying boxes between operands and the device.

The device itself copies page-locked shared memory, and chunks in its own or a neighbour's memory.
The client copies its tensors on a GPU. Any other box is cut into *slices*, which a pool of threads
passes through page-locked staging buffers, one for each thread.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from distgemm.backends.base import Array, Backend, StreamEvent
from distgemm.core.chunks import Chunks, grow_edges
from distgemm.core.errors import JobCancelled
from distgemm.core.events import Stage
from distgemm.core.geometry import Box, Shape, index, is_transposed, layout, shape_of, split, within
from distgemm.core.regions import Region, as_box, subregion
from distgemm.core.units import MiB
from distgemm.runtime.worker.copy_times import SliceTimes
from distgemm.runtime.worker.tracing import UNTRACED, DeviceClock, Tracer
from distgemm.transport.arrays import place_of
from distgemm.transport.handle import Fetched, Fragment, OperandHandle
from distgemm.transport.segments import Segment

# Two directions, and a reader that converts a slice needs as much again beside its buffer.
_BUFFERS_PER_THREAD = 4
# Threads, and the bytes of a buffer. With more threads or smaller slices, the GIL is the limit.
_MOST_STAGING = {"cpu": (4, 16 * MiB), "cuda": (12, 32 * MiB)}
_EARLY_BYTES, _EARLY_SLICE_BYTES = 32 * MiB, 8 * MiB  # see `Channel._slice_bytes`
_MOST_PROMPT_COPIES = 3
_GRAIN_BYTES = 4 * MiB  # an operand's small chunks are moved together, up to this size


@dataclass(frozen=True)
class Traffic:
    """Bytes that have come to the device or left it, but for those that were on it already."""

    total_bytes: int = 0
    upload_bytes: int = 0  # of those, from the host
    direct_bytes: int = 0  # and straight from another process's device memory

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.total_bytes + other.total_bytes,
            self.upload_bytes + other.upload_bytes,
            self.direct_bytes + other.direct_bytes,
        )


NO_TRAFFIC = Traffic()


@dataclass(frozen=True)
class Transfer:
    """A copy under way. Threads copy `slices`, and the device by itself copies until `event`."""

    slices: Sequence[Future[None]] = ()
    event: StreamEvent | None = None
    traffic: Traffic = NO_TRAFFIC
    deferred: "Future[Transfer] | None" = None  # the real transfer, if another thread starts it

    def started(self) -> "Transfer":
        """Return the real transfer, once it has been started."""
        return self if self.deferred is None else self.deferred.result()

    def join(self) -> StreamEvent | None:
        """Wait for the threads, and return the event at which the device's copies end."""
        if self.deferred is not None:
            return self.deferred.result().join()
        for future in self.slices:
            future.result()
        return self.event

    def wait(self) -> None:
        """Wait for the threads and for the device."""
        if event := self.join():
            event.wait()

    def settle(self) -> None:
        """Wait until no thread works on it, whether or not it failed."""
        if self.deferred is not None and self.deferred.exception() is None:
            self.deferred.result().settle()
        for future in self.slices:
            future.exception()


NO_TRANSFER = Transfer()


class _EndedByWaiter(Future[None]):
    """A copy that has begun. The first thread to ask for its outcome calls `finish`."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._unfinished = [finish]

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with contextlib.suppress(IndexError):
            finish = self._unfinished.pop()
            try:
                finish()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(None)
        return super().exception(timeout)


def size_staging(backend: str, cores: int, host_bytes: int | None) -> tuple[int, int]:
    """Return the number of threads in each direction, and the bytes of each one's buffer."""
    most_threads, most_bytes = _MOST_STAGING[backend]
    threads = min(cores, most_threads)
    if host_bytes is None:
        return threads, most_bytes
    threads = max(1, min(threads, host_bytes // (_BUFFERS_PER_THREAD * MiB)))
    return threads, min(most_bytes, host_bytes // (_BUFFERS_PER_THREAD * threads))


class Channel:
    """The streams, threads and staging buffers for uploads, or those for downloads."""

    def __init__(self, backend: Backend, upload: bool, threads: int, buffer_bytes: int) -> None:
        self._backend, self._upload, self._buffer_bytes = backend, upload, buffer_bytes
        # A direct copy may wait on the device for its slot, and must not hold slices up meanwhile.
        self._direct, self._staged = backend.stream(), backend.stream()
        # Keeps other threads' copies from between a slice's events. On a CPU they run side by side.
        self._queueing = threading.Lock() if backend.is_gpu else contextlib.nullcontext()
        self._stage = Stage.UPLOAD if upload else Stage.DOWNLOAD
        self._pool = ThreadPoolExecutor(
            threads, "distgemm-upload" if upload else "distgemm-download"
        )
        # Copies are remembered only weakly: the traceback of a failed one holds its device memory.
        self._prompt: weakref.WeakSet[Future[None]] = weakref.WeakSet()  # see `_start_on_device`
        self._latest: Callable[[], Future[None] | None] = lambda: None  # the slice queued last
        # Holds on to other workers' memory until the device has copied it.
        self._waiter = ThreadPoolExecutor(1, "distgemm-borrow")
        self._idle: list[Segment] = []  # staging buffers: one for each thread, so never empty
        self.slices_copied = 0  # only a sign of progress, so its threads need no lock for it
        self._burst_bytes = 0  # started since the threads were last idle
        self._unlocks: list[Callable[[], None] | None] = []
        for _ in range(threads):
            buffer = Segment.create(buffer_bytes)
            self._unlocks.append(backend.page_lock(buffer.as_bytes()))
            self._idle.append(buffer)

    def start(
        self,
        handle: OperandHandle,
        region: Region,
        array: Array,
        after: StreamEvent | None,
        stop: threading.Event,
        tracer: Tracer = UNTRACED,
    ) -> Transfer:
        """Copy between a region of an operand and `array`, once the device has reached `after`."""
        box, indexed = as_box(region)
        pinned = None if indexed else handle.pinned_view(box)
        if pinned is not None and self._backend.copies_directly(pinned, array):
            end = handle.start_direct_copy(partial(self._copy_direct, pinned, array, after, tracer))
            return Transfer(event=end, traffic=self._over_the_link(array.nbytes))
        if array.size and handle.copies_on_device(array):
            return self._start_on_device(handle, region, array, after, stop, tracer)
        event, traffic = None, NO_TRAFFIC
        if self._upload and (fragments := handle.fragments(region)) is not None:
            staged, event, traffic = self._gather(fragments, array, after, tracer)
        elif handle.grain is not None and not indexed:
            staged = _along_grain(box, handle.grain, array.itemsize)
        else:
            staged = [tuple(map(range, array.shape))]
        transposed = is_transposed(array.shape, array.strides)
        times = tracer.slice_times(self._stage)
        copy = partial(self._copy_slice, handle, region, box, array, transposed, after, stop, times)
        nbytes = array.itemsize * sum(math.prod(shape_of(sub_box)) for sub_box in staged)
        elements = self._slice_bytes(nbytes, handle) // array.itemsize
        slices = [
            self._pool.submit(copy, within(slice_box, sub_box))
            for sub_box in staged
            for slice_box in split(shape_of(sub_box), elements, transposed)
        ]
        self._latest = weakref.ref(slices[-1]) if slices else self._latest
        return Transfer(slices, event, traffic + self._over_the_link(nbytes))

    def in_place(self, fragments: Sequence[Fragment]) -> Array:
        """Return a view of the fragments' region if that is a box of one chunk on this device."""
        if len(fragments) != 1 or not self._backend.is_on_device(fragments[0].array):
            return None
        (fragment,) = fragments
        if fragment.inner == tuple(map(range, fragment.array.shape)) and not fragment.place:
            return fragment.array
        inner, indexed = as_box(fragment.inner)
        return None if indexed or fragment.place else fragment.array[index(inner)]

    def commit(
        self, handle: OperandHandle, box: Box, after: StreamEvent, by_waiter: bool = False
    ) -> Transfer:
        """Store a kept tile as a resident chunk at `after`. This replaces its download.

        `by_waiter` leaves that to the thread that waits for it, which saves waking another.
        """

        def finish() -> None:
            after.wait()
            handle.commit_chunk(box)

        return Transfer([_EndedByWaiter(finish) if by_waiter else self._pool.submit(finish)])

    def clock(self) -> DeviceClock:
        return DeviceClock(self._staged)

    def close(self) -> None:
        self._pool.shutdown()
        self._waiter.shutdown()
        for unlock in filter(None, self._unlocks):
            unlock()

    def _over_the_link(self, nbytes: int) -> Traffic:
        return Traffic(nbytes, upload_bytes=nbytes if self._upload else 0)

    def _slice_bytes(self, nbytes: int, handle: OperandHandle) -> int:
        """Count `nbytes` as started, and return the size of their slices.

        Full buffers cost least. But the device is waiting for the first boxes after a pause, and
        those arrive sooner if more threads share them.
        """
        if (latest := self._latest()) is None or latest.done():
            self._burst_bytes = 0
        self._burst_bytes += nbytes
        early = self._burst_bytes <= _EARLY_BYTES and handle.grain is None
        return min(self._buffer_bytes, _EARLY_SLICE_BYTES) if early else self._buffer_bytes

    def _copy_slice(
        self,
        handle: OperandHandle,
        region: Region,
        box: Box,
        array: Array,
        transposed: bool,
        after: StreamEvent | None,
        stop: threading.Event,
        times: SliceTimes | None,
        slice_box: Box,
    ) -> None:
        """On a thread of the pool, pass one slice of `array` through a staging buffer."""
        if stop.is_set():
            raise JobCancelled("the job has stopped")
        on_device = array[index(slice_box)]
        strides = layout(on_device.shape, on_device.dtype.itemsize, transposed)
        buffer = self._idle.pop()
        try:
            staged = buffer.array(on_device.shape, on_device.dtype, strides=strides)
            if self._upload:
                began = time.perf_counter()
                handle.read(subregion(slice_box, region), staged)
                if times is not None:
                    times.add_host((began, time.perf_counter()))
                self._copy_staged(on_device, staged, after, times)
            else:
                self._copy_staged(staged, on_device, after, times)
                began = time.perf_counter()
                handle.write(within(slice_box, box), staged)
                if times is not None:
                    times.add_host((began, time.perf_counter()))
        finally:
            self._idle.append(buffer)
            self.slices_copied += 1

    def _start_on_device(
        self,
        handle: OperandHandle,
        region: Region,
        array: Array,
        after: StreamEvent | None,
        stop: threading.Event,
        tracer: Tracer,
    ) -> Transfer:
        """Have the handle copy to or from `array` itself, while a thread of the pool waits."""

        def finish(copy: Callable[[], None]) -> None:
            began = time.perf_counter()
            copy()
            tracer.add_host(self._stage, began)
            self.slices_copied += 1

        def run() -> None:
            if after is not None:
                after.wait()
            if stop.is_set():
                raise JobCancelled("the job has stopped")
            if self._upload:
                finish(partial(handle.read_on_device, region, array))
            else:
                finish(partial(handle.write_on_device, as_box(region)[0], array))

        # A job's first copies begin on this thread, since waking another takes as long as they do.
        future: Future[None]
        self._prompt = weakref.WeakSet(future for future in self._prompt if not future.done())
        if self._upload and after is None and len(self._prompt) < _MOST_PROMPT_COPIES:
            future = _EndedByWaiter(partial(finish, handle.begin_read_on_device(region, array)))
            self._prompt.add(future)
        elif not self._upload and after is None:  # its caller has waited, and waits for this too
            future = _EndedByWaiter(run)
        else:
            future = self._pool.submit(run)
        traffic = Traffic(array.nbytes, direct_bytes=array.nbytes if self._upload else 0)
        return Transfer([future], traffic=traffic)

    def _gather(
        self, fragments: Iterator[Fragment], array: Array, after: StreamEvent | None, tracer: Tracer
    ) -> tuple[list[Box], StreamEvent, Traffic]:
        """Queue copies of the fragments that the device can address. Returns the other boxes."""
        if after is not None:
            self._direct.wait_event(after)
        left, scattered, traffic = [], False, NO_TRAFFIC
        for fragment in fragments:
            source, inner, remote = fragment.array, fragment.inner, fragment.remote
            if self._backend.is_on_device(source):
                self._direct.gather(*place_of(fragment, array), source, inner)
            elif remote is not None and (fetched := remote.fetch(inner)):
                traffic += self._copy_fetched(*place_of(fragment, array), fetched, after, tracer)
            else:
                box, indexed = as_box(fragment.outer)
                left.append(box)
                scattered = scattered or indexed is not None or fragment.place is not None
        # What is scattered over the panel forms no box, so then all of it is staged.
        staged = [tuple(map(range, array.shape))] if scattered else left
        return staged, self._direct.record_event(), traffic

    def _copy_fetched(
        self,
        array: Array,
        outer: Region,
        fetched: Fetched,
        after: StreamEvent | None,
        tracer: Tracer,
    ) -> Traffic:
        """Queue a copy from another worker: if possible by the copy engines, beside compute."""
        stream, nbytes = self._direct, array.itemsize * math.prod(shape_of(outer))
        (box, scattered), (inner, indexed) = as_box(outer), as_box(fetched.region)
        boxes = None if scattered or indexed else (array[index(box)], fetched.array[index(inner)])
        add_copy = tracer.begin_copy(self._stage, stream, after, nbytes, over_link=False)
        if boxes and self._backend.copies_directly(boxes[1], boxes[0]):
            stream.copy(*boxes)
        else:
            stream.gather(array, outer, fetched.array, fetched.region)
        add_copy(end := stream.record_event())
        self._waiter.submit(lambda _: end.wait(), fetched)
        self.slices_copied += 1
        return Traffic(nbytes, direct_bytes=nbytes if fetched.is_mapped else 0)

    def _copy_direct(
        self, pinned: Array, array: Array, after: StreamEvent | None, tracer: Tracer
    ) -> StreamEvent:
        """Queue a copy between `array` and page-locked memory, and return the event at its end."""
        if after is not None:
            self._direct.wait_event(after)
        add_copy = tracer.begin_copy(self._stage, self._direct, after, array.nbytes, over_link=True)
        self._direct.copy(*((array, pinned) if self._upload else (pinned, array)))
        add_copy(end := self._direct.record_event())
        return end

    def _copy_staged(
        self, target: Array, source: Array, after: StreamEvent | None, times: SliceTimes | None
    ) -> None:
        """Copy between a staging buffer and the device, and wait for it."""
        if after is not None:
            after.wait()
        stream, nbytes = self._staged, target.nbytes
        is_timed = times is not None and next(times.sample.is_timed[nbytes])
        with self._queueing:
            queued, start = time.perf_counter(), stream.record_event() if is_timed else None
            stream.copy(target, source)
            end = stream.record_event()
        end.wait()
        if times is not None:
            times.add_copy((queued, time.perf_counter(), nbytes))
            if start is not None:
                times.sample.add(nbytes, end.seconds_since(start))


def _along_grain(box: Box, grain: Shape, itemsize: int) -> list[Box]:
    """Cut `box` where the operand's chunks end. The results count from the corner of `box`."""
    extent = tuple(span.stop for span in box)
    chunks = Chunks.regular(extent, grow_edges(grain, extent, _GRAIN_BYTES // itemsize))
    return [as_box(overlap.outer)[0] for overlap in chunks.intersections(box)]
