"""An `out` that is also an input, under any alias, and an `out` that names another format."""

import os
import re
import signal

import dask.array
import h5py
import numpy as np
import pytest
import zarr

import distgemm as dg
from tests.support import BACKEND, python, saved
from tests.support.workloads import Workload, hidden, signalling

N = 360


@pytest.fixture
def x(rng):
    return rng.integers(-3, 4, (N, N)).astype("f4")


def dask_source(engine, directory, x):
    z = zarr.create_array(directory / "z.zarr", data=x, chunks=(90, 90))
    return dask.array.from_zarr(z), z


def dask_view_of_an_array(engine, directory, x):
    mapped = np.load(saved(directory / "x.npy", x), "r+")
    return dask.array.from_delayed(dask.delayed(np.load)(mapped.filename), x.shape, "f4"), mapped


def resident_source(engine, directory, x):
    return engine.put(out := x.copy(), tasks=4), out


def source_of_a_kept_result(engine, directory, x):
    out = np.load(saved(directory / "x.npy", x), "r+")
    return engine.matmul(engine.put(out), np.eye(N, dtype="f4"), keep=True, tasks=4), out


def hard_link(engine, directory, x):
    os.link(saved(directory / "x.npy", x), directory / "link.npy")
    return directory / "link.npy", np.load(directory / "x.npy", "r+")


def linked_chunks(engine, directory, x):
    z = zarr.create_array(directory / "z.zarr", data=x, chunks=(90, 90))
    zarr.create_array(alias := directory / "alias.zarr", shape=x.shape, dtype="f4", chunks=(90, 90))
    (alias / "c").symlink_to(directory / "z.zarr/c")
    return alias, z


def external_storage(engine, directory, x):
    with h5py.File(directory / "x.h5", "w") as file:
        file.create_dataset("x", data=x, external=[(directory / "raw", 0, x.nbytes)])
    return f"{directory}/x.h5:x", np.memmap(directory / "raw", "f4", "r+", shape=x.shape)


ALIASES = [dask_source, resident_source, linked_chunks, source_of_a_kept_result]
ALIASES += [dask_view_of_an_array, hard_link, external_storage]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("alias", ALIASES)
def test_out_may_be_an_input_under_any_alias(small, tmp_path, x, alias):
    a, out = alias(small, tmp_path, x)
    assert small.gemm(a, a, trans_a=True, out=out, tasks=24) is out
    assert np.array_equal(out[...], x.T @ x) and not hidden(tmp_path)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("alias", ALIASES[:4])
def test_out_may_be_an_input_when_a_worker_is_killed(mortal, tmp_path, x, alias):
    a, out = alias(mortal, tmp_path, x)
    work = Workload("gemm", (a, a), {"trans_a": True, "tasks": 24}, None)
    work.disturbed(mortal, signalling(mortal), after=12, out=out)
    assert np.array_equal(out[...], x.T @ x) and not hidden(tmp_path)


UPDATE = f"""
    import os, signal, sys, numpy as np, zarr, distgemm as dg
    from distgemm.operands.common import copying, updating
    from distgemm.operands.files.strided import FileHandle
    address, name, when, number, way = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    copying._COPY_BYTES, reads = 4096, []

    def read_and_signal(self, *arguments, read=FileHandle.read):
        path = os.readlink(f"/proc/self/fd/{{self._descriptor}}")
        reads.append(path.endswith(".new.npy") == (when == "copying back"))
        if reads[-1] and sum(reads) == (20 if when == "copying back" else 1):
            os.kill(os.getpid(), int(number))
        read(self, *arguments)

    def sync_and_signal(path, sync=updating.replacing.sync):
        os.kill(os.getpid(), int(number))
        sync(path)

    if when == "copying back":
        FileHandle.read = read_and_signal
    else:
        updating.replacing.sync = sync_and_signal
    m = zarr.open(name) if name.endswith(".zarr") else np.load(name, "r+")
    if way == "function":
        dg.matmul(m, m, out=m)
    elif way == "engine":
        dg.Engine(address, {BACKEND!r}).matmul(m, m, out=m)
    else:
        dg.Engine(address, {BACKEND!r}).submit("matmul", m, m, out=m).result()
"""


def interrupted(engine, directory, name, when, number, way):
    """Returns what the array of 200 x 200 ones holds afterwards."""
    (data := directory / "data").mkdir()
    ones, path = np.ones((200, 200), "f4"), data / name
    zarr.create_array(path, data=ones, chunks=(20, 50)) if "zarr" in name else np.save(path, ones)
    address = engine.client.scheduler.address
    with python(UPDATE, directory, address, path, when, int(number), way) as process:
        _, errors = process.communicate(timeout=100)
    assert process.returncode in (-number, 75), errors
    return path, np.unique(zarr.open(path)[...] if "zarr" in name else np.load(path)).tolist()


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize(
    ("name", "when", "number", "way"),
    [
        ("m.npy", "copying back", signal.SIGINT, "engine"),
        ("m.npy", "copying back", signal.SIGTERM, "function"),
        ("m.npy", "copying back", signal.SIGTERM, "submit"),
        ("m.npy", "copying back", signal.SIGHUP, "engine"),
        ("m.zarr", "copying back", signal.SIGINT, "function"),
        ("m.zarr", "copying back", signal.SIGTERM, "engine"),
        ("m.npy", "before", signal.SIGINT, "function"),
        ("m.npy", "before", signal.SIGTERM, "engine"),
        ("m.zarr", "before", signal.SIGTERM, "function"),
    ],
)
def test_a_signal_leaves_all_old_or_all_new(engine, tmp_path, name, when, number, way):
    path, values = interrupted(engine, tmp_path, name, when, number, way)
    assert values == ([200] if when == "copying back" else [1])
    assert os.listdir(path.parent) == [name]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["m.npy", "m.zarr"])
def test_after_kill_9_the_next_use_names_the_whole_copy(engine, tmp_path, name):
    path, values = interrupted(engine, tmp_path, name, "copying back", signal.SIGKILL, "function")
    assert values == [1, 200]
    opened = zarr.open(path) if "zarr" in name else np.load(path, "r+")
    for a, out in [(path, None), (opened, None), (np.eye(200, dtype="f4"), path)]:
        with pytest.raises(dg.InvalidInput, match="some old and some new values") as raised:
            dg.matmul(a, np.eye(200, dtype="f4"), out=out)
    whole = re.search(r"new ones are in (\S+),", str(raised.value))[1]
    opened[...] = np.load(whole)
    os.unlink(whole)
    assert np.all(dg.matmul(path, np.eye(200, dtype="f4")) == 200)
    assert os.listdir(path.parent) == [name]


def test_after_an_earlier_kill_9_the_next_use_clears_up(engine, tmp_path):
    path, values = interrupted(engine, tmp_path, "m.npy", "before", signal.SIGKILL, "function")
    assert values == [1] and hidden(path.parent)
    assert dg.matmul(path, np.ones(200))[0] == 200 and not hidden(path.parent)


@pytest.mark.parametrize(
    "out",
    ["data.nc", "data.nc:y", "new.nc", "new.nc:y", "new.mat", "new.csv", "new.NPZ", "disguised"],
)
def test_a_path_is_not_written_in_a_format_that_contradicts_it(tmp_path, out):
    for name in ("data.nc", "disguised"):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"] = np.eye(2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(dg.InvalidInput, match=r"names a format|within a file|holds HDF5"):
        dg.matmul(f"{tmp_path}/data.nc:x", np.eye(2), out=f"{tmp_path}/{out}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_other_writer_contradicts_a_paths_format(engine, tmp_path):
    array, notes = saved(tmp_path / "a.npy", np.eye(2)), tmp_path / "notes"
    notes.write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "new.h5")
    zarr.create_group(tmp_path / "g.zarr")
    for write in (
        lambda: dg.BlockEll.from_dense(np.eye(2), 1).save(array),
        lambda: engine.save_dashboard(array),
        lambda: engine.put(array).get(out=notes),
        lambda: dg.matmul(array, array, out=tmp_path / "link"),
        lambda: dg.matmul(array, array, out=tmp_path / "g.zarr/c.nc"),
    ):
        with pytest.raises(dg.InvalidInput, match=r"names a format|holds something else"):
            write()
    assert np.array_equal(np.load(array), np.eye(2)) and notes.read_text() == "mine"
