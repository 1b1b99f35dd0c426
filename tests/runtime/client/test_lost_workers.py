"""Workers and schedulers that are killed or frozen in the middle of a job."""

import contextlib
import os
import signal
import time

import numpy as np
import psutil
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.runtime.client import replication
from tests.support import BACKEND, assert_close, held, run_in_parts, wait_until
from tests.support.places import values_of
from tests.support.workloads import (
    LIMIT,
    OPS,
    alive,
    chain,
    hidden,
    long_sum,
    signalling,
    staffed,
    tasks_before,
    workload,
)

PLACES = ("arrays", "files", "resident")


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize(
    ("op", "place", "number"),
    [(op, place, signal.SIGKILL) for op in OPS for place in PLACES]
    + [(op, place, signal.SIGSTOP) for op, place in zip(OPS, PLACES[::-1], strict=True)],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_lost_worker_changes_no_bit(mortal, tmp_path, op, place, number):
    original = workload(op)
    work = original.placed(place, mortal, tmp_path)
    options = {"files": {"out": tmp_path / "out.npy"}, "resident": {"keep": True}}.get(place, {})
    expected = work.bits(mortal, **options)
    result = work.disturbed(mortal, signalling(mortal, number), **options)
    report = mortal.last_report
    assert values_of(result).tobytes() == expected
    if place == "resident":
        assert report.retries and report.pieces_rebuilt
    else:
        assert 1 <= report.retries <= 2, "only what it had begun is done again"
    del work, result
    staffed(mortal)
    wait_until(lambda: not held(mortal.client))
    assert not hidden(tmp_path)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("op", "mapped"), [("gemm", False), ("spmm", True)])
def test_an_update_in_place_is_applied_once(mortal, tmp_path, op, mapped):
    """Dask by itself runs finished tasks again when their worker is lost."""
    work = workload(op)
    c = np.memmap(tmp_path / "c", "f4", "w+", shape=work.exact.shape) if mapped else None
    c = mortal.empty(work.exact.shape, "f4") if c is None else c
    original, work = work.operands[2], work.with_operand(2, c)
    c[...] = original
    expected = work.bits(mortal, out=c)
    c[...] = original
    assert work.disturbed(mortal, signalling(mortal), after=9, out=c) is c
    assert (c.tobytes(), bool(mortal.last_report.retries)) == (expected, True)


@pytest.mark.parametrize(
    ("count", "stage", "keep"),
    [
        (4, 2, False),
        pytest.param(4, 1, True, marks=pytest.mark.thorough),
        pytest.param(20, 18, True, marks=pytest.mark.thorough),  # beyond a lineage's depth
    ],
)
def test_the_intermediates_of_an_einsum_are_formed_again(mortal, monkeypatch, count, stage, keep):
    # Whether the other worker has replicas of all that is lost depends on the moment.
    monkeypatch.setattr(replication, "restore", lambda rounds, chunk_refs, missing: missing)
    work = chain(count)
    expected, after = work.bits(mortal), tasks_before(work, mortal, stage) + 1
    result = work.disturbed(mortal, signalling(mortal), after, keep=keep)
    assert mortal.last_report.retries and mortal.last_report.pieces_rebuilt
    assert values_of(result).tobytes() == expected
    if keep:
        for pid in staffed(mortal).values():
            os.kill(pid, signal.SIGKILL)
        assert result.get().tobytes() == expected
    del result
    staffed(mortal)
    wait_until(lambda: not held(mortal.client))


def test_the_parts_of_a_sum_that_a_worker_held_are_formed_again(mortal):
    work = long_sum()
    expected = run_in_parts(mortal, "matmul", work.operands, {}, 6)
    assert_close(expected, work.exact)
    result = work.disturbed(mortal, signalling(mortal), after=5, parts=6)
    assert (result.tobytes(), bool(mortal.last_report.retries)) == (expected.tobytes(), True)


def test_a_job_outlasts_all_its_workers_if_they_are_replaced(mortal):
    work, processes = workload("gemm"), staffed(mortal).values()
    expected = work.bits(mortal)
    result = work.disturbed(mortal, lambda _: [os.kill(pid, signal.SIGKILL) for pid in processes])
    assert result.tobytes() == expected


@pytest.mark.thorough
def test_by_default_a_frozen_worker_is_noticed_in_30_seconds_and_never_writes_again():
    work = workload("gemm")
    with dg.Engine(backend=BACKEND, workers=2, memory_limit=LIMIT) as engine:
        expected, out = work.bits(engine), engine.empty(work.exact.shape, "f4")
        processes, frozen = staffed(engine), []

        def freeze(worker):
            frozen.extend((psutil.Process(processes[worker]), time.monotonic()))
            frozen[0].suspend()

        work.disturbed(engine, freeze, out=out)
        assert 15 < time.monotonic() - frozen[1] < 40
        assert out.tobytes() == expected
        assert not alive(frozen[:1])


def test_a_short_pause_costs_nothing(mortal):
    processes = staffed(mortal)

    def pause(worker):
        os.kill(processes[worker], signal.SIGSTOP)
        time.sleep(1)
        os.kill(processes[worker], signal.SIGCONT)

    workload("gemm").disturbed(mortal, pause)
    assert (mortal.last_report.retries, staffed(mortal)) == (0, processes)


@pytest.mark.slow
def test_without_workers_the_job_fails_after_wait_seconds():
    async def dismiss_all(dask_scheduler):
        for address in list(dask_scheduler.workers):
            await dask_scheduler.remove_worker(address, stimulus_id="test")

    with (
        dg.Engine(backend=BACKEND, workers=1) as owner,
        dg.Engine(owner.client, BACKEND, memory_limit=LIMIT, wait_seconds=2) as engine,
        pytest.raises(dg.JobFailed, match=r"no worker has been available for 2 s, with \d+ tasks"),
    ):
        workload("gemm").disturbed(engine, lambda _: engine.client.run_on_scheduler(dismiss_all))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda x: x.name)
def test_a_dead_or_frozen_scheduler_fails_the_job_and_leaves_no_process(tmp_path, number):
    work, out = workload("gemm", tasks=200), tmp_path / "out.npy"
    with dg.Engine(backend=BACKEND, workers=1, memory_limit=LIMIT, silence_seconds=2) as engine:
        host = psutil.Process(engine.client.run_on_scheduler(os.getpid))
        family = [host, *host.children(recursive=True)]
        with pytest.raises(dg.JobFailed, match=r"scheduler.*progress is saved"):
            work.disturbed(engine, lambda _: host.send_signal(number), out=out)
        with contextlib.suppress(dg.BackendUnavailable, dg.JobFailed):
            work.run(engine)
            pytest.fail("a job ran without a scheduler")
    assert not out.exists()
    wait_until(lambda: not alive(family), 20)


def test_a_task_is_given_up_only_after_it_has_ended_without_dask_hearing(mortal, monkeypatch):
    def slow_and_then_mute(on):
        from distgemm.runtime.worker.attempts import Attempts

        def run(self, *arguments):
            time.sleep(0.5)
            return Attempts.own[0](self, *arguments)

        def outcome(self, attempt, is_wanted, is_last):
            Attempts.own[1](self, attempt, is_wanted, is_last)
            while is_wanted():
                time.sleep(0.02)

        Attempts.own = getattr(Attempts, "own", (Attempts.run, Attempts.outcome))
        Attempts.run, Attempts.outcome = (run, outcome) if on else Attempts.own

    monkeypatch.setattr("distgemm.runtime.client.dispatch._WATCH_SECONDS", 0.1)
    mortal.client.run(slow_and_then_mute, True)
    try:
        assert np.all(mortal.matmul(np.ones((8, 8)), np.ones((8, 8))) == 8)
        assert not mortal.last_report.retries
        wait_until(lambda: not session_of(mortal).pool.link.waiters, 10)
    finally:
        mortal.client.run(slow_and_then_mute, False)
