"""Journals and receipts of version 1, which has the keys of version 2.

They are believed, unless a fault of distgemm 0.5.0 may have touched their job.
"""

import json
import time
import zlib

import numpy as np
import pytest
import scipy.sparse
import zarr

import distgemm as dg
from distgemm.batch import receipts
from distgemm.journal import upgrade
from distgemm.operands.sparse.pattern_operand import PatternOperand
from tests.support import BACKEND, assert_close
from tests.support.places import values_of
from tests.support.workloads import Workload, hidden, stop, workload


@pytest.fixture
def aged(monkeypatch):
    """Every input counts as written long before its job."""
    monkeypatch.setattr(upgrade, "_DIRTY_SECONDS", -time.time())


def stopped_by_version_1(work, engine, out):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stamp = PatternOperand.stamp
        patch.setattr(PatternOperand, "stamp", lambda x: stamp(x).removesuffix(" with fill-in"))
        work.disturbed(engine, stop, 18, out=out)
    journal, checksum = out.with_name(f".{out.name}.journal"), 0
    texts = [line[9:] for line in journal.read_bytes().splitlines(keepends=True)]
    texts[0] = texts[0].replace(b'"version":2', b'"version":1')
    lines = [b"%08x %s" % (checksum := zlib.crc32(text, checksum), text) for text in texts]
    journal.write_bytes(b"".join(lines))
    for new in out.parent.glob(".*.partial/new"):  # a Zarr draft was the array itself
        for path in list(new.iterdir()):
            path.rename(new.parent / path.name)
        new.rmdir()


def scipy_product(b_has_nan):
    a, b = scipy.sparse.random(640, 384, 0.05, "csr", rng=0), np.ones((384, 600))
    b[5, 5] = np.nan if b_has_nan else 1
    return Workload("spmm", (a, b), {"tasks": 24, "block_size": 16}, a @ b)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["c.npy", "c.zarr"])
def test_a_journal_resumes(small, tmp_path, aged, name):
    work = workload("gemm").in_files(tmp_path) if name == "c.zarr" else scipy_product(False)
    stopped_by_version_1(work, small, out := tmp_path / name)
    work.bits(small, out=out)
    assert small.last_report.tiles_resumed and not hidden(tmp_path)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda path: workload("gemm").in_files(path), "a was written just before the job began"),
        (lambda path: scipy_product(True), "multiplied NaN or Inf by zeros"),
        (lambda path: workload("gemm", dtype="f2"), "lose the end of a sum" * (BACKEND == "cuda")),
    ],
    ids=["memmap", "NaN", "float16"],
)
def test_a_journal_that_may_be_wrong_does_not(small, tmp_path, work, reason, recwarn):
    work, out = work(tmp_path), tmp_path / "c.npy"
    stopped_by_version_1(work, small, out)
    got = values_of(work.run(small, out=out))
    assert np.array_equal(np.isnan(got), np.isnan(work.exact))
    assert_close(np.nan_to_num(got), np.nan_to_num(work.exact))
    assert bool(small.last_report.tiles_resumed) != bool(reason)
    said = [str(warning.message) for warning in recwarn if "afresh" in str(warning.message)]
    assert [reason in message for message in said] == [True] * bool(reason)


def finished_by_version_1(engine, directory, op, a, b):
    jobs = [{"op": op, "inputs": [a, "b.npy"], "out": "c.npy"}]
    jobs.append({"op": "gemm", "inputs": ["c.npy", "c.npy"], "trans_a": True, "out": "d.npy"})
    np.save(directory / "b.npy", b)
    (path := directory / "jobs.json").write_text(json.dumps(jobs))
    assert dg.run_jobs(path, engine).ok
    for receipt in directory.glob(".*.done"):
        receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"version": 1}))
    return path


def states(summary):
    return [job.state for job in summary.jobs]


@pytest.fixture
def operands(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((40, 40)))
    np.save(tmp_path / "half.npy", np.ones((40, 40), "f2"))
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.eye_array(40, format="csr"))
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((40, 40)), attributes={"scale_factor": 2})


@pytest.mark.parametrize(("op", "a"), [("matmul", "a.npy"), ("spmm", "a.npz")])
def test_a_receipt_is_believed_and_upgraded(engine, tmp_path, operands, aged, op, a):
    path = finished_by_version_1(engine, tmp_path, op, a, np.ones((40, 3)))
    for dry_run, version in [(True, 1), (False, 2), (False, 2)]:
        assert states(dg.run_jobs(path, engine, dry_run=dry_run)) == ["skipped"] * 2
        assert json.loads((tmp_path / ".d.npy.done").read_text())["version"] == version


@pytest.mark.parametrize("state", ["skipped", "done"])
def test_a_zarr_result_is_believed_only_with_all_chunks(
    engine, tmp_path, operands, aged, recwarn, state
):
    job = {"op": "matmul", "inputs": ["a.npy", "a.npy"], "out": "c.zarr"}
    (path := tmp_path / "jobs.json").write_text(json.dumps([job]))
    assert dg.run_jobs(path, engine).ok
    out, receipt = tmp_path / "c.zarr", tmp_path / ".c.zarr.done"
    if state == "done":
        (out / "c/0/0").unlink()
    old = {"version": 1, "out": receipts._fingerprint(str(out), False, print)}
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | old))
    assert states(dg.run_jobs(path, engine)) == [state]
    assert any("without some chunks" in str(x.message) for x in recwarn) == (state == "done")
    assert np.all(values_of(out) == 40)


@pytest.mark.parametrize(
    ("op", "a", "b", "reason"),
    [
        ("matmul", "a.npy", np.ones((40, 3)), "was written just before the job began"),
        ("matmul", "half.npy", np.ones((40, 3), "f2"), "could lose the end of a sum"),
        ("matmul", "a.zarr", np.ones((40, 3)), "did not decode the operand a"),
        ("spmm", "a.npz", np.full((40, 3), np.nan), "multiplied NaN or Inf by zeros"),
    ],
)
def test_a_receipt_that_may_be_wrong_is_not(engine, tmp_path, operands, op, a, b, reason):
    path = finished_by_version_1(engine, tmp_path, op, a, b)
    with pytest.warns(UserWarning, match=f"job 1 .* runs afresh, because .*{reason}"):
        assert states(dg.run_jobs(path, engine)) == ["done"] * 2
    assert states(dg.run_jobs(path, engine)) == ["skipped"] * 2
