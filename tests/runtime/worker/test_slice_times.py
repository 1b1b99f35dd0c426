"""The intervals of staged copies, of which only some are timed."""

import numpy as np
import pytest

from distgemm.runtime.worker.slice_times import SliceTimes


def test_the_first_of_each_size_is_timed_and_then_every_eighth():
    times = SliceTimes()
    sizes = [32, 32, 8] * 9
    timed = [(at, size) for at, size in enumerate(sizes) if times.is_due(size)]
    assert timed == [(0, 32), (2, 8), (12, 32), (24, 32), (26, 8)]


def test_the_intervals_are_those_of_a_stream_that_copies_at_a_steady_rate(rng):
    queued = np.cumsum(rng.exponential(25, 200))
    sizes = rng.choice([8, 24, 32], len(queued)).tolist()
    times, true, copies, end = SliceTimes(), [], [], 0
    for at, size in zip(queued, sizes, strict=True):
        true.append((max(at, end), end := max(at, end) + size))
        copies.append((at, end + rng.exponential(30), size, size if times.is_due(size) else None))
    for copy in sorted(copies, key=lambda copy: copy[1]):  # as the threads wake
        times.add(*copy)
    assert np.array(times.intervals()) == pytest.approx(np.array(true))
    assert times.nbytes == sum(sizes)


def test_a_slow_sample_puts_no_copy_outside_the_times_at_which_it_was_seen():
    times = SliceTimes()
    times.add(0, 10, 32, 9)
    times.add(20, 22, 32, None)
    assert times.intervals() == [(0, 9), (20, 22)]


def test_copies_that_ran_side_by_side_overlap():
    times = SliceTimes()
    times.add(0, 4, 32, 4)
    times.add(1, 5, 32, None)
    assert times.intervals() == [(0, 4), (1, 5)]
