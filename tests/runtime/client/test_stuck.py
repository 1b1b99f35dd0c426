"""Workers that answer but do not get on, and workers that get on but do not answer."""

import contextlib
import ctypes
import math
import os

import dask.array
import numpy as np
import pytest
import zarr

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import BACKEND, assert_close, held, injected, wait_until
from tests.support.places import values_of
from tests.support.workloads import LIMIT, injecting, staffed, striking, workload


@pytest.fixture(scope="module")
def hasty():
    """It waits 1 s for a silent worker, and 8 s for one whose tasks make no progress."""
    with dg.Engine(backend=BACKEND, workers=2, memory_limit=LIMIT, silence_seconds=1) as engine:
        yield engine


@contextlib.contextmanager
def hanging_reads(engine, workers, flag):
    flag.touch()
    assert not any(
        session_of(engine).pool.link.run(injected.hang_reads, workers, 60, str(flag)).values()
    )
    try:
        yield
    finally:
        flag.unlink()


@pytest.mark.slow
def test_a_shrunk_task_is_reported_although_another_worker_finishes_it(mortal, tmp_path):
    """It may have written tiles with other last bits, which only the report explains."""
    work, slow, flag = workload("gemm"), list(staffed(mortal))[:1], tmp_path / "flag"
    flag.touch()
    with striking(mortal, slow, injected.run_short_then_hang, 2, str(flag)):
        try:
            assert_close(work.run(mortal), work.exact)
        finally:
            flag.unlink()
    report = mortal.last_report
    assert report.workers == 1 and 1 <= report.tasks_shrunk <= report.tasks_repeated


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("result", ["array", "file", "zarr", "kept"])
def test_a_task_that_hangs_in_a_read_is_run_elsewhere(mortal, tmp_path, result):
    work, processes = workload("gemm").in_files(tmp_path), staffed(mortal)
    outs = {
        "array": np.zeros((640, 600), "f4"),
        "file": tmp_path / "c",
        "zarr": tmp_path / "c.zarr",
    }
    options = {"out": outs[result]} if result in outs else {"keep": True}
    expected, usual = work.bits(mortal, **options), work.bits(mortal)
    with hanging_reads(mortal, list(processes)[:1], tmp_path / "flag"):
        got = work.run(mortal, **options)
        assert mortal.last_report.tasks_repeated and not mortal.last_report.retries
        assert result == "kept" or values_of(got).tobytes() == expected
        if result == "array":
            got[...] = 0
    assert work.bits(mortal) == usual and staffed(mortal) == processes
    if result == "array":
        assert not got.any(), "the task wrote when it woke"
    else:
        assert values_of(got).tobytes() == expected
    del got
    wait_until(lambda: not held(mortal.client))


def test_an_idle_worker_repeats_the_tasks_of_a_slow_one(mortal):
    work, slow = workload("conv"), list(staffed(mortal))[:1]
    expected = work.bits(mortal)
    with striking(mortal, slow, injected.pause, 1, 4):
        assert work.run(mortal).tobytes() == expected
        report = mortal.last_report
    assert report.tasks_repeated and "repeated" in str(report)
    assert report.seconds < 3.5, "the job has waited for the slow task"
    assert work.bits(mortal) == expected


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_task_that_ends_after_its_job_leaves_no_chunk(mortal, tmp_path, collected, is_cancelled):
    def is_idle(dask_worker):
        return not any(x.pipeline.activity() for x in dask_worker.extensions["distgemm"].values())

    work, slow = workload("gemm").in_files(tmp_path), list(staffed(mortal))[:1]
    with injecting(mortal, injected.cancel_late):
        with hanging_reads(mortal, slow, tmp_path / "flag"):
            job = mortal.submit(work.op, *work.operands, **work.options, keep=True)
            if is_cancelled:
                wait_until(lambda: not mortal.client.run(is_idle)[slow[0]])
                assert job.cancel()
            else:
                job.result().free()
                assert job.report.tasks_repeated
            wait_until(lambda: not held(mortal.client))
        wait_until(lambda: all(mortal.client.run(is_idle).values()))
        wait_until(lambda: not held(mortal.client), 10)


@pytest.mark.gpu
def test_a_task_that_hangs_on_the_gpu_is_run_elsewhere(mortal):
    work, stuck = workload("gemm"), list(staffed(mortal))[:1]
    expected = work.bits(mortal)
    with striking(mortal, stuck, injected.spin, 1, 10):
        assert work.run(mortal).tobytes() == expected
        assert mortal.last_report.tasks_repeated and mortal.last_report.seconds < 8
    mortal.client.run(injected.await_gpu)
    assert work.bits(mortal) == expected


@pytest.mark.slow
def test_if_all_workers_hang_they_are_replaced(hasty, tmp_path):
    work, processes = workload("gemm").in_files(tmp_path), staffed(hasty)
    with hanging_reads(hasty, list(processes), tmp_path / "flag"):
        work.bits(hasty, out=tmp_path / "c.npy")
    assert hasty.last_report.retries
    assert set(staffed(hasty).values()) != set(processes.values())


@pytest.mark.thorough
def test_long_healthy_tasks_are_never_failed(hasty):
    """Each lasts for longer than a stuck one is given, but keeps finishing tiles."""
    work, processes = workload("gemm", tasks=2), staffed(hasty)
    with striking(hasty, list(processes), injected.pause, math.inf, 0.25):
        work.bits(hasty)
    assert hasty.last_report.seconds > 9 and not hasty.last_report.retries
    assert staffed(hasty) == processes


@pytest.mark.slow
def test_a_chunk_that_holds_the_gil_costs_no_worker(hasty):
    def holding_the_gil(block):
        ctypes.PyDLL(None).sleep(3 * bool(block.size))
        return block

    processes, ones = staffed(hasty), np.ones((64, 64))
    a = dask.array.from_array(ones, chunks=(32, 64)).map_blocks(holding_the_gil, meta=ones[:0])
    assert np.all(hasty.matmul(a, ones, out=np.empty_like(ones)) == 64)
    assert staffed(hasty) == processes and not hasty.last_report.retries


@pytest.mark.parametrize(
    "kind",
    [
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("memmap", "zarr")),
        *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("path", "zarr path")),
    ],
)
def test_a_worker_that_wakes_in_the_middle_of_a_write_changes_nothing(mortal, tmp_path, kind):
    """It has passed every check of its own, so only where it is allowed to write can save `out`."""
    work, flag, late = workload("gemm", tasks=4), tmp_path / "flag", list(staffed(mortal))[:1]
    path = tmp_path / ("c.zarr" if "zarr" in kind else "c.npy")
    shape = {"shape": work.exact.shape, "dtype": "f4"}
    out = path
    if kind == "memmap":
        out = np.lib.format.open_memmap(path, "w+", **shape)
    elif kind == "zarr":
        out = zarr.create_array(path, chunks=(64, 100), **shape)
    flag.touch()
    mortal.client.run(injected.hang_writes, str(flag), workers=late)
    try:
        with dg.Engine(mortal.client, BACKEND) as roomy:  # whose tiles hold whole chunks
            work.run(roomy, out=out)
        assert_close(values_of(path), work.exact)
        reused = zarr.open(path) if "zarr" in kind else np.load(path, "r+")
        reused[...] = 7
    finally:
        flag.unlink()
        hung = mortal.client.run(injected.await_writes, workers=late)[late[0]]
    assert bool(hung) == ("path" in kind), "workers write drafts, and nothing of the caller's"
    assert np.all(values_of(path) == 7)
    wait_until(lambda: os.listdir(tmp_path) == [path.name], 10)
