"""Data that stays on the workers."""

import gc
import os
import signal
import time

import dask.array
import numpy as np
import pytest
import scipy.sparse

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.api.resident import resident_chunks
from distgemm.ops.planner import plan_in_parts
from tests.support import (
    BACKEND,
    WORKERS,
    assert_close,
    assert_product,
    bfloat16,
    held,
    random,
    saved,
    wait_until,
    wide,
)
from tests.support.memory import await_no_device_memory


@pytest.fixture
def fresh(engine):
    """An engine whose Residents no other test has left."""
    with dg.Engine(engine.client, BACKEND) as fresh:
        before = set(held(engine.client))
        # The empty task that stands for short jobs is no chunk, and comes and goes at any moment.
        fresh.keys = lambda: (
            {key for key in held(engine.client) if "distgemm_short_jobs" not in key} - before
        )
        yield fresh


def test_a_chain_of_all_three_never_passes_through_the_client(engine, rng, monkeypatch):
    x, w = random(rng, (8, 4, 96, 96)), random(rng, (6, 4, 3, 3))
    b, s = random(rng, (96, 80)), np.tril(random(rng, (96, 96)))
    operands = [engine.put(operand, tasks=2) for operand in (x, w, b)]
    sparse = engine.put(dg.BlockEll.from_dense(s, 16), tasks=2)
    served, copy = [], session_of(engine).pool.ipc_server._copy

    def watched(staging, verb, number, *rest):
        served.append(session_of(engine).pool.ipc_server._exports[number].dtype)
        copy(staging, verb, number, *rest)

    monkeypatch.setattr(session_of(engine).pool.ipc_server, "_copy", watched)
    y = engine.conv(*operands[:2], pads=1, keep=True)
    assert engine.last_report.workers == WORKERS
    y = engine.spmm(sparse, engine.matmul(y, operands[2], keep=True), keep=True)
    assert (y.shape, y.dtype) == ((8, 6, 96, 80), np.float32)
    assert {dtype.kind for dtype in served} == {"i"}  # the sparse pattern alone
    padded = np.pad(wide(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    assert_close(y.get(), wide(s) @ np.einsum("ncyxij,fcij->nfyx", windows, w) @ b, "f4")


def test_dask_counts_the_chunks_and_dropping_the_handle_frees_them(fresh, rng):
    resident = fresh.put(random(rng, (8, 512, 512)))
    kept = fresh.matmul(resident, resident, keep=True)
    wait_until(lambda: fresh.keys() <= fresh.client.who_has().keys())  # Dask hears a moment later
    sizes = fresh.client.nbytes(list(fresh.keys()), summary=False)
    assert sum(sizes.values()) == resident.nbytes + kept.nbytes == 16 * 2**20
    assert (
        sum(bool(fresh.keys() & set(keys)) for keys in fresh.client.has_what().values()) == WORKERS
    )
    del resident
    wait_until(lambda: sum(sizes[key] for key in fresh.keys()) == kept.nbytes)  # noqa: SIM118
    with kept:
        assert fresh.keys()
    wait_until(lambda: not fresh.keys())
    assert "freed" in repr(kept)


@pytest.mark.gpu
def test_the_chunks_are_on_the_gpu_and_its_memory_comes_back(fresh):
    def chunk_bytes(dask_worker):
        return sum(chunk.array.nbytes for chunk in dask_worker.data.device.values())

    await_no_device_memory(fresh.client)
    resident = fresh.put(np.ones((64, 1024, 1024), "f4"))
    kept = fresh.matmul(resident, resident, keep=True)
    assert sum(fresh.client.run(chunk_bytes).values()) == 2 * resident.nbytes
    del resident, kept
    await_no_device_memory(fresh.client)


def test_tasks_go_where_their_chunks_are(fresh, rng):
    a = random(rng, (16, 256, 256))
    fresh.nearly_full = fresh.put(np.ones(1000))  # so that the next one begins on another worker
    # All are sent at once. A task that waited for a stalled worker would rightly be stolen.
    resident, tasks = fresh.put(a), 2 * WORKERS
    for _ in range(2):
        resident = fresh.gemm(resident, resident, alpha=1 / 16, keep=True, tasks=tasks)
        a = wide(a) @ wide(a) / 16
        report = fresh.last_report
        assert (report.workers, report.traffic_bytes, report.peer_bytes) == (WORKERS, 0, 0)
    assert_close(resident.get(), a, "f4")


def test_weights_that_are_spread_along_the_sum_stay_where_they_are(engine, rng):
    x, w = random(rng, (4, 2048)), random(rng, (2048, 1024))
    assert_product(engine.matmul(x, engine.put(w)), x, w)
    assert engine.last_report.workers == WORKERS
    assert engine.last_report.traffic_bytes < w.nbytes / 50


def test_traffic_between_workers_is_as_planned(engine, rng):
    a = random(rng, (1024, 1024))
    resident = engine.put(a)
    plan = engine.plan("matmul", resident, resident, keep=True)
    assert_product(plan(resident, resident).get(), a, a)
    assert engine.last_report.traffic_bytes == pytest.approx(plan.traffic_bytes, rel=0.05)
    assert engine.last_report.direct_bytes == engine.last_report.traffic_bytes


@pytest.mark.parametrize("dtype", ["f4", bfloat16, "c8"])
def test_one_plan_gives_the_same_bits_and_leaves_the_chunks_alone(engine, rng, dtype):
    a = random(rng, (4, 300, 300), dtype)
    resident, plan = engine.put(a, tasks=4), engine.plan("gemm", a, a, trans_a="C", tasks=4)
    assert plan(resident, resident).tobytes() == plan(a, a).tobytes()
    assert resident.get().tobytes() == a.tobytes()


def test_put_takes_any_operand_and_get_any_out(engine, rng, tmp_path):
    a = random(rng, (50, 70))
    engine.matmul([1], [1], name="mine")
    for source in (a, a.T.copy().T, saved(tmp_path / "a.npy", a), engine.put(a, tasks=3)):
        assert np.array_equal(engine.put(source, tasks=2).get(), a)
    assert engine.put(3.5).get() == 3.5
    assert engine.put(np.ones((0, 4))).get().shape == (0, 4)
    assert np.array_equal(np.load(engine.put(a).get(tmp_path / "b.npy")), a)
    assert np.array_equal(engine.put(engine.put(a, tasks=3).get(tmp_path / "b.zarr")).get(), a)
    assert engine.last_report.name == "mine"
    assert dg.matmul(engine.put([1, 2]), [3, 4]) == 11  # on the Resident's own engine


def test_a_sparse_matrix_is_kept_without_its_padding(engine, tmp_path):
    values = np.full((2, 3, 2, 2), np.nan)
    values[0, 1], values[1, 0, 0, 0], values[1, 2, 0] = 1, 2, 3
    matrix = dg.BlockEll([[-1, 0, -1], [1, -1, 0]], values, (3, 3))
    resident = engine.put(matrix)
    assert (resident.shape, resident.nbytes) == ((3, 3), 3 * 4 * 8)
    for flag in "NT":
        dense = matrix.to_dense() if flag == "N" else matrix.to_dense().T
        assert np.array_equal(engine.spmm(resident, np.eye(3), trans_a=flag), dense)
    assert np.array_equal(resident.get().col_indices, matrix.col_indices)
    assert np.array_equal(resident.get().to_dense(), matrix.to_dense())
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix.to_scipy())
    for source in (matrix.to_scipy(), tmp_path / "a.npz"):
        assert np.array_equal(engine.put(source).get().to_dense(), matrix.to_dense())
    with pytest.raises(dg.InvalidInput, match="only be the first operand of spmm"):
        engine.matmul(resident, np.eye(3))


def test_misuse(engine):
    with dg.Engine(engine.client, BACKEND) as other:
        foreign, freed = other.put(np.eye(2)), engine.put(np.eye(2))
        freed.free()
        freed.free()
        for call, message in [
            (lambda: engine.matmul(np.eye(2), freed), "b is a Resident that has been freed"),
            (freed.get, "has been freed"),
            (lambda: engine.matmul(foreign, np.eye(2)), "a is a Resident of another engine"),
            (lambda: engine.put(foreign), "another engine"),
            (lambda: engine.matmul([1], [1], keep=True, out=np.ones(())), "keep and out"),
        ]:
            with pytest.raises(dg.InvalidInput, match=message):
                call()
    with pytest.raises(dg.InvalidInput, match="when its engine closed"):
        foreign.get()
    with pytest.raises(dg.DoesNotFit, match="what is to be kept"):
        engine.put(np.broadcast_to(np.float32(0), (2**22, 2**22)))


def test_a_job_outlasts_the_freeing_of_its_operand(fresh, rng):
    a = random(rng, (600, 600))
    resident = fresh.put(a)
    job = fresh.submit("matmul", resident, resident, tasks=16)
    resident.free()
    assert_product(job.result(), a, a)
    wait_until(lambda: not fresh.keys())


def test_a_cancelled_job_leaves_nothing_behind(limited, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    engine = limited(memory_limit="256KiB")
    before = set(held(engine.client))
    a = engine.put(np.ones((3000, 3000)))
    operand = set(held(engine.client))
    job = engine.submit("matmul", a, a, keep=True, tasks=2000)
    wait_until(lambda: set(held(engine.client)) - operand)
    assert job.cancel()
    del a
    wait_until(lambda: set(held(engine.client)) <= before, 10)


def test_a_graph_on_the_cluster_keeps_its_resident_alive(fresh, monkeypatch):
    monkeypatch.setattr("distgemm.runtime.client.pool.link._SUBMIT_SECONDS", 0.2)
    slow = dask.array.ones((8, 8)).map_blocks(lambda x: time.sleep(0.6) or x, meta=np.ones((0, 0)))
    future = fresh.client.compute(fresh.matmul(slow, fresh.put(np.ones((8, 8)))))
    gc.collect()
    assert np.all(future.result() == 8)
    del future
    wait_until(lambda: not fresh.keys(), 10)


@pytest.mark.parametrize(("shape", "least"), [((10, 50), 6), ((1000,), 600), ((3, 7), 20)])
def test_put_makes_as_many_chunks_as_asked(shape, least):
    assert least <= resident_chunks(dg.Spec(shape, "f4"), "cpu", 2, least).count <= 2 * least


@pytest.mark.slow
def test_what_a_killed_worker_had_kept_is_computed_again(rng):
    a = random(rng, (1500, 300))
    with dg.Engine(backend=BACKEND, workers=2) as engine:
        request, hardware = (
            make_request("gemm", (a, a), {"trans_b": True, "keep": True}),
            session_of(engine).pool.hardware(),
        )
        whole = engine.plan("gemm", a, a, trans_b=True, keep=True, tasks=4)
        parts = plan_in_parts(request.op, None, hardware, 2, 4)
        # When all is done, when some parts are, and when some of their totals are.
        for plan, after in ((whole, whole.tasks), (parts, 2), (parts, 7)):
            wait_until(lambda: len(session_of(engine).pool.members(fresh=True)) == 2)
            undisturbed = session_of(engine).run(request, plan).get()
            lost, processes, events = engine.put(a, tasks=2), engine.client.run(os.getpid), []
            job = session_of(engine).new_job(request, plan)

            def listen(
                event, emit=job.rounds.emit, events=events, after=after, processes=processes
            ):
                events.append(event)
                if len(events) == after:
                    os.kill(processes[event.worker], signal.SIGKILL)
                    wait_until(lambda: event.worker not in engine.client.nthreads())
                emit(event)

            job.rounds.emit = listen
            session_of(engine).run_to_end(job)
            assert job.result().get().tobytes() == undisturbed.tobytes()
            assert (job.report.retries > 0 or after == whole.tasks) and not job.report.tasks_resumed
            assert job.report.seconds < 25  # Dask's own wait for a dead worker is 30
            assert np.array_equal(lost.get(), a)
            lost.free()
            job.result().free()
            wait_until(lambda: not held(engine.client) and not engine.client.futures, 20)
