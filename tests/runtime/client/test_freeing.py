"""What a caller drops after a job is freed at once, without Python's garbage collector.

A cycle of references would keep it for a time that nobody can tell. One that includes an error also
keeps the frames in its traceback, and through those the variables of every caller.
"""

import contextlib
import gc
import math

import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from tests.support import held, injected, wait_until
from tests.support.workloads import FURTHER_OPS, OPS, striking, workload


@pytest.fixture
def assert_freed(engine, collected):
    """Switches the collector off. Call it to check that the workers hold nothing new."""
    gc.disable()
    before = set(held(engine.client))
    yield lambda: wait_until(lambda: set(held(engine.client)) <= before, 10)
    gc.enable()


def options_for(op, result, directory):
    if result in ("array", "kept"):
        return {"keep": result == "kept"}
    paths = [f"{directory}/{number}{result}" for number in range(2)]
    return {"out": paths if op == "topk" else paths[0]}


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("result", ["array", "kept", ".npy", ".zarr"])
@pytest.mark.parametrize("op", [*OPS, *FURTHER_OPS, "einsum"])
def test_after_a_job(small, assert_freed, tmp_path, op, result):
    for _ in range(2):  # the second replaces the result of the first
        workload(op, tasks=4).resident(small).bits(small, **options_for(op, result, tmp_path))
    assert_freed()


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(("op", "result"), [("gemm", ".npy"), ("topk", ".zarr")])
def test_after_a_signal(small, assert_freed, tmp_path, op, result, error):
    def interrupt(worker):
        raise error

    options = options_for(op, result, tmp_path)
    with contextlib.suppress(error):  # pytest.raises would keep the frames
        workload(op).resident(small).disturbed(small, interrupt, **options)
        pytest.fail("it was not interrupted")
    assert_freed()


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("times", [1, math.inf])
@pytest.mark.parametrize(("op", "result"), [("gemm", ".npy"), ("topk", ".zarr")])
def test_after_failed_tasks(small, assert_freed, tmp_path, op, result, times):
    workers, has_failed = list(session_of(small).pool.members()), False
    with striking(small, workers, injected.throw, times, RuntimeError("injected")):
        try:
            workload(op, tasks=8).resident(small).bits(small, **options_for(op, result, tmp_path))
        except dg.JobFailed:
            has_failed = True
    assert has_failed if times == math.inf else small.last_report.retries
    assert_freed()
