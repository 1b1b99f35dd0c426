"""A short job leaves Dask's scheduler alone, and a repeated one reuses what was prepared for it."""

import os
import time

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.runtime.client import dispatch
from distgemm.runtime.client.pool import claims, link
from tests.support import assert_product, held, random, wait_until

ONES = np.ones((8, 8), "f4")


def on_workers(engine):
    return set(held(engine.client))


def on_scheduler(engine):
    return set(engine.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)))


def keys_of(resident):
    ref = resident._chunk_refs().ref
    return {ref.key(number) for number in range(ref.chunks.count)}


def test_a_result_that_is_dropped_before_its_claim_is_freed_without_the_scheduler(
    limited, monkeypatch
):
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 60)
    engine = limited()
    result = engine.matmul(ONES, ONES, keep=True)
    keys = keys_of(result)
    assert keys <= on_workers(engine) and not keys & on_scheduler(engine)
    del result
    wait_until(lambda: not keys & on_workers(engine), 10)
    assert not keys & on_scheduler(engine)


def test_one_that_lasts_is_claimed_and_then_freed_by_the_scheduler(engine):
    result = engine.matmul(ONES, ONES, keep=True)
    keys = keys_of(result)
    wait_until(lambda: keys <= on_scheduler(engine), 10)
    assert_product(result.get(), ONES, ONES)
    del result
    wait_until(lambda: not keys & (on_workers(engine) | on_scheduler(engine)), 10)


def test_a_worker_that_cannot_be_told_directly_is_told_by_the_scheduler(limited, monkeypatch):
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 60)
    engine = limited()
    result = engine.matmul(ONES, ONES, keep=True)
    keys = keys_of(result)
    monkeypatch.setattr(session_of(engine).pool.ipc_server, "send", lambda *_: False)
    del result
    wait_until(lambda: not keys & on_workers(engine), 10)


def test_a_dask_graph_and_a_put_do_not_wait_for_the_claim(limited, monkeypatch):
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 60)
    engine = limited()
    with engine.put(ONES) as resident:
        wait_until(lambda: keys_of(resident) <= on_scheduler(engine), 10)
    result = engine.matmul(ONES, ONES, keep=True)
    assert engine.client.compute(result.to_dask().sum()).result(50) == 8**3
    assert keys_of(result) <= on_scheduler(engine)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_that_drops_its_copy_frees_nothing(limited, monkeypatch):
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 60)
    engine = limited()
    result = engine.matmul(ONES, ONES, keep=True)
    if not (child := os.fork()):
        result.free()
        os._exit(0)
    os.waitpid(child, 0)
    engine.matmul(ONES, ONES)  # its message follows any of the child's
    assert keys_of(result) <= on_workers(engine)


def test_short_jobs_give_dask_just_enough_tasks_to_show_that_it_is_in_use(limited, monkeypatch):
    monkeypatch.setattr(dispatch, "_HEAD_START_SECONDS", 1.0)
    engine, submitted = limited(), []
    engine.matmul(ONES, ONES)  # which may have to compile
    time.sleep(2.2)
    monkeypatch.setattr(link, "fire_and_forget", submitted.append)
    monkeypatch.setattr(dispatch.Dispatch, "_submit", lambda _, attempt: submitted.append(attempt))
    for _ in range(5):
        assert_product(engine.matmul(ONES, ONES), ONES, ONES)
    wait_until(lambda: submitted, 10)
    assert [future.result(10) for future in submitted[:]] in ([0], [0, 0])


def memory_of(engine):
    """Returns how many blocks its one worker has created, and the size of its working memory."""

    def read(name, dask_worker):
        if context := dask_worker.extensions["distgemm"].get(name):
            return (
                context.chunk_store.backend.allocator.blocks_created,
                context.pipeline.working_bytes,
            )

    (found,) = filter(None, engine.client.run(read, session_of(engine).id).values())
    return found


def test_unlike_jobs_in_a_loop_allocate_no_working_memory(limited, rng):
    engine = limited(workers=1, memory_limit="64MiB")
    pairs = [(random(rng, (300, k)), random(rng, (k, 300))) for k in (10, 600)]
    growth = []
    for _ in range(4):
        before = memory_of(engine)[0]
        peaks = []
        for a, b in pairs:
            assert_product(engine.matmul(a, b), a, b)
            peaks.append(engine.last_report.peak_bytes)
        growth.append(memory_of(engine)[0] - before)
        assert peaks == [engine.plan("matmul", *pair).workspace_bytes for pair in pairs]
    assert growth[0] >= 2 and min(growth) == 0


def test_the_memory_of_earlier_jobs_stays_within_the_limit(limited, rng):
    engine = limited(workers=1, memory_limit=2**20)
    for edge in (100, 150, 200, 120, 400):
        a = random(rng, (edge, edge))
        assert_product(engine.matmul(a, a), a, a)
        assert memory_of(engine)[1] <= 2**20


def test_only_the_very_same_call_gets_the_same_op():
    def op_for(spec=dg.Spec((4, 4), "f4"), **options):  # noqa: B008
        return make_request("gemm", (spec, spec), options).op

    assert op_for(alpha=0.0) is op_for(alpha=0.0)
    assert op_for(alpha=0.0) is not op_for(alpha=-0.0)
    assert op_for(dg.Spec((4, 4), "f8")).output.dtype == "f8"
    alpha = np.array(2.0)
    first = op_for(alpha=alpha[()])
    alpha += 2**-40
    assert first.epilogue.alpha != op_for(alpha=alpha[()]).epilogue.alpha


def test_dropping_many_residents_takes_few_calls_to_the_workers(limited, monkeypatch):
    engine, calls, send = limited(), [], link.Link.send

    async def counted(self, worker, handler, **arguments):
        if handler == "distgemm_drop_replicas" and self.engine == session_of(engine).id:
            calls.append(arguments["arrays"])
        return await send(self, worker, handler, **arguments)

    monkeypatch.setattr(link.Link, "send", counted)
    results = [engine.put(np.eye(8))]
    for _ in range(200):
        results.append(results[-1] @ results[0])
    names = {x._chunk_refs().ref.name for x in results[:-1]}  # which jobs have read
    workers = len(session_of(engine).pool.members())
    results.clear()
    wait_until(lambda: workers == 1 or {x for call in calls for x in call} == names, 20)
    assert len(calls) <= 20 * workers
