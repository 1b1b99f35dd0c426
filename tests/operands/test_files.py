""".npy files and memmaps, in and out."""

import os
import stat

import numpy as np
import pytest

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.operands.files import npy
from distgemm.operands.registry import resolve
from tests.support import assert_product, bfloat16, random, saved, wait_until


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c16", "i1"])
@pytest.mark.parametrize("shape", [(3, 40, 9000), (9000, 40, 3), (700_000,)])
def test_any_box_of_a_file(tmp_path, rng, shape, dtype, order):
    """The gaps between runs range from none to more than is worth reading through."""
    values = random(rng, shape, np.dtype(dtype).newbyteorder("=")).astype(dtype, order=order)
    handle = npy.describe("a", str(saved(tmp_path / "a.npy", values))).open()
    for _ in range(10):
        box = tuple(range(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in shape)
        target = np.empty(
            tuple(map(len, box)), values.dtype.newbyteorder("="), rng.choice(["C", "F"])
        )
        handle.read(box, target)
        np.testing.assert_array_equal(target, values[np.ix_(*box)])
    handle.close()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(api, tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, np.eye(2) * 3, version)
    assert api.matmul(tmp_path / "a.npy", [1, 2]).tolist() == [3, 6]


def test_bfloat16_is_stored_as_two_byte_voids(api, tmp_path, rng):
    a = random(rng, (30, 30), bfloat16)
    path = saved(tmp_path / "a.npy", a)
    out = api.matmul(path, np.load(path, "r"), out=tmp_path / "c.npy")
    assert_product(np.load(out).view(bfloat16), a, a)


def test_workers_use_the_files_themselves(engine, tmp_path, rng, monkeypatch):
    a = random(rng, (300, 200))
    path = saved(tmp_path / "a.npy", a)
    out = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", "f4", (310, 300), fortran_order=True)
    engine.matmul(path, np.load(path, "r")[50:].T, out=out[10:, 50:], tasks=4)
    assert_product(np.load(tmp_path / "c.npy")[10:, 50:], a, a[50:].T)
    # From here on the client can serve nothing.
    monkeypatch.setattr(session_of(engine).pool.ipc_server, "_copy", None)
    new = engine.matmul(path, np.load(path, "r")[50:].T, out=tmp_path / "d.npy", tasks=4)
    assert_product(np.load(new), a, a[50:].T)
    with pytest.raises(dg.JobFailed, match="the client could not serve"):
        engine.matmul(a, a.T)


def test_a_memmap_means_its_own_contents_whatever_became_of_its_path(engine, tmp_path):
    path = saved(tmp_path / "a.npy", np.ones((50, 50)))
    private, replaced = np.load(path, "c"), np.load(path, "r")
    private[...] = 2
    assert resolve("a", replaced).direct_ref() is not None
    assert np.all(engine.matmul(private, replaced) == 100)
    os.replace(saved(tmp_path / "new.npy", np.zeros((50, 50))), path)
    assert np.all(engine.matmul(replaced, replaced) == 50)


def test_paths_are_the_callers(engine, tmp_path, monkeypatch):
    directory = tmp_path / "données $(x) 'y'\n"
    directory.mkdir()
    monkeypatch.chdir(directory)
    np.save("a b.npy", np.eye(3) * 2)
    mapped = np.load("a b.npy", "r")
    assert engine.matmul("a b.npy", mapped, out="result") == "result"
    np.testing.assert_array_equal(np.load("result"), np.eye(3) * 4)


def test_a_replaced_output_keeps_its_link_and_permissions(api, tmp_path):
    target, link = saved(tmp_path / "target.npy", np.zeros(1)), tmp_path / "link.npy"
    target.chmod(0o640)
    link.symlink_to(target)
    api.matmul(np.eye(2), np.eye(2), out=link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    np.testing.assert_array_equal(np.load(target), np.eye(2))


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("fault", ["cancelled", "shortened", "rewritten", "deleted"])
def test_an_unfinished_job_spares_the_existing_output(limited, tmp_path, fault):
    engine = limited(memory_limit="128KiB")
    a, out = saved(tmp_path / "a.npy", np.ones((2000, 2000))), saved(tmp_path / "c.npy", [1, 2])
    job = engine.submit("matmul", a, a, out=out, tasks=1000)
    wait_until(lambda: any(p.stat().st_blocks > 64 for p in tmp_path.glob(".*.partial")))
    assert np.load(out).tolist() == [1, 2]
    if fault == "cancelled":
        job.cancel()
    elif fault == "shortened":
        os.truncate(a, 1000)
    elif fault == "deleted":
        a.unlink()
    else:
        with open(a, "r+b") as file:
            os.pwrite(file.fileno(), bytes(8), 4096)
    with pytest.raises(
        dg.JobFailed, match="cancelled" if fault == "cancelled" else r"operand ., .*a\.npy, has ch"
    ):
        job.result()
    assert np.load(out).tolist() == [1, 2]
    assert not list(tmp_path.glob(".*"))
    assert engine.matmul([1.0], [2.0]) == 2
