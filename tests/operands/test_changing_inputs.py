"""A job computes on the values that its operands had at the call, or fails and names one."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import zarr

import distgemm as dg
from distgemm.operands.common import fingerprints, snapshots
from distgemm.operands.files import stamps
from tests.support import saved, wait_until
from tests.support.workloads import Workload, hidden, signalling, stop

N = 400
ONES = np.ones((N, N), "f4")


def product_of(a, **options):
    return Workload("matmul", (a, ONES), {"tasks": 24, **options}, None)


def as_zarr(path, values=ONES, **options):
    return zarr.create_array(path, data=values, chunks=(100, 100), **options)


@pytest.fixture(params=["disk", "memory"])
def directory(request, tmp_path):
    """On a file system in memory, no write through a mapping moves a file's times."""
    if request.param == "disk":
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def dirty(directory):
    """A memmap whose pages have all been written, so that a further write moves no time."""
    mapped = np.load(saved(directory / "a.npy", 0 * ONES), "r+")
    mapped[...] = 1
    return mapped


def test_submit_copies_small_arrays(engine):
    a, jobs = np.zeros((N, N), "f4"), []
    for value in range(4):
        a[...] = value
        jobs.append(engine.submit("matmul", a, ONES))
    assert [np.unique(job.result()).tolist() for job in jobs] == [[N * x] for x in range(4)]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("kind", ["array", "shared", "blocks", "zarr", "hdf5"])
@pytest.mark.parametrize("undone", [False, True])
def test_a_change_to_a_larger_array_never_reaches_a_submitted_job(
    small, tmp_path, monkeypatch, kind, undone
):
    monkeypatch.setattr(snapshots, "MOST_COPIED_BYTES", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = np.ones((900, 900), "f4")
        a = changed = {
            "array": lambda: values,
            "shared": lambda: small.empty(values.shape, "f4"),
            "blocks": lambda: np.ones((30, 30, 30, 30), "f4"),
            "zarr": lambda: zarr.create_array({}, data=values, chunks=(300, 300)),
            "hdf5": lambda: file.create_dataset("a", data=values),
        }[kind]()
        changed[...], op = 1, "spmm" if kind == "blocks" else "matmul"
        if kind == "blocks":
            a = dg.BlockEll(np.tile(np.arange(30), (30, 1)), changed, values.shape)
        out = np.zeros((900, 600), "f4")
        job = small.submit(op, a, np.ones((900, 600), "f4"), out=out, tasks=100)
        changed[...] = 2
        if undone:
            time.sleep(0.05)
            changed[...] = 1
        try:
            assert np.all(job.result() == 900)
            assert undone or kind == "blocks", "the change was not noticed"
        except dg.JobFailed as error:
            assert "the operand a" in str(error) and "has changed" in str(error)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("given", ["path", "read-only", "writable", "slice"])
def test_a_write_through_a_mapping_fails_the_job(small, dirty, tmp_path, given):
    path, out = dirty.filename, tmp_path / "c.npy"
    a = {"path": path, "read-only": np.load(path, "r"), "writable": dirty, "slice": dirty[9:]}[
        given
    ]
    with pytest.raises(dg.JobFailed, match=r"the operand a, .*a\.npy, has changed"):
        product_of(a).disturbed(small, lambda _: dirty.fill(2), out=out)
    assert not out.exists() and not hidden(tmp_path)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_job_may_write_another_part_of_the_file_that_it_reads(small, tmp_path, mode):
    both = np.load(saved(tmp_path / "a.npy", np.stack([ONES, 0 * ONES])), "r+")
    small.matmul(np.load(both.filename, mode)[0], ONES, out=both[1], tasks=8)
    assert np.all(np.load(tmp_path / "a.npy")[1] == N)


def test_a_caller_may_write_another_part_of_a_file_that_its_job_reads(small, tmp_path):
    both = np.load(saved(tmp_path / "a.npy", np.stack([ONES, 0 * ONES])), "r+")
    assert np.all(product_of(both[0]).disturbed(small, lambda _: both[1].fill(2)) == N)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    "change",
    [
        lambda path: zarr.open(path, mode="r+").__setitem__(..., 2),
        lambda path: (path / "c/3/3").unlink(),
        lambda path: shutil.rmtree(path / "c"),
        shutil.rmtree,
    ],
    ids=["rewritten", "chunk deleted", "chunks deleted", "all deleted"],
)
@pytest.mark.parametrize("opener", [str, zarr.open, dask.array.from_zarr])
def test_zarr_chunks_that_change_or_vanish_fail_the_job(small, tmp_path, change, opener):
    as_zarr(path := tmp_path / "a.zarr")
    with pytest.raises(dg.JobFailed, match=r"the operand a.* has changed or vanished"):
        product_of(opener(path)).disturbed(small, lambda _: change(path), out=tmp_path / "c.npy")
    assert not (tmp_path / "c.npy").exists()


@pytest.mark.parametrize("on_workers", [False, True])
@pytest.mark.parametrize("kind", ["array", "memmap", "npy", "zarr", "hdf5"])
def test_a_lazy_result_has_the_values_of_the_call_or_fails(engine, dirty, kind, on_workers):
    folder = Path(dirty.filename).parent
    changed = a = ONES.copy() if kind == "array" else dirty
    if kind == "npy":
        a = dirty.filename
    elif kind == "zarr":
        changed = as_zarr(a := folder / "a.zarr")
    elif kind == "hdf5":
        with h5py.File(folder / "a.h5", "w") as file:
            offset = file.create_dataset("a", data=ONES, chunks=(N, N)).id.get_chunk_info(0)[2]
        a, changed = f"{folder}/a.h5:a", np.memmap(folder / "a.h5", "f4", "r+", offset, (N, N))
        changed[...] = 1
    lazy = engine.matmul(a, dask.array.ones((N, 8), dtype="f4"), tasks=4)
    scheduler = engine.client if on_workers else "threads"
    assert np.all(lazy.compute(scheduler=scheduler) == N)
    changed[...] = 2
    if kind == "array":
        assert np.all(lazy.compute(scheduler=scheduler) == N)
        return
    with pytest.raises(dg.JobFailed, match=r"operand a.* has changed|a\.(npy|h5).* not the"):
        lazy.compute(scheduler=scheduler)


def test_a_rerun_sees_a_write_that_moved_no_time(engine, dirty):
    folder = Path(dirty.filename).parent
    (jobs := folder / "jobs.yaml").write_text("[{op: matmul, inputs: [a.npy, a.npy], out: c.npy}]")
    states = []
    for value in (1, 1, 2, 3):
        if value > 1:
            dirty[...] = value
        states.append(dg.run_jobs(jobs, engine).jobs[0].state)
        assert np.all(np.load(folder / "c.npy") == N * value**2)
    assert states == ["done", "skipped", "done", "done"]


def test_a_rerun_with_nothing_to_do_reads_no_input_through(engine, tmp_path, monkeypatch):
    kept_open = np.load(saved(tmp_path / "a.npy", ONES), "r+")
    as_zarr(tmp_path / "b.zarr")
    (jobs := tmp_path / "jobs.yaml").write_text("[{op: matmul, inputs: [a.npy, b.zarr], out: c}]")
    assert dg.run_jobs(jobs, engine).ok
    monkeypatch.setattr(fingerprints, "of_values", None)
    assert dg.run_jobs(jobs, engine).jobs[0].state == "skipped"
    del kept_open


def test_a_rerun_sees_a_sparse_file_change(engine, tmp_path):
    (jobs := tmp_path / "jobs.yaml").write_text("[{op: spmm, inputs: [a.mtx, b.npy], out: c.npy}]")
    np.save(tmp_path / "b.npy", np.ones((1, 1)))
    (path := tmp_path / "a.mtx").write_text(
        "%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 0\n"
    )
    text = np.memmap(path, "u1", "r+")
    for value in (3, 4):
        text[-2] = ord(str(value))
        assert dg.run_jobs(jobs, engine).ok and np.load(tmp_path / "c.npy") == value


def test_a_resume_sees_a_write_that_moved_no_time(small, dirty, tmp_path):
    work, out = product_of(dirty.filename), tmp_path / "c.npy"
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, 8, out=out)
    dirty[...] = 2
    with pytest.warns(UserWarning, match="afresh, because the operand a has changed"):
        assert np.all(np.load(work.run(small, out=out)) == 2 * N)


def test_a_resume_sees_the_other_byte_order(small, tmp_path):
    a, out = np.full((N, N), 0x0100, "<i2"), tmp_path / "c.npy"
    with pytest.raises(SystemExit):
        product_of(a).disturbed(small, stop, 8, out=out)
    with pytest.warns(UserWarning, match="afresh, because the operand a has changed"):
        assert np.all(np.load(product_of(a.view(">i2")).run(small, out=out)) == N)


@pytest.mark.slow
def test_a_resident_is_not_rebuilt_from_a_file_that_has_changed(mortal, dirty):
    resident = mortal.put(dirty.filename, tasks=4)
    dirty[...] = 2
    kill = signalling(mortal)
    for worker in [worker for worker, keys in mortal.client.has_what().items() if keys]:
        kill(worker)
    with pytest.raises(dg.JobFailed, match="has changed since"):
        mortal.matmul(resident, ONES)


def linked_chunks(tmp_path):
    array = as_zarr(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/c").rename(tmp_path / "elsewhere")
    (tmp_path / "a.zarr/c").symlink_to(tmp_path / "elsewhere")
    return lambda: array.__setitem__(..., 2)


def renamed_row(tmp_path):
    as_zarr(tmp_path / "a.zarr", ONES * (np.arange(N) < 100)[:, None])
    return lambda: (tmp_path / "a.zarr/c/0").rename(tmp_path / "a.zarr/c/2")


@pytest.mark.parametrize("prepare", [linked_chunks, renamed_row])
def test_a_rerun_sees_any_change_to_a_zarr_array(engine, tmp_path, prepare):
    change = prepare(tmp_path)
    (jobs := tmp_path / "jobs.yaml").write_text("[{op: matmul, inputs: [a.zarr, a.zarr], out: c}]")
    assert dg.run_jobs(jobs, engine).ok
    assert dg.run_jobs(jobs, engine).jobs[0].state == "skipped"
    change()
    assert dg.run_jobs(jobs, engine).jobs[0].state == "done"
    a = zarr.open(tmp_path / "a.zarr")[...]
    assert np.array_equal(np.load(tmp_path / "c"), a @ a)


def test_no_two_contents_have_one_stamp(tmp_path):
    """However soon one write follows another."""
    (path := tmp_path / "file").write_bytes(b"\0")
    mapped, seen = np.memmap(path, "u1", "r+"), []
    with open(path, "r+b", buffering=0) as file:
        for value in range(30):
            mapped.fill(value) if value % 3 else os.pwrite(file.fileno(), bytes([value]), 0)
            seen.append(stamps.stamp_of(str(path)))
    assert seen[0] is None or len(set(seen)) == len(seen)
    wait_until(lambda: stamps.stamp_of(str(path)) == seen[-1], 1)
