"""Files as other programs save them give the result of a .npy file, with the same guarantees."""

import contextlib
import gc
import gzip
import json
import os
import pickle
import re
import sys
import tempfile

import dask.array
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import xarray

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.operands import archived
from tests.cli.program import run
from tests.operands import samples
from tests.operands.samples import DENSE, SPARSE, written
from tests.support import BACKEND, assert_close, assert_product, random


@pytest.fixture
def a(rng):
    return random(rng, (30, 20), "f8") * (rng.random((30, 20)) < 0.3)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary directory of this process."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    return scratch


@pytest.mark.parametrize("name", [*DENSE, *SPARSE])
def test_as_a_function_and_as_a_resident(engine, tmp_path, a, name):
    operand, b = written(tmp_path, name, a), np.arange(60.0).reshape(20, 3)
    op, other = ("spmm", "matmul") if name in SPARSE else ("matmul", "spmm")
    assert_product(getattr(dg, op)(operand, b), a, b)
    with engine.put(operand) as resident:
        got = resident.get()
    assert np.array_equal(got.to_dense() if name in SPARSE else got, a)
    with pytest.raises(dg.InvalidInput, match=f"a: .*{op}"):
        getattr(dg, other)(operand, b)
    with pytest.raises(dg.InvalidInput, match="out: "):
        getattr(dg, op)(operand, b, out=operand.partition(":")[0])


@pytest.mark.parametrize("name", [name for name in DENSE if not re.match("v4|v7|struct", name)])
def test_workers_read_them_without_the_client(engine, tmp_path, a, name, monkeypatch):
    operand = written(tmp_path, name, a)
    monkeypatch.setattr(session_of(engine).pool.ipc_server, "_copy", None)
    engine.gemm(operand, operand, trans_a=True, tasks=4, out=tmp_path / "c.npy")
    assert_product(np.load(tmp_path / "c.npy"), a.T, a)


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("name", [*DENSE, *SPARSE])
def test_a_job_is_skipped_until_its_file_changes(engine, tmp_path, a, name):
    np.save(tmp_path / "b.npy", b := np.ones(20))
    job = {"op": "spmm" if name in SPARSE else "matmul", "inputs": [name, "b.npy"], "out": "c.npy"}
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": [job]}))
    for values in (a, a + 1):
        written(tmp_path, name, values)
        states = [dg.run_jobs(tmp_path / "jobs.json", engine).jobs[0].state for _ in range(2)]
        assert states == ["done", "skipped"]
        assert_product(np.load(tmp_path / "c.npy"), values, b)


def test_a_job_that_names_another_member_runs_again(engine, tmp_path, a):
    written(tmp_path, "csr.h5ad:X", a)
    np.savez_compressed(tmp_path / "b.npz", x=np.ones(20), y=np.full(20, 3.0))
    for left, right, factor in (("X", "x", 1), ("layers/twice", "x", 2), ("layers/twice", "y", 6)):
        job = {"op": "spmm", "inputs": [f"csr.h5ad:{left}", f"b.npz:{right}"], "out": "c.npy"}
        (tmp_path / "jobs.json").write_text(json.dumps({"jobs": [job]}))
        dg.run_jobs(tmp_path / "jobs.json", engine)
        assert_close(np.load(tmp_path / "c.npy"), factor * a.sum(axis=1))


@pytest.mark.slow
def test_a_command_finds_the_compression_filters_itself(engine, tmp_path, a):
    operands = written(tmp_path, "m.tar.gz", a), written(tmp_path, "zstd.h5:A", a.T)
    cluster = ("--scheduler", engine.client.scheduler.address, "--backend", BACKEND)
    run("spmm", *operands, "-o", tmp_path / "c.npy", *cluster)
    assert_product(np.load(tmp_path / "c.npy"), a, a.T)


def test_a_comment_or_a_name_is_not_taken_for_a_signature(tmp_path):
    """A tar file has "ustar" at byte 257."""
    start = "%%MatrixMarket matrix coordinate real general\n%".ljust(256)
    for name in ("m.mtx", "m.h5", "m.mat"):
        (tmp_path / name).write_text(f"{start}mustard\n1 1 1\n1 1 2\n")
        assert dg.spmm(tmp_path / name, [3]).tolist() == [6]


def test_a_missing_filter_is_named(tmp_path, a, monkeypatch):
    operand = written(tmp_path, "zstd.h5:A", a)
    hdf5plugin = sys.modules["hdf5plugin"]  # which has written the file
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    h5py.h5z.unregister_filter(32015)
    try:
        with pytest.raises(dg.InvalidInput, match=r"filter 32015 .*pip install hdf5plugin"):
            dg.matmul(operand, a.T)
    finally:
        hdf5plugin.register("zstd")


@pytest.mark.parametrize("name", ["plain.mat:A", "chunked.mat:A", "v7.mat:A", "sparse.mat:A"])
@pytest.mark.parametrize("dtype", ["c16", "c8", "?", "i2"])
def test_matlabs_types(tmp_path, rng, name, dtype):
    a = rng.random((10, 12)) < 0.5 if dtype == "?" else random(rng, (10, 12), dtype)
    op = dg.spmm if name in SPARSE else dg.matmul
    got = op(written(tmp_path, name, a), np.eye(12, dtype=bool))
    np.testing.assert_array_equal(got, a, strict=True)


def test_matlabs_shapes_and_classes(engine, tmp_path, rng):
    path, batch = tmp_path / "a.mat", random(rng, (3, 4, 5), "c8")
    for options in ({}, {"chunks": (2, 3, 2)}):
        samples.matlab_73(path, batch, **options)
        assert_product(engine.matmul(f"{path}:A", batch.mT, tasks=4), batch, batch.mT)
    for op, a in ((dg.matmul, np.zeros((0, 3))), (dg.spmm, scipy.sparse.csc_array((2, 3)))):
        samples.matlab_73(path, a)
        assert op(f"{path}:A", np.ones(3)).tolist() == [0] * a.shape[0]
    samples.matlab_73(path, np.full((1, 3), 97, "u2"))
    with h5py.File(path, "r+") as file:
        file["A"].attrs["MATLAB_class"] = "char"
    with pytest.raises(dg.InvalidInput, match="MATLAB's class char"):
        dg.matmul(f"{path}:A", np.ones(3))
    # MATLAB stores whole doubles as bytes. The class is the first flag of the first variable.
    data = bytearray(samples.bytes_of(scipy.io.savemat, {"A": np.full((2, 2), 200, "u1")}))
    data[144] = 6
    path.write_bytes(data)
    assert dg.matmul(f"{path}:A", f"{path}:A").tolist() == [[80000, 80000]] * 2


def test_xarrays_bools(tmp_path):
    pytest.importorskip("h5netcdf")
    xarray.Dataset({"m": ("x", np.ones(512, bool))}).to_netcdf(path := tmp_path / "a.nc")
    assert dg.matmul(f"{path}:m", f"{path}:m") is np.True_


def test_a_compressed_member_is_unpacked_once_and_removed(
    engine, tmp_path, a, scratch, monkeypatch
):
    operand, modes, unpacked = written(tmp_path, "deflated.npz:A", a), [], archived._unpacked

    @contextlib.contextmanager
    def watched(*arguments):
        with unpacked(*arguments) as copy:
            modes.append(os.stat(copy.place).st_mode & 0o777)
            yield copy

    monkeypatch.setattr(archived, "_unpacked", watched)
    engine.plan("gemm", operand, operand, trans_a=True)
    assert not modes
    for api, options in ((engine, {"tasks": 6}), (dg, {})):
        assert_product(api.gemm(operand, operand, trans_a=True, **options), a.T, a)
        assert not os.listdir(scratch)
    lazy = engine.matmul(operand, dask.array.from_array(a.T), tasks=4)
    for scheduler in ("threads", engine.client):
        assert_product(lazy.compute(scheduler=scheduler), a, a.T)
    del lazy
    gc.collect()
    assert modes == [0o600] * 3 and not os.listdir(scratch)


@pytest.mark.parametrize("name", ["deflated.npz:A", "stored.npz:A", "a.zarr.zip", "v7.mat:A"])
def test_a_change_after_the_call_fails_the_job(engine, tmp_path, a, name, scratch):
    session = session_of(engine)
    job = session.new_job(make_request("matmul", (written(tmp_path, name, a), a.T), {}))
    written(tmp_path, name, a + 1)
    session.run_to_end(job)
    with pytest.raises(dg.JobFailed, match=r"the operand a, .*has changed"):
        job.result()
    assert not os.listdir(scratch)


@pytest.mark.parametrize("name", ["deflated.npz:A", "a.npy.gz", "m.tar.gz", "m.mtx.bz2", "m.zip"])
def test_no_damage_to_a_compressed_file_goes_unnoticed(tmp_path, a, name, scratch):
    operand, op = written(tmp_path, name, a), dg.spmm if name in SPARSE else dg.matmul
    whole, refused = (path := tmp_path / name.partition(":")[0]).read_bytes(), 0
    for at in (*range(0, len(whole), 131), *range(len(whole) - 90, len(whole), 7)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(data)
            try:
                assert np.array_equal(op(operand, np.eye(20)), a)
            except dg.InvalidInput:
                refused += 1
    assert refused > len(whole) // 131 and not os.listdir(scratch)


@pytest.mark.parametrize(
    ("name", "member", "message"),
    [
        ("stored.npz:A", "", "needs the name of a stored array, .*it has A, x$"),
        ("stored.npz:A", ":B", "has no stored array 'B'; it has A, x$"),
        ("a.npy.gz", ":A", "has no 'A'; leave that out"),
        ("group.zarr.zip:g/A", "", "it has g/A$"),
        ("group.zarr.zip:g/A", ":B", "has no Zarr array 'B'; it has g/A$"),
        ("v7.mat:A", "", "it has A, x$"),
        ("struct.mat:s.A", ":s", "it has s.A, s.text$"),
        ("struct.mat:s.A", ":s.text", "not a numeric or logical array"),
        ("csr.h5ad:X", "", "it has X, layers/twice$"),
        ("csr.h5ad:X", ":obsm/pca", "is a dense array; use matmul"),
        ("cells.zarr:X", "", "It has X$"),
        ("two.tar.bz2:b", "", "needs the name of a Matrix Market file, .*it has a.mtx, d/b.mtx$"),
        ("one-percent.mtx", ":A", "has no 'A'; leave that out"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(tmp_path, a, name, member, message):
    path = written(tmp_path, name, a).partition(":")[0]
    with pytest.raises(dg.InvalidInput, match=message):
        (dg.spmm if name in SPARSE else dg.matmul)(path + member, a.T)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("indices", lambda x: x + 5, "has the index 2[0-4]"),
        ("indices", lambda x: x + 0.5, "indices are not integers"),
        ("indptr", lambda x: x[::-1], "no valid start and end"),
        ("indptr", lambda x: x[1:], "do not fit the shape"),
        ("data", lambda x: x[None], "its data is missing, or is not a vector"),
        ("data", lambda x: h5py.ExternalLink("b.h5", "A"), "its data in another file"),
    ],
)
def test_damaged_anndata(tmp_path, a, key, value, message):
    operand = written(tmp_path, "csr.h5ad:X", a)
    with h5py.File(tmp_path / "csr.h5ad", "r+") as file:
        samples.hdf5(tmp_path / "b.h5", file["X/data"][...])
        file["X"][key] = value(file["X"].pop(key)[...])
    with pytest.raises(dg.InvalidInput, match=message):
        dg.spmm(operand, a.T)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"1,2\n", "is text, .*numpy.loadtxt"),
        ("a.csv.gz", gzip.compress(b"1,2\n"), "is text, .*numpy.loadtxt"),
        ("a.nc", b"CDF\1\0\0\0\0", "classic netCDF .*nccopy"),
        ("a.pkl", pickle.dumps([1]), "is a pickle, .*torch.load"),
        ("a.pt", samples.bytes_of(samples.zipped, {"a/data.pkl": b""}), "is a pickle"),
        ("a", b"PAR1\0", "is a table, .*pandas"),
        ("a.npy.zst", b"\x28\xb5\x2f\xfd\0", "compressed .*unpack it first"),
        ("a.zip", samples.bytes_of(samples.zipped, {"x.h5": b""}), "unpack it, .*It has x.h5"),
    ],
    ids=range(8),
)
def test_an_unsupported_format_is_named_with_the_way_out(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    for op in (dg.matmul, dg.spmm):
        with pytest.raises(dg.InvalidInput, match=message):
            op(tmp_path / name, [1, 1])


@pytest.mark.parametrize("name", ["user-block.dat:A", "a.tar:d/A", "utf-16.mtx"])
def test_an_output_spares_such_a_file_under_any_name(tmp_path, a, name):
    os.rename(written(tmp_path, name, a).partition(":")[0], out := tmp_path / "c.npy")
    with pytest.raises(dg.InvalidInput, match=r"holds (HDF5|an archive|Matrix Market), which"):
        dg.matmul(a, a.T, out)
