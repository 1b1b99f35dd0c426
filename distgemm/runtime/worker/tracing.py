"""Timing the stages of a task: the device's by its own events, and the host's by the clock."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from distgemm.backends.base import Stream, StreamEvent
from distgemm.core import spans
from distgemm.core.events import STAGES, Reading, Stage, Trace
from distgemm.runtime.worker.copy_times import DirectCopyTimes, EventTime, SliceTimes

_log = logging.getLogger("distgemm")

_MOST_SPANS = 96  # of one stage in one task
_PROMPT_SECONDS = 2e-3  # an event that takes longer to come back makes an inexact anchor
# When to try for a new anchor after an exact and an inexact one, and when to accept any.
_RESET_SECONDS, _RETRY_SECONDS, _STALE_SECONDS = 30.0, 5.0, 600.0
_STEPS_AT_ONCE = 8  # whose events are read together, which takes less time than one by one
_REMEMBERED_EVENTS = 128  # the ends of steps, for which copies wait
_ON_HOST = {Stage.UPLOAD: Stage.READ, Stage.DOWNLOAD: Stage.WRITE}  # a slice's other stage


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
        # Each stage's starts and ends. A tuple for each pair would set off Python's collector.
        self._intervals: list[list[float]] = [[] for _ in STAGES]
        self._steps: list[tuple[StreamEvent, float]] = []  # those that are not in there yet
        self._slices: dict[Stage, SliceTimes] = {}
        # For each stage, by their stream and by whether they go over the link.
        self._direct: list[dict[tuple[Stream, bool], DirectCopyTimes]] = [{} for _ in STAGES]
        self._spans, self._busy_seconds = [b""] * len(STAGES), [0.0] * len(STAGES)  # from `pack`
        self._link_bytes = {Stage.UPLOAD: 0, Stage.DOWNLOAD: 0}
        self._time_of: EventTime | None = None
        try:
            self._time_of = lru_cache(_REMEMBERED_EVENTS)(clock.converter()) if clock else None
        except Exception:
            self._stop_recording()

    @property
    def is_recording(self) -> bool:
        return self._time_of is not None

    def add_host(self, stage: Stage, start: float) -> None:
        """Add an interval on the host, from `start` until now."""
        if self._time_of:
            self._intervals[stage].extend((start, time.perf_counter()))

    def add_step(self, end: StreamEvent, seconds: float) -> None:
        """Add a step that took so long until a reached event. For the task's own thread only."""
        if time_of := self._time_of:
            self._steps.append((end, seconds))
            if len(self._steps) >= _STEPS_AT_ONCE:
                try:
                    self._collect(time_of)
                except Exception:
                    self._stop_recording()

    def slice_times(self, stage: Stage) -> SliceTimes | None:
        """Return the record of the slices that are uploaded or downloaded, if tracing is on."""
        if not self._time_of:
            return None
        return self._slices.get(stage) or self._slices.setdefault(
            stage, SliceTimes(self._intervals[_ON_HOST[stage]])
        )

    def begin_copy(
        self, stage: Stage, stream: Stream, after: StreamEvent | None, nbytes: int, over_link: bool
    ) -> Callable[[StreamEvent], None]:
        """Call this just before queueing a direct copy on a stream that waits for `after`.

        Give the event at the end of the copy to the function that this returns.
        """
        if not (time_of := self._time_of):
            return _ignore
        if (times := self._direct[stage].get(kind := (stream, over_link))) is None:
            times = self._direct[stage].setdefault(kind, DirectCopyTimes(stream, time_of))
        return partial(times.add, times.begin(after, nbytes))

    def pack(self, stages: Iterable[Stage]) -> None:
        """Put stages into the trace whose work so far has ended, which leaves less for `finish`."""
        if not (time_of := self._time_of):
            return
        try:
            self._collect(time_of)
            for stage in stages:
                if intervals := self._take_intervals(stage):
                    packed, seconds = spans.packed_union(intervals, self._origin, _MOST_SPANS)
                    self._spans[stage] += packed
                    self._busy_seconds[stage] += seconds
        except Exception:
            self._stop_recording()

    def finish(self, read_sensors: Callable[[], Reading]) -> Trace | None:
        """Return the task's trace, or None if nothing was recorded."""
        self.pack(Stage)
        if not self._time_of:
            return None
        try:
            reading = read_sensors()
        except Exception:
            self._stop_recording()
            return None
        return Trace(
            seconds=time.perf_counter() - self._origin,
            flops=self.flops,
            spans=self._spans,
            busy_seconds=self._busy_seconds,
            link_bytes=list(self._link_bytes.values()),
            reading=reading,
        )

    def _take_intervals(self, stage: Stage) -> list[float]:
        """Remove and return all that was recorded of a stage, and count the bytes of its copies."""
        intervals = self._intervals[stage].copy()
        del self._intervals[stage][: len(intervals)]
        if slices := self._slices.pop(stage, None):
            intervals += slices.intervals()
            self._link_bytes[stage] += slices.nbytes
        while self._direct[stage]:
            (_, over_link), copies = self._direct[stage].popitem()
            copies.finish()
            intervals += copies.intervals
            self._link_bytes[stage] += copies.nbytes if over_link else 0
        return intervals

    def _collect(self, time_of: EventTime) -> None:
        """Turn the events that have been reached into times, so that they can be used again."""
        for event, seconds in self._steps:
            end = time_of(event)
            self._intervals[Stage.COMPUTE].extend((end - seconds, end))
        self._steps.clear()
        for of_stage in filter(None, self._direct):
            for copies in list(of_stage.values()):
                copies.collect()

    def _stop_recording(self) -> None:
        self._time_of = None
        _log.debug("a task goes on without its timeline", exc_info=True)


def _ignore(event: StreamEvent) -> None:
    pass


UNTRACED = Tracer()
