"""A task's trace."""

import time

import pytest

from distgemm.backends.cpu.backend import CpuStream
from distgemm.core import spans
from distgemm.core.events import Reading, Stage
from distgemm.runtime.worker.tracing import DeviceClock, Tracer


def test_work_that_comes_after_a_stage_was_packed_counts_once_too():
    stream = CpuStream()
    tracer, kernel_seconds = Tracer(DeviceClock(stream)), 0
    for _ in range(2):  # as when a task computes doubted tiles again
        for over_link in [True, False] * 5:
            add_copy = tracer.begin_copy(Stage.UPLOAD, stream, None, 100, over_link)
            add_copy(start := stream.record_event())
            time.sleep(0.001)
            kernel_seconds += (seconds := (end := stream.record_event()).seconds_since(start))
            tracer.add_step(end, seconds)
        tracer.slice_times(Stage.UPLOAD).add_copy((now := time.perf_counter(), now, 7))
        tracer.slice_times(Stage.UPLOAD).add_host((now - 0.004, now))
        tracer.pack([Stage.READ, Stage.UPLOAD, Stage.COMPUTE])
        tracer.slice_times(Stage.DOWNLOAD).add_copy((now, now, 3))
    trace = tracer.finish(Reading)
    assert trace["link_bytes"] == [2 * 507, 2 * 3]
    assert trace["busy_seconds"][Stage.READ] == pytest.approx(2 * 0.004)
    assert trace["busy_seconds"][Stage.COMPUTE] == pytest.approx(kernel_seconds)
    steps = spans.unpacked([(0, trace["spans"][Stage.COMPUTE])])
    assert len(steps) == 20 and steps.min() > 0 and steps.max() < trace["seconds"]
