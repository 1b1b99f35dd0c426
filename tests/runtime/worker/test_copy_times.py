"""The intervals of copies, of which only some are timed."""

import math
import time
from dataclasses import dataclass

import numpy as np
import pytest

from distgemm.runtime.worker.copy_times import CopySample, DirectCopyTimes, SliceTimes


def slices_of(*copies):
    """Each copy is when it was queued and seen to end, its bytes, and its seconds or None."""
    times = SliceTimes([])
    for queued, returned, size, seconds in copies:
        times.add_copy((queued, returned, size))
        if seconds is not None:
            times.sample.add(size, seconds)
    return times


def test_the_first_of_each_size_is_timed_and_then_every_eighth():
    sample = CopySample()
    sizes = [32, 32, 8] * 9
    timed = [(at, size) for at, size in enumerate(sizes) if next(sample.is_timed[size])]
    assert timed == [(0, 32), (2, 8), (12, 32), (24, 32), (26, 8)]


def test_the_slices_are_those_of_a_stream_that_copies_at_a_steady_rate(rng):
    queued = np.cumsum(rng.exponential(25, 200))
    sizes = rng.choice([8, 24, 32], len(queued)).tolist()
    sample, true, copies, end = CopySample(), [], [], 0
    for at, size in zip(queued, sizes, strict=True):
        true += max(at, end), (end := max(at, end) + size)
        seconds = size if next(sample.is_timed[size]) else None
        copies.append((at, end + rng.exponential(30), size, seconds))
    times = slices_of(*sorted(copies, key=lambda copy: copy[1]))  # as the threads wake
    assert times.intervals() == pytest.approx(true)
    assert times.nbytes == sum(sizes)


def test_a_slow_sample_puts_no_slice_outside_the_times_at_which_it_was_seen():
    assert slices_of((0, 10, 32, 9), (20, 22, 32, None)).intervals() == [0, 9, 20, 22]


def test_slices_that_ran_side_by_side_overlap():
    assert slices_of((0, 4, 32, 4), (1, 5, 32, None)).intervals() == [0, 4, 1, 5]


class Schedule:
    """A stream on paper, whose events lie an hour ahead of the host that queues its copies."""

    def __init__(self):
        self.origin = self.free_at = time.perf_counter() + 3600
        self.now, self.true, self.events = -math.inf, [], 0
        self.times = DirectCopyTimes(self, lambda event: event.reached_at())

    def record_event(self):
        self.events += 1
        return Event(self, self.free_at)

    def copy(self, ready, nbytes, seconds):
        after = Event(self, self.origin + ready)
        start = self.free_at = max(self.free_at, after.at)
        copy = self.times.begin(after, nbytes)
        self.free_at += seconds
        self.true += start, self.free_at
        self.times.add(copy, Event(self, self.free_at))

    def run(self):
        """Let the time pass, and return the estimated and the true intervals."""
        for now in np.linspace(self.origin, self.free_at + 1, 20):
            self.now = now
            self.times.collect()
        self.times.finish()
        return (np.reshape(x, (-1, 2)) - self.origin for x in (self.times.intervals, self.true))


@dataclass
class Event:
    schedule: Schedule
    at: float

    def is_reached(self):
        return self.at <= self.schedule.now

    def reached_at(self):
        assert self.is_reached()
        return self.at

    def seconds_since(self, earlier):
        return self.reached_at() - earlier.reached_at()


def busy_until(intervals, times):
    return np.clip(times[:, None] - intervals[:, 0], 0, np.diff(intervals)[:, 0]).sum(axis=1)


@pytest.mark.parametrize("mean_pause", [0, 25, 200])
@pytest.mark.parametrize("count", [1, 9, 203])
def test_direct_copies_at_a_steady_rate_are_found_exactly(rng, mean_pause, count):
    schedule, sizes = Schedule(), rng.choice([1, 24, 32], count).tolist()
    for ready, size in zip(np.cumsum(rng.exponential(mean_pause, count)), sizes, strict=True):
        schedule.copy(ready, size, size)
    found, true = schedule.run()
    assert busy_until(found, true.ravel()) == pytest.approx(busy_until(true, true.ravel()))
    assert schedule.times.nbytes == sum(sizes)
    assert schedule.events <= count / 8 + 3


@pytest.mark.parametrize(("pause", "tolerance"), [(0, 0.01), (10, 0.05), (40, 0.05)])
def test_the_busy_time_of_direct_copies_at_an_unsteady_rate_is_close(rng, pause, tolerance):
    schedule = Schedule()
    for number in range(400):
        schedule.copy(number * pause, 32, rng.uniform(7, 11))
    found, true = schedule.run()
    assert np.diff(found).sum() == pytest.approx(np.diff(true).sum(), rel=tolerance)
    assert (np.diff(found.ravel()) > -1e-6).all()
    assert found.ravel()[[0, -1]] == pytest.approx(true.ravel()[[0, -1]])


def test_a_long_wait_for_other_work_on_the_stream_is_not_counted_as_copying():
    schedule = Schedule()
    for number in range(9):
        schedule.free_at += 100 * (number == 8)
        schedule.copy(0, 32, 1)
    assert next(schedule.run()) == pytest.approx(np.array([[0, 8], [108, 109]]))
