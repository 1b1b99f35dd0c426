"""Faults in the middle of a copy from another process's memory."""

import contextlib
import gc
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from distgemm.api.engine import session_of
from distgemm.planning import slots
from distgemm.planning.schedule import Grid
from tests.support import (
    BACKEND,
    assert_close,
    assert_product,
    injected,
    python,
    random,
    run_with_schedule,
    wait_until,
)
from tests.support.memory import await_no_device_memory
from tests.support.workloads import injecting, staffed, workload


def sharing(engine, place):
    """Return a call in which each of two workers needs all of `b`, and has slots for that."""
    rng = np.random.default_rng(0)
    a, b = random(rng, (2, 2048)), random(rng, (2048, 32))
    operands = [a, engine.put(b, tasks=8) if place == "resident" else b]

    def two_rows(op, hardware):
        return replace(slots.streaming(Grid(op, (1, 32), 64), hardware), panel_slots=(32, 32))

    def run():
        assert_product(
            got := run_with_schedule(engine, "matmul", operands, {"tasks": 2}, two_rows), a, b
        )
        return got.tobytes()

    return run


@contextlib.contextmanager
def in_mid_copy(engine, run, tmp_path):
    """Start `run`, and hold a worker just before it copies what a neighbour has let it map.

    Yields the future of `run`, and the addresses and process ids of the reader and the owner.
    """
    processes, flag = staffed(engine), tmp_path / "flag"
    reached = tmp_path / "flag.reached"
    flag.touch()
    with (
        injecting(engine, injected.hang_before_a_direct_copy, str(flag)),
        ThreadPoolExecutor(1) as thread,
    ):
        future = thread.submit(run)
        try:
            wait_until(lambda: reached.is_symlink() or future.done())
            pid = int(os.readlink(reached))
            yield future, *sorted(processes.items(), key=lambda item: item[1] != pid)
        finally:
            flag.unlink()


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("place", ["arrays", "resident"])
@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ("owner", signal.SIGKILL),
        ("owner", signal.SIGSTOP),
        pytest.param("reader", signal.SIGKILL, marks=pytest.mark.thorough),
        pytest.param("reader", signal.SIGSTOP, marks=pytest.mark.thorough),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_worker_is_killed_or_frozen(mortal, tmp_path, place, victim, number):
    staffed(mortal)
    mortal.client.run(gc.disable)  # so that no chance collection frees what a failure leaves
    expected = sharing(mortal, place)()
    with in_mid_copy(mortal, sharing(mortal, place), tmp_path) as (future, reader, owner):
        os.kill(pid := (owner if victim == "owner" else reader)[1], number)
    assert future.result() == expected
    wait_until(lambda: pid not in staffed(mortal).values())
    await_no_device_memory(mortal.client)


def test_a_slot_that_is_reused_during_the_copy_is_not_trusted(mortal, tmp_path):
    def overwrite_slots(engine, dask_worker):
        pipeline = dask_worker.extensions["distgemm"][engine].pipeline
        # Its own task needs the reader no longer. The lock keeps out a repeat of the reader's task.
        with pipeline._changed:
            assert pipeline._changed.wait_for(lambda: not pipeline._running, 60)
            pipeline.stages.exchange.begin_job()
            pipeline._workspace = None
            pipeline.memory.block.array.fill(255)
            pipeline.stages.backend.synchronize()

    run = sharing(mortal, "arrays")
    with in_mid_copy(mortal, run, tmp_path) as (future, _, (owner, _)):
        mortal.client.run(overwrite_slots, session_of(mortal).id, workers=[owner])
    assert future.result() == run()


@pytest.mark.parametrize("how", ["freed", "spilled"])
def test_a_chunk_that_leaves_the_device_keeps_its_values_for_the_copy(mortal, tmp_path, how):
    def move_off_and_fill_the_device(dask_worker):
        for key in [key for key in dask_worker.data if str(key[0]).startswith("distgemm_res")]:
            dask_worker.data[key] = pickle.loads(pickle.dumps(dask_worker.data[key]))
        backend = next(iter(dask_worker.extensions["distgemm"].values())).chunk_store.backend
        backend.allocator.release_unused()
        buffers = [backend.allocate_resident(2**n) for n in range(16, 22) for _ in range(40)]
        for buffer in buffers:
            buffer.fill(255)
        backend.synchronize()

    original = workload("gemm", tasks=2)
    work = original.resident(mortal)
    with in_mid_copy(mortal, partial(work.run, mortal), tmp_path) as (future, _, (owner, _)):
        for resident in work.operands if how == "freed" else ():
            resident.free()
        if how == "spilled":
            mortal.client.run(move_off_and_fill_the_device, workers=[owner])
    assert_close(future.result(), original.exact)
    assert not mortal.last_report.retries
    del work
    await_no_device_memory(mortal.client)


def test_a_client_that_is_killed_leaves_no_device_memory(mortal, tmp_path):
    """With a GPU, the client has the workers' memory mapped for copying its tensors."""
    code = f"""
        import sys, numpy as np, distgemm as dg
        engine, a = dg.Engine(sys.argv[1], {BACKEND!r}), np.ones((1500, 1500), "f4")
        if engine.backend == "cuda":
            import cupy
            a = cupy.asarray(a)
        resident = engine.put(a, replicate=True)
        while True:
            engine.matmul(a, resident, tasks=4)
            print("running", flush=True)
    """
    with python(code, tmp_path, mortal.client.scheduler.address) as client:
        assert client.stdout.readline() == "running\n", client.stderr.read()
        client.kill()
    await_no_device_memory(mortal.client, 30)
