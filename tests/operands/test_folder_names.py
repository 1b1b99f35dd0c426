"""Local paths through folders whose names mean something else to fsspec, Zarr or a shell."""

import os
from pathlib import Path

import numpy as np
import pytest
import zarr

import distgemm as dg
from tests.support.workloads import stop, workload

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

A = np.arange(6.0).reshape(2, 3)
FOLDERS = ["a::b", "a:", "./a://b", "file:a", "local:a", "~", "run[1]", "x*y?", "é%20#"]


@pytest.fixture(params=["relative", "absolute"])
def start(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return "" if request.param == "relative" else f"{tmp_path}/"


@pytest.mark.parametrize("name", FOLDERS)
def test_a_zarr_array_in_a_group_is_written_replaced_and_read(start, name):
    zarr.create_group(group := Path(name).absolute()).create_array("old", data=A)
    zarr.consolidate_metadata(group)
    before = os.listdir()
    for member in ("old", "new"):
        out = dg.matmul(2 * np.eye(2), f"{start}{name}/old", out=f"{start}{name}/{member}")
    listed = zarr.open_consolidated(group)
    assert np.array_equal(listed["old"], 2 * A) and np.array_equal(listed["new"], 4 * A)
    assert np.array_equal(dg.matmul(np.eye(2), out), 4 * A)
    assert os.listdir() == before


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("ending", [".npy", ".zarr"])
def test_a_result_is_written_and_read(start, name, ending):
    os.makedirs(name)
    out = dg.matmul(np.eye(2), A, out=f"{start}{name}/c{ending}")
    assert np.array_equal(dg.matmul(np.eye(2), out), A)
    assert os.listdir(name) == [f"c{ending}"]


def test_a_zarr_draft_is_resumed(small, tmp_path):
    (folder := tmp_path / "a::b").mkdir()
    work, out = workload("gemm"), folder / "c.zarr"
    expected = work.bits(small, out=tmp_path / "expected.zarr")
    with pytest.raises(SystemExit):
        work.disturbed(small, stop, 18, out=out)
    assert work.bits(small, out=out) == expected and small.last_report.tiles_resumed
