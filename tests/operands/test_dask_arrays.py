"""Dask arrays, in and out. The property tests give them every chunking."""

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.ops import in_process
from distgemm.transport.arrays import to_cupy
from distgemm.transport.device_chunk import is_cupy
from tests.support import (
    BACKEND,
    assert_close,
    assert_product,
    held,
    random,
    run_in_parts,
    wait_until,
    wide,
)


def test_nothing_is_computed_before_it_is_asked_for(api, rng):
    a, read = random(rng, (60, 60)), []

    def noted(chunk):
        read.append(chunk.shape)
        return chunk

    lazy = da.from_array(a, (25, 40)).map_blocks(noted, meta=a[:0, :0])
    result = api.matmul(api.matmul(lazy, a), lazy) + 1
    assert (isinstance(result, da.Array), result.dtype, read) == (True, np.float32, [])
    assert_close(result.compute(), wide(a) @ a @ a + 1, "f4")
    assert len(read) == 6


def test_a_slice_computes_only_its_own_chunks_and_on_the_workers(engine, rng, monkeypatch):
    def failing(chunk, block_id=None):
        assert block_id[0] == 0
        return chunk

    def local(*_):
        raise AssertionError("computed outside the pipeline")

    a = random(rng, (8, 50, 50))
    lazy = da.from_array(a, (1, 20, 50)).map_blocks(failing, meta=a[:0, :0, :0])
    result = engine.matmul(lazy, a[0], tasks=8)
    monkeypatch.setattr(in_process, "compute", local)
    assert_product(result[0].compute(), a[0], a[0])

    session_id = session_of(engine).id

    def workspace(dask_worker, engine=session_id):
        return getattr(dask_worker.extensions["distgemm"][engine].pipeline._workspace, "job", None)

    before = engine.client.run(workspace)
    assert_product(engine.client.compute(result[0]).result(), a[0], a[0])
    assert engine.client.run(workspace) != before


def test_the_result_is_valid_after_its_engine_has_closed(engine, rng):
    a = random(rng, (64, 64))
    sparse = dg.BlockEll.from_dense(a.astype("f2"), 16)
    with dg.Engine(engine.client, BACKEND) as brief:
        result = brief.matmul(da.from_array(a, 30), a, tasks=4)
        product = brief.spmm(sparse, da.from_array(a.astype("f2"), 30), tasks=4)
    for scheduler in ("threads", engine.client):
        assert_product(result.compute(scheduler=scheduler), a, a)
        assert_product(product.compute(scheduler=scheduler), *[a.astype("f2")] * 2)


@pytest.mark.parametrize("where", ["threads", "workers"])
def test_the_totals_of_a_split_sum_take_resident_addends(engine, rng, where):
    a, b, c, bias = (random(rng, shape) for shape in ((40, 90), (90, 30), (30, 45), 30))
    operands = [da.from_array(a, 25), b, engine.put(c).T[5:]]
    result = run_in_parts(engine, "gemm", operands, {"beta": 2, "bias": engine.put(bias)}, 3)
    assert any(name.startswith("part-") for name, *_ in result.dask if isinstance(name, str))
    got = result.compute(scheduler=engine.client if where == "workers" else where)
    assert_close(got, wide(a) @ wide(b) + 2 * wide(c).T[5:] + bias)


def test_a_finished_plan_takes_them_and_later_changes_do_not_count(engine, rng):
    a, b = random(rng, (64, 64)), np.eye(64, dtype="f4")
    result = engine.plan("matmul", a, b, tasks=4)(da.from_array(a, 30), b)
    b[...] = 0
    for scheduler in ("threads", engine.client):
        assert np.array_equal(result.compute(scheduler=scheduler), a)


def test_chunks_on_the_cluster_are_used_there(engine, rng, monkeypatch):
    a, before = random(rng, (200, 200)), set(held(engine.client))
    persisted = engine.client.persist(da.from_array(a, ((0, 150, 50), (120, 0, 80))))
    assert_product(engine.matmul(persisted, persisted, tasks=4).compute(), a, a)
    assert_product(dg.matmul(persisted, a, out=np.empty_like(a)), a, a)
    with monkeypatch.context() as patch:
        patch.setattr(session_of(engine).pool.ipc_server, "_copy", None)
        kept = engine.matmul(persisted, persisted + 0, keep=True, tasks=4)
    assert_product(kept.get(), a, a)
    del persisted, kept
    wait_until(lambda: set(held(engine.client)) <= before)


def test_a_graph_that_cannot_travel_and_reads_the_output(engine, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.ones((90, 90))
        out = np.ones((90, 90))
        lazy = da.from_array(file["a"], 40) * da.from_delayed(
            dask.delayed(out.copy)(), out.shape, float
        )
        assert np.all(engine.matmul(lazy, lazy, out=out, tasks=4) == 90)


@pytest.mark.parametrize("inline", [False, True])
def test_a_zarr_array_that_workers_do_not_see_is_not_read_as_zeros(
    engine, tmp_path, monkeypatch, inline
):
    monkeypatch.chdir(tmp_path)
    for place in (f"memory://{tmp_path.name}/a.zarr", "relative.zarr"):
        zarr.create_array(place, data=np.ones((40, 40)), chunks=(15, 15))
        lazy = da.from_zarr(place, inline_array=inline) + 0
        assert np.all(engine.put(lazy).get() == 1)
        assert np.all(zarr.open(engine.matmul(lazy, lazy, out=place), mode="r")[...] == 40)


def test_an_operand_that_has_changed_or_gone_since_the_call(engine, tmp_path):
    ones, resident = da.ones((4, 4)), engine.put(np.eye(4))
    path = engine.matmul(np.eye(4), np.eye(4), out=tmp_path / "a.zarr")
    replaced, freed = engine.matmul(ones, path), engine.matmul(ones, resident)
    engine.matmul(np.eye(4), np.eye(4), out=path, zarr_format=2)
    resident.free()
    for scheduler in ("threads", engine.client):
        with pytest.raises(dg.JobFailed, match=r"zarr\.json"):
            replaced.compute(scheduler=scheduler)
        with pytest.raises(dg.InvalidInput, match="has been freed"):
            freed.compute(scheduler=scheduler)


@pytest.mark.gpu
def test_cupy_chunks_give_cupy_chunks(engine, rng):
    a = random(rng, (300, 300), "f2")
    lazy = da.from_array(a, 128).map_blocks(to_cupy, meta=to_cupy(a[:0, :0]))
    for scheduler in ("threads", engine.client):
        result = engine.matmul(lazy, a, tasks=4).compute(scheduler=scheduler)
        assert is_cupy(result)
        assert_product(result.get(), a, a)


def test_bad_arrays(engine):
    ones, out = da.ones((4, 4), chunks=2), np.zeros((4, 4))
    with pytest.raises(dg.InvalidInput, match=r"b is a Dask array .* compute_chunk_sizes"):
        engine.matmul(ones, ones[ones[0] > 0])
    with pytest.raises(dg.InvalidInput, match="MaskedArray chunks"):
        engine.matmul(da.ma.masked_less(ones, 0), ones)
    with pytest.raises(dg.JobFailed, match="a, a Dask array, cannot be computed: ZeroDivision"):
        engine.matmul(ones.map_blocks(lambda _: 1 // 0, meta=out[:0, :0]), ones, out=out)
    for lying in (lambda chunk: chunk[:1], lambda chunk: chunk.astype("f4")):
        lazy = ones.map_blocks(lying, meta=out[:0, :0])
        with pytest.raises(dg.JobFailed, match=r"but its array declares \(2, 2\) float64"):
            engine.matmul(lazy, ones, out=out)
        with pytest.raises(dg.JobFailed, match="but its array declares"):
            engine.matmul(lazy, ones).compute()
