"""`Resident.to_dask`, and `put` of a Dask array: chunks are handed over where they lie."""

import gc
import os
import signal
import threading
import time
from operator import methodcaller

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, futures_of

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.lazy import checksums, to_resident
from distgemm.api.resident import operand_of
from distgemm.core.events import TaskDone
from distgemm.runtime.client.resident.lineage import MOST_DEPTH
from distgemm.transport.device_chunk import is_cupy
from tests.support import BACKEND, WORKERS, assert_product, bfloat16, held, random, wait_until
from tests.support.workloads import staffed

ON_GPU = BACKEND == "cuda"


def on_host(values):
    assert is_cupy(values) == ON_GPU
    return values.get() if ON_GPU else values


def holders(resident):
    ref = operand_of("r", resident).chunk_refs.ref
    return [ref.holder(number) for number in range(ref.chunks.count)]


def moved_by_dask(engine):
    def received(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    return sum(engine.client.run(received).values())


def kill(engine, count=2):
    for pid in list(staffed(engine).values())[:count]:
        os.kill(pid, signal.SIGKILL)


def test_nothing_passes_the_client_or_another_worker(engine, rng, monkeypatch):
    a, session, events = random(rng, (1024, 512)), session_of(engine), []
    resident = engine.put(a, tasks=8)
    before = moved_by_dask(engine)
    monkeypatch.setattr(session.pool.ipc_server, "_copy", None)
    monkeypatch.setattr(type(session), "listeners", [events.append])
    lazy = resident.to_dask()
    result = engine.put(lazy / da.sqrt((lazy**2).sum(axis=1, keepdims=True)))
    monkeypatch.undo()
    assert holders(result) == holders(resident)
    assert moved_by_dask(engine) - before < 10_000
    usages = [event.usage for event in events if isinstance(event, TaskDone)]
    assert len(usages) == 8 and not any(x.traffic_bytes or x.peer_bytes for x in usages)
    np.testing.assert_allclose(result.get(), a / np.linalg.norm(a, axis=1, keepdims=True), 1e-5)
    if len(set(holders(result))) > 1:  # each reads the other's chunks from its memory
        engine.gemm(result, result, trans_b=True, out_dtype="f2", keep=True)
        assert {"direct"} <= {
            *engine.last_report.transports["a"],
            *engine.last_report.transports["b"],
        }


def test_a_small_operand_draws_no_chunk_to_its_worker(engine, rng):
    def slow_divide(chunk, norms):
        time.sleep(0.02)
        return chunk / norms

    a = random(rng, (1200, 64))
    resident, norms = engine.put(a, tasks=12), engine.put(a[:1]).to_dask()
    lazy = resident.to_dask()
    result = engine.put(da.map_blocks(slow_divide, lazy, abs(norms) + 1, meta=lazy._meta))
    assert holders(result) == holders(resident)
    np.testing.assert_allclose(result.get(), a / (abs(a[:1]) + 1), 1e-6)
    # Tasks that have no other input are spread all the same.
    spread = engine.put(da.broadcast_to(norms, (2400, 64), chunks=(100, 64)))
    assert len(set(holders(spread))) >= min(2, WORKERS)


def test_residents_of_one_shape_lie_together_whatever_else_is_kept(engine, rng):
    a, others, layouts = random(rng, (WORKERS * 512, 512)), [], set()
    for size in (1000, 2000, 4000):  # each makes another worker the fullest
        others.append(engine.put(np.ones(size)))
        layouts.add(tuple(holders(engine.put(a))))
    assert len(layouts) == 1
    r, s, before = engine.put(a), engine.put(a), moved_by_dask(engine)
    np.testing.assert_array_equal(engine.put(r.to_dask() + s.to_dask()), 2 * a)
    assert moved_by_dask(engine) - before < a.nbytes / 100


def test_put_keeps_chunks_where_they_are(engine, rng):
    a, worker = random(rng, (900, 700)), sorted(session_of(engine).pool.members())[-1]
    lazy = engine.client.persist(da.from_array(a, ((0, 800, 100), 400)), workers=[worker])
    for tasks, count in ((1, 4), (7, 8)):
        resident = engine.put(lazy, tasks=tasks)
        assert holders(resident) == [worker] * count
        assert np.array_equal(resident.get(), a)


def test_many_small_chunks_are_joined(engine, monkeypatch):
    monkeypatch.setattr(to_resident, "_MOST_SMALL_CHUNKS", 1)
    resident = engine.put(da.arange(20, chunks=1))
    assert len(holders(resident)) == 1 and resident.get().tolist() == list(range(20))


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[3:11, None, 2, 1:],
    "element": lambda x: x[7, 1, 2],
    "empty": lambda x: x[:, 2:2],
    "flat": methodcaller("reshape", -1),
    "split": methodcaller("reshape", 4, 3, 30, 7),
    "across": lambda x: x.reshape(-1, 9)[1:],
    "copied": lambda x: x.mT.reshape(12, -1).T,
}


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("tasks", [5, 24])
@pytest.mark.parametrize("view", VIEWS)
def test_views_on_every_scheduler(engine, rng, view, tasks):
    a = random(rng, (12, 6, 35))
    expected, lazy = VIEWS[view](a), VIEWS[view](engine.put(a, tasks=tasks)).to_dask()
    assert (lazy.shape, lazy.dtype) == (expected.shape, a.dtype)
    assert np.array_equal(engine.put(lazy + 1).get(), expected + 1)
    assert np.array_equal(on_host(lazy.compute()), expected)
    (optimized,) = dask.optimize(-lazy)
    assert np.array_equal(on_host(optimized.compute(scheduler=engine.client)), -expected)


def test_a_view_that_crosses_chunks_in_every_row(engine, rng):
    a = random(rng, (300, 10))
    resident = engine.put(da.from_array(a, (150, 5)))
    flat = resident.reshape(-1)
    lazy = flat.to_dask()
    assert lazy.npartitions < 10 and np.array_equal(engine.put(lazy).get(), a.ravel())
    flat.free()
    with pytest.raises(dg.InvalidInput, match="has been freed"):
        lazy.compute()


@pytest.mark.parametrize("dtype", [bfloat16, "c8", "u1", "?"], ids=str)
def test_types(engine, rng, dtype):
    a = (random(rng, (9, 7)) > 0).astype(dtype)
    lazy = engine.put(a, tasks=2).to_dask()
    on_cluster = lazy.compute(scheduler=engine.client)
    for got in (on_host(lazy.compute()), on_host(on_cluster), engine.put(lazy.T).get().T):
        assert got.dtype == a.dtype and np.array_equal(got, a)


def test_bfloat16_chunks_keep_their_type_when_dask_moves_them(engine, rng):
    a, client = random(rng, (9, 7), bfloat16), engine.client
    lazy = engine.put(a, tasks=2).to_dask()
    for array, expected in ((lazy, a), (lazy.T, a.T), (engine.matmul(lazy, a.T), None)):
        futures = futures_of(client.persist(array))
        for worker in client.nthreads():
            types = client.submit(
                lambda xs: {x.dtype for x in xs}, futures, workers=[worker], pure=False
            )
            assert types.result() == {a.dtype}
        assert {chunk.dtype for chunk in client.gather(futures)} == {a.dtype}
        got = on_host(array.compute(scheduler=client))
        assert np.array_equal(got, on_host(array.compute()) if expected is None else expected)


def test_it_keeps_its_resident_until_that_is_freed(engine, rng):
    a, before = random(rng, (40, 40)), set(held(engine.client))
    lazy = engine.put(a, tasks=2).to_dask()
    gc.collect()
    assert_product(dg.matmul(lazy, lazy, keep=True).get(), a, a)
    assert_product(on_host(engine.matmul(lazy, a).compute(scheduler=engine.client)), a, a)
    future = engine.client.compute((lazy + 0).max())
    del lazy
    assert future.result() == a.max()
    del future
    wait_until(lambda: set(held(engine.client)) <= before, 3)

    with engine.put(a) as resident:
        lazy = resident.to_dask() + 1
    wait_until(lambda: set(held(engine.client)) <= before, 3)
    on_cluster = lambda: lazy.compute(scheduler=engine.client)  # noqa: E731
    for use in (lazy.compute, on_cluster, lambda: engine.put(lazy), resident.to_dask):
        with pytest.raises(dg.InvalidInput, match=r"to_dask\(\) has been freed"):
            use()


def test_no_task_changes_the_resident_and_no_resident_a_chunk(engine):
    def overwrite(chunk):
        chunk[...] = 7
        return chunk

    resident = engine.put(np.ones((64, 64)))
    lazy = resident.to_dask()
    overwritten = lazy.map_blocks(overwrite, meta=lazy._meta)
    assert (overwritten.compute() == 7).all()
    if ON_GPU:
        assert (engine.put(overwritten).get() == 7).all()
    else:
        with pytest.raises(dg.JobFailed, match="read-only"):
            engine.put(overwritten)
    assert (resident.get() == 1).all()
    persisted = engine.client.persist(lazy)
    wait_until(lambda: all(future.done() for future in futures_of(persisted)))
    resident.free()
    others = [engine.put(np.zeros((64, 64))) for _ in range(8)]
    assert (persisted.compute(scheduler=engine.client) == 1).all() and others


def test_a_loop_keeps_one_resident_and_a_bounded_lineage(engine):
    before, resident = set(held(engine.client)), engine.put(np.ones((8, 8)), tasks=2)
    gc.disable()
    try:
        for _ in range(MOST_DEPTH + 4):
            resident = engine.put(resident.to_dask() * 2)
            assert operand_of("r", resident).chunk_refs.lineage.depth <= MOST_DEPTH + 1
        wait_until(lambda: len(set(held(engine.client)) - before) == 2, 3)
    finally:
        gc.enable()
    assert (resident.get() == 2.0 ** (MOST_DEPTH + 4)).all()


def test_bad_input(engine, limited):
    resident = engine.put(np.arange(4.0))
    lazy = resident.to_dask()
    with pytest.raises(dg.InvalidInput, match="sparse Resident has no Dask array"):
        engine.put(dg.BlockEll.from_dense(np.eye(4), 2)).to_dask()
    with pytest.raises(dg.InvalidInput, match="compute_chunk_sizes"):
        engine.put(lazy[lazy > 1])
    assert engine.put(lazy[lazy > 1].compute_chunk_sizes()).get().tolist() == [2, 3]
    with pytest.raises(dg.InvalidInput, match="Resident of another engine"):
        (other := limited()).put(lazy)
    lazy = other.put(np.ones(3)).to_dask()
    other.close()
    with pytest.raises(dg.InvalidInput, match="freed when its engine closed"):
        lazy.compute()


@pytest.mark.thorough
def test_chunks_stay_on_a_cluster_with_dasks_defaults(rng):
    a = random(rng, (4096, 1024))
    with (
        Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
        dg.Engine(client, "cpu") as engine,
    ):
        resident = engine.put(a, tasks=16)
        lazy = resident.to_dask()
        assert (lazy.max().compute(), moved_by_dask(engine) < 10_000) == (a.max(), True)
        result = engine.put(lazy / a[0])
        assert holders(result) == holders(resident) and moved_by_dask(engine) < 100_000
        assert np.array_equal(result.get(), a / a[0])


def test_another_cluster_says_what_to_do(engine):
    lazy = engine.put(np.ones(3)).to_dask()
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with Client(**options), pytest.raises(dg.JobFailed, match=r"use engine\.client\.compute"):
        lazy.sum().compute()


@pytest.mark.gpu
def test_a_numpy_array_beside_cupy_chunks(engine):
    lazy, norms = engine.put(np.ones((4, 3))).to_dask(), np.full(3, 2.0)
    assert (engine.put(lazy / engine.put(norms).to_dask()).get() == 0.5).all()
    with pytest.raises((dg.JobFailed, TypeError, ValueError), match="Unsupported type"):
        engine.put(lazy / norms)


@pytest.mark.parametrize("dtype", ["f2", "f8", "c16", "?"])
def test_the_checksum_of_a_gpu_sees_signs_and_order(rng, dtype, monkeypatch):
    library = pytest.importorskip("cupy") if ON_GPU else np
    monkeypatch.setattr(checksums, "_SLAB_WORDS", 16)
    a = rng.integers(0, 3, (5, 8)).astype(dtype)
    changed = [a[::-1], a[:, ::-1], ~a if dtype == "?" else -a]
    sums = [checksums.weighted_sums(library.asarray(x), library) for x in (a, *changed)]
    assert len(set(map(tuple, sums))) == 4
    assert sums[0] == checksums.weighted_sums(library.asarray(a, order="F"), library)


@pytest.mark.thorough
def test_a_lazy_product_whose_resident_is_lost(mortal, rng):
    a, ones = random(rng, (600, 1000)), np.ones((2, 600), "f4")
    product = mortal.matmul(da.from_array(ones), mortal.put(a))
    kill(mortal)
    staffed(mortal)
    assert_product(product.compute(scheduler=mortal.client), ones, a)


@pytest.mark.thorough
def test_a_loss_before_or_after(mortal, rng, monkeypatch):
    monkeypatch.setattr(to_resident, "_MOST_GRAPH_BYTES", 100_000)
    a, calls = random(rng, (600, 1000)), da.zeros(4)
    resident = mortal.put(a)
    lazy = resident.to_dask()
    scale = mortal.put(np.full(1000, 3, "f4")).to_dask()
    chain = mortal.put(mortal.put(lazy.T * 2).to_dask().T / scale)
    large = da.from_array(random(rng, (300, 100)), 150)
    kept, dropped = mortal.put(large), mortal.put(large + 1)
    changing = mortal.put(calls.map_blocks(lambda x: x + time.time(), meta=np.zeros(0)))
    del scale
    kill(mortal)
    staffed(mortal)
    assert np.array_equal(on_host(lazy.compute(scheduler=mortal.client)), a)
    assert np.array_equal(chain.get(), a * 2 / 3)
    assert np.array_equal(kept.get(), large.compute())
    with pytest.raises(dg.JobFailed, match=r"cannot be rebuilt: .* no longer exists"):
        dropped.get()
    with pytest.raises(dg.JobFailed, match=r"cannot be rebuilt: .* has changed since"):
        changing.get()
    with pytest.raises(dg.JobFailed, match=r"to_dask\(\) was lost with a worker"):
        mortal.put(dropped.to_dask())


@pytest.mark.thorough
@pytest.mark.parametrize("count", [1, 2])
def test_a_loss_during_put(mortal, rng, tmp_path, count):
    def held_up(chunk):
        (tmp_path / "begun").touch()
        while not (tmp_path / "killed").exists():
            time.sleep(0.01)
        return chunk + 1

    def strike():
        wait_until((tmp_path / "begun").exists)
        kill(mortal, count)
        (tmp_path / "killed").touch()

    a = random(rng, (600, 1000))
    lazy = mortal.put(a, tasks=6).to_dask()
    (thread := threading.Thread(target=strike)).start()
    result = mortal.put(lazy.map_blocks(held_up, meta=lazy._meta))
    thread.join()
    assert np.array_equal(result.get(), a + 1)
