"""Memory that runs out, kernels that fail, and a CUDA context that breaks."""

import math
import re
import resource

import psutil
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import BACKEND, assert_close, assert_product, held, injected, random, wait_until
from tests.support.workloads import OPS, alive, name_of, staffed, striking, workload

MiB = 2**20


@pytest.mark.slow
def test_a_real_lack_of_memory_is_met_with_smaller_steps(mortal, rng):
    """The plan is made first. Then another program takes the GPU, or the host sets a limit."""
    a = random(rng, (4096, 4096) if BACKEND == "cpu" else (16384, 16384))
    b, spare = a[:, : len(a) // 2], (8 if BACKEND == "cpu" else 200) * MiB
    with dg.Engine(mortal.client, BACKEND, workers=1) as engine:
        ((worker, pid),), plan = staffed(engine, 1).items(), engine.plan("matmul", a, b)
        assert plan.workspace_bytes > 2 * spare
        plan(a, b)
        engine.client.run(injected.release_working_memory)
        process = psutil.Process(pid)
        if BACKEND == "cuda":
            engine.client.run(injected.hoard_gpu, spare, workers=[worker])
        else:
            process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + spare, -1))
        try:
            got = plan(a, b)
        finally:
            process.rlimit(resource.RLIMIT_AS, (-1, -1))
            engine.client.run(injected.restore, workers=[worker])
        assert_product(got[::97], a[::97], b)
        report = engine.last_report
        assert report.tasks_shrunk and report.retries
        assert report.peak_bytes < plan.workspace_bytes
        assert "shrunk for lack of memory" in str(report)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("keep", [False, True])
def test_memory_that_runs_out_within_a_task(small, op, keep):
    work, workers = workload(op), list(session_of(small).pool.members())
    with striking(small, workers, injected.throw, 5, MemoryError("no room")):
        got = work.run(small, keep=keep)
    assert small.last_report.retries >= 5 and small.last_report.tasks_shrunk
    assert_close(got.get() if keep else got, work.exact)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("op", OPS)
def test_a_passing_error_costs_a_retry(small, op):
    work, workers = workload(op), list(session_of(small).pool.members())
    expected = work.bits(small)
    with striking(small, workers[:1], injected.throw, 1, RuntimeError("a hiccup")):
        assert work.run(small).tobytes() == expected
    assert 1 <= small.last_report.retries <= 2


def test_the_job_goes_on_without_a_worker_that_always_fails(small):
    work, workers = workload("gemm"), list(session_of(small).pool.members())
    expected = work.bits(small)
    with striking(small, workers[:1], injected.throw, math.inf, RuntimeError("worn out")):
        assert work.run(small).tobytes() == expected
    assert small.last_report.workers == len(workers) - 1


@pytest.mark.parametrize("error", [RuntimeError("worn out"), MemoryError("no room")], ids=repr)
def test_retries_end_and_the_error_names_task_worker_and_cause(small, error):
    work, workers = workload("gemm"), list(session_of(small).pool.members())
    names = "|".join(re.escape(name_of(small, worker)) for worker in workers)
    with (
        striking(small, workers, injected.throw, math.inf, error) as struck,
        pytest.raises(dg.JobFailed, match=rf"task \d+ failed on ({names}): .*{error}"),
    ):
        work.run(small)
    assert struck[0] < 100
    work.bits(small)


@pytest.mark.gpu
def test_a_worker_whose_context_is_broken_is_replaced(mortal):
    original = workload("gemm")
    work, (victim, pid) = original.resident(mortal), next(iter(staffed(mortal).items()))
    expected, process = work.bits(mortal), psutil.Process(pid)
    mortal.client.run(injected.compile_trap, workers=[victim])
    mortal.client.run(injected.after_last_steps, injected.trap, 1, workers=[victim])
    # Or the other worker could repeat the victim's task, and end the job before the fault is known.
    others = list(staffed(mortal).keys() - {victim})
    mortal.client.run(injected.after_last_steps, injected.pause, 1, 4, workers=others)
    assert work.run(mortal).tobytes() == expected
    assert mortal.last_report.retries and mortal.last_report.pieces_rebuilt
    wait_until(lambda: not alive([process]))
    assert pid not in staffed(mortal).values()
    original.bits(mortal)
    assert (mortal.last_report.workers, mortal.last_report.retries) == (2, 0)


@pytest.mark.usefixtures("collected")
def test_what_a_failed_task_had_kept_is_freed_when_another_worker_redoes_it(small):
    work, culprit = workload("gemm", tasks=2), next(iter(session_of(small).pool.members()))
    with striking(small, [culprit], injected.throw_later, math.inf, 2, RuntimeError("a fault")):
        result = work.run(small, keep=True)
    assert_close(result.get(), work.exact)
    assert small.last_report.retries
    result.free()
    wait_until(lambda: not held(small.client), 10)
