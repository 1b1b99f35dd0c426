"""Plans, reports, jobs and shared arrays."""

import asyncio
import gc
import json
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.runtime.client.driver import Driver
from tests.support import BACKEND, WORKERS, assert_close, assert_product, random, wait_until, wide

REPORT_KEYS = {
    *("op", "backend", "precision", "workers", "tasks", "tasks_resumed", "retries", "flops"),
    *("seconds", "kernel_seconds", "traffic_bytes", "peak_bytes", "relayed_bytes", "peer_bytes"),
}
PLAN_KEYS = {
    *("tasks", "workspace_bytes", "traffic_bytes", "traffic_lower_bound_bytes"),
    *("predicted_seconds", "bottleneck"),
}


def test_report(engine, rng):
    a, b = random(rng, (8, 100, 200)), random(rng, (8, 200, 50))
    assert_product(engine.matmul(a, b, tasks=8, name="first"), a, b)
    report = engine.last_report
    assert (report.op, report.name, report.backend) == ("matmul", "first", BACKEND)
    assert (report.workers, report.tasks, report.tasks_resumed, report.retries) == (
        WORKERS,
        8,
        0,
        0,
    )
    assert report.flops == 2 * 8 * 100 * 200 * 50
    assert report.traffic_bytes == a.nbytes + b.nbytes + 8 * 100 * 50 * 4
    assert 0 < report.kernel_seconds < WORKERS * report.seconds
    assert {key: getattr(report, key) for key in REPORT_KEYS}.items() <= json.loads(
        report.to_json()
    ).items()


def test_a_plan_needs_no_data_and_runs_many_times(engine, rng):
    b = random(rng, (300, 200))
    plan = engine.plan("gemm", dg.Spec((4, 100, 300), "f4"), b, alpha=2, tasks=6)
    assert plan.tasks >= 6
    assert {key: getattr(plan, key) for key in PLAN_KEYS}.items() <= json.loads(
        plan.to_json()
    ).items()
    assert "4x100x300 float32" in str(plan)
    for order in "CF":
        a = random(rng, (4, 100, 300)).copy(order)
        out = np.empty((4, 100, 200), "f4", order)
        assert plan(a, b, out=out) is out
        assert_close(out, 2 * wide(a) @ wide(b))
        assert engine.last_report.tasks == plan.tasks
        assert engine.last_report.peak_bytes == pytest.approx(plan.workspace_bytes, rel=0.1)


def test_a_plan_refuses_what_it_was_not_made_for(engine):
    a = np.ones((3, 3))
    plan = engine.plan("gemm", a, a)
    with pytest.raises(dg.InvalidInput, match=r"b is \(3, 3\) float32.*made for \(3, 3\) float64"):
        plan(a, a.astype("f4"))
    with pytest.raises(dg.InvalidInput, match=r"c is \(3, 3\) float64.*made for none"):
        plan(a, a, a)
    with pytest.raises(dg.InvalidInput, match="alpha cannot be given"):
        plan(a, a, alpha=2)
    with pytest.raises(dg.InvalidInput, match=r"no operation 'matmult'.*matmul"):
        engine.plan("matmult", a, a)


def test_a_broadcast_operand_is_sent_once_to_each_worker(engine, rng):
    a, b = random(rng, (500, 4, 300)), random(rng, (300, 300))
    got = engine.matmul(a, b, tasks=2 * WORKERS)
    assert_product(got, a, b)
    assert engine.last_report.traffic_bytes <= a.nbytes + got.nbytes + WORKERS * b.nbytes


@pytest.mark.parametrize("limit", ["1MiB", "3MiB", "1GiB"])
def test_traffic_is_as_planned(limited, rng, limit):
    engine, a = limited(workers=1, memory_limit=limit), random(rng, (1000, 1000))
    plan = engine.plan("matmul", a, a)
    assert_product(plan(a, a), a, a)
    assert engine.last_report.traffic_bytes == pytest.approx(plan.traffic_bytes, rel=0.05)


def test_host_memory_limit_bounds_staging(limited, engine, rng):
    def staging():
        segments = (x for x in gc.get_objects() if type(x).__name__ == "Segment")
        return {segment.token: len(segment) for segment in segments}

    before = engine.client.run(staging)
    a = random(rng, (700, 700), "f8")
    assert_product(limited(host_memory_limit="512KiB").matmul(a, a), a, a)
    for worker, sizes in engine.client.run(staging).items():
        assert 0 < sum(size for x, size in sizes.items() if x not in before[worker]) <= 512 * 1024


def test_submit(engine, rng):
    a = random(rng, (200, 200))
    job = engine.submit("gemm", a, a, trans_b=True, tasks=3)
    assert_product(job.result(), a, a.T)
    assert job.done()
    assert job.report is engine.last_report
    assert not job.cancel()
    with pytest.raises(dg.InvalidInput, match="inner dimensions"):
        engine.submit("matmul", a, a[:5])


def test_cancel_stops_writing_and_leaves_the_engine_usable(limited):
    engine, a = limited(memory_limit="128KiB"), np.ones((2000, 2000))
    for out in (np.zeros_like(a), engine.empty(a.shape)):
        job = engine.submit("matmul", a, a, out=out)
        wait_until(out.any)
        with pytest.raises(TimeoutError):
            job.result(timeout=0)
        assert job.cancel()
        written = out.copy()
        with pytest.raises(dg.JobCancelled):
            job.result()
        assert engine.matmul(a[:2], a[:, :2]).tolist() == [[2000] * 2] * 2
        time.sleep(0.3)
        assert job.report is None
        assert not written.all()
        np.testing.assert_array_equal(out, written)


def test_jobs_from_several_threads(engine):
    def work(seed):
        a = random(np.random.default_rng(seed), (100 + seed, 150), "f8")
        assert_product(engine.matmul(a, a.T, tasks=1 + seed % 5), a, a.T)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(48)))


def test_arrays_are_freed_as_soon_as_the_caller_drops_them(engine):
    def mapped():
        return sum(m.size == 1234 * 4096 for m in psutil.Process().memory_maps(grouped=False))

    gc.disable()
    try:
        a = engine.empty((1234, 1024), "f4")
        a[...] = 1
        result = engine.matmul(a, a.T, tasks=4)
        assert all(engine.client.run(mapped).values())
        references = weakref.ref(a), weakref.ref(result)
        del a, result
        wait_until(lambda: not any(reference() is not None for reference in references), 10)
    finally:
        gc.enable()
    wait_until(lambda: not any(engine.client.run(mapped).values()), 10)


@pytest.mark.usefixtures("collected")
def test_many_jobs_leave_nothing_behind(engine):
    def held():
        return len(os.listdir("/proc/self/fd"))

    a = np.ones((600, 600), "f4")
    engine.matmul(a, a, tasks=8)
    before = held(), sum(engine.client.run(held).values())
    for _ in range(60):
        engine.matmul(a, a, out=engine.empty(a.shape, "f4"), tasks=2)
    wait_until(lambda: held() < before[0] + 30, 10)
    wait_until(lambda: sum(engine.client.run(held).values()) < before[1] + 30, 10)
    wait_until(
        lambda: (
            not engine.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        ),
        10,
    )


def test_arrays_outlive_their_engine(engine):
    with dg.Engine(engine.client, BACKEND) as other:
        a = other.empty((600, 600))
        a[...] = 2
        result = other.matmul(a, a, out=other.empty(a.shape))
    assert type(a) is np.ndarray
    assert np.all(result == 2400)
    with pytest.raises(dg.BackendUnavailable, match="closed"):
        other.matmul(a, a)
    assert np.all(engine.matmul(a[::2], a) == 2400)


def test_progress_without_a_terminal_is_plain_lines(engine, capsys):
    a = np.ones((64, 64))
    engine.matmul(a, a, tasks=4)
    assert capsys.readouterr() == ("", "")
    engine.matmul(a, a, tasks=4, progress=True, name="[red]x\x1b[2J")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines()[-1].startswith("[red]x\\x1b[2J: 100% 4/4 tasks")
    assert "\x1b" not in err


def test_closing_an_engine_cancels_its_jobs(engine, tmp_path):
    a = np.ones((2000, 2000))
    with dg.Engine(engine.client, BACKEND, memory_limit="128KiB") as other:
        jobs = [other.submit("matmul", a, a, out=tmp_path / f"{i}.npy") for i in range(2)]
    for job in jobs:
        with pytest.raises(dg.JobCancelled):
            job.result(timeout=30)
    assert not os.listdir(tmp_path)


def test_a_dropped_engine_closes_itself(engine):
    def contexts(dask_worker):
        return set(dask_worker.extensions["distgemm"])

    other = dg.Engine(engine.client, BACKEND)
    name = session_of(other).pool.engine
    assert all(name in names for names in engine.client.run(contexts).values())
    del other
    wait_until(lambda: not any(name in names for names in engine.client.run(contexts).values()), 20)


@pytest.mark.slow
def test_cancelling_while_dask_fetches_a_result_spares_the_client(monkeypatch):
    def slow_down(dask_scheduler):
        async def gather(keys):
            dask_scheduler.log_event("fetching", len(keys))
            await asyncio.sleep(1)
            return await dask_scheduler.gather(keys)

        dask_scheduler.handlers["gather"] = gather

    a = np.ones((64, 64))
    with dg.Engine(backend="cpu", workers=1) as engine:
        engine.client.run_on_scheduler(slow_down)
        monkeypatch.setattr(
            Driver, "_on_report", lambda *_: None
        )  # as for a worker on another host
        job = engine.submit("matmul", a, a, tasks=4)
        wait_until(lambda: engine.client.get_events("fetching"))
        assert job.cancel()
        assert np.all(engine.matmul(a, a) == 64)
        assert engine.client.submit(abs, -1).result(30) == 1
