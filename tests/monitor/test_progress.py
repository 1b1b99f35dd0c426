"""Progress within tasks, from real workers."""

import itertools
import math
import re
import time
from dataclasses import replace

import numpy as np
import pytest

from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.core.events import TaskAdvanced, TaskDone
from distgemm.runtime.worker.task_progress import StepClock
from tests.monitor.watching import detail, overview, series, slowed
from tests.support import BACKEND, WORKERS, injected, wait_until
from tests.support.workloads import LIMIT, chain, striking, workload

FLOPS = 'distgemm_flops_total{op="gemm"}'


def events_of(engine, op, operands, options, plan=None):
    session, heard = session_of(engine), []
    job = session.new_job(make_request(op, operands, options), plan, [heard.append])
    session.run_to_end(job)
    job.result()
    return heard


def pause_for(engine, work, seconds):
    """Return the pause after each tile that makes a workload's worker take so long."""
    plan = engine.plan(work.op, *work.operands, **work.options)
    return seconds * plan.workers / plan.to_dict()["tiles"]


@pytest.mark.slow
def test_routes_metrics_and_bar_move_before_a_task_has_ended(limited, capsys):
    engine, work = limited(memory_limit=LIMIT, workers=1), workload("gemm", tasks=1)
    before, seen = series(engine), []
    with slowed(engine, pause_for(engine, work, 3.5)):
        job = engine.submit("gemm", *work.operands, **work.options, progress=True)
        while not job.done():
            if not (shown := detail(engine, job))["tasks_done"] and shown["progress"]:
                busy = [x for x in overview(engine)["workers"] if x["state"] == "busy"]
                rate = sum(worker["flops_per_second"] for worker in busy)
                seen.append((shown["progress"], series(engine)[FLOPS], rate))
            time.sleep(0.2)
    shares, flops, rates = zip(*seen, strict=True)
    assert job.report.tasks == 1 and list(shares) == sorted(shares)
    assert len(set(shares)) >= 4 and len(set(flops)) >= 4 and max(rates) > 0
    assert series(engine)[FLOPS] - before[FLOPS] == pytest.approx(job.report.flops)
    assert (
        len(re.findall(r"gemm:  [1-9]\d% 0/1 tasks [\d.]+ .FLOP/s", capsys.readouterr().err)) >= 3
    )


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("op", ["gemm", "conv", "spmm", "einsum", "topk", "grouped_matmul"])
def test_the_steps_of_a_task_add_up_to_it(limited, op):
    engine = limited(memory_limit=LIMIT, workers=1)
    work = chain(3, 500) if op == "einsum" else workload(op, tasks=1)
    work.options["tasks"] = 1
    if op == "topk":  # the pauses are between tiles, so it needs several
        queries, database = work.operands
        work = replace(work, operands=(np.tile(queries, (12, 1)), database[:200]))
    work.run(engine)  # for which a GPU compiles
    with slowed(engine, pause_for(engine, work, 3)):
        heard = events_of(engine, op, work.operands, work.options)
    for task in (event.task for event in heard if isinstance(event, TaskDone)):
        shares = [x.advance.share for x in heard if isinstance(x, TaskAdvanced) and x.task == task]
        assert shares == sorted(shares) and 0.5 < shares[-1] < 1 + 1e-9


@pytest.mark.sampled(every=2)
@pytest.mark.skipif(BACKEND != "cpu", reason="a GPU's steps are short")
@pytest.mark.parametrize(("fault", "moves"), [(injected.compute, True), (injected.pause, False)])
def test_one_long_step_advances_only_while_it_computes(limited, fault, moves):
    engine, a = limited(workers=1), np.ones((300, 300))
    with striking(engine, list(session_of(engine).pool.members()), fault, 1, 2.0):
        heard = events_of(engine, "matmul", (a, a), {})
    advances = [event.advance for event in heard if isinstance(event, TaskAdvanced)]
    assert all(x.share < 1 and not x.is_measured for x in advances)
    assert (len(set(advances)) >= 3) == moves


def test_the_estimate_within_a_step_follows_the_step_before():
    clock = StepClock()
    clock.begin_job(1e30)
    start = clock.seconds()
    injected.compute(None, 0.2)
    clock.add_step(1e9, start)
    start, shares = clock.seconds(), []
    for _ in range(6):
        injected.compute(None, 0.05)
        shares.append(clock.share_done(1e9, start))
    assert shares[:3] == pytest.approx([0.25, 0.5, 0.75], abs=0.1) and shares[-1] < 1
    assert all(earlier < later for earlier, later in itertools.pairwise(shares))


@pytest.mark.slow
@pytest.mark.skipif(WORKERS < 2, reason="needs a second worker")
def test_a_worker_that_hangs_is_named_while_the_others_go_on(engine):
    first, *others = sorted(session_of(engine).pool.members())
    a, name = np.ones((400, 400)), session_of(engine).pool.membership.name_of(first)
    with (
        striking(engine, [first], injected.pause, 1, 9),
        striking(engine, others, injected.pause, math.inf, 0.1 * len(others)),
    ):
        job = engine.submit("matmul", a, a, tasks=200)
        wait_until(lambda: [x["name"] for x in overview(engine)["workers"] if x["silent_seconds"]])
        wait_until(lambda: any(x["straggler"] for x in overview(engine)["workers"]))
        assert (
            f"Worker {name} has made no progress" in detail(engine, job)["bottleneck"]["sentence"]
        )
        job.cancel()
