"""An engine that is used all day."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import distgemm as dg
from distgemm.runtime.worker import heap
from tests.support import BACKEND, ROOT, held, wait_until

MiB = 2**20


def footprint():
    """Return the memory, descriptors and threads of the calling process."""
    gc.collect()
    process = psutil.Process()
    return np.array([process.memory_info().rss, process.num_fds(), process.num_threads()])


def task_groups():
    """Dask makes one for each job, and by default never forgets it."""
    gc.collect()
    return sum(type(x).__name__ == "TaskGroup" for x in gc.get_objects())


@pytest.mark.thorough
def test_a_thousand_jobs_from_several_threads_leave_memory_flat(tmp_path):
    a, x, w = np.ones((256, 256), "f4"), np.ones((2, 8, 64, 64), "f4"), np.ones((8, 8, 3, 3), "f4")

    def job(number):
        scaled, kind = a * number, number % 5
        if kind == 0:
            got = engine.conv(x * number, w, verify=True) / 72
        elif kind == 1:
            got = engine.spmm(dg.BlockEll.from_dense(scaled, 32), a) / 256
        elif kind == 2:
            got = engine.matmul(engine.put(scaled), a, keep=True).get() / 256
        elif kind == 3:
            got = np.load(out := engine.matmul(scaled, a, out=tmp_path / f"{number}.npy")) / 256
            os.unlink(out)
        else:
            got = engine.matmul(scaled[: 1 + number % 200], a, tasks=2) / 256
        assert np.all(got == number)

    def run(numbers):
        list(pool.map(job, numbers))
        wait_until(lambda: not held(client) and not client.futures)

    def footprints():
        return np.array([footprint(), *client.run(footprint).values()])

    with dg.Engine(backend=BACKEND, workers=2) as engine, ThreadPoolExecutor(4) as pool:
        client = engine.client
        run(range(200))
        client.run(heap.trim)  # the workers do this themselves only every few seconds
        before = footprints()
        run(range(200, 1000))
        # One operand lost in each job would be 200 MiB.
        wait_until(lambda: np.all(footprints() - before <= [16 * MiB, 12, 12]), 15)
        assert client.run_on_scheduler(task_groups) < 100
        assert not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_short_chaos_run():
    script = os.path.join(ROOT, "scripts", "chaos.py")
    done = subprocess.run([sys.executable, script, "--faults=5"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-10_000:]
    assert "5 faults, and no wrong result" in done.stdout
