"""When a task's copies ran, from a sample of them that the device's events have timed.

Timing a copy takes four calls into the driver, which hold the GIL. For every copy of a short job,
they would add several percent to it.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import TypeAlias

from distgemm.backends.base import Stream, StreamEvent

EventTime: TypeAlias = Callable[[StreamEvent], float]  # of a reached event, by `time.perf_counter`
# When a copy was queued, the event that it waits for, its bytes, and its start if it is timed.
QueuedCopy: TypeAlias = tuple[float, StreamEvent | None, int, StreamEvent | None]

_IS_TIMED = (True, *[False] * 7)  # for the copies of one size in turns


class CopySample:
    """Chooses which copies to time, and estimates the time of the others from them."""

    def __init__(self) -> None:
        # By size. Its `next` says whether to time the copy that is about to be queued.
        self.is_timed: dict[int, Iterator[bool]] = defaultdict(partial(cycle, _IS_TIMED))
        self._timed: dict[int, tuple[int, float]] = {}  # their count and total seconds, by size

    def add(self, nbytes: int, seconds: float) -> None:
        count, total = self._timed.get(nbytes, (0, 0.0))
        self._timed[nbytes] = count + 1, total + seconds

    def mean_seconds(self, nbytes: int) -> float:
        """Return the mean time of the timed copies of this size, or infinity if there are none."""
        count, total = self._timed.get(nbytes, (1, math.inf))
        return total / count


class SliceTimes:
    """The times of a task's slices in one direction. A thread waits for the copy of each.

    A thread records a slice just after moving megabytes, when its caches are cold and a call of a
    Python function holds the GIL for microseconds. So it calls only the methods of lists.
    """

    def __init__(self, host_intervals: list[float]) -> None:
        self.sample = CopySample()
        self._copies: list[float] = []
        # Takes the start and end of a slice's read or write on the host.
        self.add_host: Callable[[tuple[float, float]], None] = host_intervals.extend
        # Takes the times when its copy was queued and when the wait returned, and its bytes.
        self.add_copy: Callable[[tuple[float, float, int]], None] = self._copies.extend

    @property
    def nbytes(self) -> int:
        return int(sum(self._copies[2::3]))

    def intervals(self) -> list[float]:
        """Return each copy's start and end, flattened. They lie between its two times.

        It takes the mean time of its size, and starts as soon as the one before it has ended.
        """
        copies, end = self._copies, -math.inf
        means = {nbytes: self.sample.mean_seconds(int(nbytes)) for nbytes in set(copies[2::3])}
        intervals: list[float] = []
        for queued, returned, nbytes in sorted(zip(*[iter(copies)] * 3, strict=True)):
            end = min(max(queued, end) + means[nbytes], returned)
            intervals += max(queued, end - means[nbytes]), end
        return intervals


class DirectCopyTimes:
    """A task's copies of one kind on one stream, for which no thread waits.

    A copy that is not timed starts once it is queued, its event is reached and the copy before it
    has ended. It takes the mean time of its size, but ends before the next timed copy starts.
    """

    def __init__(self, stream: Stream, time_of: EventTime) -> None:
        self._stream, self._time_of, self._sample = stream, time_of, CopySample()
        # The copies that are not in `intervals` yet. Each group ends with a timed one, and has the
        # event at its end. The rest have come after those.
        self._groups: deque[tuple[list[QueuedCopy], StreamEvent]] = deque()
        self._rest: list[QueuedCopy] = []
        self._last_end: StreamEvent | None = None
        self._busy_until = -math.inf
        self.intervals: list[float] = []  # the starts and ends of the copies so far, flattened
        self.nbytes = 0  # of those copies

    def begin(self, after: StreamEvent | None, nbytes: int) -> QueuedCopy:
        """Call this just before queueing a copy on the stream, which waits for `after`."""
        queued = time.perf_counter()
        start = self._stream.record_event() if next(self._sample.is_timed[nbytes]) else None
        return queued, after, nbytes, start

    def add(self, copy: QueuedCopy, end: StreamEvent) -> None:
        """Add a copy that has been queued, and that ends at the event `end`."""
        self._last_end = end
        if copy[-1] is None:
            self._rest.append(copy)
        else:
            untimed, self._rest = self._rest, []
            self._groups.append(([*untimed, copy], end))

    def collect(self) -> None:
        """Find the intervals up to the latest timed copy that has ended. For one thread only."""
        while self._groups and self._groups[0][1].is_reached():
            self._add_group(*self._groups.popleft())

    def finish(self) -> None:
        """Find the remaining intervals, once no more copies are queued."""
        if self._rest and self._last_end is not None:
            self._groups.append((self._rest, self._last_end))
        self.collect()

    def _add_group(self, copies: list[QueuedCopy], end_event: StreamEvent) -> None:
        """Find the intervals of some copies in a row, of which the last ended at this event."""
        *untimed, last = copies
        _, _, nbytes, start_event = last
        end = self._time_of(end_event)
        if start_event is not None:
            self._sample.add(nbytes, seconds := end_event.seconds_since(start_event))
        else:
            seconds = min(self._sample.mean_seconds(nbytes), end - self._earliest_start(last))
        start = end - max(seconds, 0.0)
        for copy in untimed:
            began = min(self._earliest_start(copy), start)
            self._add_interval(copy, began, min(began + self._sample.mean_seconds(copy[2]), start))
        # If the last had to wait for the others, a short gap only means that they took longer.
        if self._earliest_start(last) == self._busy_until > start - seconds:
            start = min(start, self._busy_until)
        self._add_interval(last, start, end)

    def _earliest_start(self, copy: QueuedCopy) -> float:
        queued, after, _, _ = copy
        ready = queued if after is None else max(queued, self._time_of(after))
        return max(ready, self._busy_until)

    def _add_interval(self, copy: QueuedCopy, start: float, end: float) -> None:
        if start == self._busy_until:
            self.intervals[-1] = end
        else:
            self.intervals += start, end
        self._busy_until = end
        self.nbytes += copy[2]
