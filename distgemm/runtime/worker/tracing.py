"""Timing the stages of a task: the device's by its own events, and the host's by the clock."""

import logging
import time
from collections import deque
from collections.abc import Callable

from distgemm.backends.base import Stream, StreamEvent
from distgemm.core import spans
from distgemm.core.events import STAGES, Reading, Stage, Trace
from distgemm.runtime.worker.slice_times import SliceTimes

_log = logging.getLogger("distgemm")

_MOST_SPANS = 96  # of one stage in one task
_PROMPT_SECONDS = 2e-3  # an event that takes longer to come back makes an inexact anchor
# When to try for a new anchor after an exact and an inexact one, and when to accept any.
_RESET_SECONDS, _RETRY_SECONDS, _STALE_SECONDS = 30.0, 5.0, 600.0

EventTime = Callable[[StreamEvent], float]


class DeviceClock:
    """Converts the device's events to times of `time.perf_counter`.

    The two clocks drift, so it anchors them anew from time to time, with an event on `stream`. That
    must be a stream which never waits for another.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._due = stream, 0.0
        self._anchor: tuple[StreamEvent, float] | None = None  # an event, and its time on the host

    def converter(self) -> EventTime:
        """Return a function from a reached event to its time, after a new anchor if one is due."""
        if (before := time.perf_counter()) >= self._due or self._anchor is None:
            (event := self._stream.record_event()).wait()
            after = time.perf_counter()
            prompt = after - before < _PROMPT_SECONDS
            if prompt or self._anchor is None or after - self._anchor[1] > _STALE_SECONDS:
                self._anchor = event, after
            self._due = after + (_RESET_SECONDS if prompt else _RETRY_SECONDS)
        anchor, seconds = self._anchor
        return lambda event: seconds + event.seconds_since(anchor)


class Tracer:
    """Records when each stage of one task was busy. Any thread may call it.

    Without a clock it records nothing. It never raises: after an error it stops recording.
    """

    def __init__(self, clock: DeviceClock | None = None) -> None:
        self._origin, self.flops = time.perf_counter(), 0.0
        self._intervals: list[list[tuple[float, float]]] = [[] for _ in STAGES]
        self._link_bytes = {Stage.UPLOAD: 0, Stage.DOWNLOAD: 0}
        self._slices: dict[Stage, SliceTimes] = {}  # of the stages that have any
        self._pending: deque[tuple[Stage, StreamEvent, StreamEvent, int]] = deque()
        self._time_of: EventTime | None = None
        try:
            self._time_of = clock.converter() if clock else None
        except Exception:
            self._stop_recording()

    @property
    def is_recording(self) -> bool:
        return self._time_of is not None

    def begin_interval(self, stream: Stream) -> StreamEvent | None:
        """Record the event at which an interval on the device starts, if tracing is on."""
        return stream.record_event() if self._time_of else None

    def add_host(self, stage: Stage, start: float) -> None:
        """Add an interval on the host, from `start` until now."""
        if self._time_of:
            end = time.perf_counter()
            self._intervals[stage].append((start - self._origin, end - self._origin))

    def add_device(self, stage: Stage, start: StreamEvent, seconds: float) -> None:
        """Add an interval of so many seconds from a reached event."""
        if time_of := self._time_of:
            try:
                began = time_of(start) - self._origin
                self._intervals[stage].append((began, began + seconds))
            except Exception:
                self._stop_recording()

    def begin_slice(self, stage: Stage, stream: Stream, nbytes: int) -> StreamEvent | None:
        """Record the event at which a slice's copy starts, if it is one of those that are timed."""
        if not self._time_of:
            return None
        slices = self._slices.get(stage) or self._slices.setdefault(stage, SliceTimes())
        return stream.record_event() if slices.is_due(nbytes) else None

    def add_slice(
        self, stage: Stage, queued: float, start: StreamEvent | None, end: StreamEvent, nbytes: int
    ) -> None:
        """Add a slice's copy, which the host `queued` at that time and has just seen `end`."""
        if self._time_of:
            try:
                times = (queued - self._origin, time.perf_counter() - self._origin)
                seconds = None if start is None else end.seconds_since(start)
                self._slices[stage].add(*times, nbytes, seconds)
            except Exception:
                self._stop_recording()

    def add_pending(
        self, stage: Stage, start: StreamEvent | None, end: StreamEvent, link_bytes: int
    ) -> None:
        """Queue a copy whose events are not reached yet, for `collect` to add."""
        if start is not None:
            self._pending.append((stage, start, end, link_bytes))

    def collect(self) -> None:
        """Add the queued intervals that have ended. Call this only on the task's own thread."""
        try:
            while self._pending and self._pending[0][2].is_reached():
                stage, start, end, link_bytes = self._pending.popleft()
                self.add_device(stage, start, end.seconds_since(start))
                self._link_bytes[stage] += link_bytes
        except Exception:
            self._stop_recording()

    def finish(self, read_sensors: Callable[[], Reading]) -> Trace | None:
        """Return the task's trace, or None if nothing was recorded."""
        self.collect()
        if not self._time_of:
            return None
        try:
            for stage, slices in self._slices.items():
                self._intervals[stage] += slices.intervals()
                self._link_bytes[stage] += slices.nbytes
            unions = [spans.packed_union(intervals, _MOST_SPANS) for intervals in self._intervals]
            reading = read_sensors()
        except Exception:
            self._stop_recording()
            return None
        return Trace(
            seconds=time.perf_counter() - self._origin,
            flops=self.flops,
            spans=[packed for packed, _ in unions],
            busy_seconds=[seconds for _, seconds in unions],
            link_bytes=list(self._link_bytes.values()),
            reading=reading,
        )

    def _stop_recording(self) -> None:
        self._time_of = None
        self._pending.clear()
        _log.debug("a task goes on without its timeline", exc_info=True)


UNTRACED = Tracer()
