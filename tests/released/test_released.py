"""What a release stored must go on working, so never write the files in its folder again.

Each journal is of a call in samples.py on two CPU workers, stopped after a few tasks.
`resumed.json` has what the release itself made of them.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import distgemm as dg
from tests.released import samples
from tests.support import BACKEND

RELEASES = {x.name: x for x in sorted(Path(__file__).parent.glob("[0-9]*"))}
RESUMED = {key: json.loads((x / "resumed.json").read_text()) for key, x in RELEASES.items()}


@pytest.fixture(params=RELEASES)
def stored(request):
    return RELEASES[request.param]


@pytest.mark.skipif(BACKEND != "cpu", reason="they are journals of CPU workers")
@pytest.mark.parametrize(("release", "name"), [(key, x) for key in RESUMED for x in RESUMED[key]])
def test_a_journal_resumes_with_exactly_its_tiles(engine, tmp_path, release, name):
    tiles, checksum = RESUMED[release][name]
    journal_text = (RELEASES[release] / f"{name}.journal").read_text()
    assert tiles and samples.resume(engine, tmp_path, name, journal_text) == [tiles, checksum]
    assert os.listdir(tmp_path) == ["c.npy"]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_matrix_loads(stored, mmap):
    matrix = dg.BlockEll.load(stored / "matrix.bell", mmap=mmap)
    assert matrix.block_size == 4
    np.testing.assert_array_equal(matrix.to_dense(), samples.sparse_matrix(4, 4, 4).to_dense())


def test_jobs_with_receipts_are_skipped_until_an_input_changes(engine, stored):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        directory = Path(name)
        samples.write_job_inputs(directory)
        (jobs := directory / "jobs.yaml").write_text(samples.JOB_FILE)
        assert dg.run_jobs(jobs, engine).ok
        for receipt in directory.glob(".*.done"):
            shutil.copyfile(stored / receipt.name[1:], receipt)
        shutil.copyfile(stored / "matrix.bell", directory / "s.bell")
        assert [job.state for job in dg.run_jobs(jobs, engine).jobs] == ["skipped"] * 3
        np.save(directory / "w.npy", 2 * np.load(directory / "w.npy"))
        states = [job.state for job in dg.run_jobs(jobs, engine).jobs]
        assert states == ["skipped", "done", "skipped"]
