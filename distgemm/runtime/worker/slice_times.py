"""When a task's slices crossed the link, from a sample of their copies.

Timing every copy by the device's events would cost several percent where staging sets the pace.
"""

import math
from collections import Counter, defaultdict

_TIMED_EVERY = 8  # of the slices of one size


class SliceTimes:
    """The copies of one task's slices in one direction, which a stream makes one after another."""

    def __init__(self) -> None:
        self._counts = Counter[int]()  # by size
        self._samples = defaultdict[int, list[float]](list)  # seconds, by size
        self._copies: list[tuple[float, float, int]] = []

    @property
    def nbytes(self) -> int:
        return sum(nbytes for _, _, nbytes in self._copies)

    def is_due(self, nbytes: int) -> bool:
        """Count a slice that is about to be copied, and return whether to time it."""
        count = self._counts[nbytes]
        self._counts[nbytes] = count + 1
        return not count % _TIMED_EVERY

    def add(self, queued: float, returned: float, nbytes: int, seconds: float | None) -> None:
        """Add a copy, with the times at which it was queued and at which the wait for it returned.

        `seconds` is how long the device took, if that was timed.
        """
        self._copies.append((queued, returned, nbytes))
        if seconds is not None:
            self._samples[nbytes].append(seconds)

    def intervals(self) -> list[tuple[float, float]]:
        """Return each copy's interval, which lies between its two times.

        It takes the mean time of its size, and starts as soon as the one before it has ended.
        """
        means = {nbytes: sum(samples) / len(samples) for nbytes, samples in self._samples.items()}
        intervals, end = [], -math.inf
        for queued, returned, nbytes in sorted(self._copies):
            seconds = means.get(nbytes, returned - queued)
            end = min(max(queued, end) + seconds, returned)
            intervals.append((max(queued, end - seconds), end))
        return intervals
